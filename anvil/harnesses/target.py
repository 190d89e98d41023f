"""Selection of the gateway models for a harness's main, small and planning slots."""

from collections.abc import Sequence

import msgspec
from attrs import field, frozen

from anvil.config.sections.quality import WORK_CLASSES
from anvil.config.sections.router import normalize_name

KEY_VARIABLE = "ANVIL_KEY"
PLACEHOLDER_KEY = "anvil"  # A keyless gateway ignores it, and most harnesses require a key.
# The gateway's longest timeout, whose error is more informative than a client-side disconnect.
REQUEST_TIMEOUT_S = 3600
MAX_OUTPUT_TOKENS = 32_000
DEFAULT_ALIAS = "llm.primary"

# Most demanding first: a rung that is trusted for that class can handle an agent's other requests.
_MAIN_WORK_CLASSES = ("multi-file-refactor", "review", "quick-edit", "chat")
_SMALL_WORK_CLASSES = ("chat", "quick-edit")


class HarnessSetupError(Exception):
    """A harness cannot be configured. The message gives the cause and the next step."""


class ModelListEntry(msgspec.Struct, frozen=True):
    """An entry of `/v1/models`."""

    id: str
    context_window: int | None
    max_output_tokens: int | None
    tools: bool
    images: bool
    available: bool
    cloud: bool
    preset: bool
    rungs: int | None

    @property
    def name(self) -> str:
        """The id without a preset's `anvil/` prefix: many harnesses prepend the provider name."""
        return self.id.removeprefix("anvil/") if self.preset else self.id


@frozen(kw_only=True)
class HarnessModel:
    id: str
    name: str
    context_limit: int
    max_output_tokens: int
    supports_images: bool
    is_available: bool
    is_preset: bool


@frozen(kw_only=True)
class HarnessTarget:
    url: str  # Without /v1.
    key: str | None = field(repr=False)
    main: HarnessModel
    small: HarnessModel
    planning: HarnessModel
    models: tuple[HarnessModel, ...]  # The choices for a model picker, with `main` first.

    @property
    def base_url(self) -> str:
        return f"{self.url}/v1"

    def get_key_reference(self, reference: str) -> str:
        """Return `reference`, which names the key variable, or a placeholder if `key` is unset."""
        return reference if self.key else PLACEHOLDER_KEY


@frozen(kw_only=True)
class ModelPreferences:
    presets: bool = False
    main: str | None = None
    small: str | None = None
    planning: str | None = None


def choose_target(
    url: str, key: str | None, listing: Sequence[ModelListEntry], preferences: ModelPreferences
) -> HarnessTarget:
    """Choose a model from `listing` for each slot, or raise `HarnessSetupError`."""
    presets = {entry.name: entry for entry in listing if entry.preset}
    uses_presets = preferences.presets or len(presets) == len(listing)
    if preferences.presets and not presets:
        message = "This gateway has no presets. Add a [quality] table to its config to enable them."
        raise HarnessSetupError(message)

    def choose_slot_model(
        requested_name: str | None, work_classes: Sequence[str], fallback: ModelListEntry
    ) -> HarnessModel:
        if requested_name:
            return _build_model(_find_model(requested_name, listing))
        preset = _find_routable_preset(work_classes, presets) if uses_presets else None
        return _build_model(preset or fallback)

    if preferences.main:
        main = _find_model(preferences.main, listing)
    else:
        main = _choose_main_preset(presets) if uses_presets else _choose_main_alias(listing)
    other_entries = (
        entry for entry in listing if entry is not main and not _get_exclusion_reason(entry)
    )
    return HarnessTarget(
        url=url,
        key=key,
        main=_build_model(main),
        small=choose_slot_model(preferences.small, _SMALL_WORK_CLASSES, main),
        planning=choose_slot_model(preferences.planning, ("planning",), main),
        models=tuple(map(_build_model, (main, *other_entries))),
    )


def _find_model(name: str, listing: Sequence[ModelListEntry]) -> ModelListEntry:
    for entry in listing:
        if normalize_name(name) in (entry.id, entry.name):
            return entry
    raise HarnessSetupError(f"There is no model {name!r}. {_format_choices(listing)}")


def _choose_main_alias(listing: Sequence[ModelListEntry]) -> ModelListEntry:
    """Return a local alias. Availability is ignored, so a command always gets the same model."""
    local_entries = [entry for entry in listing if not (entry.preset or entry.cloud)]
    if not local_entries:
        raise HarnessSetupError(
            f"The gateway lists no local model, so pass --model. {_format_choices(listing)}"
        )
    return max(local_entries, key=lambda entry: (entry.id == DEFAULT_ALIAS, entry.tools))


def _choose_main_preset(presets: dict[str, ModelListEntry]) -> ModelListEntry:
    """Return `auto` if every work class has a rung, and otherwise another preset with a rung.

    `auto` routes each request to the preset of its work class, so it depends on all of them.
    """
    can_use_auto = all(presets[name].rungs for name in WORK_CLASSES if name in presets)
    candidates = (
        *("auto",) * can_use_auto,
        *_MAIN_WORK_CLASSES,
        *(name for name in presets if name != "auto"),
    )
    if preset := _find_routable_preset(candidates, presets):
        return preset
    raise HarnessSetupError(
        "No preset allowed for this key has a rung. Run `anvil check` for the reason."
    )


def _find_routable_preset(
    names: Sequence[str], presets: dict[str, ModelListEntry]
) -> ModelListEntry | None:
    return next((presets[name] for name in names if name in presets and presets[name].rungs), None)


def _get_exclusion_reason(entry: ModelListEntry) -> str | None:
    if entry.rungs == 0:
        return f"{entry.id} has no rung. Run `anvil route -m {entry.id}` for the reason."
    if not entry.context_window:
        return (
            f"The context window of {entry.id} is unknown until its engine responds. "
            "See `anvil status`."
        )
    if "{" in entry.id:
        return f"Rename {entry.id}: harnesses interpret braces as a variable or file reference."
    return None


def _build_model(entry: ModelListEntry) -> HarnessModel:
    if reason := _get_exclusion_reason(entry):
        raise HarnessSetupError(reason)
    context_limit = entry.context_window
    assert context_limit is not None
    return HarnessModel(
        id=entry.id,
        name=entry.name,
        context_limit=context_limit,
        # Harnesses reserve this much of the context, so it must leave enough for the prompt.
        max_output_tokens=min(
            entry.max_output_tokens or context_limit, context_limit // 4, MAX_OUTPUT_TOKENS
        ),
        supports_images=entry.images,
        is_available=entry.available,
        is_preset=entry.preset,
    )


def _format_choices(listing: Sequence[ModelListEntry]) -> str:
    return f"This key may use: {', '.join(entry.id for entry in listing) or 'nothing'}."
