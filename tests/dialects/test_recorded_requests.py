"""Requests that real harnesses sent."""

import pytest

from tests.dialects.support import (
    CLOUD,
    LLAMA,
    MESSAGES,
    build_engine_body,
    load_recorded_requests,
    parse_request,
)

RECORDED = load_recorded_requests()
APPEND_ONLY_HARNESSES = [
    "claude-code",
    "codex",
    "pi",
    "pi/messages",
    "opencode",
    "opencode/responses",
]


@pytest.mark.parametrize("name", RECORDED)
@pytest.mark.parametrize("target", [LLAMA, CLOUD], ids=["llamacpp", "cloud"])
def test_every_recorded_request_is_accepted(name, target):
    path, body = RECORDED[name]
    assert parse_request(path, body).estimate_tokens().lower_bound > 0
    engine_body = build_engine_body(path, body, target)
    assert engine_body["model"] == "served"
    if path.startswith(MESSAGES) != (target is CLOUD):
        assert "system" not in [message["role"] for message in engine_body["messages"][1:]]


@pytest.mark.parametrize("harness", APPEND_ONLY_HARNESSES)
def test_translation_preserves_the_prefix_between_turns(harness):
    turns = [RECORDED[f"{harness}/turn{number}"] for number in (1, 2, 3)]
    first, second, third = (build_engine_body(path, body, LLAMA) for path, body in turns)
    for earlier, later in ((first, second), (second, third)):
        assert later["tools"] == earlier["tools"]
        assert later["messages"][: len(earlier["messages"])] == earlier["messages"]
    assert len({parse_request(path, body).hash_prefix() for path, body in turns}) == 1


def test_prefix_hash_differs_for_conversations_sharing_a_system_prompt():
    path, body = RECORDED["pi/turn1"]
    other = body | {"messages": [body["messages"][0], {"role": "user", "content": "Other."}]}
    assert parse_request(path, body).hash_prefix() != parse_request(path, other).hash_prefix()
