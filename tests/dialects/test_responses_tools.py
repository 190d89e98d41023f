"""Custom, namespaced and search tools of the Responses dialect."""

import json

import pytest

from tests.dialects.sdk_clients import parse_with_sdk
from tests.dialects.support import (
    CHAT,
    CLOUD,
    RESPONSES,
    InMemoryRelay,
    build_engine_body,
    build_outbound,
    make_assistant_message,
    make_chat_stream,
    make_messages_stream,
    make_request,
    make_text_block,
    make_thinking_block,
    make_tool,
    make_tool_call_delta,
    make_tool_exchange,
    make_user_message,
    parse_events,
)

CUSTOM_TOOL = {
    "type": "custom",
    "name": "edit_raw",
    "format": {"syntax": "lark", "definition": "start: X"},
}
PATCH = '*** Begin "Patch"\n\\ 🦊 é'


def make_namespace(name, *names):
    return {
        "type": "namespace",
        "name": name,
        "tools": [make_tool(RESPONSES, tool_name) for tool_name in names],
    }


def get_sent_tool_names(body):
    return [tool["function"]["name"] for tool in build_engine_body(RESPONSES, body)["tools"]]


def relay_tool_call(body, name, *fragments, finish_reason="tool_calls"):
    stream = make_chat_stream(
        make_tool_call_delta("", name, "k1"),
        *map(make_tool_call_delta, fragments),
        finish_reason=finish_reason,
    )
    return InMemoryRelay(RESPONSES, body | {"stream": True}).convert_chunks(
        *stream.splitlines(keepends=True)
    )


def get_output_items(response):
    return parse_events(response)[-1]["response"]["output"]


def test_a_custom_tool_is_a_function_of_one_string_and_a_hosted_one_is_dropped():
    outbound = build_outbound(
        RESPONSES, make_request(RESPONSES, tools=[CUSTOM_TOOL, {"type": "web_search"}])
    )
    ((function,),) = [[tool["function"] for tool in json.loads(outbound.body)["tools"]]]
    assert function["parameters"]["required"] == ["input"]
    assert "start: X" in function["description"]
    assert outbound.dropped_features == ["tool:web_search"]


def test_a_custom_call_streams_its_input_text_and_can_be_replayed():
    body = make_request(RESPONSES, tools=[CUSTOM_TOOL])
    response = relay_tool_call(body, "edit_raw", *json.dumps({"input": PATCH}))
    assert parse_with_sdk(RESPONSES, response).finish_reason == "stop"
    assert [event["delta"] for event in parse_events(response) if "delta" in event] == list(PATCH)
    (item,) = get_output_items(response)
    assert (item["type"], item["input"]) == ("custom_tool_call", PATCH)
    body["input"] += [item, {"type": "custom_tool_call_output", "call_id": "k1", "output": "ok"}]
    _, assistant_message, result = build_engine_body(RESPONSES, body)["messages"]
    assert json.loads(assistant_message["tool_calls"][0]["function"]["arguments"]) == {
        "input": PATCH
    }
    assert result == {"role": "tool", "tool_call_id": "k1", "content": "ok"}


@pytest.mark.parametrize(
    ("arguments", "expected"), [('{"why":1,"input":"a"}', "a"), ('{"b":1}', '{"b":1}')]
)
def test_a_custom_call_with_unexpected_arguments_keeps_its_input(arguments, expected):
    response = relay_tool_call(make_request(RESPONSES, tools=[CUSTOM_TOOL]), "edit_raw", arguments)
    parse_with_sdk(RESPONSES, response)
    assert get_output_items(response)[0]["input"] == expected


def test_truncated_custom_call_has_no_done_event():
    response = relay_tool_call(
        make_request(RESPONSES, tools=[CUSTOM_TOOL]), "edit_raw", '{"input":"rm -r /tmp'
    )
    event_types = [event["type"] for event in parse_events(response)]
    assert "response.output_item.done" not in event_types
    assert event_types[-1] == "response.incomplete"


def test_namespaces_are_flattened_and_restored():
    body = make_request(
        RESPONSES,
        tools=[make_namespace("mcp__wiki", "lookup"), make_namespace("mcp__bugs", "lookup")],
    )
    assert get_sent_tool_names(body) == ["mcp__wiki__lookup", "mcp__bugs__lookup"]
    (item,) = get_output_items(relay_tool_call(body, "mcp__bugs__lookup", "{}"))
    assert (item["namespace"], item["name"]) == ("mcp__bugs", "lookup")
    body["input"].append(item)
    assert (
        build_engine_body(RESPONSES, body)["messages"][1]["tool_calls"][0]["function"]["name"]
        == "mcp__bugs__lookup"
    )


def test_flat_names_stay_distinct_and_short():
    tools = [
        make_tool(RESPONSES, "a__b"),
        make_namespace("a", "b"),
        make_namespace("n" * 70, "x", "y"),
    ]
    names = get_sent_tool_names(make_request(RESPONSES, tools=tools))
    assert len(set(names)) == 4
    assert max(map(len, names)) == 64
    (item,) = get_output_items(
        relay_tool_call(make_request(RESPONSES, tools=tools), names[1], "{}")
    )
    assert (item["namespace"], item["name"]) == ("a", "b")


def test_tools_may_come_as_input_items():
    extra = {
        "type": "additional_tools",
        "role": "developer",
        "tools": [make_namespace("clock", "sleep")],
    }
    assert get_sent_tool_names(make_request(RESPONSES, [extra, make_user_message("Hi")])) == [
        "clock__sleep"
    ]


def test_client_tool_search_loads_tools():
    body = make_request(RESPONSES, tools=[{"type": "tool_search", "execution": "client"}])
    (item,) = get_output_items(relay_tool_call(body, "tool_search", '{"query":\n"wiki"}'))
    assert (item["type"], item["arguments"]) == ("tool_search_call", {"query": "wiki"})
    search_output = {
        "type": "tool_search_output",
        "call_id": "k1",
        "tools": [make_namespace("wiki", "get")],
    }
    body["input"] += [item, search_output]
    assert get_sent_tool_names(body) == ["tool_search", "wiki__get"]
    assert build_engine_body(RESPONSES, body)["messages"][2]["tool_call_id"] == "k1"


@pytest.mark.parametrize("order", ["ABtab", "tABab", "ABatb"])
def test_calls_and_text_make_one_message_followed_by_the_results(order):
    items = dict(
        zip(
            "AaBb",
            make_tool_exchange(RESPONSES, "A") + make_tool_exchange(RESPONSES, "B"),
            strict=True,
        )
    )
    history = [
        make_user_message("Hi"),
        *(items.get(key, make_assistant_message("Both.")) for key in order),
    ]
    messages = build_engine_body(RESPONSES, make_request(RESPONSES, history))["messages"]
    _, assistant_message, *results = messages
    assert assistant_message["content"] == "Both."
    assert [tool_call["id"] for tool_call in assistant_message["tool_calls"]] == ["A", "B"]
    assert results == [make_tool_exchange(CHAT, "A")[1], make_tool_exchange(CHAT, "B")[1]]


def test_a_signature_makes_the_round_trip():
    body = make_request(RESPONSES, stream=True)
    response = InMemoryRelay(RESPONSES, body, CLOUD).convert_chunks(
        make_messages_stream(make_thinking_block("Hm."), make_text_block("A"))
    )
    body["input"] += [*get_output_items(response), make_user_message("Go")]
    thinking = build_engine_body(RESPONSES, body, CLOUD)["messages"][1]["content"][0]
    assert thinking == {"type": "thinking", "thinking": "Hm.", "signature": "sealed"}


def test_input_may_be_a_string():
    assert build_engine_body(RESPONSES, make_request(RESPONSES, input="Hi"))["messages"] == [
        make_user_message("Hi")
    ]


def test_malformed_custom_call_arguments_are_returned_unchanged():
    arguments = '{"input":"first\nsecond"}'
    response = relay_tool_call(make_request(RESPONSES, tools=[CUSTOM_TOOL]), "edit_raw", arguments)
    assert get_output_items(response)[0]["input"] == arguments
