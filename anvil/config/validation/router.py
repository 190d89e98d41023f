"""The rules of `[router]` that involve more than one key."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any
from urllib.parse import urlsplit

import attrs

from anvil.config.addresses import get_host
from anvil.config.sections.root import Config
from anvil.config.sections.router import MediaLimits, MemberConfig, RouterConfig, TierConfig
from anvil.config.value_types import find_duplicates, format_suggestion, make_unknown_alias_issue
from anvil.errors.config import ConfigIssue

# Pairs of a key, relative to the table being checked, and a message.
KeyIssues = Iterator[tuple[str, str]]

MEDIA_LIMIT_KEYS = tuple(attrs.fields_dict(MediaLimits))
IDENTITY_KEYS = ("model_revision", "engine_version", "image_digest", "config_fingerprint")
UPSTREAM_CONFLICTING_KEYS = (
    "model",
    "context_limit",
    "engine",
    "quantization",
    "model_identity",
    "replicas",
)
KNOWN_PARAMS = {
    "capacity": (
        *("media_admission_enabled", *MEDIA_LIMIT_KEYS),
        *("gpu_role", "gpu_roles", "gpu_name", "gpu_memory_total_mib", "model_memory_gib"),
        *("kv_cache_capacity_tokens", "scheduler_max_num_seqs"),
    ),
    "capabilities": ("modalities", "images_per_request", "video_per_request", "thinking", "compat"),
    "fingerprint": IDENTITY_KEYS,
}


def find_issues(config: Config) -> Iterator[ConfigIssue]:
    router = config.router
    has_routes = router.tiers or router.purpose_models or router.audio_routes
    if not (has_routes or config.media or config.serves):
        yield ConfigIssue("router.tiers", "there is nothing to serve; add a [[router.tiers]] table")
    yield from find_duplicates(
        (f"router.{table}[{index}].id", entry.id)
        for table in ("tiers", "purpose_models", "audio_routes")
        for index, entry in enumerate(getattr(router, table))
    )
    for index, tier in enumerate(router.tiers):
        for key, message in _check_tier(tier):
            yield ConfigIssue(f"router.tiers[{index}].{key}", message)
        yield from _find_duplicate_members(tier, f"router.tiers[{index}].replicas")
    yield from find_duplicates(
        (f"router.purpose_models[{index}].model", (purpose.kind, purpose.model))
        for index, purpose in enumerate(router.purpose_models)
    )
    yield from _find_alias_issues(router)
    yield from _find_audio_route_issues(router)


def _check_tier(tier: TierConfig) -> KeyIssues:
    yield from _check_endpoints(tier)
    yield from _check_replicas(tier)
    yield from _check_metadata(tier)
    yield from _check_privacy(tier)
    yield from _check_body_options(tier)
    yield from _check_params(tier)


def _check_endpoints(tier: TierConfig) -> KeyIssues:
    if tier.base_url is None and not tier.replicas:
        yield "base_url", "is required, unless the tier has replicas"
    if tier.base_url and tier.replicas:
        yield "base_url", "cannot be set with replicas; set base_url on each member"
    for member in tier.members:
        if member.root_url.endswith(("/chat/completions", "/v1/messages", "/v1/models")):
            yield "base_url", "must end at /v1; anvil adds the rest of the path"


def _check_replicas(tier: TierConfig) -> KeyIssues:
    if not tier.replicas:
        if tier.replica_identity:
            yield "replica_identity", "needs replicas"
        if tier.replica_strategy != "round_robin":
            yield "replica_strategy", "needs replicas"
        return
    if not 2 <= len(tier.replicas) <= 16:
        yield "replicas", "must have 2 to 16 members; for one, use base_url"
    if len({get_host(member.base_url) for member in tier.replicas}) > 1:
        yield "replicas", "must share one host; use a separate tier for each machine"
    if tier.model is None:
        yield "model", "is required with replicas, so that each member can be checked against it"
    if tier.max_concurrency == "auto":
        yield "max_concurrency", 'cannot be "auto" with replicas; give each member a number'
    for key in tier.replica_identity.keys() - IDENTITY_KEYS:
        yield f"replica_identity.{key}", f"unknown key; {format_suggestion(key, IDENTITY_KEYS)}"
    for index, member in enumerate(tier.replicas):
        if tier.replica_strategy == "capacity" and member.max_concurrency is None:
            yield f"replicas[{index}].max_concurrency", 'is required by the "capacity" strategy'


def _find_duplicate_members(tier: TierConfig, table: str) -> Iterator[ConfigIssue]:
    for key, get_value in (("id", lambda member: member.id), ("base_url", _normalize_endpoint)):
        values = enumerate(map(get_value, tier.replicas))
        yield from find_duplicates((f"{table}[{index}].{key}", value) for index, value in values)


def _normalize_endpoint(member: MemberConfig) -> object:
    url = urlsplit(member.root_url)
    return url.hostname, url.port or {"http": 80, "https": 443}[url.scheme], url.path


def _check_metadata(tier: TierConfig) -> KeyIssues:
    if tier.metadata_source == "upstream":
        for key in UPSTREAM_CONFLICTING_KEYS:
            if getattr(tier, key):
                yield key, 'cannot be set with metadata_source = "upstream": the engine reports it'
        if "fingerprint" in tier.params:
            yield "params.fingerprint", 'cannot be set with metadata_source = "upstream"'
        if tier.dialect != "openai":
            yield "dialect", 'must be "openai" with metadata_source = "upstream"'
        return
    if tier.context_limit is None:
        yield "context_limit", 'is required, unless metadata_source = "upstream"'
    elif (tier.max_output_tokens or 0) > tier.context_limit:
        yield "max_output_tokens", "must not be above context_limit"
    if tier.model_identity and tier.model is None:
        yield "model", "is required with model_identity = true"
    if tier.context_admission == "upstream" and not (tier.model_identity or tier.replicas):
        yield "context_admission", 'needs metadata_source = "upstream" or model_identity = true'


def _check_privacy(tier: TierConfig) -> KeyIssues:
    if not tier.privacy:
        yield "privacy", 'is required for an address outside private networks: "local" or "cloud"'
    if tier.privacy == "cloud" and tier.direct:
        yield from ((key, "is required with direct = true") for key in tier.missing_prices)
    if tier.privacy != "cloud" and tier.max_usd_per_day is not None:
        yield "max_usd_per_day", 'is enforced only with privacy = "cloud"'


def _check_body_options(tier: TierConfig) -> KeyIssues:
    yield from _check_reserved_fields(tier.extra_body, "extra_body")
    yield from _check_reserved_fields(tier.extra_body_defaults, "extra_body_defaults")
    if tier.strip_reasoning_history and tier.dialect != "openai":
        yield "strip_reasoning_history", 'needs dialect = "openai"'


def _check_reserved_fields(body: Mapping[str, Any], table: str) -> KeyIssues:
    for key, owner in (("model", "the tier's model key"), ("stream", "the caller")):
        if key in body:
            yield f"{table}.{key}", f"cannot be set here: {owner} sets it"


def _check_params(tier: TierConfig) -> KeyIssues:
    """Check `params`. It allows arbitrary keys, so only those similar to a known key are errors."""
    yield from _find_misspelled_keys(tier.params, tuple(KNOWN_PARAMS), "params")
    for name, known_keys in KNOWN_PARAMS.items():
        table = tier.params.get(name, {})
        if not isinstance(table, dict):
            yield f"params.{name}", "must be a table"
            return
        yield from _find_misspelled_keys(table, known_keys, f"params.{name}")
    capacity = tier.params.get("capacity", {})
    is_enabled = capacity.get("media_admission_enabled", False)
    if not isinstance(is_enabled, bool):
        yield "params.capacity.media_admission_enabled", "must be true or false"
    for key in MEDIA_LIMIT_KEYS if is_enabled else ():
        if type(capacity.get(key)) is not int or capacity[key] < 0:
            yield f"params.capacity.{key}", "must be 0 or more with media_admission_enabled = true"


def _find_misspelled_keys(
    table: Mapping[str, Any], known_keys: tuple[str, ...], name: str
) -> KeyIssues:
    for key in table:
        if key not in known_keys and get_close_matches(key.lower(), known_keys, cutoff=0.8):
            yield f"{name}.{key}", f"unknown key; {format_suggestion(key, known_keys)}"


def _find_alias_issues(router: RouterConfig) -> Iterator[ConfigIssue]:
    tier_ids = {tier.id for tier in router.tiers}
    for alias, tier_id in router.model_routes.items():
        if not (alias and alias.isprintable()):
            message = "an alias must not be empty or contain control characters"
            yield ConfigIssue("router.model_routes", message)
        elif tier_id not in tier_ids:
            message = f"unknown tier; {format_suggestion(tier_id, tier_ids)}"
            yield ConfigIssue(f"router.model_routes.{alias}", message)
    for alias, options in router.alias_options.items():
        table = f"router.alias_options.{alias}"
        if alias not in router.model_routes:
            yield make_unknown_alias_issue(table, alias, router.model_routes)
        defaults_table = f"{table}.extra_body_defaults"
        for key, message in _check_reserved_fields(options.extra_body_defaults, defaults_table):
            yield ConfigIssue(key, message)


def _find_audio_route_issues(router: RouterConfig) -> Iterator[ConfigIssue]:
    for purpose in ("stt", "tts"):
        defaults = [route.default for route in router.audio_routes if route.purpose == purpose]
        if len(defaults) > 1 and sum(defaults) != 1:
            message = f"exactly one of the {purpose} routes must have default = true"
            yield ConfigIssue("router.audio_routes", message)
