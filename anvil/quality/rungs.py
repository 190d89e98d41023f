"""Filtering and ranking: which rungs are eligible for a request, and in what order."""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum

from attrs import evolve, frozen

from anvil.auth.caller import Caller
from anvil.config.sections.quality import PresetConfig, Verdict
from anvil.dialects.interfaces import InboundRequest
from anvil.errors.api import ApiError, ContextOverflowError
from anvil.gateway import policy
from anvil.gateway.tiers.routing import Route
from anvil.limits.store import LimitStore
from anvil.quality.presets import Ladder, PresetRegistry
from anvil.quality.profile import EffectiveVerdict
from anvil.quality.state import RouterState

CIRCUIT_OPEN_REASON = "its engine has failed repeatedly, so its circuit breaker is open"
_MAX_BYTES_PER_TOKEN = 6  # Code and prose have 3 to 5 bytes per token.


class ExclusionCause(IntEnum):
    """The reason that a rung did not serve, ordered from most transient to most permanent."""

    OUTAGE = 1  # A retry may succeed.
    REQUEST = 2  # A different request may succeed.
    POLICY = 3  # Only the operator can change it.


@frozen
class RungExclusion:
    cause: ExclusionCause
    reason: str
    error: ApiError | None = None  # The error that a request for the alias would have received.


@frozen
class Rung:
    route: Route
    effective_verdict: EffectiveVerdict
    exclusion: RungExclusion | None


@frozen
class RoutingConditions:
    """The inputs to `evaluate_rung` that do not depend on the request."""

    presets: PresetRegistry
    state: RouterState
    limit_store: LimitStore
    now: float


def evaluate_rung(
    route: Route, ladder: Ladder, caller: Caller, conditions: RoutingConditions
) -> Rung:
    """Return the rung for `route`, with an exclusion if it can serve no request from `caller`."""
    served_model = route.tier.served_model
    effective_verdict = conditions.presets.get_effective_verdict(
        route.alias, ladder.work_class, served_model.fingerprint
    )
    reasons = list_policy_exclusions(
        conditions.presets,
        ladder,
        route.alias,
        served_model.context_limit,
        has_cloud_grant=caller.can_use_cloud,
    )
    if reasons:
        exclusion = RungExclusion(ExclusionCause.POLICY, "; ".join(reasons))
        return Rung(route, effective_verdict, exclusion)
    return Rung(route, effective_verdict, next(_iter_outages(route, conditions), None))


def list_policy_exclusions(
    presets: PresetRegistry,
    ladder: Ladder,
    alias: str,
    context_limit: int | None,
    *,
    has_cloud_grant: bool = True,
) -> list[str]:
    """Return the reasons why the config or the profile excludes `alias` from `ladder`."""
    reasons = [*presets.iter_exclusion_reasons(ladder, alias, has_cloud_grant=has_cloud_grant)]
    min_context = ladder.settings.min_context
    if min_context and context_limit and context_limit < min_context:
        reasons.insert(0, "its context is below the preset's min_context")
    return reasons


def apply_request_requirements(rungs: Sequence[Rung], inbound: InboundRequest) -> list[Rung]:
    """Return `rungs` with the exclusions that the features and size of `inbound` add."""
    rungs = [_add_exclusion(rung, _check_features(rung.route, inbound)) for rung in rungs]
    max_prompt_tokens = inbound.requirements.text_bytes / policy.CONSERVATIVE_BYTES_PER_TOKEN
    # Estimating tokens costs more than the rest of routing, so among local rungs the length of the
    # text alone decides.
    can_use_length = any(
        not (rung.exclusion or rung.route.tier.is_cloud)
        and (rung.route.tier.served_model.context_limit or 0) > max_prompt_tokens
        for rung in rungs
    )
    return [
        _add_exclusion(
            rung,
            _check_context_size(
                rung.route, inbound, use_length_only=can_use_length or _is_ineligible(rung)
            ),
        )
        for rung in rungs
    ]


def rank_rungs(
    rungs: Sequence[Rung], ladder: Ladder, sticky_alias: str | None = None
) -> list[Rung]:
    """Return the eligible rungs in the order of attempts.

    `sticky_alias` is the rung that the conversation has escalated to, and is ranked first.
    """
    ranked = [rung for rung in rungs if rung.exclusion is None]
    sort_by_rank(ranked, ladder.settings, _get_score)
    return sorted(ranked, key=lambda rung: rung.route.alias != sticky_alias)


def sort_by_rank[T](
    rungs: list[T], preset: PresetConfig, get_score: Callable[[T], float | None]
) -> None:
    """Reorder `rungs`, which are in ladder order, in place as `preset.rank` requires.

    `get_score` returns None for an unmeasured rung, which follows all measured ones.
    """
    if preset.rank == "best":
        rungs.sort(key=lambda rung: 1 if (score := get_score(rung)) is None else -score)


def should_verify_reply(preset: PresetConfig, *, is_cloud: bool) -> bool:
    """Return whether a rung's reply is buffered and verified before the caller receives it."""
    return not is_cloud and preset.commit == "verified"


def should_run_full_verifier(verdict: Verdict) -> bool:
    """Return whether a verified reply needs every check, or only the minimal ones."""
    return verdict != "allow"


def make_exclusion(error: ApiError) -> RungExclusion:
    """Convert the error of one rung into an exclusion whose reason has no final period."""
    reason = error.summary if isinstance(error, ContextOverflowError) else error.message.rstrip(".")
    cause = ExclusionCause.REQUEST if error.status == 400 else ExclusionCause.OUTAGE
    return RungExclusion(cause, reason, error)


def _get_score(rung: Rung) -> float | None:
    return rung.effective_verdict.score


def _is_ineligible(rung: Rung) -> bool:
    return rung.exclusion is not None and rung.exclusion.cause >= ExclusionCause.REQUEST


def _add_exclusion(rung: Rung, exclusion: RungExclusion | None) -> Rung:
    if exclusion is not None and rung.exclusion is not None and _is_ineligible(rung):
        exclusion = evolve(rung.exclusion, reason=f"{exclusion.reason}; {rung.exclusion.reason}")
    return rung if exclusion is None else evolve(rung, exclusion=exclusion)


def _check_features(route: Route, inbound: InboundRequest) -> RungExclusion | None:
    try:
        policy.check_features(
            inbound.requirements, route.tier.config, route.tier.served_model, "it"
        )
    except ApiError as error:
        return make_exclusion(error)
    return None


def _check_context_size(
    route: Route, inbound: InboundRequest, *, use_length_only: bool
) -> RungExclusion | None:
    """Return an exclusion if the prompt certainly exceeds the context of `route`.

    A borderline prompt is passed to the gateway, which can count its tokens exactly.
    """
    tier, served_model = route.tier.config, route.tier.served_model
    text_bytes = inbound.requirements.text_bytes
    if served_model.context_limit is None or text_bytes <= served_model.context_limit:
        return None
    reason = f"its context of {served_model.context_limit} is too small"
    is_too_long = text_bytes > served_model.context_limit * _MAX_BYTES_PER_TOKEN
    if use_length_only or not (is_too_long or policy.can_truncate_prompt(served_model)):
        return RungExclusion(ExclusionCause.REQUEST, reason) if is_too_long else None
    output_limit = policy.get_output_limit(inbound, tier)
    try:
        if estimate := policy.estimate_prompt_tokens(inbound, tier, served_model, output_limit):
            policy.fit_output_limit(estimate, served_model, output_limit)
    except ApiError as error:
        return RungExclusion(ExclusionCause.REQUEST, reason, error)
    return None


def _iter_outages(route: Route, conditions: RoutingConditions) -> Iterator[RungExclusion]:
    tier = route.tier
    if not tier.is_available():
        yield make_exclusion(
            tier.get_outage_error() or tier.make_member_down_error(tier.members[0])
        )
    if conditions.state.circuit_breakers[tier.id].is_open(conditions.now):
        yield RungExclusion(ExclusionCause.OUTAGE, CIRCUIT_OPEN_REASON)
    budget = tier.config.max_usd_per_day
    if budget is not None and conditions.limit_store.get_spent_usd(tier.id) >= budget:
        yield RungExclusion(ExclusionCause.OUTAGE, "its max_usd_per_day is spent")
