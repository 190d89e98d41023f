"""Step 4: `ServedModel`, resolved from a tier's config and its engines' metadata.

Metadata can lower a limit or disable a feature, but never the reverse.
"""

import json
from collections.abc import Sequence
from hashlib import sha256

from attrs import evolve, frozen

from anvil.config.capabilities import (
    EngineCapabilities,
    get_engine_profile,
    identify_engine,
    select_fingerprint_overrides,
)
from anvil.config.sections.router import TierConfig
from anvil.engines.metadata import EngineMetadata

# The settings that can change a reply. Addresses, prices and capacity cannot.
FINGERPRINT_FIELDS = (
    *("dialect", "model", "context_limit", "max_output_tokens", "tool_support", "modalities"),
    *("extra_body", "extra_body_defaults", "strip_reasoning_history", "engine", "quantization"),
    "replica_identity",
)


@frozen(kw_only=True)
class ServedModel:
    """The model that a tier serves, with its effective limits. An unknown value is None."""

    model: str | None
    context_limit: int | None
    modalities: frozenset[str] | None
    engine: str | None
    engine_version: str | None
    quantization: str | None
    slot_count: int | None
    capabilities: EngineCapabilities
    is_forwarded: bool = False
    fingerprint: str
    is_declared: bool  # No metadata was observed, so the fingerprint depends only on the config.


def resolve_served_model(tier: TierConfig, reports: Sequence[EngineMetadata]) -> ServedModel:
    """Combine `tier` with `reports`, which has one entry for each member with known metadata."""
    first_report = reports[0] if reports else EngineMetadata(model="")
    context_limits = [tier.context_limit, *(report.context_limit for report in reports)]
    modality_sets = [report.modalities for report in reports if report.modalities is not None]
    if tier.modalities is not None:
        modality_sets.append(frozenset({"text", *tier.modalities}))
    engine = identify_engine(first_report.engine, tier.engine)
    return ServedModel(
        model=tier.model or first_report.model or None,
        context_limit=min(filter(None, context_limits), default=None),
        modalities=frozenset.intersection(*modality_sets) if modality_sets else None,
        engine=engine,
        engine_version=first_report.engine_version,
        quantization=first_report.quantization or tier.quantization,
        slot_count=first_report.slot_count,
        capabilities=_resolve_capabilities(engine, first_report, tier),
        is_forwarded=any(report.is_forwarded for report in reports),
        fingerprint=compute_fingerprint(tier, reports),
        is_declared=not reports,
    )


def _resolve_capabilities(
    engine: str | None, report: EngineMetadata, tier: TierConfig
) -> EngineCapabilities:
    """Return the capabilities of `engine`, refined by its `report`, then overridden by `tier`."""
    capabilities = get_engine_profile(engine).capabilities
    if report.capabilities is not None:
        capabilities = evolve(capabilities, accepts_effort="thinking" in report.capabilities)
    return evolve(capabilities, **tier.capabilities)


def compute_fingerprint(tier: TierConfig, reports: Sequence[EngineMetadata]) -> str:
    settings = {name: getattr(tier, name) for name in FINGERPRINT_FIELDS}
    # Without overrides the key is absent, so that stored evidence for such a tier stays valid.
    if overrides := select_fingerprint_overrides(tier.capabilities):
        settings["capabilities"] = overrides
    identities = sorted({repr(report.identity) for report in reports})
    digest_input = [settings, tier.params.get("fingerprint"), identities]
    digest = sha256(json.dumps(digest_input, sort_keys=True, default=str).encode())
    return f"sha256:{digest.hexdigest()}"
