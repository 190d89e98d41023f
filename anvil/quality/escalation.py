"""The attempt, verify and escalate loop of a preset request. An attempt is a gateway request."""

from functools import partial

from attrs import frozen

from anvil.errors.api import CONTEXT_OVERFLOW_CODE, ApiError, ErrorSource
from anvil.gateway.client_sink import ClientResponseSink
from anvil.gateway.pipeline import Gateway
from anvil.gateway.request_context import RequestContext, ResponseSink
from anvil.gateway.tiers.admission_queue import QUEUE_FULL_CODE, QUEUE_TIMEOUT_CODE
from anvil.gateway.tiers.routing import Route
from anvil.quality.exhaustion import make_exhaustion_error
from anvil.quality.presets import Ladder, PresetRegistry
from anvil.quality.rungs import (
    CIRCUIT_OPEN_REASON,
    ExclusionCause,
    Rung,
    RungExclusion,
    make_exclusion,
    should_run_full_verifier,
    should_verify_reply,
)
from anvil.quality.sinks import BufferingSink
from anvil.quality.state import RouterState
from anvil.quality.verification.errors import VerificationError
from anvil.quality.verification.verifier import FullVerifier, MinimalVerifier
from anvil.telemetry.records import AttemptRecord
from anvil.wire.headers import encode_header

SHORT_QUEUE_TIMEOUT_S = 5
VERIFICATION_FAILED = "verification_failed"
_BUSY_CODES = {
    QUEUE_FULL_CODE,
    QUEUE_TIMEOUT_CODE,
    "upstream_rate_limited",
    "kv_cache_full",
    "engine_unavailable",
    "recipe_queue_full",
    "recipe_wait_timeout",
}
# Any other status 400 is a caller error that every rung would return.
_RUNG_SPECIFIC_CODES = {
    CONTEXT_OVERFLOW_CODE,
    "tools_unsupported",
    "modality_unsupported",
    "media_limit_exceeded",
}


@frozen
class RoutingPlan:
    presets: PresetRegistry
    ladder: Ladder
    rungs: list[Rung]  # Every rung, including excluded ones, in ladder order.
    ranked_rungs: list[Rung]  # The eligible rungs, in the order of attempts.

    def get_exclusions(self) -> dict[str, RungExclusion]:
        return {rung.route.alias: rung.exclusion for rung in self.rungs if rung.exclusion}


class Escalation:
    """Tries the ranked rungs of a `RoutingPlan` for one request, until one serves it."""

    def __init__(
        self,
        gateway: Gateway,
        state: RouterState,
        plan: RoutingPlan,
        context: RequestContext,
        client_sink: ClientResponseSink,
    ) -> None:
        self._gateway = gateway
        self._state = state
        self._plan = plan
        self._context = context
        self._client_sink = client_sink
        self._clock = gateway.watchdog.clock
        self._remaining_routes = [rung.route for rung in plan.ranked_rungs]
        self._exclusions = plan.get_exclusions()
        self._busy_aliases: set[str] = set()  # Local rungs that failed only for lack of capacity.

    async def run_attempts(self) -> None:
        """Return when a rung has served the request. Raise `ApiError` if none does.

        Cancellation aborts the current attempt and starts no other.
        """
        while self._remaining_routes:
            route = self._remaining_routes.pop(0)
            if (exclusion := await self._try_route(route)) is None:
                has_escalated = len(self._context.record.attempts) > 1 and not route.tier.is_cloud
                self._state.record_served_alias(
                    self._context, route.alias, has_escalated=has_escalated
                )
                return
            self._exclusions[route.alias] = exclusion
        raise make_exhaustion_error(self._plan.ladder, self._exclusions)

    async def _try_route(self, route: Route) -> RungExclusion | None:
        """Run an attempt on `route`. Return None if it served, or else the reason to escalate."""
        if route.tier.is_cloud and self._busy_aliases:
            return RungExclusion(
                ExclusionCause.POLICY, "it is a cloud tier, and a local rung is only busy"
            )
        if not self._state.circuit_breakers[route.tier.id].try_admit_request(self._clock.seconds()):
            return RungExclusion(ExclusionCause.OUTAGE, CIRCUIT_OPEN_REASON)
        headers = encode_header("X-Anvil-Attempts", len(self._context.record.attempts) + 1)
        is_buffered = should_verify_reply(self._plan.ladder.settings, is_cloud=route.tier.is_cloud)
        self._client_sink.begin_attempt(headers)
        sink: ResponseSink = (
            BufferingSink(partial(self._create_verifier, route))
            if is_buffered
            else self._client_sink
        )
        uses_short_timeout = self._can_skip_busy_route(route)
        self._busy_aliases.discard(route.alias)
        queue_timeout_s = SHORT_QUEUE_TIMEOUT_S if uses_short_timeout else None
        try:
            await self._run_attempt(route, sink, queue_timeout_s)
        except VerificationError as error:
            reason = f"its reply failed the {error.check} check: {error.reason}"
            return RungExclusion(ExclusionCause.OUTAGE, reason)
        except ApiError as error:
            if self._client_sink.is_committed:
                raise
            if uses_short_timeout and error.code == QUEUE_TIMEOUT_CODE:
                self._requeue_route(route)
            return self._handle_attempt_error(error, route, sink)
        return None

    def _handle_attempt_error(
        self, error: ApiError, route: Route, sink: ResponseSink
    ) -> RungExclusion:
        # The exclusion references `error`, whose frames would retain `self` and the request body.
        error.__traceback__ = error.__context__ = None
        if error.code in _BUSY_CODES and not route.tier.is_cloud:
            self._busy_aliases.add(route.alias)
        if error.code in _RUNG_SPECIFIC_CODES:
            return make_exclusion(error)
        if error.code == "upstream_error" or sink.completion_info is not None:
            # The engine's message is omitted, because it may quote the unverified reply.
            return RungExclusion(ExclusionCause.OUTAGE, f"its engine failed ({error.code})")
        if error.status == 400:
            raise error
        return make_exclusion(error)

    async def _run_attempt(
        self, route: Route, sink: ResponseSink, queue_timeout_s: float | None
    ) -> None:
        """Run one attempt, and update the attempt record, circuit breaker and pass rates."""
        breaker = self._state.circuit_breakers[route.tier.id]
        try:
            await self._gateway.run_attempt(
                self._context, route, sink, queue_timeout_s=queue_timeout_s
            )
            if isinstance(sink, BufferingSink):
                await sink.send_buffered_reply(self._client_sink, self._clock)
        except VerificationError as error:
            self._last_attempt.outcome, self._last_attempt.error_source = VERIFICATION_FAILED, None
            self._last_attempt.failed_check = error.check
            breaker.record_success()
            self._record_verification()
            raise
        except ApiError as error:
            # No `member_id` means that nothing was sent: the tier was not ready, and did not fail.
            if error.error_source is ErrorSource.ENGINE and self._last_attempt.member_id:
                breaker.record_failure(self._clock.seconds())
            raise
        breaker.record_success()
        if isinstance(sink, BufferingSink):
            self._record_verification()

    @property
    def _last_attempt(self) -> AttemptRecord:
        return self._context.record.attempts[-1]

    def _record_verification(self) -> None:
        last_attempt, work_class = self._last_attempt, self._plan.ladder.work_class
        self._state.record_verification(
            last_attempt.alias, last_attempt.fingerprint, work_class, last_attempt.failed_check
        )

    def _create_verifier(self, route: Route) -> MinimalVerifier:
        """Return the verifier that the rung's verdict requires.

        This is called when the engine responds, because its model may have changed while the
        request was queued.
        """
        plan, inbound, last_attempt = self._plan, self._context.inbound, self._last_attempt
        effective_verdict = plan.presets.get_effective_verdict(
            route.alias, plan.ladder.work_class, last_attempt.fingerprint
        )
        last_attempt.verdict = effective_verdict.verdict
        if should_run_full_verifier(effective_verdict.verdict):
            return FullVerifier(inbound.get_constraints(), inbound.output_limit)
        return MinimalVerifier(inbound.output_limit)

    def _can_skip_busy_route(self, route: Route) -> bool:
        return route.alias not in self._busy_aliases and any(
            not later_route.tier.is_cloud and later_route.tier.has_free_slot()
            for later_route in self._remaining_routes
        )

    def _requeue_route(self, route: Route) -> None:
        """Retry `route` after the other local rungs, with the full queue timeout."""
        local_routes = [other for other in self._remaining_routes if not other.tier.is_cloud]
        cloud_routes = [other for other in self._remaining_routes if other.tier.is_cloud]
        self._remaining_routes = [*local_routes, route, *cloud_routes]
