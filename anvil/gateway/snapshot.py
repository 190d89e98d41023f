"""A snapshot of all tiers, without URLs or secrets. The read endpoints are views of it."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from anvil.gateway.pipeline import Gateway
from anvil.gateway.tiers.live_tier import LiveMember, LiveTier
from anvil.gateway.tiers.member_semaphore import UNLIMITED
from anvil.gateway.tiers.routing import RoutingTable
from anvil.limits.store import LimitStore


class MemberSnapshot(Struct, kw_only=True):
    id: str
    state: str  # up, down or drained.
    ready: bool  # The result of the last probe, regardless of drains.
    reason: str
    message: str
    drain_reason: str | None
    checked_at: float | None
    latency_ms: float | None
    observed_model: str | None
    observed_context_limit: int | None
    active_requests: int  # On this gateway.
    active_elsewhere: int
    max_concurrency: int | None


class BudgetState(Struct):
    spent_usd: float
    max_usd_per_day: float


class TierSnapshot(Struct, kw_only=True):
    id: str
    role: str  # llm, embeddings, rerank, stt or tts.
    aliases: list[str]
    privacy: str
    state: str  # up, degraded (some members are not up), down or drained.
    ready: bool
    reason: str
    message: str
    drain_reason: str | None
    model: str | None
    engine: str | None
    engine_version: str | None
    quantization: str | None
    context_limit: int | None
    modalities: list[str] | None
    fingerprint: str
    fingerprint_source: str  # observed or declared.
    active_requests: int
    active_elsewhere: int
    queued_requests: int
    max_concurrency: int | None
    replicated: bool
    members: list[MemberSnapshot]
    budget: BudgetState | None


class GatewaySnapshot(Struct):
    routing: RoutingTable
    tiers: list[TierSnapshot]


async def create_snapshot(gateway: Gateway) -> GatewaySnapshot:
    """Return the state of all tiers. This calls no engine, but may wait for a running probe."""
    routing = gateway.routing
    await routing.refresh_tiers(gateway.watchdog.clock.seconds())
    router = routing.config.router
    roles: dict[str, str] = {route.id: route.purpose for route in router.audio_routes}
    for purpose_model in router.purpose_models:
        is_embedding = purpose_model.kind == "embedding"
        roles[purpose_model.id] = "embeddings" if is_embedding else purpose_model.kind
    aliases_by_tier = defaultdict(list)
    for routes in routing.routes.values():
        for name, route in routes.items():
            aliases_by_tier[route.tier.id].append(name)
    tiers = [
        _build_tier_snapshot(
            tier, roles.get(tier.id, "llm"), aliases_by_tier[tier.id], gateway.limit_store
        )
        for tier in routing.tiers.values()
    ]
    return GatewaySnapshot(routing, tiers)


def count_local_load(tiers: Iterable[LiveTier]) -> dict[str, int]:
    """Return this gateway's active request counts by `get_load_key`, for other gateways."""
    counts = {}
    for tier in tiers:
        counts[get_load_key(tier.id, None)] = count_active_requests(tier, None)
        counts |= {
            get_load_key(tier.id, member.id): member.semaphore.active_count
            for member in tier.members
        }
    return counts


def get_load_key(tier_id: str, member_id: str | None) -> str:
    return f"{tier_id}\t{member_id or ''}"


def count_active_requests(tier: LiveTier, member_id: str | None) -> int:
    if member_id is None and tier.admission_queue.name == tier.id:
        # This count includes requests on members that a reload has removed.
        return tier.admission_queue.active_count
    return sum(
        member.semaphore.active_count for member in tier.members if member_id in (None, member.id)
    )


def _build_tier_snapshot(
    tier: LiveTier, role: str, aliases: list[str], limit_store: LimitStore
) -> TierSnapshot:
    served_model, daily_budget_usd = tier.served_model, tier.config.max_usd_per_day
    members = [_build_member_snapshot(tier, member, limit_store) for member in tier.members]
    drain_reason = limit_store.drains.get((tier.id, None))
    if tier.config.replicas:
        reason, message = _get_replicas_reason(members)
    else:
        reason, message = members[0].reason, members[0].message
    member_slot_count = sum(member.semaphore.limit for member in tier.members)
    max_concurrency = min(tier.admission_queue.max_concurrency, member_slot_count)
    budget = None
    if daily_budget_usd is not None:
        budget = BudgetState(limit_store.get_spent_usd(tier.id), daily_budget_usd)
    return TierSnapshot(
        id=tier.id,
        role=role,
        aliases=aliases,
        privacy=tier.config.privacy,
        state="drained" if drain_reason else _aggregate_state({member.state for member in members}),
        ready=any(member.ready for member in members),
        reason=reason,
        message=message,
        drain_reason=drain_reason,
        model=served_model.model,
        engine=served_model.engine,
        engine_version=served_model.engine_version,
        quantization=served_model.quantization,
        context_limit=served_model.context_limit,
        modalities=None if served_model.modalities is None else sorted(served_model.modalities),
        fingerprint=served_model.fingerprint,
        fingerprint_source="declared" if served_model.is_declared else "observed",
        active_requests=count_active_requests(tier, None),
        active_elsewhere=limit_store.get_remote_load(get_load_key(tier.id, None)),
        queued_requests=tier.admission_queue.queued_count,
        max_concurrency=_to_optional_limit(max_concurrency),
        replicated=bool(tier.config.replicas),
        members=members,
        budget=budget,
    )


def _build_member_snapshot(
    tier: LiveTier, member: LiveMember, limit_store: LimitStore
) -> MemberSnapshot:
    health, engine_metadata = member.monitor.health, member.monitor.engine_metadata
    is_ready, reason, message = health.is_ready, health.reason, health.message
    if is_ready and not tier.is_usable(member):
        error = tier.make_member_down_error(member)
        is_ready, reason, message = False, error.code, error.message
    drain_reason = limit_store.drains.get((tier.id, member.id))
    return MemberSnapshot(
        id=member.id,
        state="drained" if drain_reason else "up" if is_ready else "down",
        ready=is_ready,
        reason=reason,
        message=message,
        drain_reason=drain_reason,
        checked_at=health.checked_at,
        latency_ms=health.latency_ms,
        observed_model=engine_metadata.model if engine_metadata else None,
        observed_context_limit=engine_metadata.context_limit if engine_metadata else None,
        active_requests=member.semaphore.active_count,
        active_elsewhere=limit_store.get_remote_load(get_load_key(tier.id, member.id)),
        max_concurrency=_to_optional_limit(member.semaphore.limit),
    )


def _aggregate_state(member_states: set[str]) -> str:
    if len(member_states) == 1:
        return member_states.pop()
    return "degraded" if "up" in member_states else "down"


def _get_replicas_reason(replicas: list[MemberSnapshot]) -> tuple[str, str]:
    failures = [f"{member.id}: {member.message}" for member in replicas if not member.ready]
    if not failures:
        return "replicas_ready", ""
    reason = "replicas_partial" if len(failures) < len(replicas) else "replicas_unavailable"
    return reason, "; ".join(failures)


def _to_optional_limit(slot_count: int) -> int | None:
    return slot_count if slot_count < UNLIMITED else None
