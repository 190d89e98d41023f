"""Evaluation on the operator's workload: a judge compares each reply with a reference alias's."""

from collections.abc import Sequence

from attrs import frozen
from msgspec.structs import replace

from anvil.errors.api import ApiError
from anvil.evidence.client import EvidenceClient, Json, ProgressCallbacks, TimedReply
from anvil.evidence.evaluation import judge, results, workload
from anvil.evidence.evaluation.evaluator import (
    EvaluationSettings,
    check_reply_form,
    finalize_evaluation,
    select_candidates,
)
from anvil.evidence.evaluation.response_cache import ResponseCache
from anvil.evidence.evaluation.results import EvaluationResult, EvaluationSample, SamplesByAlias
from anvil.evidence.evaluation.workload import Workload
from anvil.evidence.serving_state import (
    AliasServingState,
    EvidenceError,
    ServingState,
    TierServingState,
)
from anvil.quality.verification.verifier import ModelReply

CONTROL_PAIR_COUNT = 3  # Comparisons with a known winner, which validate the judge first.


type _Judgment = results.Preference | ApiError | None  # None if the judge was undecided.


async def run_judged_evaluation(
    client: EvidenceClient,
    requests: Workload,
    reference_name: str,
    judge_name: str,
    settings: EvaluationSettings,
    callbacks: ProgressCallbacks,
) -> EvaluationResult:
    """Judge each candidate's replies to `requests`, and store and return the result."""
    serving_state = await client.fetch_serving_state()
    reference = serving_state.get_alias(reference_name)
    judge_alias = serving_state.get_alias(judge_name)
    candidates = _select_judged_candidates(serving_state, settings, reference, judge_alias)
    sampled_requests = workload.sample_workload(
        requests, settings.classes, settings.samples, settings.seed
    )
    limit = {"max_tokens": settings.max_tokens}
    bodies = {
        work_class: [body | limit for body in group]
        for work_class, group in sampled_requests.items()
    }
    caches = [
        await ResponseCache.load_from_gateway(
            client, alias, "workload", should_reset=settings.should_reset
        )
        for alias in (reference, *candidates)
    ]
    judge_cache = await ResponseCache.load_from_gateway(
        client, judge_alias, "judge", should_reset=settings.should_reset
    )
    masked_names = _collect_identifying_names([reference, *candidates])
    judge_runner = _JudgeRunner(judge_cache, masked_names, settings.max_tokens, callbacks)
    all_bodies = [body for group in bodies.values() for body in group]
    max_cost_usd = sum(cache.estimate_max_cost(all_bodies) for cache in caches)
    if max_cost_usd := max_cost_usd + judge_runner.estimate_max_cost(all_bodies, len(candidates)):
        callbacks.require_approval("This eval", max_cost_usd)

    reference_replies = {
        work_class: await caches[0].fetch_replies(group, work_class, callbacks)
        for work_class, group in bodies.items()
    }
    await judge_runner.validate_judge(
        all_bodies, [reply for group in reference_replies.values() for reply in group]
    )
    samples: SamplesByAlias = {
        reference.name: {
            work_class: [
                check_reply_form(*pair, reference.tier)
                for pair in zip(group, reference_replies[work_class], strict=True)
            ]
            for work_class, group in bodies.items()
        }
    }
    for cache in caches[1:]:
        # Fetch every reply before judging any, since the two models may share one GPU.
        replies = {
            work_class: await cache.fetch_replies(group, work_class, callbacks)
            for work_class, group in bodies.items()
        }
        samples[cache.alias.name] = {
            work_class: await judge_runner.compare_replies(
                cache.alias.tier, group, replies[work_class], reference_replies[work_class]
            )
            for work_class, group in bodies.items()
        }
    source = f"your workload, judged blind by {judge_alias.name} against {reference.name}"
    return await finalize_evaluation(
        client, serving_state, samples, source, [*caches, judge_runner.cache], reference.name
    )


def _select_judged_candidates(
    serving_state: ServingState,
    settings: EvaluationSettings,
    reference: AliasServingState,
    judge_alias: AliasServingState,
) -> list[AliasServingState]:
    def is_judge(alias: AliasServingState) -> bool:
        return alias.tier.id == judge_alias.tier.id or alias.tier.model == judge_alias.tier.model

    candidates = [
        alias
        for alias in select_candidates(serving_state, settings)
        if alias.name != reference.name
    ]
    if not settings.aliases:  # The workload is sent to a cloud alias only if that is named.
        candidates = [alias for alias in candidates if not alias.tier.cloud]
    if settings.aliases and (judge_candidate := next(filter(is_judge, candidates), None)):
        raise EvidenceError(
            f"{judge_alias.name} cannot judge {judge_candidate.name}: they serve the same model."
        )
    if not (candidates := [alias for alias in candidates if not is_judge(alias)]):
        raise EvidenceError("Name an alias to measure that is neither the reference nor the judge.")
    return candidates


def _collect_identifying_names(aliases: Sequence[AliasServingState]) -> set[str]:
    """Return the names to hide from the judge.

    An alphabetic alias or tier id, such as "local", is omitted: it is more likely a word of the
    answer than a name.
    """
    names = {
        name for alias in aliases for name in (alias.name, alias.tier.id) if not name.isalpha()
    }
    vendor_names = [
        "ChatGPT",
        "OpenAI",
        "Claude",
        "Anthropic",
        "Gemini",
        "Gemma",
        "Qwen",
        "DeepSeek",
        "Mistral",
        "SmolLM",
    ]
    return {*names, *vendor_names, *(alias.tier.model for alias in aliases if alias.tier.model)}


@frozen
class _JudgeRunner:
    """Sends pairs of replies to the judge, and applies its preferences to samples."""

    cache: ResponseCache
    masked_names: set[str]
    max_tokens: int
    callbacks: ProgressCallbacks

    def estimate_max_cost(self, bodies: Sequence[Json], candidate_count: int) -> float:
        replies_cost_usd = self.cache.alias.tier.compute_cost_usd(2 * 2 * self.max_tokens, 0)
        costs = sorted(
            self.cache.estimate_max_cost(
                self._build_requests(body, judge.CONTROL_REPLY, judge.CONTROL_REPLY)
            )
            + replies_cost_usd
            for body in bodies
        )
        return candidate_count * sum(costs) + sum(costs[-CONTROL_PAIR_COUNT:])

    async def validate_judge(
        self, bodies: Sequence[Json], reference_replies: Sequence[TimedReply | ApiError]
    ) -> None:
        """Raise `EvidenceError` unless the judge mostly prefers the reference to the control."""
        pairs = [
            (body, judge.CONTROL_REPLY, reference_reply.reply)
            for body, reference_reply in zip(bodies, reference_replies, strict=True)
            if isinstance(reference_reply, TimedReply) and reference_reply.reply.ending != "length"
        ][:CONTROL_PAIR_COUNT]
        if not pairs:
            first_reply = reference_replies[0]
            reason = first_reply if isinstance(first_reply, ApiError) else "raise --max-tokens"
            raise EvidenceError(f"The reference finished no reply: {reason}")
        judgments = await self._evaluate_pairs(pairs, "checking the judge")
        for judgment in judgments:
            if isinstance(judgment, ApiError):
                raise EvidenceError(f"The judge did not answer: {judgment}")
        if 2 * judgments.count("loss") <= len(judgments):
            raise EvidenceError(
                f"No winner: {self.cache.alias.name} does not prefer the reference's reply to an "
                "evasive one in both orders, so its scores mean nothing. Name another --judge."
            )

    async def compare_replies(
        self,
        tier: TierServingState,
        bodies: Sequence[Json],
        replies: Sequence[TimedReply | ApiError],
        reference_replies: Sequence[TimedReply | ApiError],
    ) -> list[EvaluationSample]:
        samples = [check_reply_form(*pair, tier) for pair in zip(bodies, replies, strict=True)]
        pairs = {}
        for index, (body, candidate_reply, reference_reply) in enumerate(
            zip(bodies, replies, reference_replies, strict=True)
        ):
            if isinstance(candidate_reply, ApiError):
                continue
            if isinstance(reference_reply, ApiError) and reference_reply.status != 400:
                samples[index] = _apply_judgment(samples[index], reference_reply)
            elif (
                isinstance(reference_reply, ApiError)
                or check_reply_form(body, reference_reply, tier).outcome != "correct"
            ):
                detail = "the reference's own reply is unusable"
                samples[index] = replace(samples[index], outcome="unfit", detail=detail)
            elif samples[index].outcome == "correct":
                pairs[index] = body, candidate_reply.reply, reference_reply.reply
        judgments = await self._evaluate_pairs(list(pairs.values()), f"judging {tier.id}")
        for index, judgment in zip(pairs, judgments, strict=True):
            samples[index] = _apply_judgment(samples[index], judgment)
        return samples

    async def _evaluate_pairs(
        self, pairs: Sequence[tuple[Json, ModelReply, ModelReply]], label: str
    ) -> list[_Judgment]:
        judge_requests = [request for pair in pairs for request in self._build_requests(*pair)]
        replies = await self.cache.fetch_replies(judge_requests, label, self.callbacks)
        return [
            _merge_judge_replies(*reply_pair)
            for reply_pair in zip(replies[::2], replies[1::2], strict=True)
        ]

    def _build_requests(
        self, body: Json, candidate_reply: ModelReply, reference_reply: ModelReply
    ) -> list[Json]:
        return judge.build_judge_requests(
            body, candidate_reply, reference_reply, self.masked_names, self.max_tokens
        )


def _merge_judge_replies(first: TimedReply | ApiError, second: TimedReply | ApiError) -> _Judgment:
    if isinstance(first, ApiError):
        return first
    if isinstance(second, ApiError):
        return second
    return judge.parse_preference([first.reply, second.reply])


def _apply_judgment(sample: EvaluationSample, judgment: _Judgment) -> EvaluationSample:
    if isinstance(judgment, ApiError):
        detail = f"not judged: {judgment.message}"
        outcome = "undecided" if judgment.status == 400 else "error"
        return replace(sample, outcome=outcome, detail=detail)
    if judgment is None:
        return replace(sample, outcome="undecided", detail="the judge gave no steady ruling")
    if judgment == "loss":
        detail = "judged worse than the reference"
        return replace(sample, outcome="wrong", detail=detail, preference=judgment)
    return replace(sample, preference=judgment)
