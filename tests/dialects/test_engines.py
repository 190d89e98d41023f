"""Request adaptations for engines and APIs that deviate from their dialect."""

import json

import pytest

from anvil.dialects.interfaces import EngineTarget
from anvil.dialects.response.engine_errors import parse_engine_error
from tests.dialects.support import (
    ANTHROPIC,
    CHAT,
    MESSAGES,
    NAMED_TOOL_CHOICES,
    OPENAI,
    RESPONSES,
    SCHEMA,
    build_engine_body,
    build_outbound,
    encode_json,
    for_each_client_path,
    make_assistant_message,
    make_request,
    make_target,
    make_text_part,
    make_tool,
    make_tool_exchange,
    make_user_message,
)

for_each_matching_dialect = pytest.mark.parametrize(
    ("path", "target"), [(CHAT, OPENAI), (MESSAGES, ANTHROPIC)]
)
LLAMA_MESSAGES = make_target("anthropic", engine="llamacpp")
SYSTEM_MESSAGE = {"role": "system", "content": "Helpers: lint"}
WRAPPED_SYSTEM_TEXT = "<system-message>\nHelpers: lint\n</system-message>"
EFFORT = {
    CHAT: {"reasoning_effort": "high"},
    MESSAGES: {"output_config": {"effort": "high"}},
    RESPONSES: {"reasoning": {"effort": "high"}},
}


@for_each_matching_dialect
@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("content", ["Helpers: lint", [make_text_part("Helpers: lint")]])
def test_late_system_message_is_inlined_in_passthrough(path, target, role, content):
    body = make_request(path, [make_user_message("Rename."), {"role": role, "content": content}])
    assert build_engine_body(path, body, target)["messages"] == [
        make_user_message(f"Rename.\n\n{WRAPPED_SYSTEM_TEXT}")
    ]
    assert (
        build_engine_body(path, body, make_target(target.dialect, local=False))["messages"]
        == body["messages"]
    )


@for_each_matching_dialect
def test_system_message_keeps_tool_pairs_adjacent_and_prefix_stable(path, target):
    tool_call, result = make_tool_exchange(path)
    history = [
        make_user_message("Go."),
        make_user_message("Now."),
        tool_call,
        SYSTEM_MESSAGE,
        result,
    ]
    first = build_engine_body(path, make_request(path, history), target)["messages"]
    assert first == [
        make_user_message("Go."),
        make_user_message("Now."),
        tool_call,
        result,
        make_user_message(WRAPPED_SYSTEM_TEXT),
    ]
    second = build_engine_body(
        path,
        make_request(path, [*history, *make_tool_exchange(path, "k2"), SYSTEM_MESSAGE]),
        target,
    )["messages"]
    assert second[: len(first)] == first


def test_system_message_merges_with_image_content():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    engine_body = build_engine_body(
        CHAT, make_request(CHAT, [make_user_message([image]), SYSTEM_MESSAGE])
    )
    assert engine_body["messages"] == [
        make_user_message([image, make_text_part(WRAPPED_SYSTEM_TEXT)])
    ]


def test_leading_developer_and_system_messages_are_merged():
    history = [
        {"role": "developer", "content": "Be brief."},
        SYSTEM_MESSAGE,
        make_user_message("Hi"),
    ]
    merged_message = {"role": "system", "content": "Be brief.\n\nHelpers: lint"}
    assert build_engine_body(CHAT, make_request(CHAT, history))["messages"] == [
        merged_message,
        make_user_message("Hi"),
    ]


@for_each_client_path
def test_llamacpp_gets_text_after_tool_results_in_a_separate_message(path):
    history = [make_user_message("Go."), *make_tool_exchange(path), make_user_message("And?")]
    if path == MESSAGES:
        history[2]["content"].append(make_text_part(history.pop()["content"]))
    *_, results, message = build_engine_body(path, make_request(path, history), LLAMA_MESSAGES)[
        "messages"
    ]
    assert [block["type"] for block in results["content"]] == ["tool_result"]
    assert message == make_user_message([make_text_part("And?")])


@for_each_client_path
@pytest.mark.parametrize(
    "target",
    [make_target(engine="ollama"), make_target("anthropic", engine="ollama"), LLAMA_MESSAGES],
)
def test_an_engine_that_ignores_tool_choice_gets_only_allowed_tools(path, target):
    tools = [make_tool(path), make_tool(path, "read")]
    none_choice = {"type": "none"} if path == MESSAGES else "none"
    assert "tools" not in build_engine_body(
        path, make_request(path, tools=tools, tool_choice=none_choice), target
    )
    named_choice = NAMED_TOOL_CHOICES[path]
    (sent_tool,) = build_engine_body(
        path, make_request(path, tools=tools, tool_choice=named_choice), target
    )["tools"]
    assert sent_tool.get("function", sent_tool)["name"] == "read"


@pytest.mark.parametrize("engine", ["llamacpp", "vllm", "sglang", "ollama"])
def test_hosted_tools_are_dropped_for_local_engines(engine):
    search = {"type": "web_search_20250305", "name": "web_search"}
    body = make_request(MESSAGES, tools=[search], system="Search.")
    outbound = build_outbound(MESSAGES, body, make_target("anthropic", engine=engine))
    fields = json.loads(outbound.body)
    assert ("tools" in fields, outbound.dropped_features) == (False, ["tool:web_search_20250305"])
    assert fields["system"][0] == make_text_part("Search.")
    assert "do not make up" in fields["system"][1]["text"]


def test_unsupported_output_format_becomes_a_system_instruction():
    body = make_request(
        MESSAGES, output_config={"format": {"type": "json_schema", "schema": SCHEMA}}
    )
    assert (
        json.dumps(SCHEMA) in build_engine_body(MESSAGES, body, LLAMA_MESSAGES)["system"][0]["text"]
    )


def test_an_unknown_local_engine_gets_reasoning_under_both_names():
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": ""}
    body = make_request(
        MESSAGES,
        [
            make_user_message("Hi"),
            make_assistant_message([thinking, make_text_part("Yes.")]),
            make_user_message("So?"),
        ],
    )
    expected = make_assistant_message("Yes.", reasoning_content="Hm.", reasoning="Hm.")
    assert build_engine_body(MESSAGES, body)["messages"][1] == expected


@for_each_client_path
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_vllm_and_sglang_get_an_effort_field_and_both_thinking_options(path, engine):
    engine_body = build_engine_body(
        path, make_request(path, **EFFORT[path]), make_target(engine=engine)
    )
    assert engine_body["reasoning_effort"] == "high"
    engine_body = build_engine_body(
        path, make_request(path), make_target(engine=engine, thinking=False)
    )
    assert engine_body["chat_template_kwargs"] == {"thinking": False, "enable_thinking": False}


def test_a_thinking_budget_below_the_minimum_is_never_sent():
    body = make_request(CHAT, max_tokens=500, reasoning_effort="low")
    assert build_engine_body(CHAT, body, ANTHROPIC)["thinking"] == {"type": "adaptive"}


@pytest.mark.parametrize(
    ("dialect", "model", "dropped"),
    [
        ("anthropic", "claude-sonnet-5", ["temperature"]),
        ("anthropic", "glm-5", []),
        ("openai", "gpt-5.5", ["temperature"]),
        ("openai", "gpt-4.1", []),
        ("openai", "deepseek-chat", []),
    ],
)
def test_sampling_is_dropped_for_cloud_models_that_reject_it(dialect, model, dropped):
    outbound = build_outbound(
        RESPONSES, make_request(RESPONSES, temperature=0), EngineTarget(dialect, model, local=False)
    )
    assert (outbound.dropped_features, b"temperature" in outbound.body) == (dropped, not dropped)


def test_effort_is_dropped_for_non_reasoning_openai_models():
    body = make_request(MESSAGES, **EFFORT[MESSAGES])
    outbound = build_outbound(MESSAGES, body, EngineTarget("openai", "gpt-4o", local=False))
    assert (outbound.dropped_features, b"effort" in outbound.body) == (["effort"], False)


def test_text_on_the_billing_line_is_kept():
    system = "x-anthropic-billing-header: cc_version=2.1.e51; cch=a5145;You are a coder."
    assert build_engine_body(MESSAGES, make_request(MESSAGES, system=system))["messages"][0] == {
        "role": "system",
        "content": "You are a coder.",
    }


@pytest.mark.parametrize(
    "message",
    [
        "the prompt is longer than the context length currently available to the model",
        "Trying to keep the first 21000 tokens when context the overflows. However, the model is "
        "loaded with context length of only 16384 tokens, which is not enough.",
        "`inputs` tokens + `max_new_tokens` must be <= 16384. Given: 21000 `inputs` tokens",
        "21000 tokens are too many for the context window of 16384",
    ],
)
def test_overflow_messages_of_other_engines_are_recognized(message):
    target = make_target(context=99999 if "16384" in message else 16384)
    error = parse_engine_error(400, {}, encode_json({"error": {"message": message}}), target)
    assert error.code == "context_length_exceeded"
    assert "> 16384 maximum" in error.message
