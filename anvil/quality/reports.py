"""The response bodies of `/v1/route` and `/v1/quality/profile`, which explain routing."""

from typing import Any

from anvil.config.sections.quality import WORK_CLASSES, WorkClass
from anvil.gateway.request_context import RequestContext
from anvil.gateway.tiers.routing import Route
from anvil.quality.escalation import RoutingPlan
from anvil.quality.exhaustion import make_exhaustion_error
from anvil.quality.profile import EffectiveVerdict
from anvil.quality.router import QualityRouter

type Json = dict[str, Any]


async def build_route_report(router: QualityRouter, context: RequestContext) -> Json:
    if not router.can_handle(context.inbound):
        route = context.routing.resolve_route("chat", context.inbound.model, context.caller)
        reason = f"{route.alias} is an alias, so it answers with no classifier, gate or fallback."
        return {
            "work_class": None,
            **_describe_destination(route),
            "reason": reason,
            "candidates": [],
        }
    plan = await router.plan_route(context)
    work_class = plan.ladder.work_class
    return {
        "work_class": work_class,
        **_describe_destination(plan.ranked_rungs[0].route if plan.ranked_rungs else None),
        "reason": _format_reason(plan, router.state.get_sticky_alias(context)),
        "candidates": [
            {
                "alias": rung.route.alias,
                **_describe_verdict(router, rung.route, work_class, rung.effective_verdict),
                "excluded": rung.exclusion and rung.exclusion.reason,
            }
            for rung in plan.rungs
        ],
    }


def build_profile_report(router: QualityRouter) -> Json:
    presets = router.presets
    ladders = presets.ladders.values()
    ladder_aliases = (alias for ladder in ladders for alias in ladder.aliases)
    aliases = dict.fromkeys((*presets.quality.ladder, *ladder_aliases))
    routes = [router.routing.aliases[alias] for alias in aliases]
    return {
        "work_classes": WORK_CLASSES,
        "metered": presets.quality.metered,
        "rungs": [_describe_rung(router, route) for route in routes],
        "presets": [
            {"name": ladder.name, "work_class": ladder.work_class, "ladder": ladder.aliases}
            for ladder in ladders
        ],
    }


def _describe_rung(router: QualityRouter, route: Route) -> Json:
    fingerprint, verdicts = route.tier.served_model.fingerprint, {}
    for work_class in WORK_CLASSES:
        effective_verdict = router.presets.get_effective_verdict(
            route.alias, work_class, fingerprint
        )
        verdicts[work_class] = _describe_verdict(router, route, work_class, effective_verdict)
        verdicts[work_class]["measurement"] = effective_verdict.measurement
    return {**_describe_destination(route), "fingerprint": fingerprint, "verdicts": verdicts}


def _describe_verdict(
    router: QualityRouter, route: Route, work_class: WorkClass, effective_verdict: EffectiveVerdict
) -> Json:
    live_rate = router.state.get_live_rate(
        route.alias, route.tier.served_model.fingerprint, work_class, effective_verdict
    )
    return {
        "verdict": effective_verdict.verdict,
        "source": effective_verdict.source,
        "score": effective_verdict.score,
        "live": live_rate,
    }


def _describe_destination(route: Route | None) -> Json:
    if route is None:
        return {"tier": "defer", "alias": None, "provider": None}
    return {"tier": route.tier.config.privacy, "alias": route.alias, "provider": route.tier.id}


def _format_reason(plan: RoutingPlan, sticky_alias: str | None) -> str:
    if not plan.ranked_rungs:
        return make_exhaustion_error(plan.ladder, plan.get_exclusions()).message
    first_rung = plan.ranked_rungs[0]
    alias, effective_verdict = first_rung.route.alias, first_rung.effective_verdict
    if alias == sticky_alias:
        description = "the rung that this conversation escalated to"
    elif plan.ladder.settings.rank == "best" and effective_verdict.score is not None:
        description = "the best measured rung"
    else:
        description = "the cheapest trusted rung"
    verdict, source = effective_verdict.verdict, effective_verdict.source
    return f"{alias} is {description} for {plan.ladder.work_class}: {verdict}, {source}."
