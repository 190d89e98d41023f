"""Parsers for the metadata that an engine reports, and `ProbeError`. No I/O."""

import re
from enum import Enum, auto
from hashlib import sha256
from typing import Any

import msgspec
from attrs import evolve, frozen

from anvil.dialects.codec import JSON_DECODE_ERRORS

MAX_CONTEXT_TOKENS = 10_000_000
MAX_SLOTS = 100_000
CONTEXT_KEYS = ("max_model_len", "max_context_length", "context_length")
_MODALITIES = frozendict(vision="image", image="image", video="video", audio="audio")
_NUM_CTX_PATTERN = re.compile(r"^num_ctx\s+(\d{1,9})$", re.MULTILINE)

Json = dict[str, Any]


class ProbeFailure(Enum):
    """The category of a failed probe."""

    TIMEOUT = auto()  # Inconclusive if the engine is busy.
    CONNECTION = auto()
    HTTP_STATUS = auto()  # The status is not 2xx.
    OVERSIZED = auto()  # The body exceeds the size limit.
    INVALID_RESPONSE = auto()  # The body is not the expected JSON.
    MODEL_NOT_LISTED = auto()  # /v1/models lacks the tier's model.
    MODEL_CONFLICT = auto()  # /props and /v1/models name different models.
    UNUSABLE_METADATA = auto()  # The metadata is missing, invalid or contradictory.

    @property
    def is_transport_failure(self) -> bool:
        """Whether no HTTP response arrived."""
        return self in (ProbeFailure.TIMEOUT, ProbeFailure.CONNECTION)

    @property
    def is_engine_unavailable(self) -> bool:
        """Whether no 2xx response arrived, as opposed to one with an unusable body."""
        return self.is_transport_failure or self is ProbeFailure.HTTP_STATUS


class ProbeError(Exception):
    """The engine is unavailable, or its response cannot be trusted.

    `reason` is a stable code for display; branch on the other fields. `http_status` is set only
    for `HTTP_STATUS`. `is_health_check` is true if the failed request was for `health_path`.
    """

    def __init__(
        self,
        reason: str,
        message: str,
        failure: ProbeFailure = ProbeFailure.INVALID_RESPONSE,
        *,
        http_status: int | None = None,
        is_health_check: bool = False,
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.failure = failure
        self.http_status = http_status
        self.is_health_check = is_health_check


@frozen(kw_only=True)
class EngineMetadata:
    """The model that one engine reports serving. An unknown value is None."""

    model: str
    engine: str | None = None
    engine_version: str | None = None
    context_limit: int | None = None
    quantization: str | None = None
    slot_count: int | None = None
    modalities: frozenset[str] | None = None
    is_sleeping: bool = False
    capabilities: frozenset[str] | None = None  # Ollama's capability names.
    is_forwarded: bool = False  # Ollama lists its cloud models together with the local ones.
    identity: tuple[object, ...] = ()  # Changes with the model, but not on a restart.


def parse_json_object(body: bytes, path: str) -> Json:
    try:
        return msgspec.json.decode(body, type=Json)
    except JSON_DECODE_ERRORS:
        raise ProbeError("identity_malformed", f"its {path} is not a JSON object") from None


def parse_model_listing(body: bytes) -> list[Json]:
    """Return the entries of a /v1/models response that have a string `id`."""
    data = parse_json_object(body, "/v1/models").get("data", "")
    if data is not None and not isinstance(data, list):  # Ollama sends null for an empty list.
        raise ProbeError("identity_malformed", "its /v1/models has no data list")
    return [item for item in data or () if isinstance(coerce_to_dict(item).get("id"), str)]


def select_model_entry(entries: list[Json], model: str | None) -> Json:
    """Return the entry for `model`, or the only entry if it is None. May raise `ProbeError`."""
    if model is None:
        if len(entries) != 1:
            raise ProbeError(
                "upstream_metadata_model_count",
                f"it lists {len(entries)} models; name one in a tier with configured metadata",
                ProbeFailure.UNUSABLE_METADATA,
            )
        return entries[0]
    for entry in entries:
        aliases = entry.get("aliases")
        names = [entry["id"], *(aliases if isinstance(aliases, list) else ())]
        if model in names:
            return entry
    for entry in entries:  # Ollama's model names have a tag and are case-insensitive.
        name = entry["id"].casefold()
        if ":" in name and model.casefold() in (name, name.removesuffix(":latest")):
            return entry
    raise ProbeError(
        "identity_mismatch", "it does not list the tier's model", ProbeFailure.MODEL_NOT_LISTED
    )


def build_metadata(entry: Json, props: Json) -> EngineMetadata:
    """Combine a /v1/models `entry` with llama.cpp's /props, which is empty for other engines."""
    model, meta = entry["id"], coerce_to_dict(entry.get("meta"))
    if _parse_text(model) is None:
        raise ProbeError(
            "upstream_metadata_model_invalid",
            "its model id is not printable text",
            ProbeFailure.UNUSABLE_METADATA,
        )
    if props.get("role") == "router":  # These properties describe the router, not a model.
        props = {}
    if props.get("model_alias") not in (model, None, ""):
        raise ProbeError(
            "upstream_metadata_identity_mismatch",
            "its /props and /v1/models name different models",
            ProbeFailure.MODEL_CONFLICT,
        )
    context_limit = _parse_context_limit(entry, props)
    template_digest = sha256(str(props.get("chat_template")).encode(errors="replace")).hexdigest()
    weights_identity = (
        props.get("model_path"),
        entry.get("root"),
        meta.get("size"),
        meta.get("n_params"),
    )
    recipe = meta.get("anvil_recipe")  # Unlike the other fields, known before the first load.
    identity = (recipe,) if recipe else (model, *weights_identity, context_limit, template_digest)
    return EngineMetadata(
        model=model,
        engine=_parse_text(entry.get("owned_by")),
        engine_version=_parse_text(props.get("build_info")),
        context_limit=context_limit,
        quantization=_parse_text(props.get("model_ftype")),
        slot_count=_parse_count(props.get("total_slots"), MAX_SLOTS),
        modalities=_parse_modalities(props.get("modalities")),
        is_sleeping=props.get("is_sleeping") is True,
        identity=identity,
    )


def is_possibly_ollama(engine_metadata: EngineMetadata) -> bool:
    """Return whether the model's name and owner follow Ollama's conventions.

    Ollama's names are [[HOST/]NAMESPACE/]MODEL:TAG, and it reports the namespace as the owner.
    """
    name, _, tag = engine_metadata.model.rpartition(":")
    return (
        engine_metadata.engine == "library"
        or tag == "latest"
        or f"/{engine_metadata.engine}/" in f"/{name}"
    )


def find_ollama_entry(listing: Json, model: str) -> Json:
    """Return the entry for `model` in Ollama's /api/tags or /api/ps, or an empty dict."""
    models = listing.get("models")
    entries = map(coerce_to_dict, models if isinstance(models, list) else ())
    return next((entry for entry in entries if entry.get("name") == model), {})


def merge_ollama_metadata(
    engine_metadata: EngineMetadata, tag_entry: Json, show_response: Json, running_entry: Json
) -> EngineMetadata:
    """Return `engine_metadata` extended with Ollama's /api/tags, /api/show and /api/ps data.

    The context limit of an unloaded model is known only if its parameters set `num_ctx`.
    """
    num_ctx_match = _NUM_CTX_PATTERN.search(str(show_response.get("parameters")))
    raw_capabilities = show_response.get("capabilities")
    capabilities = (
        frozenset(map(str, raw_capabilities)) if isinstance(raw_capabilities, list) else None
    )
    return evolve(
        engine_metadata,
        engine="ollama",
        context_limit=_parse_count(
            running_entry.get("context_length") or (num_ctx_match and int(num_ctx_match[1])),
            MAX_CONTEXT_TOKENS,
        ),
        quantization=_parse_text(
            coerce_to_dict(tag_entry.get("details")).get("quantization_level")
        ),
        modalities=_parse_modalities(dict.fromkeys(capabilities, True)) if capabilities else None,
        is_sleeping=not running_entry,
        capabilities=capabilities,
        is_forwarded=bool(tag_entry.get("remote_host") or show_response.get("remote_host"))
        or engine_metadata.model.endswith(("-cloud", ":cloud")),
        identity=(engine_metadata.model, tag_entry.get("digest")),
    )


def parse_slot_count(server_info: Json) -> int | None:
    """Return the concurrency limit in SGLang's or vLLM's /server_info, or None."""
    scheduler = coerce_to_dict(
        coerce_to_dict(server_info.get("vllm_config")).get("scheduler_config")
    )
    limit = server_info.get("max_running_requests") or scheduler.get("max_num_seqs")
    return _parse_count(limit, MAX_SLOTS)


def validate_limits(engine_metadata: EngineMetadata, max_output_tokens: int | None) -> None:
    """Raise `ProbeError` unless `engine_metadata` can replace a tier's configured metadata."""
    if engine_metadata.context_limit is None:
        raise ProbeError(
            "upstream_metadata_context_missing",
            "it reports no context length; set model and context_limit on the tier, "
            "or context_limit on its recipe if it has one",
            ProbeFailure.UNUSABLE_METADATA,
        )
    if max_output_tokens is not None and max_output_tokens > engine_metadata.context_limit:
        raise ProbeError(
            "upstream_metadata_output_limit_conflict",
            f"the tier's max_output_tokens is above its context of {engine_metadata.context_limit}",
            ProbeFailure.UNUSABLE_METADATA,
        )


def _parse_context_limit(entry: Json, props: Json) -> int | None:
    reported_values = [
        *(entry.get(key) for key in CONTEXT_KEYS),
        coerce_to_dict(entry.get("meta")).get("n_ctx"),
        coerce_to_dict(props.get("default_generation_settings")).get("n_ctx"),
    ]
    context_limits = {
        count for value in reported_values if (count := _parse_count(value, MAX_CONTEXT_TOKENS))
    }
    if len(context_limits) > 1:
        raise ProbeError(
            "upstream_metadata_context_conflict",
            f"it reports different context lengths: {sorted(context_limits)}",
            ProbeFailure.UNUSABLE_METADATA,
        )
    return next(iter(context_limits), None)


def _parse_modalities(flags: object) -> frozenset[str] | None:
    if not isinstance(flags, dict):
        return None
    return frozenset(
        {"text", *(modality for key, modality in _MODALITIES.items() if flags.get(key) is True)}
    )


def coerce_to_dict(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _parse_text(value: object) -> str | None:
    is_valid = isinstance(value, str) and 0 < len(value) <= 4096 and value.isprintable()
    return str(value) if is_valid else None


def _parse_count(value: object, maximum: int) -> int | None:
    return value if type(value) is int and 0 < value <= maximum else None
