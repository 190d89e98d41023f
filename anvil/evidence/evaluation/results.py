"""Evaluation results: a sample for each reply, and a row for each alias and work-class."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

import msgspec
from msgspec import Struct

from anvil.config.sections.quality import Verdict, WorkClass
from anvil.evidence.evaluation import statistics
from anvil.evidence.serving_state import AliasServingState, VerdictState
from anvil.quality.profile import Measurement

DOCUMENT_TYPE = "eval"

type SampleOutcome = Literal[
    "correct",
    "wrong",  # Well-formed, but incorrect.
    "invalid",
    "starved",  # Reasoning exhausted the token limit.
    "undecided",  # The judge contradicted itself, or gave no scores.
    "error",  # The request failed.
    "unfit",  # The tier does not accept the request, so no preset would send it there.
]
type Preference = Literal["win", "tie", "loss"]


class EvaluationSample(Struct, frozen=True):
    outcome: SampleOutcome
    detail: str = ""
    cost_usd: float = msgspec.field(name="usd", default=0)
    duration_s: float = msgspec.field(name="seconds", default=0)
    # The least strict verifier that rejects the reply.
    rejected_by: Literal["minimal", "full"] | None = msgspec.field(name="stopped_by", default=None)
    preference: Preference | None = None


# Every alias has the same tasks, in the same order.
type SamplesByAlias = dict[str, dict[WorkClass, list[EvaluationSample]]]


class EvaluationRow(Struct, frozen=True, kw_only=True):
    alias: str
    work_class: WorkClass
    counts: dict[SampleOutcome, int]
    preferences: dict[Preference, int]
    validity: float | None  # The fraction of graded replies that are well-formed.
    score: float | None  # The fraction of graded replies that are correct.
    interval: tuple[float, float]
    current: VerdictState = msgspec.field(name="present")
    verdict: Verdict | None  # If None, the current verdict is kept.
    mean_duration_s: float | None = msgspec.field(name="seconds")
    common_failure: str = msgspec.field(name="example")  # The most frequent failure detail.

    @property
    def graded_count(self) -> int:
        return sum(self.counts.get(outcome, 0) for outcome in _GRADED_OUTCOMES)

    @property
    def ungraded_summary(self) -> str:
        return ", ".join(
            f"{count} {outcome}"
            for outcome, count in self.counts.items()
            if outcome not in _GRADED_OUTCOMES
        )


_GRADED_OUTCOMES: tuple[SampleOutcome, ...] = ("correct", "wrong", "invalid")
_UNKNOWN_OUTCOMES: tuple[SampleOutcome, ...] = ("starved", "undecided", "error")


class PolicyResult(Struct, frozen=True):
    """The simulated result of one routing policy on the evaluation's tasks."""

    name: str
    policy_type: Literal["local", "cloud", "present", "candidate"] = msgspec.field(name="kind")
    quality: float
    usd_per_1000: float
    mean_duration_s: float = msgspec.field(name="seconds")
    unanswered_rate: float = msgspec.field(name="unanswered")


class EvaluationResult(Struct, frozen=True, kw_only=True):
    id: str
    measured_at: str = msgspec.field(name="at")
    source: str
    aliases: dict[str, AliasServingState]
    rows: tuple[EvaluationRow, ...]
    policies: tuple[PolicyResult, ...]

    @property
    def error_count(self) -> int:
        return sum(row.counts.get("error", 0) for row in self.rows)

    def to_measurements(self) -> list[Measurement]:
        """Return the candidate profile. A row with no verdict is omitted, so its seed applies."""
        return [
            Measurement(
                alias=row.alias,
                work_class=row.work_class,
                verdict=row.verdict,
                fingerprint=self.aliases[row.alias].tier.fingerprint,
                options_digest=self.aliases[row.alias].options_digest,
                score=row.score or 0,
                sample_count=row.graded_count,
                measured_at=self.measured_at,
                interval=row.interval,
                validity=row.validity,
                evaluation_id=self.id,
            )
            for row in self.rows
            if row.verdict
        ]


def summarize_samples(
    alias: AliasServingState, work_class: WorkClass, samples: Sequence[EvaluationSample]
) -> EvaluationRow:
    counts = Counter(sample.outcome for sample in samples)
    passed_count = counts["correct"]
    graded_count = sum(counts[outcome] for outcome in _GRADED_OUTCOMES)
    unknown_count = sum(counts[outcome] for outcome in _UNKNOWN_OUTCOMES)
    evidence = passed_count, graded_count - passed_count, unknown_count
    current = alias.verdicts[work_class]
    verdict = statistics.decide_verdict(*evidence, current.verdict)
    if alias.tier.cloud and verdict == "allow-with-verify":
        verdict = None  # A cloud reply is streamed to the client without verification.
    durations = [sample.duration_s for sample in samples if sample.duration_s]
    failures = Counter(
        sample.detail for sample in samples if sample.outcome != "correct" and sample.detail
    )
    return EvaluationRow(
        alias=alias.name,
        work_class=work_class,
        counts=dict(counts),
        preferences=dict(Counter(sample.preference for sample in samples if sample.preference)),
        validity=(passed_count + counts["wrong"]) / graded_count if graded_count else None,
        score=passed_count / graded_count if graded_count else None,
        interval=statistics.compute_pass_rate_interval(*evidence),
        current=current,
        verdict=verdict,
        mean_duration_s=fmean(durations) if durations else None,
        common_failure=failures.most_common(1)[0][0] if failures else "",
    )
