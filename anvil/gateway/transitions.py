"""Drain a tier or a member, wait until it is idle, and readmit it."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from twisted.internet.defer import Deferred, gatherResults
from twisted.internet.task import deferLater

from anvil.clocks import Reactor
from anvil.config.value_types import format_suggestion
from anvil.engines.metadata import ProbeError
from anvil.engines.probe import EngineProbe
from anvil.errors.api import ApiError, make_bad_request_error
from anvil.gateway import snapshot
from anvil.gateway.pipeline import Gateway
from anvil.gateway.snapshot import MemberSnapshot, TierSnapshot
from anvil.gateway.tiers.health_monitor import HealthStatus
from anvil.gateway.tiers.live_tier import LiveMember, LiveTier, build_version_header

POLL_INTERVAL_S = 0.05
INVALID_TRANSITION_CODE = "invalid_transition"
type Json = dict[str, Any]


class TransitionRequest(Struct, forbid_unknown_fields=True):
    action: Literal["status", "quiesce", "drain", "readmit"]
    tier_id: str | None = None  # TIER, or TIER/MEMBER.
    member_id: str | None = None
    reason: Annotated[str, Meta(pattern=r"\A[^\x00-\x1f\x7f-\x9f]{1,128}\Z")] = "operator"
    timeout: Annotated[float, Meta(gt=0, le=86400)] | None = None
    confirm: bool = False
    dry_run: bool = True


class TransitionService:
    def __init__(self, gateway: Gateway, reactor: Reactor) -> None:
        self._gateway = gateway
        self._limit_store = gateway.limit_store
        self._reactor = reactor

    async def execute_transition(self, transition: TransitionRequest) -> Json:
        """Apply `transition` and return the response body.

        Raise `ApiError` if the target or the action is invalid, or if the drain cannot be saved.
        """
        if transition.action == "status" and transition.tier_id is transition.member_id is None:
            return {"tiers": await self._get_status_rows()}
        tier, member_id = self._resolve_target(transition)
        target = {"action": transition.action, "tier_id": tier.id, "member_id": member_id}
        if transition.action == "status":
            return {"tiers": await self._get_status_rows(tier)}
        if transition.action == "drain":
            result = await self._wait_until_idle(tier, member_id, transition.timeout)
        elif transition.dry_run or not transition.confirm:
            return {"applied": False, **target}
        elif transition.action == "quiesce":
            await self._set_drain(tier, member_id, transition.reason)
            result = await self._get_status_row(tier)
        else:
            result = await self._readmit_target(tier, member_id)
        return {"applied": True, **target, "result": result}

    def _resolve_target(self, transition: TransitionRequest) -> tuple[LiveTier, str | None]:
        routing = self._gateway.routing
        name = "/".join(
            part for part in (transition.tier_id or "", transition.member_id) if part is not None
        )
        try:
            tier, member_id = find_target(routing.tiers.values(), name)
        except ApiError as error:
            route = routing.aliases.get(name)
            message = (
                f"{name} is an alias; its tier is {route.tier.id}." if route else error.message
            )
            raise _make_transition_error(message) from None
        return tier, member_id if tier.config.replicas else None

    async def _set_drain(self, tier: LiveTier, member_id: str | None, reason: str | None) -> None:
        try:
            await self._limit_store.set_drain((tier.id, member_id), reason)
        except ApiError as error:
            message = f"The change was applied on this gateway. {error.message}"
            raise error.copy_with_message(message) from None

    async def _wait_until_idle(
        self, tier: LiveTier, member_id: str | None, timeout: float | None
    ) -> Json:
        """Wait up to `timeout` seconds for the target to have no active request on any gateway."""
        limit_store, now = self._limit_store, self._reactor.seconds
        if timeout is None:
            raise _make_transition_error("The drain action waits, so it needs a timeout.")
        deadline = now() + timeout
        await deferLater(self._reactor, limit_store.propagation_delay_s)
        while True:
            if not {(tier.id, None), (tier.id, member_id)} & limit_store.drains.keys():
                name = tier.id if member_id is None else f"{tier.id}/{member_id}"
                raise _make_transition_error(
                    f"{name} is accepting requests. Quiesce it before waiting for it to be idle."
                )
            remote_load = limit_store.get_remote_load(snapshot.get_load_key(tier.id, member_id))
            is_idle = limit_store.is_reachable and not (
                remote_load or snapshot.count_active_requests(tier, member_id)
            )
            if is_idle or now() >= deadline:
                return {
                    "drained": is_idle,
                    "timed_out": not is_idle,
                    "snapshot": await self._get_status_row(tier),
                }
            await deferLater(self._reactor, POLL_INTERVAL_S)

    async def _readmit_target(self, tier: LiveTier, member_id: str | None) -> Json:
        """Probe the target, and remove its drain if the probe passes.

        For a tier, one ready member is enough: the other members stay unavailable until their
        probes pass.
        """
        members = [member for member in tier.members if member_id in (None, member.id)]
        probes = [
            Deferred.fromCoroutine(_probe_for_readmission(tier, member)) for member in members
        ]
        results = await gatherResults(probes, consumeErrors=True)
        health = max(results, key=lambda health: health.is_ready)
        if health.is_ready:
            await self._set_drain(tier, member_id, None)
        return {
            "readmitted": health.is_ready,
            "reason": "readiness_passed" if health.is_ready else health.reason,
            "message": health.message,
            "status": {"tiers": await self._get_status_rows(tier)},
        }

    async def _get_status_row(self, tier: LiveTier) -> Json:
        rows = await self._get_status_rows(tier)
        return rows[0] if rows else {}  # A concurrent reload may have removed the tier.

    async def _get_status_rows(self, selected_tier: LiveTier | None = None) -> list[Json]:
        state = await snapshot.create_snapshot(self._gateway)
        return [
            _build_tier_row(tier)
            for tier in state.tiers
            if selected_tier is None or tier.id == selected_tier.id
        ]


def find_target(tiers: Iterable[LiveTier], target: str) -> tuple[LiveTier, str | None]:
    """Return the tier and the member id (or None) for `target`, which is TIER or TIER/MEMBER.

    Raise a 404 `ApiError` if `tiers` has no such target.
    """
    targets: dict[str, tuple[LiveTier, str | None]] = {}
    for tier in tiers:
        targets |= {f"{tier.id}/{member.id}": (tier, member.id) for member in tier.members}
        targets[tier.id] = (tier, None)
    if target not in targets:
        suggestion = format_suggestion(target[:100], targets)
        message = f"There is no tier or member {target[:100]!r}; {suggestion}"
        raise ApiError(404, "tier_not_found", message)
    return targets[target]


def describe_admission(target: TierSnapshot | MemberSnapshot) -> Json:
    """Return the drain state of `target`, and its active requests summed over all gateways."""
    active_count = target.active_requests + target.active_elsewhere
    row: Json = {
        "state": "quiesced" if target.drain_reason else "admitting",
        "reason": target.drain_reason or "admitting",
        "active_requests": active_count,
        "max_concurrency": target.max_concurrency,
    }
    if isinstance(target, TierSnapshot) and target.replicated:
        row["member_active_requests"] = {
            member.id: member.active_requests + member.active_elsewhere for member in target.members
        }
    return row


async def _probe_for_readmission(tier: LiveTier, member: LiveMember) -> HealthStatus:
    """Run a fresh probe. If `tier` configures no health check, require a 2xx from /v1/models."""
    health = await member.monitor.run_fresh_probe()
    if not health.is_unchecked:
        return health
    headers = tier.headers | build_version_header(tier.config)
    probe = EngineProbe(tier.fetcher, tier.router, tier.config, member.config.root_url, headers)
    try:
        await probe.fetch_metadata(should_match_model=False)
    except ProbeError as error:
        if error.failure.is_engine_unavailable:
            return HealthStatus(
                False, error.reason, f"{error} (set health_path to probe another path)"
            )
    return health


def _build_tier_row(tier: TierSnapshot) -> Json:
    row = {"tier_id": tier.id, **_build_admission_fields(tier)}
    if tier.replicated:
        row["members"] = [
            {"member_id": member.id, **_build_admission_fields(member)} for member in tier.members
        ]
    return row


def _build_admission_fields(target: TierSnapshot | MemberSnapshot) -> Json:
    return {**describe_admission(target), "ready": target.ready, "readiness_reason": target.reason}


def _make_transition_error(message: str) -> ApiError:
    return make_bad_request_error(message, INVALID_TRANSITION_CODE)
