"""Promotion proposals: the change, the evidence for it, and the objections that block it."""

from collections.abc import Iterator

from attrs import Factory, define

from anvil.config.sections.router import normalize_name
from anvil.evidence import benchmark, revisions
from anvil.evidence.client import EvidenceClient, ProgressCallbacks
from anvil.evidence.evaluation import results, statistics
from anvil.evidence.evaluation.report import format_percent
from anvil.evidence.preflight import runner
from anvil.evidence.revisions import AliasChange, PromotionChange, Revision, VerdictChange
from anvil.evidence.serving_state import EvidenceError, ServingState, TierServingState
from anvil.quality.profile import VERDICTS_BY_TRUST


@define
class PromotionProposal:
    change: PromotionChange
    serving_state: ServingState
    differences: list[str] = Factory(list)
    evidence: list[str] = Factory(list)
    objections: list[str] = Factory(list)  # Only --force overrides these.
    undone_revision: int | None = None

    @property
    def refusal_message(self) -> str:
        return " ".join([*self.objections, "To promote anyway, pass --force --reason TEXT."])


async def propose_alias_change(
    client: EvidenceClient,
    callbacks: ProgressCallbacks,
    target_id: str,
    *,
    alias: str | None = None,
    source: str | None = None,
    is_forced: bool = False,
) -> PromotionProposal:
    """Propose moving `alias`, or every alias of the tier `source`, to the tier `target_id`."""
    serving_state = await client.fetch_serving_state()
    target = serving_state.get_tier(target_id)
    routes = {name: state.tier.id for name, state in serving_state.aliases.items()}
    if alias is not None:
        names = [normalize_name(alias)]
    else:
        source_id = serving_state.get_tier(source or "").id
        if not (names := [name for name, tier in routes.items() if tier == source_id]):
            raise EvidenceError(f"No alias names tier {source_id}.")
    alias_changes = tuple(
        AliasChange(name, routes.get(name), target_id)
        for name in names
        if routes.get(name) != target_id
    )
    proposal = _build_proposal(PromotionChange(alias_changes=alias_changes), serving_state)
    if not alias_changes:
        return proposal
    public_aliases = [
        change.alias
        for change in alias_changes
        if change.before is None or serving_state.get_tier(change.before).is_open_to_callers
    ]
    if public_aliases and not target.is_open_to_callers:
        proposal.objections.append(
            f"Tier {target_id} is a cloud tier without `direct = true`, so callers could not name "
            f"{public_aliases[0]}."
        )
    await _add_preflight_evidence(client, callbacks, proposal, target, is_forced)
    runs = await client.find_documents(
        benchmark.DOCUMENT_TYPE, target_id, benchmark.BenchmarkResult
    )
    for run in [run for run in runs if run.fingerprint == target.fingerprint][-1:]:
        max_tokens_per_s = max(level.tokens_per_s or 0 for level in run.levels)
        proposal.evidence.append(
            f"benchmark of {target_id}, {run.measured_at}: up to {max_tokens_per_s:.0f} tokens/s"
        )
    return proposal


async def propose_verdict_change(
    client: EvidenceClient,
    callbacks: ProgressCallbacks,
    evaluation_id: str | None,
    *,
    is_forced: bool = False,
) -> PromotionProposal:
    """Propose merging an evaluation's candidate profile into the active profile.

    If `evaluation_id` is None, use the latest evaluation.
    """
    serving_state = await client.fetch_serving_state()
    evaluation = await fetch_evaluation(client, evaluation_id)
    verdict_changes, stale_aliases, upgraded_tiers = [], set(), {}
    for measurement in evaluation.to_measurements():
        alias = serving_state.aliases.get(measurement.alias)
        measured_identity = measurement.fingerprint, measurement.options_digest
        if alias is None or (alias.tier.fingerprint, alias.options_digest) != measured_identity:
            stale_aliases.add(measurement.alias)
            continue
        current = alias.verdicts[measurement.work_class]
        trust_level = VERDICTS_BY_TRUST.index(measurement.verdict)
        if trust_level > VERDICTS_BY_TRUST.index(current.verdict):
            # Evidence that lowered an earlier verdict may be too weak to raise the current one.
            lower_bound = measurement.interval[0] if measurement.interval else 0
            if trust_level > statistics.get_trust_level(lower_bound):
                continue
            upgraded_tiers[alias.tier.id] = alias.tier
        if current.measurement != measurement:
            verdict_changes.append(
                VerdictChange(
                    measurement.alias, measurement.work_class, current.measurement, measurement
                )
            )
    stale_message = (
        f"{', '.join(sorted(stale_aliases))} no longer serves what eval {evaluation.id} measured"
    )
    if stale_aliases and not verdict_changes:
        raise EvidenceError(f"{stale_message}. Run `anvil eval` again.")
    proposal = _build_proposal(
        PromotionChange(verdict_changes=tuple(verdict_changes)), serving_state
    )
    proposal.evidence.append(f"eval {evaluation.id}, {evaluation.measured_at}: {evaluation.source}")
    proposal.evidence += [f"left out: {stale_message}"] if stale_aliases else []
    for tier in upgraded_tiers.values():
        await _add_preflight_evidence(client, callbacks, proposal, tier, is_forced)
    return proposal


async def propose_rollback(client: EvidenceClient) -> PromotionProposal:
    """Propose the inverse of the latest promotion that is in effect."""
    serving_state = await client.fetch_serving_state()
    last_revision = revisions.find_last_active_revision(await fetch_history(client))
    for alias_change in last_revision.change.alias_changes:
        if alias_change.before is not None:
            serving_state.get_tier(alias_change.before)  # Raises if the tier was removed.
    proposal = _build_proposal(last_revision.change.build_inverse(), serving_state)
    proposal.undone_revision = last_revision.number
    proposal.evidence.append(
        f"undoes revision {last_revision.number}, "
        f"made by {last_revision.user} at {last_revision.created_at}"
    )
    return proposal


async def fetch_history(client: EvidenceClient) -> list[Revision]:
    return revisions.build_history(
        await client.find_documents(revisions.DOCUMENT_TYPE, "", Revision)
    )


async def fetch_evaluation(
    client: EvidenceClient, evaluation_id: str | None
) -> results.EvaluationResult:
    """Return the evaluation `evaluation_id`, or the latest if that is None."""
    evaluations = await client.find_documents(results.DOCUMENT_TYPE, "", results.EvaluationResult)
    if matches := [result for result in evaluations if evaluation_id in (None, result.id)]:
        return matches[-1]
    if not evaluations:
        raise EvidenceError("Nothing has been measured yet. Run `anvil eval`.")
    raise EvidenceError(f"There is no eval {evaluation_id}; the last is {evaluations[-1].id}.")


async def _add_preflight_evidence(
    client: EvidenceClient,
    callbacks: ProgressCallbacks,
    proposal: PromotionProposal,
    tier: TierServingState,
    is_forced: bool,
) -> None:
    """Add each member's preflight to `proposal`, as evidence or as an objection.

    Unless `is_forced`, first run a preflight for the members that have none.
    """
    latest_by_member = await runner.find_latest_preflights(client, tier)
    missing_members = tuple(member for member, run in latest_by_member.items() if run is None)
    if missing_members and not is_forced:
        runs = await runner.run_preflight(
            client, tier, callbacks, missing_members, should_run_all=False
        )
        latest_by_member |= {run.member: run for run in runs}
    for member, run in latest_by_member.items():
        name = runner.format_target_name(tier.id, member)
        if run is None:
            proposal.objections.append(f"{name} has no preflight of what it serves now.")
        elif run.failed_check_names:
            first_failure = next(check for check in run.checks if check.has_failed)
            proposal.objections.append(
                f"{name} failed its preflight at {run.measured_at} "
                f"({first_failure.name}: {first_failure.detail}). "
                f"`anvil preflight {tier.id}` tries again."
            )
        else:
            proposal.evidence.append(f"preflight of {name}, {run.measured_at}: passed")


def _build_proposal(change: PromotionChange, serving_state: ServingState) -> PromotionProposal:
    proposal = PromotionProposal(change, serving_state)
    for alias_change in change.alias_changes:
        proposal.differences += _describe_alias_change(alias_change, serving_state)
    for verdict_change in change.verdict_changes:
        proposal.differences.append(_describe_verdict_change(verdict_change, serving_state))
    return proposal


def _describe_alias_change(change: AliasChange, serving_state: ServingState) -> Iterator[str]:
    yield f"{change.alias}: {change.before or '(a new alias)'} -> {change.after or '(removed)'}"
    old_tier = serving_state.tiers.get(change.before or "")
    new_tier = serving_state.tiers.get(change.after or "")
    if not (old_tier and new_tier):
        return
    for attribute in ("model", "context", "tools", "images", "cloud"):
        old_value, new_value = getattr(old_tier, attribute), getattr(new_tier, attribute)
        if old_value != new_value:
            yield f"  {attribute}: {old_value} -> {new_value}"
    alias = serving_state.aliases.get(change.alias)
    verdicts = alias.verdicts.values() if alias else ()
    measured_count = sum(verdict.source == "measured" for verdict in verdicts)
    if measured_count and old_tier.fingerprint != new_tier.fingerprint:
        yield f"  measured verdicts that go stale: {measured_count}"


def _describe_verdict_change(change: VerdictChange, serving_state: ServingState) -> str:
    alias = serving_state.aliases.get(change.alias)
    current = alias.verdicts[change.work_class] if alias else None
    old_value = f"{current.verdict} ({current.source})" if current else "(no such alias)"
    new_value = "the seed"
    if measurement := change.after:
        score_text = f"{format_percent(measurement.score)} of {measurement.sample_count} right"
        new_value = f"{measurement.verdict} ({score_text})"
    line = f"{change.alias} {change.work_class}: {old_value} -> {new_value}"
    if current and current.operator_verdict:
        line += f"; the config's {current.operator_verdict} still overrides it"
    return line
