"""Tests that the soak test's checks detect wrong replies and misrouted requests."""

import json

import pytest
from attrs import evolve

from benchmarks import traffic
from benchmarks.soak.audit import find_delivery_violations
from benchmarks.soak.directives import EngineDirective
from benchmarks.soak.scenarios import CORRECT, SoakResponse, SoakScenario, SoakViolationError

SCENARIO = SoakScenario(
    EngineDirective(7, "prompt", "pool"), "llm.pool", traffic.CHAT, True, False, None
)
EXPECTED_TOKENS = SCENARIO.directive.make_tokens("pool1")
DONE = b"data: [DONE]\n\n"
ERROR = b'data: {"error": {"code": "upstream_error", "message": "It failed."}}\n\n'


def make_stream_response(tokens, terminator, *, is_complete):
    events = [json.dumps({"choices": [{"delta": {"content": token}}]}) for token in tokens]
    body = "".join(f"data: {event}\n\n" for event in events).encode()
    return SoakResponse(200, {b"x-anvil-member": b"pool1"}, body + terminator, is_complete)


def test_the_expected_reply_passes():
    response = make_stream_response(EXPECTED_TOKENS, DONE, is_complete=True)
    assert SCENARIO.classify_response(response) == CORRECT


def test_a_well_formed_error_passes():
    response = make_stream_response(EXPECTED_TOKENS[:1], ERROR, is_complete=False)
    assert SCENARIO.classify_response(response) == "upstream_error"


@pytest.mark.parametrize(
    "reply",
    [
        make_stream_response(
            EngineDirective(13, "prompt", "pool").make_tokens("pool1"), DONE, is_complete=True
        ),
        make_stream_response(SCENARIO.directive.make_tokens("pool2"), DONE, is_complete=True),
        make_stream_response(EXPECTED_TOKENS[:-1], DONE, is_complete=True),
        make_stream_response(EXPECTED_TOKENS, b"", is_complete=True),
        make_stream_response(EXPECTED_TOKENS, b"", is_complete=False),
        SoakResponse(0, {}, b"", False),
        SoakResponse(502, {}, b"<html>", True),
    ],
)
def test_any_other_reply_is_a_violation(reply):
    with pytest.raises(SoakViolationError):
        SCENARIO.classify_response(reply)


def test_a_complete_reply_from_an_engine_that_disconnected_is_a_violation():
    scenario = evolve(SCENARIO, directive=EngineDirective(7, "cut", "pool"))
    with pytest.raises(SoakViolationError):
        scenario.classify_response(make_stream_response(EXPECTED_TOKENS, DONE, is_complete=True))


@pytest.mark.parametrize(
    ("name", "arrivals", "expected"),
    [
        ("llm.pool", "7 pool1", []),
        ("llm.pool", "7 pool1\n7 pool2", ["replayed"]),
        ("llm.pool", "7 fast", ["sent to another tier"]),
        ("llm.pool", "", ["answered by no engine"]),
        ("anvil/chat", "7 fast\n7 heavy", []),
        ("anvil/chat", "7 fast\n7 fast", ["replayed"]),
    ],
)
def test_a_replayed_or_misrouted_request_is_detected(tmp_path, name, arrivals, expected):
    (path := tmp_path / "arrivals").write_text(arrivals)
    violations = find_delivery_violations(path, [evolve(SCENARIO, name=name)], {7})
    assert [violation for violation, _ in violations] == expected
