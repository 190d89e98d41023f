"""Generation and grading of the built-in tasks."""

import ast
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anvil.config.sections.quality import WORK_CLASSES
from anvil.dialects.interfaces import ResponseConstraints
from anvil.evidence.tasks import generate_task, review
from anvil.evidence.tasks.base import find_last_json_object
from anvil.evidence.tasks.chat import ChatTask
from anvil.evidence.tasks.edits import EditTask
from anvil.evidence.tasks.planning import PlanningTask
from anvil.quality.verification.verifier import ModelReply, verify_reply
from tests.evidence.base import solve_task

parametrize_work_class = pytest.mark.parametrize("work_class", WORK_CLASSES)


@parametrize_work_class
def test_a_task_depends_only_on_its_seed_and_index(work_class):
    prompts = [
        generate_task(work_class, seed, index, 500).prompt for seed in (0, 1) for index in range(20)
    ]
    assert len(set(prompts)) == 40
    assert generate_task(work_class, 0, 0, 500).prompt == prompts[0]


@parametrize_work_class
@pytest.mark.parametrize("task_index", range(60))
def test_form_and_correctness_are_graded_separately(work_class, task_index):
    task = generate_task(work_class, 7, task_index, 500)
    correct_reply, incorrect_reply = solve_task(task), solve_task(task, is_correct=False)
    assert task.grade_reply(correct_reply).outcome == "correct"
    assert task.grade_reply(correct_reply.replace("\n", "\r\n")).outcome == "correct"
    assert task.grade_reply(incorrect_reply).outcome == "wrong"
    assert task.grade_reply("I would start with the basics.").outcome == "invalid"
    assert verify_reply(ModelReply(text=incorrect_reply), ResponseConstraints({})) is None


@parametrize_work_class
def test_repeating_the_question_is_not_graded_correct(work_class):
    tasks = [generate_task(work_class, 0, task_index, 500) for task_index in range(30)]
    assert all(task.grade_reply(task.prompt).outcome != "correct" for task in tasks)


FRAGMENTS = [
    "{",
    "}",
    '"line":',
    "1. R1",
    "\n",
    "- ",
    "<<<<<<< SEARCH\n",
    "=======\n",
    "\0",
    "9" * 5000,
    ">>>>>>> REPLACE\n",
    "    return total\n",
    "shop/rates.py\n",
    "(" * 300,
    '{"a":' * 2000,
]


@given(st.sampled_from(WORK_CLASSES), st.lists(st.sampled_from(FRAGMENTS) | st.text(), max_size=12))
def test_any_reply_gets_a_grade(work_class, fragments):
    grade = generate_task(work_class, 0, 0, 300).grade_reply("".join(fragments))
    assert grade.outcome in ("wrong", "invalid")


@pytest.mark.parametrize("task_index", range(100))
@pytest.mark.parametrize("is_reversed", [False, True])
def test_listing_requirements_in_document_order_or_reversed_fails(task_index, is_reversed):
    task = generate_task("planning", 0, task_index, 0)
    requirements = sorted(task.requirements, reverse=is_reversed)
    lines = [f"{number}. {name}: x" for number, name in enumerate(requirements, 1)]
    assert task.grade_reply("\n".join(lines)).outcome == "wrong"


PLAN = PlanningTask("", ("R2", "R1", "R3"), (("R2", "R1"), ("R2", "R3")))


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        ("1. R2\n2. R3\n3. R1", "correct"),
        ("1. **R2**: a\n   - after R3? no\n2) r1: b (needs R2)\n**Step 3:** R3", "correct"),
        ("Given:\n1. R1\n2. R2\n3. R3\nPlan:\n1. R2\n2. R1\n3. R3\nNote:\n1. R1 is big", "correct"),
        ("R2. The importer\n\nR1. The mapper\n  (after R2)\nR3. The scorer", "correct"),
        ("Needs:\n- R3: R2\n- R1: R2\n- R2: none\n\n1. R2\n2. R1\n3. R3", "correct"),
        ("1. R2\n2. R3\n3. R1\n\nCheck:\n1. R1 follows\n2. R2 is free\n3. R3 follows", "correct"),
        ("1. R2\n2. R3\n   1. It needs R2\n3. R1", "correct"),
        ("| # | Item |\n|---|---|\n| 1 | R2 |\n| 2 | R1 |\n| 3 | R3 |", "correct"),
        ("1. R2\n2. R1\n3. R3\nNo, rather:\n1. R3\n2. R2\n3. R1", "wrong"),
        ("1. R2\n2. R1", "wrong"),
        ("1. R2\n2. R1\n3. R3\n4. R9", "invalid"),
        ("1. R2\n2. R1\n3. R3\n4. R2", "invalid"),
    ],
)
def test_plan_formats_are_graded(reply, outcome):
    assert PLAN.grade_reply(reply).outcome == outcome


def test_a_wrong_plan_is_scored_on_coverage_and_order():
    detail = PLAN.grade_reply("1. R1\n2. R2\n3. R3").detail
    assert detail == "covers 3 of 3 requirements, and keeps 1 of 2 dependencies in order"


@pytest.mark.parametrize(
    ("search", "replacement", "outcome"),
    [
        ("b = 1", "b=(2)  # as asked", "correct"),
        ("a = 1", "a = 2", "wrong"),
        ("c = 1", "c = 2", "invalid"),
        ("b = 1", "b = = 2", "invalid"),
        ("b = 1", "raise SystemExit", "wrong"),
    ],
)
def test_edits_are_applied_and_compared_without_being_run(search, replacement, outcome):
    edit = EditTask("", {"m.py": "a = 1\nb = 1\n"}, {"m.py": "a = 1\nb = 2\n"})
    reply = f"```python\n<<<<<<< SEARCH\n{search}\n=======\n{replacement}\n>>>>>>> REPLACE\n```"
    assert edit.grade_reply(reply).outcome == outcome


@pytest.mark.parametrize(
    "heading", ["### b.py (uses a.py)", "`b.py`\nIt uses a.py, so:", "Now in b.py:"]
)
def test_a_mention_of_another_file_does_not_change_the_path_of_a_block(heading):
    edit = EditTask(
        "", {"a.py": "x = 1\n", "b.py": "y = 1\n"}, {"a.py": "x = 1\n", "b.py": "y = 2\n"}
    )
    block = "<<<<<<< SEARCH\ny = 1\n=======\ny = 2\n>>>>>>> REPLACE"
    assert edit.grade_reply(f"{heading}\n{block}").outcome == "correct"


def iter_function_results(source):
    """Yield the result and final arguments of the function in `source` for a range of inputs."""
    function, scope = ast.parse(source).body[0], {}
    exec(source, scope)
    values = [0, 1, 2, 4, 4000, "a.B.c A a", "abcd", [], [2, 1, 2], [1, 1, 4], {"k": 1}, {"j": 2}]
    values = values[:5] if len(function.args.args) > 2 else values
    for argument_values in product(values, repeat=len(function.args.args)):
        arguments = ast.literal_eval(repr(argument_values))
        try:
            yield scope[function.name](*arguments), arguments
        except TypeError, AttributeError, ValueError, ArithmeticError, LookupError:
            yield None


@pytest.mark.parametrize(
    ("template", "site"),
    [
        pytest.param(template, site, id=f"{template.partition('(')[0]}-{index}")
        for template in review.FUNCTION_TEMPLATES
        for index, site in enumerate(review.MUTATION_SITE.finditer(template))
    ],
)
def test_an_injected_bug_changes_the_behavior_of_its_function(template, site):
    mutated_template = template[: site.start()] + site[2] + template[site.end() :]
    original_results, mutated_results = (
        list(iter_function_results(review.MUTATION_SITE.sub(r"\1", text)))
        for text in (template, mutated_template)
    )
    assert mutated_results != original_results


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (
            "- 70 - 5 = 65 on the anchor shelf\n- 65 + 20 = **85**\n\n\u201cThat is all.\u201d",
            "correct",
        ),
        ("- 65 + 20 = 85 on the anchor shelf\n- So we have 80\nthat is all", "wrong"),
        ("- 83 84 85 86 87\n- anchor\nthat is all", "wrong"),
    ],
)
def test_a_chat_reply_must_contain_no_incorrect_total(reply, outcome):
    chat = ChatTask("", 85, frozenset({70, 65, 90}), 2, "anchor", "that is all", ",")
    assert chat.grade_reply(reply).outcome == outcome


def test_json_with_a_line_break_is_found_before_empty_braces():
    assert find_last_json_object('{"line": 3, "why": "a\nb"} as `counts = {}` shows')["line"] == 3


def test_the_last_object_is_found_among_prose():
    assert find_last_json_object('Use {x}. {"a": 1} or ```json\n{"a": {"b": "}"}}\n```') == {
        "a": {"b": "}"}
    }
