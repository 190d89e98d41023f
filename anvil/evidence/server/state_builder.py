"""Construction of a `ServingState` snapshot from a running gateway."""

from attrs import evolve
from twisted.internet.defer import Deferred, gatherResults

from anvil.config.sections.quality import WORK_CLASSES, Verdict, WorkClass
from anvil.config.sections.root import Config
from anvil.evidence.serving_state import (
    AliasServingState,
    ServingState,
    TierServingState,
    VerdictState,
)
from anvil.gateway.policy import can_truncate_prompt
from anvil.gateway.tiers.live_tier import LiveTier
from anvil.gateway.tiers.member_semaphore import UNLIMITED
from anvil.gateway.tiers.routing import RoutingTable
from anvil.quality.presets import PresetRegistry
from anvil.quality.profile import QualityProfile, compute_options_digest
from anvil.quality.rungs import list_policy_exclusions


async def probe_local_tiers(routing: RoutingTable) -> None:
    """Probe every local member, so that evidence is not attributed to a model that was replaced."""
    local_tiers = (
        routing.tiers[tier_config.id]
        for tier_config in routing.config.router.tiers
        if tier_config.privacy == "local"
    )
    probes = [member.monitor.run_fresh_probe() for tier in local_tiers for member in tier.members]
    await gatherResults(map(Deferred.fromCoroutine, probes), consumeErrors=True)


def build_serving_state(routing: RoutingTable, profile: QualityProfile) -> ServingState:
    config, quality = routing.config, routing.config.quality
    tiers = {tier.id: _build_tier_state(routing.tiers[tier.id]) for tier in config.router.tiers}
    overrides = quality.verdicts if quality else {}
    # The operator may remove a verdict override, so a promotion is evaluated without overrides.
    config_without_overrides = (
        evolve(config, quality=evolve(quality, verdicts={})) if quality else config
    )
    aliases = {}
    for name, tier_id in config.router.model_routes.items():
        verdicts = {}
        for work_class in WORK_CLASSES:
            effective = profile.get_effective_verdict(
                config_without_overrides, name, work_class, tiers[tier_id].fingerprint
            )
            operator_verdict = overrides.get(name, {}).get(work_class)
            verdicts[work_class] = VerdictState(
                effective.verdict, effective.source, operator_verdict, effective.measurement
            )
        aliases[name] = AliasServingState(
            name, tiers[tier_id], compute_options_digest(config, name), verdicts
        )
    if quality is None:
        return ServingState(tiers, aliases)
    presets_by_name = quality.resolve_presets()
    presets = {work_class: presets_by_name[work_class] for work_class in WORK_CLASSES}
    return ServingState(
        tiers, aliases, quality.ladder, _list_eligible_aliases(config, aliases), presets
    )


def _build_tier_state(tier: LiveTier) -> TierServingState:
    config, served_model = tier.config, tier.served_model
    is_available = any(
        tier.is_usable(member) and (tier.is_cloud or member.monitor.health.is_ready)
        for member in tier.members
    )
    input_price, output_price = config.cost_input_per_mtok, config.cost_output_per_mtok
    max_concurrency = tier.admission_queue.max_concurrency
    unavailable_error = None if is_available else tier.make_member_down_error(tier.members[0])
    return TierServingState(
        id=tier.id,
        fingerprint=served_model.fingerprint,
        unavailable_reason=None if unavailable_error is None else unavailable_error.message,
        is_drained=is_available and tier.get_outage_error() is not None,
        model=served_model.model,
        context=served_model.context_limit,
        truncates_prompt=can_truncate_prompt(served_model),
        tools=config.tool_support,
        images="image" in (served_model.modalities or ()),
        members=tuple(member.id for member in config.replicas),
        slot_count=served_model.slot_count and served_model.slot_count * len(tier.members),
        max_concurrency=None if max_concurrency == UNLIMITED else max_concurrency,
        cloud=tier.is_cloud,
        direct=config.direct,
        prices=None if input_price is None or output_price is None else (input_price, output_price),
    )


def _list_eligible_aliases(
    config: Config, aliases: dict[str, AliasServingState]
) -> dict[WorkClass, tuple[str, ...]]:
    """Apply the router's policy filter with no verdict denied, since an eval may lift a denial."""
    assert config.quality is not None
    allow_all: dict[WorkClass, Verdict] = dict.fromkeys(WORK_CLASSES, "allow")
    quality = evolve(config.quality, verdicts=dict.fromkeys(aliases, allow_all))
    presets = PresetRegistry(evolve(config, quality=quality), QualityProfile())
    ladders = (presets.ladders[work_class] for work_class in WORK_CLASSES)
    return {
        ladder.work_class: tuple(
            name
            for name in ladder.aliases
            if not list_policy_exclusions(presets, ladder, name, aliases[name].tier.context)
        )
        for ladder in ladders
    }
