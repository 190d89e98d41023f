"""The built-in tasks. A seed, work-class and index always generate the same task."""

from collections.abc import Callable
from random import Random

from anvil.evidence.tasks import chat, edits, planning, recall, review
from anvil.evidence.tasks.base import EvaluationTask

_GENERATORS: dict[str, Callable[[Random], EvaluationTask]] = {
    "planning": planning.generate_planning_task,
    "quick-edit": edits.generate_quick_edit_task,
    "review": review.generate_review_task,
    "chat": chat.generate_chat_task,
    "multi-file-refactor": edits.generate_refactor_task,
}


def generate_task(work_class: str, seed: int, task_index: int, long_tokens: int) -> EvaluationTask:
    rng = Random(f"{seed}/{work_class}/{task_index}")
    if work_class == "long-context":
        return recall.generate_recall_task(rng, long_tokens // recall.TOKENS_PER_LINE)
    return _GENERATORS[work_class](rng)
