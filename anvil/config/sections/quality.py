"""`[quality]`: the ladder, presets and the operator's verdicts."""

from collections.abc import Mapping
from typing import Annotated, Literal, get_args

from attrs import evolve, frozen

from anvil.config.sections.router import BY_ALIAS, Alias
from anvil.config.value_types import PositiveInt, Usd

WorkClass = Literal[
    "planning", "quick-edit", "review", "chat", "long-context", "multi-file-refactor"
]
Verdict = Literal["allow", "allow-with-verify", "deny"]

WORK_CLASSES: tuple[WorkClass, ...] = get_args(WorkClass)
AUTO_PRESET = "auto"
# Claude Code's model picker lists only names that start with anthropic/ or claude.
PRESET_PREFIXES = ("", "anvil/", "anthropic/")
PIN_PREFIX = "model:"


@frozen(kw_only=True)
class PresetConfig:
    work_class: WorkClass | None = None
    ladder: tuple[Alias, ...] | None = None
    privacy: Literal["local"] | None = None
    min_context: PositiveInt | None = None
    max_usd_per_mtok: Usd | None = None
    rank: Literal["cheapest", "best"] = "cheapest"
    commit: Literal["verified", "first-output"] = "verified"


@frozen(kw_only=True)
class QualityConfig:
    ladder: tuple[Alias, ...]
    metered: tuple[WorkClass, ...] = ()
    unlisted_models: Literal["reject", "classify"] = "reject"
    presets: Annotated[Mapping[str, PresetConfig], BY_ALIAS] = frozendict()
    verdicts: Annotated[Mapping[str, Mapping[WorkClass, Verdict]], BY_ALIAS] = frozendict()

    def resolve_presets(self) -> dict[str, PresetConfig]:
        """Return the presets except `auto`, by unprefixed name, with `work_class` and `ladder`."""
        presets = dict.fromkeys(WORK_CLASSES, PresetConfig()) | dict(self.presets)
        return {
            name: evolve(
                preset,
                work_class=preset.work_class or _CLASS_BY_NAME.get(name),
                ladder=self.ladder if preset.ladder is None else preset.ladder,
            )
            for name, preset in presets.items()
        }

    def get_preset_name_map(self) -> dict[str, str]:
        """Map each accepted spelling of a preset, including `auto`, to its unprefixed name."""
        names = (AUTO_PRESET, *self.resolve_presets())
        return {prefix + name: name for name in names for prefix in PRESET_PREFIXES}


_CLASS_BY_NAME: dict[str, WorkClass] = {name: name for name in WORK_CLASSES}
