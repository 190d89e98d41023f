"""Tests of the work class classifier, on plain prompts and inside harness requests."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anvil.config.sections.quality import WORK_CLASSES
from anvil.quality.classifier import fit
from anvil.quality.classifier.classification import classify_request
from tests.dialects.support import load_recorded_requests
from tests.quality.harness_prompts import classify_in_recorded_request

PROMPTS = {
    "planning": "Plan how we move the invoices to the new ledger.",
    "review": "Review my changes to the parser for bugs.",
    "quick-edit": "Fix the typo in the error message in cli.py.",
    "multi-file-refactor": "Rename Ledger to Book across the whole codebase.",
    "chat": "What is a semaphore?",
}
RECORDED_TURNS = {
    name: recording for name, recording in load_recorded_requests().items() if "turn" in name
}
DOCUMENT = "".join(
    f"Section {n}. The service must check each order, and change its state to paid.\n\n"
    for n in range(3000)
)
NOISE = "Plan the architecture. Review it. Refactor every module across the codebase."


@pytest.mark.parametrize("name", RECORDED_TURNS)
@pytest.mark.parametrize("work_class", PROMPTS)
def test_every_turn_of_a_harness_keeps_the_class_of_the_users_request(name, work_class):
    assert classify_in_recorded_request(*RECORDED_TURNS[name], PROMPTS[work_class]) == work_class


@pytest.mark.parametrize(
    "turns",
    [
        [f"<system-reminder>\n{NOISE * 900}\n</system-reminder>\n\n%s"],
        [f"<task>\n%s\n</task>\n<environment_details>{NOISE}</environment_details>"],
        [f"%s\n\n# *SEARCH/REPLACE block* Rules:\n{NOISE}"],
        ["%s", f"# AGENTS.md instructions for /app\n{NOISE}"],
        [f"I ran this command:\n\n{NOISE}", "I added these files to the chat: plan.md", "%s"],
        [f"<<<BEGIN_INTERNAL_CONTEXT>>>\n{NOISE}\n<<<END_INTERNAL_CONTEXT>>>", "%s"],
        [f"{NOISE}\n^^^ Expected `=======`", "%s"],
        ["%s\n\nReply in English.\n", f"I am working with you on code in a repo.\n{NOISE * 900}"],
        [f"%s\n\nYou are diligent and tireless!\n{NOISE}"],
        ["go on", "^C KeyboardInterrupt", f"I did `git reset --hard HEAD~1`. {NOISE}", "%s"],
        ["yes, go on", "%s"],
        ["%s", NOISE],
    ],
    ids=lambda turns: turns[0][:30],
)
@pytest.mark.parametrize("work_class", PROMPTS)
def test_only_the_users_latest_request_is_classified(turns, work_class):
    assert classify_request(turn.replace("%s", PROMPTS[work_class]) for turn in turns) == work_class


@pytest.mark.parametrize(
    "text",
    [
        f"Write an implementation plan for this.\n\n{DOCUMENT}",
        f"Design the architecture for the system below.\n\n{DOCUMENT}",
        f"{DOCUMENT}Break this down into tasks, in order.",
        f"{DOCUMENT}Now draft a rollout plan for all of it.\n\n{DOCUMENT}",
        f"<document>{DOCUMENT}</document>\nHow should we sequence this work?",
        f"Give me a roadmap.\n```\n{DOCUMENT}```",
        "Plan the migration. " + "word " * 50_000,
        f"{DOCUMENT * 30}Break this down into tasks, in order.",
    ],
    ids=range(8),
)
def test_a_long_planning_request_is_still_planning(text):
    assert classify_request([text]) == "planning"


def test_a_question_about_a_long_document_is_long_context():
    assert classify_request([f"{DOCUMENT}What does section 9 say?"]) == "long-context"
    assert classify_request(["What does section 9 say?", DOCUMENT]) == "long-context"
    assert classify_request([f"Review this.\n\n{DOCUMENT}"]) == "review"
    assert classify_request([f"Summarize this.\n\n{DOCUMENT}"]) == "long-context"


@pytest.mark.parametrize(
    "text",
    [
        *("", "?", "hello", "hmm", "\u4f60\u597d", "Think step by step: what is 17 * 23?"),
        *("Which planes have the longest range?", "What is a query plan?", "the design"),
    ],
)
def test_trivial_or_ambiguous_text_is_never_planning(text):
    assert classify_request([text]) in ("chat", "quick-edit")


FRAGMENTS = ["<a-b>", "</a-b>", "<task>", "</task>", "<<<BEGIN_A>>>"]
FRAGMENTS += ["```", "\n", "plan ", "x" * 700]


@given(
    st.lists(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=9)).map("".join), max_size=3)
)
def test_any_text_gets_a_class(turns):
    assert classify_request(turns) in WORK_CLASSES


def test_shipped_weights_match_a_refit_on_the_examples():
    shipped = json.loads((fit.DATA_DIRECTORY / "weights.json").read_bytes())
    fitted = fit.fit_weights(list(fit.load_examples()))
    assert shipped.keys() == fitted.keys()
    differences = (
        abs(shipped_weight - fitted_weight)
        for feature in fitted
        for shipped_weight, fitted_weight in zip(shipped[feature], fitted[feature], strict=True)
    )
    assert max(differences) < 0.02
