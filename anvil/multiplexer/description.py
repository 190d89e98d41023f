"""A recipe's /v1/models and /props responses, available whether or not it is loaded. No I/O."""

from collections.abc import Sequence

import msgspec
from attrs import field, frozen

from anvil.config.capabilities import get_engine_profile
from anvil.dialects.codec import JSON_DECODE_ERRORS
from anvil.engines.metadata import CONTEXT_KEYS, Json, ProbeError, build_metadata, coerce_to_dict
from anvil.multiplexer.launch_spec import LaunchSpec


@frozen
class EngineReport:
    """The /v1/models entries and the /props that an engine returned after it loaded."""

    entries: Sequence[Json] = ()
    props: Json = field(factory=dict)


@frozen
class RecipeDescription:
    listing: bytes
    props: bytes
    rewritten_names: frozenset[str]  # Model names that the engine would reject.
    engine_model_name: str  # The replacement for any of `rewritten_names`.

    def rewrite_model_name(self, body: bytes) -> bytes:
        """Return the request `body`, with its `model` replaced if that is in `rewritten_names`."""
        if not self.rewritten_names:
            return body
        try:
            fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
            requested_model = msgspec.json.decode(fields.get("model", b"null"), type=str)
        except JSON_DECODE_ERRORS:  # The engine validates the body.
            return body
        if requested_model not in self.rewritten_names:
            return body
        return msgspec.json.encode(fields | {"model": self.engine_model_name})


def describe_recipe(launch_spec: LaunchSpec, report: EngineReport) -> RecipeDescription:
    """Describe the recipe as one model, whose name and digest its first load does not change."""
    name = launch_spec.model_names[0]
    entries_by_id = {entry["id"]: entry for entry in report.entries}
    matching_entries = (
        entries_by_id[candidate]
        for candidate in (*launch_spec.model_names, f"{name}:latest")
        if candidate in entries_by_id
    )
    engine_entry = next(matching_entries, None) or next(iter(report.entries), {"id": name})
    contexts = (
        launch_spec.recipe.context_limit,
        _get_reported_context(engine_entry, report) or launch_spec.context,
    )
    context = min(filter(None, contexts), default=None)
    entry = {
        "object": "model",
        "owned_by": launch_spec.engine,
        **{key: value for key, value in engine_entry.items() if key not in CONTEXT_KEYS},
        "id": name,
        "aliases": list(dict.fromkeys([*launch_spec.model_names, engine_entry["id"]])),
        "max_model_len": context,
        "meta": coerce_to_dict(engine_entry.get("meta"))
        | {"n_ctx": context, "anvil_recipe": launch_spec.digest},
    }
    settings = coerce_to_dict(report.props.get("default_generation_settings")) | {"n_ctx": context}
    props = report.props | {"model_alias": name, "default_generation_settings": settings}
    engine_profile = get_engine_profile(str(entry["owned_by"]))
    is_any_name_accepted = engine_profile.accepts_any_model_name or not entries_by_id
    unlisted_names = frozenset(launch_spec.model_names).difference(entries_by_id)
    return RecipeDescription(
        listing=msgspec.json.encode({"object": "list", "data": [entry]}),
        props=msgspec.json.encode(props),
        rewritten_names=frozenset() if is_any_name_accepted else unlisted_names,
        engine_model_name=engine_entry["id"],
    )


def _get_reported_context(entry: Json, report: EngineReport) -> int | None:
    try:
        return build_metadata(entry, report.props).context_limit
    except ProbeError:
        return None
