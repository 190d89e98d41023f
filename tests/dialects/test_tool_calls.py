"""Assembly, repair and translation of the tool calls in engine responses."""

import json

import pytest

from anvil.errors.api import ApiError
from tests.dialects.sdk_clients import parse_with_sdk, relay_and_parse
from tests.dialects.support import (
    ANTHROPIC,
    CHAT,
    MESSAGES,
    RESPONSES,
    InMemoryRelay,
    encode_named_event,
    encode_sse,
    for_each_client_path,
    load_recorded_response,
    make_chat_response,
    make_chat_stream,
    make_chunk,
    make_messages_response,
    make_messages_stream,
    make_request,
    make_text_block,
    make_tool_call_delta,
    make_tool_exchange,
    make_tool_use_block,
    make_user_message,
    parse_events,
    split_into_bytes,
)

OAK_ARGUMENTS, ELM_ARGUMENTS = '{"f":"oak.c"}', '{"f":"elm.c"}'
EXPECTED_CALLS = [("k1", "stat", {"f": "oak.c"}), ("k2", "stat", {"f": "elm.c"})]


def make_json_tool_call(arguments, call_id="k1", finish_reason="tool_calls"):
    (tool_call,) = make_tool_call_delta(arguments, "stat", call_id, None)["tool_calls"]
    return make_chat_response({"content": "", "tool_calls": [tool_call]}, finish_reason)


@for_each_client_path
@pytest.mark.parametrize("index", [0, None, 7])
def test_a_new_id_starts_a_new_call_whatever_its_index(path, index):
    stream = make_chat_stream(
        make_tool_call_delta(OAK_ARGUMENTS, "stat", "k1", index),
        make_tool_call_delta(ELM_ARGUMENTS, "stat", "k2", index),
    )
    assert relay_and_parse(path, stream).tool_calls == EXPECTED_CALLS


@for_each_client_path
def test_calls_without_ids_get_distinct_ids(path):
    tool_calls = relay_and_parse(
        path,
        make_chat_stream(
            make_tool_call_delta(OAK_ARGUMENTS, "stat"), make_tool_call_delta(ELM_ARGUMENTS, "stat")
        ),
    ).tool_calls
    assert [tool_call[1:] for tool_call in tool_calls] == [
        tool_call[1:] for tool_call in EXPECTED_CALLS
    ]
    assert tool_calls[0][0] and tool_calls[0][0] != tool_calls[1][0]


@for_each_client_path
def test_an_id_and_name_repeated_on_each_fragment_are_one_call(path):
    stream = make_chat_stream(
        make_tool_call_delta(OAK_ARGUMENTS[:4], "stat", "k1"),
        make_tool_call_delta(OAK_ARGUMENTS[4:], "stat", "k1"),
    )
    assert relay_and_parse(path, stream).tool_calls == EXPECTED_CALLS[:1]


def test_calls_are_numbered_from_zero_whatever_their_blocks():
    tool_blocks = [make_tool_use_block(f"k{index}", "stat", OAK_ARGUMENTS) for index in range(3)]
    stream = make_messages_stream(make_text_block("Look."), *tool_blocks, stop="tool_use")
    response = parse_events(
        InMemoryRelay(CHAT, make_request(CHAT, stream=True), ANTHROPIC).convert_chunks(stream)
    )
    tool_calls = [
        tool_call
        for event in response
        for tool_call in event["choices"][0]["delta"].get("tool_calls", ())
    ]
    assert [tool_call["index"] for tool_call in tool_calls if "id" in tool_call] == [0, 1, 2]


@for_each_client_path
def test_interleaved_fragments_are_grouped_by_call(path):
    stream = make_chat_stream(
        make_tool_call_delta(OAK_ARGUMENTS[:5], "stat", "k1"),
        make_tool_call_delta(ELM_ARGUMENTS[:5], "stat", "k2", 1),
        make_tool_call_delta(OAK_ARGUMENTS[5:]),
        make_tool_call_delta(ELM_ARGUMENTS[5:], index=1),
    )
    assert (
        relay_and_parse(path, stream).tool_calls
        == relay_and_parse(path, split_into_bytes(stream)).tool_calls
        == EXPECTED_CALLS
    )


@for_each_client_path
def test_interleaved_blocks_are_reordered(path):
    first, second = (
        make_tool_use_block("k1", "stat", OAK_ARGUMENTS[:5], OAK_ARGUMENTS[5:]),
        make_tool_use_block("k2", "stat", ELM_ARGUMENTS[:5], ELM_ARGUMENTS[5:]),
    )
    stream = encode_named_event("message_start", message=make_messages_response([]))
    for index, block in enumerate([first, second]):
        stream += encode_named_event("content_block_start", index=index, content_block=block[0])
    for step in (1, 2):
        for index, block in enumerate([first, second]):
            stream += encode_named_event("content_block_delta", index=index, delta=block[step])
    stream += encode_named_event("message_delta", delta={"stop_reason": "tool_use"})
    assert relay_and_parse(path, split_into_bytes(stream), ANTHROPIC).tool_calls == EXPECTED_CALLS


@for_each_client_path
def test_arguments_stream_as_they_arrive(path):
    converter = InMemoryRelay(path, make_request(path, stream=True)).converter
    assert b"stat" in converter.feed_data(
        encode_sse(make_chunk(make_tool_call_delta('{"f":"oa', "stat", "k1")))
    )
    assert b"k.c" in converter.feed_data(encode_sse(make_chunk(make_tool_call_delta('k.c"}'))))
    assert b"elm" in converter.feed_data(
        encode_sse(make_chunk(make_tool_call_delta('{"f":"elm', "stat", "k2", 1)))
    )


@for_each_client_path
def test_the_chunk_that_opens_a_block_keeps_its_payload(path):
    first = make_chunk({"role": "assistant", "content": "Checking."})
    response = relay_and_parse(
        path,
        encode_sse(
            first, make_chunk(make_tool_call_delta(OAK_ARGUMENTS, "stat", "k1"), "tool_calls")
        ),
    )
    assert (response.text, response.tool_calls) == ("Checking.", EXPECTED_CALLS[:1])


@for_each_client_path
@pytest.mark.parametrize("empty_value", [[], None])
def test_an_empty_list_is_not_a_call(path, empty_value):
    response = relay_and_parse(path, make_chat_stream({"content": "Hi", "tool_calls": empty_value}))
    assert (response.text, response.tool_calls, response.finish_reason) == ("Hi", [], "stop")


@for_each_client_path
@pytest.mark.parametrize("empty_value", ["", None])
@pytest.mark.parametrize("framing", ["stream", "single_chunk", "json"])
def test_a_call_without_arguments_gets_an_empty_object(path, empty_value, framing):
    empty_delta = make_tool_call_delta(empty_value, "stat", "k1")
    engine_data = {
        "stream": make_chat_stream(empty_delta, finish_reason="tool_calls"),
        "single_chunk": encode_sse(make_chunk(empty_delta, "tool_calls")),
        "json": make_json_tool_call(empty_value),
    }[framing]
    response = relay_and_parse(path, engine_data, stream=framing != "json")
    assert (response.tool_calls, response.finish_reason) == ([("k1", "stat", {})], "tool_calls")


@for_each_client_path
@pytest.mark.parametrize(("replayed", "repeated"), [("scan:0", "scan:0"), ("call0", "call_0")])
@pytest.mark.parametrize("stream", [True, False])
def test_an_id_from_an_earlier_turn_is_replaced(path, replayed, repeated, stream):
    history = [make_user_message("Hi"), *make_tool_exchange(path, replayed)]
    engine_data = (
        make_chat_stream(make_tool_call_delta(ELM_ARGUMENTS, "stat", repeated))
        if stream
        else make_json_tool_call(ELM_ARGUMENTS, repeated)
    )
    response = relay_and_parse(path, engine_data, stream=stream, history=history)
    ((call_id, name, arguments),) = response.tool_calls
    assert call_id not in (replayed, repeated)
    assert (name, arguments) == ("stat", {"f": "elm.c"})


@for_each_client_path
@pytest.mark.parametrize("stream", [True, False])
def test_stop_after_a_tool_call_becomes_tool_calls(path, stream):
    engine_data = (
        make_chat_stream(make_tool_call_delta({"n": 4}, "stat", "k1"), finish_reason="stop")
        if stream
        else make_json_tool_call({"n": 4}, finish_reason="stop")
    )
    response = relay_and_parse(path, engine_data, stream=stream)
    assert response.tool_calls == [("k1", "stat", {"n": 4})]
    assert response.finish_reason == "tool_calls"


def test_a_stream_keeps_one_id():
    stream = encode_sse(
        make_chunk({"content": "a"}),
        make_chunk({"content": "b"}) | {"id": "c2"},
        make_chunk(None, "stop") | {"id": "c3"},
    )
    response = parse_events(
        InMemoryRelay(CHAT, make_request(CHAT, stream=True)).convert_chunks(stream)
    )
    assert [event["id"] for event in response] == ["c1"] * 3


@for_each_client_path
def test_truncated_call_always_finishes_with_length(path):
    truncated_arguments = '{"body":"first li'
    stream = make_chat_stream(
        make_tool_call_delta(truncated_arguments, "stat", "k1"), finish_reason="tool_calls"
    )
    response = InMemoryRelay(path, make_request(path, stream=True)).convert_chunks(stream)
    assert parse_with_sdk(path, response).finish_reason == "length"
    assert b'first li\\"' not in response
    json_result = relay_and_parse(path, make_json_tool_call(truncated_arguments), stream=False)
    assert json_result.finish_reason == "length"
    assert [tool_call[2] for tool_call in json_result.tool_calls] == (
        [] if path == MESSAGES else [truncated_arguments]
    )


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
def test_call_truncated_before_its_arguments_is_omitted(path):
    response = relay_and_parse(
        path, make_chat_stream(make_tool_call_delta("", "stat", "k1"), finish_reason="length")
    )
    assert (response.tool_calls, response.finish_reason) == ([], "length")


def test_malformed_arguments_pass_to_chat_and_fail_for_messages():
    assert relay_and_parse(CHAT, make_json_tool_call("{oak}"), stream=False).tool_calls == [
        ("k1", "stat", "{oak}")
    ]
    with pytest.raises(ApiError, match="not a JSON object"):
        relay_and_parse(MESSAGES, make_json_tool_call("{oak}"), stream=False)


@for_each_client_path
def test_two_argument_objects_are_never_joined(path):
    stream = make_chat_stream(
        make_tool_call_delta(OAK_ARGUMENTS, "stat", "k1"),
        make_tool_call_delta(ELM_ARGUMENTS, "stat", "k2", 1),
        make_tool_call_delta(ELM_ARGUMENTS),
    )
    with pytest.raises(ApiError, match="finished tool call"):
        relay_and_parse(path, stream)


@for_each_client_path
@pytest.mark.parametrize(
    ("name", "count", "finish_reason"),
    [
        ("tool_call_stream", 1, "tool_calls"),
        ("tool_call_parallel_stream", 2, "tool_calls"),
        ("ollama/tool_call_parallel_stream", 2, "tool_calls"),
        ("tool_call_truncated_stream", 1, "length"),
    ],
)
def test_recorded_calls_are_relayed(path, name, count, finish_reason):
    response = relay_and_parse(path, load_recorded_response(name)[2])
    assert (len(response.tool_calls), response.finish_reason) == (count, finish_reason)


def test_text_after_a_tool_call_is_a_separate_item():
    stream = make_chat_stream("One.", make_tool_call_delta(OAK_ARGUMENTS, "stat", "k1"), "Two.")
    response = InMemoryRelay(RESPONSES, make_request(RESPONSES, stream=True)).convert_chunks(stream)
    output = parse_events(response)[-1]["response"]["output"]
    assert [item["type"] for item in output] == ["message", "function_call", "message"]
    assert parse_with_sdk(RESPONSES, response).text == "One.Two."


def test_tool_calls_are_tracked_per_choice():
    first_choice, second_choice = (
        make_chunk(make_tool_call_delta(OAK_ARGUMENTS, "stat", "k1")),
        make_chunk({"content": "No."}, index=1),
    )
    stream = encode_sse(
        first_choice, make_chunk(None, "stop"), second_choice, make_chunk(None, "stop", index=1)
    )
    response = parse_events(
        InMemoryRelay(CHAT, make_request(CHAT, stream=True, n=2)).convert_chunks(stream)
    )
    finish_reasons = {
        choice["index"]: choice["finish_reason"]
        for event in response
        for choice in event["choices"]
    }
    assert finish_reasons == {0: "tool_calls", 1: "stop"}
    assert "No." in json.dumps(response)
