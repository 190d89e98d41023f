"""Replay of an evaluation's replies under each routing policy, to compare quality and cost."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Literal

from anvil.config.sections.quality import PresetConfig, WorkClass
from anvil.evidence.evaluation.results import EvaluationSample, PolicyResult, SamplesByAlias
from anvil.evidence.serving_state import ServingState, VerdictState
from anvil.quality.profile import EffectiveVerdict, Measurement
from anvil.quality.rungs import should_run_full_verifier, should_verify_reply, sort_by_rank

# The replies that were attempted and paid for, and the one that was delivered.
type EscalationTrace = tuple[list[EvaluationSample], EvaluationSample | None]


def compare_policies(
    serving_state: ServingState, samples: SamplesByAlias, measurements: Sequence[Measurement]
) -> Iterator[PolicyResult]:
    """Yield a result for each alias alone, then for the current and the measured routing."""
    for name, by_class in samples.items():
        traces = [
            ([sample], None if sample.outcome in ("error", "unfit") else sample)
            for group in by_class.values()
            for sample in group
        ]
        policy_type: Literal["cloud", "local"] = (
            "cloud" if serving_state.aliases[name].tier.cloud else "local"
        )
        yield PolicyResult(f"always {policy_type}: {name}", policy_type, *_compute_metrics(traces))
    if any(name in samples for name in serving_state.ladder):
        traces = _simulate_routing(serving_state, samples, ())
        yield PolicyResult("routed today", "present", *_compute_metrics(traces))
        traces = _simulate_routing(serving_state, samples, measurements)
        yield PolicyResult("routed as measured", "candidate", *_compute_metrics(traces))


def _simulate_routing(
    serving_state: ServingState, samples: SamplesByAlias, measurements: Sequence[Measurement]
) -> list[EscalationTrace]:
    """Return a trace for each task. Unmeasured rungs are skipped, so their tasks are unanswered."""
    traces = []
    for work_class, tasks in next(iter(samples.values())).items():
        rungs = [
            (samples[alias][work_class], verifiers)
            for alias, verifiers in _plan_attempts(serving_state, work_class, measurements)
            if alias in samples
        ]
        traces += [
            _simulate_escalation([(group[index], verifiers) for group, verifiers in rungs])
            for index in range(len(tasks))
        ]
    return traces


def _plan_attempts(
    serving_state: ServingState, work_class: WorkClass, measurements: Sequence[Measurement]
) -> Iterator[tuple[str, set[str]]]:
    """Yield each alias that the router would try, in order, with the verifiers for its reply.

    `measurements` are applied over the active profile, as a promotion would apply them.
    """
    preset = serving_state.presets[work_class] if serving_state.presets else PresetConfig()
    promoted = {row.alias: row for row in measurements if row.work_class == work_class}
    verdicts = {
        alias: _resolve_verdict(
            serving_state.aliases[alias].verdicts[work_class], promoted.get(alias)
        )
        for alias in serving_state.eligible_aliases.get(work_class, ())
    }
    aliases = [alias for alias in verdicts if verdicts[alias].verdict != "deny"]
    sort_by_rank(aliases, preset, lambda alias: verdicts[alias].score)
    for alias in aliases:
        if not should_verify_reply(preset, is_cloud=serving_state.aliases[alias].tier.cloud):
            yield alias, set()
        elif should_run_full_verifier(verdicts[alias].verdict):
            yield alias, {"minimal", "full"}
        else:
            yield alias, {"minimal"}


def _resolve_verdict(current: VerdictState, promoted: Measurement | None) -> EffectiveVerdict:
    if current.operator_verdict:
        return EffectiveVerdict(current.operator_verdict, "operator")
    if promoted:
        return EffectiveVerdict(promoted.verdict, "measured", promoted)
    return EffectiveVerdict(current.verdict, current.source, current.measurement)


def _simulate_escalation(rungs: Sequence[tuple[EvaluationSample, set[str]]]) -> EscalationTrace:
    attempted = []
    for sample, verifiers in rungs:
        attempted.append(sample)
        if sample.outcome not in ("error", "unfit") and sample.rejected_by not in verifiers:
            return attempted, sample
    return attempted, None


def _compute_metrics(traces: Sequence[EscalationTrace]) -> tuple[float, float, float, float]:
    """Return the pass rate, USD per 1,000 tasks, mean duration and unanswered rate."""
    return (
        fmean(delivered is not None and delivered.outcome == "correct" for _, delivered in traces),
        fmean(sum(sample.cost_usd for sample in attempted) for attempted, _ in traces) * 1000,
        fmean(sum(sample.duration_s for sample in attempted) for attempted, _ in traces),
        fmean(delivered is None for _, delivered in traces),
    )
