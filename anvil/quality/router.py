"""The quality router, which serves requests for presets by calling the gateway."""

from collections.abc import Iterator

from anvil.auth.caller import Caller
from anvil.config.sections.quality import AUTO_PRESET, WORK_CLASSES
from anvil.dialects.interfaces import InboundRequest
from anvil.errors.api import ApiError, make_bad_request_error
from anvil.gateway.client_sink import ClientResponseSink
from anvil.gateway.model_info import ModelInfo, build_alias_model_info
from anvil.gateway.pipeline import Gateway
from anvil.gateway.request_context import RequestContext
from anvil.gateway.tiers.routing import RoutingTable
from anvil.quality.classifier.classification import classify_request
from anvil.quality.escalation import Escalation, RoutingPlan
from anvil.quality.presets import Ladder, PresetRegistry
from anvil.quality.rungs import (
    ExclusionCause,
    RoutingConditions,
    Rung,
    apply_request_requirements,
    evaluate_rung,
    rank_rungs,
)
from anvil.quality.state import RouterState
from anvil.wire.headers import encode_header


class QualityRouter:
    """Routes with one config and profile. A reload creates a new router with the same `state`."""

    def __init__(
        self, gateway: Gateway, routing: RoutingTable, presets: PresetRegistry, state: RouterState
    ) -> None:
        self.presets = presets
        self.state = state
        self.routing = routing
        self._gateway = gateway
        self._get_time = gateway.watchdog.clock.seconds

    def can_handle(self, inbound: InboundRequest) -> bool:
        return inbound.surface == "chat" and self.presets.resolve_name(inbound.model) is not None

    async def route_request(self, context: RequestContext, sink: ClientResponseSink) -> None:
        plan = await self.plan_route(context)
        if context.inbound.requirements.choice_count > 1:
            raise make_bad_request_error("A preset returns one choice. Omit n, or use an alias.")
        request = sink.request
        request.response_headers += encode_header("X-Anvil-Work-Class", plan.ladder.work_class)
        try:
            await Escalation(self._gateway, self.state, plan, context, sink).run_attempts()
        except ApiError:
            request.response_headers += encode_header(
                "X-Anvil-Attempts", len(context.record.attempts)
            )
            raise

    async def plan_route(self, context: RequestContext) -> RoutingPlan:
        """Classify the request, then filter and rank the rungs. No token is generated."""
        presets, inbound, caller = self.presets, context.inbound, context.caller
        name = presets.resolve_name(inbound.model)
        assert name is not None
        context.record.route = f"anvil/{name}"
        if not caller.can_use_model(name):
            raise ApiError(403, "key_access_denied", f"This key may not use anvil/{name}.")
        if name == AUTO_PRESET:
            name = classify_request(inbound.iter_user_texts())
        ladder = presets.ladders[name]
        context.record.work_class = ladder.work_class
        for alias in ladder.aliases:
            tier, now = self.routing.aliases[alias].tier, self._get_time()
            if tier.fresh_until <= now and not any(presets.iter_exclusion_reasons(ladder, alias)):
                await tier.refresh_health(now)
        rungs = apply_request_requirements(self.evaluate_rungs(ladder, caller), inbound)
        ranked_rungs = rank_rungs(rungs, ladder, self.state.get_sticky_alias(context))
        return RoutingPlan(presets, ladder, rungs, ranked_rungs)

    def evaluate_rungs(self, ladder: Ladder, caller: Caller) -> list[Rung]:
        conditions = RoutingConditions(
            self.presets, self.state, self._gateway.limit_store, self._get_time()
        )
        routes = map(self.routing.aliases.__getitem__, ladder.aliases)
        return [evaluate_rung(route, ladder, caller, conditions) for route in routes]

    def list_models(self, caller: Caller, *, is_messages_api: bool) -> Iterator[ModelInfo]:
        """Yield a model list entry for each preset that `caller` may use."""
        reachable_rungs = {
            name: [
                rung
                for rung in self.evaluate_rungs(ladder, caller)
                if rung.exclusion is None or rung.exclusion.cause is not ExclusionCause.POLICY
            ]
            for name, ladder in self.presets.ladders.items()
        }
        reachable_rungs[AUTO_PRESET] = [
            rung for name in WORK_CLASSES for rung in reachable_rungs[name]
        ]
        for prefix in ("anvil/", "anthropic/") if is_messages_api else ("anvil/",):
            for name, rungs in reachable_rungs.items():
                if caller.can_use_model(name):
                    yield _build_preset_info(prefix + name, rungs)


def _build_preset_info(name: str, rungs: list[Rung]) -> ModelInfo:
    """Combine the maximum capabilities of `rungs`: a request is routed to one that supports it."""
    model_infos = [build_alias_model_info(rung.route) for rung in rungs]
    return ModelInfo(
        id=name,
        context_limit=max(filter(None, (info.context_limit for info in model_infos)), default=None),
        max_output_tokens=max(
            filter(None, (info.max_output_tokens for info in model_infos)), default=None
        ),
        has_tool_support=any(info.has_tool_support for info in model_infos),
        has_image_support=any(info.has_image_support for info in model_infos),
        is_available=any(rung.exclusion is None for rung in rungs),
        is_preset=True,
        rung_count=len({info.id for info in model_infos}),
    )
