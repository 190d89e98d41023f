"""Planning tasks: order requirements that were generated from a hidden dependency graph."""

import re
from collections.abc import Sequence
from random import Random

from attrs import frozen

from anvil.evidence.tasks.base import CORRECT, TaskGrade

type Edge = tuple[str, str]  # The first requirement must be built before the second.

_SUBJECTS = [
    "billing",
    "shipping",
    "booking",
    "payroll",
    "catalog",
    "loyalty",
    "warranty",
    "rental",
    "claims",
    "fleet",
]
_COMPONENTS = (
    ("importer", "staging table"),
    ("validator", "error list"),
    ("scheduler", "job calendar"),
    ("indexer", "search index"),
    ("auditor", "audit trail"),
    ("exporter", "nightly archive"),
    ("forecaster", "demand estimate"),
    ("notifier", "message queue"),
    ("reconciler", "balance sheet"),
    ("sampler", "test fixture"),
    ("mapper", "region map"),
    ("scorer", "risk ranking"),
)
_DEPENDENT_PHRASES = (
    "It reads the {output}.",
    "It cannot be built until the {output} exists.",
    "Its input is what the {part} produces.",
)
_PREREQUISITE_PHRASES = (
    "The {part} is built on top of it.",
    "It must be finished before work on the {output} starts.",
)
_DISTRACTOR_PHRASES = (
    "It does not need the {output}.",
    "The team that owns the {part} will also maintain it.",
)
_NUMBERED_STEP = re.compile(
    r"^([ #*|(]{0,8})(?:step )?(\d{1,3})[ *]{0,3}[-.):|\u2013\u2014].*?\b(R\d+)\b", re.I | re.M
)
_UNNUMBERED_STEP = re.compile(r"[-#* ]{0,8}(R\d+)\b", re.I)  # A line that starts with the R number.


@frozen
class PlanningTask:
    prompt: str
    requirements: tuple[str, ...]  # In one valid order.
    edges: tuple[Edge, ...]

    def grade_reply(self, reply: str) -> TaskGrade:
        steps = _find_final_list(reply)
        if not steps:
            return TaskGrade("invalid", "no numbered list of requirements")
        if unknown := set(steps) - set(self.requirements):
            return TaskGrade("invalid", f"{min(unknown)[:12]} is not a requirement")
        if len(set(steps)) < len(steps):
            return TaskGrade("invalid", "a requirement is planned twice")
        satisfied_count = _count_satisfied_edges(self.edges, steps)
        if len(steps) == len(self.requirements) and satisfied_count == len(self.edges):
            return CORRECT
        return TaskGrade(
            "wrong",
            f"covers {len(steps)} of {len(self.requirements)} requirements, "
            f"and keeps {satisfied_count} of {len(self.edges)} dependencies in order",
        )


def _find_final_list(reply: str) -> list[str]:
    """Return the last of the longest lists, since `reply` may also contain drafts and summaries.

    A list in the document's order has lower priority: it is a summary, and never a valid plan.
    """
    lists = [*_parse_unnumbered_lists(reply), *_parse_numbered_lists(reply)]
    return max(reversed(lists), key=lambda steps: (len(set(steps)), steps != sorted(steps)))


def _parse_numbered_lists(reply: str) -> list[list[str]]:
    lists: list[list[str]] = [[]]
    previous_number = previous_indent = 0
    for prefix, number, requirement in _NUMBERED_STEP.findall(reply):
        indent = len(prefix) - len(prefix.lstrip())
        if lists[-1] and indent > previous_indent + 1:  # A note under a step.
            continue
        if int(number) < previous_number:
            lists.append([])
        lists[-1].append(requirement.upper())
        previous_number, previous_indent = int(number), indent
    return lists


def _parse_unnumbered_lists(reply: str) -> list[list[str]]:
    """Return the lists of lines that start with a requirement. Other unindented lines end one."""
    lists: list[list[str]] = [[]]
    for line in reply.splitlines():
        if line[:1].strip():
            if step := _UNNUMBERED_STEP.match(line):
                lists[-1].append(step[1].upper())
            elif lists[-1]:
                lists.append([])
    return lists


def _count_satisfied_edges(edges: Sequence[Edge], steps: Sequence[str]) -> int:
    positions = {step: index for index, step in enumerate(steps)}
    return sum(
        prerequisite in positions and positions[prerequisite] < positions.get(dependent, -1)
        for prerequisite, dependent in edges
    )


def generate_planning_task(rng: Random) -> PlanningTask:
    document_order = [f"R{number}" for number in range(1, rng.randint(7, 9) + 1)]
    order, edges = _generate_graph(rng, document_order)
    components = dict(
        zip(document_order, rng.sample(_COMPONENTS, len(document_order)), strict=True)
    )
    notes: dict[str, list[str]] = {requirement: [] for requirement in document_order}

    def add_note(target_requirement: str, related_requirement: str, phrases: Sequence[str]) -> None:
        part, output = components[related_requirement]
        notes[target_requirement].append(rng.choice(phrases).format(part=part, output=output))

    for prerequisite, dependent in edges:
        if rng.random() < 0.7:
            add_note(dependent, prerequisite, _DEPENDENT_PHRASES)
        else:
            add_note(prerequisite, dependent, _PREREQUISITE_PHRASES)
    # Distractors mention a later requirement, so treating one as a dependency misorders the plan.
    for index in rng.sample(range(len(order) - 1), 2):
        add_note(order[index], rng.choice(order[index + 1 :]), _DISTRACTOR_PHRASES)
    document = "\n".join(
        " ".join([f"{name}. The {part} produces the {output}.", *notes[name]])
        for name, (part, output) in components.items()
    )
    prompt = (
        f"Requirements for the {rng.choice(_SUBJECTS)} system:\n\n{document}\n\n"
        "Plan the work so that nothing is built before something it needs. End your reply with a "
        'numbered list in build order, one line for each requirement, in the form "1. R#".'
    )
    return PlanningTask(prompt, tuple(order), tuple(edges))


def _generate_graph(rng: Random, document_order: list[str]) -> tuple[list[str], list[Edge]]:
    """Return a valid order and edges that neither `document_order` nor its reverse satisfies."""
    while True:
        order = rng.sample(document_order, len(document_order))
        edges = [
            (prerequisite, dependent)
            for index, dependent in enumerate(order[1:], 1)
            for prerequisite in rng.sample(
                order[max(index - 3, 0) : index], min(index, 1 + index % 2)
            )
        ]
        if 0 < _count_satisfied_edges(edges, document_order) < len(edges):
            return order, edges
