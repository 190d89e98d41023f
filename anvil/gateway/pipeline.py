"""`Gateway`, which takes a request through the seven steps of the pipeline.

The gateway never chooses a model: an alias has one tier, and a request reaches one engine, once.
"""

from twisted.internet.defer import CancelledError

from anvil.clocks import Reactor, WallClock
from anvil.config.sections.root import Config
from anvil.dialects.interfaces import OutboundRequest, TokenEstimate
from anvil.errors.api import ApiError
from anvil.gateway import cost, ollama, policy
from anvil.gateway.exchange import EngineExchange
from anvil.gateway.request_context import RequestContext, ResponseSink
from anvil.gateway.reservation import SlotReservation
from anvil.gateway.tiers.registry import TierRegistry
from anvil.gateway.tiers.routing import Route, RoutingTable
from anvil.gateway.tokenizer import count_prompt_tokens
from anvil.limits.store import LimitStore
from anvil.telemetry.records import AttemptRecord
from anvil.wire.watchdog import Watchdog

CLIENT_DISCONNECTED_CODE = "client_disconnected"


class Gateway:
    def __init__(
        self,
        config: Config,
        limit_store: LimitStore,
        reactor: Reactor,
        wall_clock: WallClock,
        watchdog: Watchdog,
    ) -> None:
        self.limit_store = limit_store
        self.watchdog = watchdog
        self.tier_registry = TierRegistry(config, limit_store, reactor, wall_clock, watchdog)
        self._now = reactor.seconds

    @property
    def routing(self) -> RoutingTable:
        return self.tier_registry.routing

    async def route_request(self, context: RequestContext, sink: ResponseSink) -> None:
        """Relay the request to its alias's tier, writing the response to `sink`.

        Raise `ApiError` if any step fails. Cancellation closes the engine connection.
        """
        # 1. Authenticate: the site identified the caller before it buffered any of the body.
        caller, inbound = context.caller, context.inbound
        # 2. Require an exact name, and 3. resolve it to its one tier. No later step changes it.
        route = context.routing.resolve_route(inbound.surface, inbound.model, caller)
        context.record.route = route.alias
        await self.run_attempt(context, route, sink)

    async def run_attempt(
        self,
        context: RequestContext,
        route: Route,
        sink: ResponseSink,
        *,
        queue_timeout_s: float | None = None,
        member_id: str | None = None,
    ) -> None:
        """Run steps 4 to 7 on `route`. The quality router and the operator also start here.

        `queue_timeout_s` can only shorten the wait for a slot. `member_id`, for the operator,
        restricts the request to that member.
        """
        tier = route.tier
        record = AttemptRecord(route.alias, tier.id)
        context.record.attempts.append(record)
        reservation = SlotReservation(context, tier, self.limit_store, member_id)
        try:
            # 4. Resolve the served configuration, from a probe no older than the probe interval.
            if tier.fresh_until <= (now := self._now()):
                await tier.refresh_health(now)
            # 5. Fail closed: this raises if no member is ready.
            reservation.get_ready_members()
            if tier.served_model.capabilities.loads_on_demand:
                load_timeout_s = context.routing.config.server.startup_timeout_s
                await ollama.discover_context_limit(context.inbound, tier, load_timeout_s)
            # 6. Enforce the rules, and reserve one member.
            served_model = tier.served_model
            outbound = await self._prepare_outbound(context, route, sink, record)
            await reservation.acquire_slot(record, self._now, queue_timeout_s)
            if tier.served_model is not served_model:  # The model was replaced during the wait.
                outbound = await self._prepare_outbound(context, route, sink, record)
            # 7. Relay, once.
            exchange = EngineExchange(context, tier, reservation.member, outbound, sink, record)
            if tier.config.max_usd_per_day is None:
                await self._run_exchange(exchange)
            else:
                await self._run_exchange_within_budget(exchange, context, route, sink, record)
        except ApiError as error:
            record.outcome, record.error_source = error.code, error.error_source.value
            raise
        except CancelledError:
            record.outcome = CLIENT_DISCONNECTED_CODE
            raise
        finally:
            reservation.release_slot()

    async def _prepare_outbound(
        self, context: RequestContext, route: Route, sink: ResponseSink, record: AttemptRecord
    ) -> OutboundRequest:
        """Check the request against the served model, and build the request to the engine."""
        inbound, tier, served_model = context.inbound, route.tier.config, route.tier.served_model
        record.fingerprint = served_model.fingerprint
        if inbound.surface == "chat":
            policy.check_features(inbound.requirements, tier, served_model, route.alias)
        elif inbound.surface in ("stt", "tts"):
            policy.check_audio_limits(
                inbound, context.record.request_bytes, context.routing.config.router
            )
        output_limit = policy.get_output_limit(inbound, tier)
        estimate = policy.estimate_prompt_tokens(inbound, tier, served_model, output_limit)
        if estimate is not None and served_model.context_limit is not None:
            is_near_limit = policy.should_count_exactly(
                estimate, served_model.context_limit, output_limit
            )
            if is_near_limit and (exact_count := await count_prompt_tokens(inbound, route)):
                estimate = TokenEstimate(exact_count, exact_count, exact_count)
            output_limit = policy.fit_output_limit(estimate, served_model, output_limit)
        record.output_limit_requested = inbound.output_limit
        record.output_limit_applied = output_limit
        target = policy.build_engine_target(tier, route.options, served_model, output_limit)
        outbound = inbound.build_outbound(target, stream=sink.is_streaming)
        record.dropped = outbound.dropped_features
        return outbound

    async def _run_exchange(self, exchange: EngineExchange) -> None:
        is_complete = False
        try:
            await exchange.send_request(self.watchdog)
            is_complete = True
        except ApiError as error:
            raise exchange.handle_error(error) from None
        finally:
            exchange.update_attempt_record(self._now(), is_complete=is_complete)

    async def _run_exchange_within_budget(
        self,
        exchange: EngineExchange,
        context: RequestContext,
        route: Route,
        sink: ResponseSink,
        record: AttemptRecord,
    ) -> None:
        tier = route.tier.config
        max_token_counts = cost.estimate_max_tokens(
            context.inbound, record.output_limit_applied or 0
        )
        finalize_cost = await self.limit_store.reserve_budget(
            tier.id, cost.calculate_cost(tier, *max_token_counts), tier.max_usd_per_day or 0
        )
        try:
            await self._run_exchange(exchange)
        finally:
            relay = exchange.relay
            # An error status is not billed, but a request that got no response (status 0) may be.
            if relay.is_request_sent and relay.status < 300:
                duration_s = (record.upstream_duration_ms or 0) / 1000
                streamed_tokens = cost.estimate_streamed_tokens(relay.received_bytes, duration_s)
                token_counts = cost.get_charged_tokens(
                    sink.completion_info,
                    max_token_counts,
                    is_complete=record.finish_reason is not None,
                    streamed_tokens=streamed_tokens if sink.is_streaming else None,
                )
                record.cost_usd = cost.calculate_cost(tier, *token_counts)
            finalize_cost(record.cost_usd)
