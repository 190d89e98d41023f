"""Evaluation on the built-in tasks, and the grading and storage that all evaluations share."""

import secrets
from collections.abc import Sequence

from attrs import frozen
from msgspec.structs import replace

from anvil.config.sections.quality import WORK_CLASSES, WorkClass
from anvil.errors.api import ApiError
from anvil.evidence import tasks
from anvil.evidence.client import (
    EvidenceClient,
    Json,
    ProgressCallbacks,
    TimedReply,
    make_user_messages,
    parse_chat_request,
)
from anvil.evidence.evaluation import policies, results
from anvil.evidence.evaluation.response_cache import ResponseCache
from anvil.evidence.evaluation.results import EvaluationResult, EvaluationSample, SamplesByAlias
from anvil.evidence.replies import get_visible_text, is_reasoning_exhausted
from anvil.evidence.serving_state import (
    AliasServingState,
    EvidenceError,
    ServingState,
    TierServingState,
)
from anvil.evidence.tasks.base import EvaluationTask
from anvil.quality.verification.verifier import MinimalVerifier, run_verifier, verify_reply


@frozen(kw_only=True)
class EvaluationSettings:
    aliases: Sequence[str] = ()  # By default, the ladder.
    classes: Sequence[WorkClass] = WORK_CLASSES
    samples: int = 40
    seed: int = 0
    max_tokens: int = 4096
    long_tokens: int = 32_000
    should_reset: bool = False  # Discard the cached replies of an interrupted run.


async def run_builtin_evaluation(
    client: EvidenceClient, settings: EvaluationSettings, callbacks: ProgressCallbacks
) -> EvaluationResult:
    """Grade each candidate's replies to generated tasks, and store and return the result.

    A metered alias whose cost is declined is skipped, unless `settings.aliases` names it.
    """
    serving_state = await client.fetch_serving_state()
    planned_runs = []
    for alias in select_candidates(serving_state, settings):
        cache = await ResponseCache.load_from_gateway(
            client, alias, "built-in", should_reset=settings.should_reset
        )
        tasks_by_class = _generate_tasks(alias.tier, settings)
        bodies = [
            _build_task_request(task, settings)
            for class_tasks in tasks_by_class.values()
            for task in class_tasks
        ]
        if max_cost_usd := cache.estimate_max_cost(bodies):
            if settings.aliases:
                callbacks.require_approval(f"Measuring {alias.name}", max_cost_usd)
            elif not callbacks.approve_cost(f"Measuring {alias.name}", max_cost_usd):
                continue
        planned_runs.append((cache, tasks_by_class))
    if not planned_runs:
        raise EvidenceError(
            "Only metered aliases are left to measure. Pass --yes to accept their cost."
        )
    samples: SamplesByAlias = {}
    for cache, tasks_by_class in planned_runs:
        samples[cache.alias.name] = {}
        for work_class, class_tasks in tasks_by_class.items():
            bodies = [_build_task_request(task, settings) for task in class_tasks]
            responses = await cache.fetch_replies(bodies, work_class, callbacks)
            samples[cache.alias.name][work_class] = [
                _grade_response(task, body, response, cache.alias.tier)
                for task, body, response in zip(class_tasks, bodies, responses, strict=True)
            ]
    source = f"built-in tasks, seed {settings.seed}"
    caches = [cache for cache, _ in planned_runs]
    return await finalize_evaluation(client, serving_state, samples, source, caches)


def select_candidates(
    serving_state: ServingState, settings: EvaluationSettings
) -> list[AliasServingState]:
    """Return the aliases that `settings` names, else those of the ladder, else all aliases."""
    if settings.aliases:
        named_aliases = map(serving_state.get_alias, settings.aliases)
        return list({alias.name: alias for alias in named_aliases}.values())
    default_aliases = [
        serving_state.aliases[name] for name in serving_state.ladder or serving_state.aliases
    ]
    # Skip unusable cloud aliases, so that local rungs can be measured without a cloud key.
    usable_aliases = [
        alias
        for alias in default_aliases
        if not alias.tier.cloud or (alias.tier.prices and not alias.tier.unavailable_reason)
    ]
    if not usable_aliases:
        raise EvidenceError("There is no alias to measure; add one under [router.model_routes].")
    return usable_aliases


def _generate_tasks(
    tier: TierServingState, settings: EvaluationSettings
) -> dict[WorkClass, list[EvaluationTask]]:
    context_fraction = 0.5 if tier.truncates_prompt else 0.7
    long_tokens = min(settings.long_tokens, int(tier.effective_context * context_fraction))
    return {
        work_class: [
            tasks.generate_task(work_class, settings.seed, index, long_tokens)
            for index in range(settings.samples)
        ]
        for work_class in settings.classes
    }


def _build_task_request(task: EvaluationTask, settings: EvaluationSettings) -> Json:
    return {"messages": make_user_messages(task.prompt), "max_tokens": settings.max_tokens}


def check_reply_form(
    body: Json, response: TimedReply | ApiError, tier: TierServingState
) -> EvaluationSample:
    """Grade only the form of `response`. The outcome `correct` means that it is well-formed."""
    if isinstance(response, ApiError):
        return EvaluationSample("unfit" if response.status == 400 else "error", response.message)
    reply, usage = response.reply, response.usage
    cost_usd = tier.compute_cost_usd(usage.prompt_tokens or 0, usage.output_tokens or 0)
    error = verify_reply(
        reply, parse_chat_request(body).get_constraints(), output_limit=body["max_tokens"]
    )
    sample = EvaluationSample("correct", "", cost_usd, response.duration_s)
    if error:
        minimal_error = run_verifier(MinimalVerifier(body["max_tokens"]), reply)
        sample = replace(sample, rejected_by="minimal" if minimal_error else "full")
    if is_reasoning_exhausted(reply):
        return replace(sample, outcome="starved", detail="thinking used up the tokens")
    if reply.ending == "length":
        return replace(sample, outcome="invalid", detail="ran to the token limit")
    return replace(sample, outcome="invalid", detail=error.reason) if error else sample


def _grade_response(
    task: EvaluationTask, body: Json, response: TimedReply | ApiError, tier: TierServingState
) -> EvaluationSample:
    sample = check_reply_form(body, response, tier)
    if isinstance(response, ApiError) or sample.outcome != "correct":
        return sample
    grade = task.grade_reply(get_visible_text(response.reply))
    return replace(sample, outcome=grade.outcome, detail=grade.detail)


async def finalize_evaluation(
    client: EvidenceClient,
    serving_state: ServingState,
    samples: SamplesByAlias,
    source: str,
    caches: Sequence[ResponseCache],
    reference: str | None = None,
) -> EvaluationResult:
    """Summarize `samples` into a result, store it as a candidate profile, and return it."""
    rows = tuple(
        results.summarize_samples(serving_state.aliases[name], work_class, group)
        for name, by_class in samples.items()
        for work_class, group in by_class.items()
        if name != reference
    )
    timestamp = client.get_timestamp()
    evaluation = EvaluationResult(
        id=f"{timestamp[:10]}-{secrets.token_hex(3)}",
        measured_at=timestamp,
        source=source,
        aliases={name: serving_state.aliases[name] for name in samples},
        rows=rows,
        policies=(),
    )
    policy_results = policies.compare_policies(serving_state, samples, evaluation.to_measurements())
    evaluation = replace(evaluation, policies=tuple(policy_results))
    await client.store_document(results.DOCUMENT_TYPE, "", evaluation)
    # After errors the caches are kept, so that the next run requests only the missing replies.
    if not evaluation.error_count:
        for cache in caches:
            await cache.delete_replies()
    return evaluation
