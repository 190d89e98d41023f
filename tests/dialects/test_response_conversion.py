"""Passthrough and translation of engine responses."""

import json

import pytest

from anvil.dialects.messages.writer import PLACEHOLDER_SIGNATURE
from anvil.dialects.response import reader
from anvil.dialects.response.block_writer import MAX_CHARACTERS
from anvil.dialects.response.events import CompletionInfo, TextDelta
from anvil.errors.api import ApiError, make_upstream_error
from anvil.wire.sse import MAX_EVENT_BYTES
from tests.dialects.sdk_clients import parse_with_sdk, relay_and_parse
from tests.dialects.support import (
    ALIAS,
    ANTHROPIC,
    CHAT,
    CLIENT_PATHS,
    CLOUD,
    JSON,
    LLAMA,
    MESSAGES,
    OPENAI,
    RESPONSES,
    SSE,
    InMemoryRelay,
    build_outbound,
    encode_json,
    encode_named_event,
    encode_sse,
    for_each_client_path,
    for_each_engine,
    load_recorded_response,
    make_assistant_message,
    make_chat_response,
    make_chat_stream,
    make_chunk,
    make_messages_response,
    make_messages_stream,
    make_request,
    make_target,
    make_text_block,
    make_text_part,
    make_thinking_block,
    make_tool,
    make_tool_call_delta,
    make_tool_use_block,
    make_usage_chunk,
    make_user_message,
    parse_events,
    parse_request,
    split_into_bytes,
)

UNSIGNED_THINKING = {"type": "thinking", "thinking": "Hm.", "signature": ""}
COMPLETIONS = "/v1/completions"


def make_streaming_relay(path, target=OPENAI, **fields):
    return InMemoryRelay(path, make_request(path, stream=True, **fields), target)


def test_chat_stream_passthrough_changes_only_the_model():
    stream = load_recorded_response("chat_stream_usage")[2]
    relay = make_streaming_relay(CHAT, stream_options={"include_usage": True})
    assert relay.convert_chunks(*split_into_bytes(stream)) == stream.replace(
        b'"smol"', b'"llm.primary"'
    )


@pytest.mark.parametrize(
    ("path", "name", "target"), [(CHAT, "chat", OPENAI), (CHAT, "tool_call_parallel", OPENAI)]
)
def test_json_response_passthrough_changes_only_the_model(path, name, target):
    body = load_recorded_response(name)[2]
    assert InMemoryRelay(path, make_request(path), target).convert_chunks(body) == body.replace(
        b'"smol"', b'"llm.primary"'
    )


def test_messages_stream_passthrough_keeps_unknown_blocks():
    search = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
    citation_delta = {"type": "citations_delta", "citation": {"url": "https://example.invalid"}}
    tool_call = make_tool_use_block("k1", "stat", "{}")
    tool_call[0]["caller"] = {"type": "direct"}
    stream = make_messages_stream(
        make_thinking_block("Hm."),
        [{"type": "redacted_thinking", "data": "abc"}],
        [search, {"type": "input_json_delta", "partial_json": '{"query":"oak"}'}],
        [*make_text_block("Oak."), citation_delta],
        tool_call,
        stop="tool_use",
    )
    assert make_streaming_relay(MESSAGES, CLOUD).convert_chunks(stream) == stream.replace(
        b"served", ALIAS.encode()
    )


def test_the_model_is_renamed_regardless_of_whitespace():
    content_chunk = make_chunk({"content": '"model":"served"'})
    stream = encode_sse(
        *(
            json.dumps(payload).encode()
            for payload in (content_chunk, content_chunk, make_chunk(None, "stop"))
        )
    )
    response = make_streaming_relay(CHAT).convert_chunks(stream)
    assert {payload["model"] for payload in parse_events(response)} == {ALIAS}
    assert parse_with_sdk(CHAT, response).text == '"model":"served"' * 2


@pytest.mark.parametrize("name", ["completions", "completions_stream"])
def test_completions_pass_through(name):
    _, content_type, body = load_recorded_response(name)
    relay = InMemoryRelay(
        COMPLETIONS, {"model": ALIAS, "prompt": "Hi", "stream": content_type == SSE}
    )
    response = relay.convert_chunks(body)
    assert b" Paris" in response
    assert b"smol" not in response
    assert relay.converter.completion_info.prompt_tokens == 5


@pytest.mark.parametrize(("name", "stream"), [("completions", True), ("completions_stream", False)])
def test_a_completion_is_converted_to_the_requested_framing(name, stream):
    _, content_type, body = load_recorded_response(name)
    request_body = {"model": ALIAS, "prompt": "Hi", "stream": stream}
    response = InMemoryRelay(COMPLETIONS, request_body, content_type=content_type).convert_chunks(
        body
    )
    payloads = parse_events(response) if stream else [json.loads(response)]
    assert "".join(payload["choices"][0]["text"] for payload in payloads).startswith(" Paris")


@for_each_client_path
def test_response_is_converted_when_engine_ignores_stream_flag(path):
    as_stream = InMemoryRelay(path, make_request(path, stream=True), content_type=JSON)
    assert (
        parse_with_sdk(path, as_stream.convert_chunks(make_chat_response({"content": "Hi"}))).text
        == "Hi"
    )
    as_plain = InMemoryRelay(path, make_request(path), content_type=SSE)
    assert (
        parse_with_sdk(path, as_plain.convert_chunks(make_chat_stream("Hi")), stream=False).text
        == "Hi"
    )


@for_each_client_path
@pytest.mark.parametrize("stream", [True, False])
def test_events_can_be_buffered_and_replayed(path, stream):
    inbound = parse_request(path, make_request(path, stream=stream))
    reader = inbound.build_outbound(OPENAI, stream=True).create_reader(SSE)
    response = make_chat_stream(
        {"reasoning": "Hm."}, "Look.", make_tool_call_delta("{}", "stat", "k1")
    )
    events = [
        *(event for data in split_into_bytes(response) for event in reader.feed_data(data)),
        *reader.feed_eof(),
    ]
    writer = inbound.create_writer()
    result = parse_with_sdk(
        path,
        writer.encode_heartbeat()
        + writer.write_events(events)
        + writer.finish_response(reader.completion_info),
        stream,
    )
    assert (result.thinking, result.text, result.tool_calls) == (
        "Hm.",
        "Look.",
        [("k1", "stat", {})],
    )


def test_each_change_of_delta_type_opens_a_block_with_reasoning_first():
    mixed = {"reasoning_content": "so yes.", "content": "Yes"}
    stream = make_chat_stream(
        mixed, make_tool_call_delta("{}", "stat", "k1"), {"reasoning_content": "more"}
    )
    response = make_streaming_relay(MESSAGES).convert_chunks(stream)
    block_types = [
        event["content_block"]["type"]
        for event in parse_events(response)
        if "content_block" in event
    ]
    assert block_types == ["thinking", "text", "tool_use", "thinking"]
    assert parse_with_sdk(MESSAGES, response).thinking == "so yes.more"


@for_each_client_path
@pytest.mark.parametrize(
    "names", [["reasoning"], ["reasoning_content"], ["reasoning", "reasoning_content"]]
)
@pytest.mark.parametrize("stream", [True, False])
def test_reasoning_is_read_once_under_either_name(path, names, stream):
    delta = dict.fromkeys(names, "try the lockfile") | {"content": "Done."}
    engine_data = make_chat_stream(delta) if stream else make_chat_response(delta)
    response = relay_and_parse(path, engine_data, stream=stream)
    assert (response.thinking, response.text) == ("try the lockfile", "Done.")


@pytest.mark.parametrize(
    ("target", "stream"),
    [
        (OPENAI, make_chat_stream({"reasoning": "Hm."})),
        (make_target("anthropic", engine="vllm"), make_messages_stream(make_thinking_block("Hm."))),
    ],
    ids=["openai", "vllm"],
)
def test_streamed_local_thinking_gets_a_placeholder_signature(target, stream):
    response = make_streaming_relay(MESSAGES, target).convert_chunks(stream)
    assert PLACEHOLDER_SIGNATURE.encode() in response


@pytest.mark.parametrize(
    ("target", "engine_body"),
    [
        (OPENAI, make_chat_response({"reasoning": "Hm."})),
        (ANTHROPIC, encode_json(make_messages_response([UNSIGNED_THINKING]))),
    ],
    ids=["openai", "anthropic"],
)
def test_local_thinking_in_a_json_response_gets_a_placeholder_signature(target, engine_body):
    response = InMemoryRelay(MESSAGES, make_request(MESSAGES), target).convert_chunks(engine_body)
    expected = UNSIGNED_THINKING | {"signature": PLACEHOLDER_SIGNATURE}
    assert json.loads(response)["content"] == [expected]


@for_each_client_path
def test_overlapping_llamacpp_blocks_are_reordered(path):
    response = relay_and_parse(
        path,
        split_into_bytes(load_recorded_response("messages_thinking_then_text_stream")[2]),
        ANTHROPIC,
    )
    assert (response.thinking, response.text, response.usage) == (
        "It is Paris.\n",
        "Paris.",
        (110, 0, 13),
    )
    response = relay_and_parse(
        path, load_recorded_response("messages_tool_use_stream")[2], ANTHROPIC
    )
    assert [tool_call[1:] for tool_call in response.tool_calls] == [
        ("get_weather", {"city": "Paris"})
    ]


@for_each_client_path
def test_the_last_prompt_token_count_from_ollama_is_used(path):
    stream = load_recorded_response("ollama/messages_stream")[2]
    assert relay_and_parse(path, stream, ANTHROPIC).usage[0] == 16


@for_each_client_path
def test_usage_is_always_requested_and_read_after_the_finish_reason(path):
    request_body = json.loads(build_outbound(path, make_request(path, stream=True)).body)
    assert request_body["stream_options"] == {"include_usage": True}
    relay = make_streaming_relay(path)
    response = relay.convert_chunks(make_chat_stream("Hi", usage=make_usage_chunk(7300, 55)))
    assert relay.converter.completion_info == CompletionInfo("stop", None, 7300, 0, 55)
    assert parse_with_sdk(path, response).usage == (None if path == CHAT else (7300, 0, 55))


def test_message_start_has_an_estimate():
    relay = make_streaming_relay(MESSAGES, system="word " * 4000)
    first_event = parse_events(relay.convert_chunks(make_chat_stream("Hi")))[0]
    assert 3000 < first_event["message"]["usage"]["input_tokens"] < 6000


def test_timings_survive_when_the_usage_chunk_is_withheld():
    *_, last_event = parse_events(
        make_streaming_relay(CHAT).convert_chunks(load_recorded_response("chat_stream_usage")[2])
    )
    assert "timings" in last_event
    assert "usage" not in last_event
    assert last_event["choices"][0]["finish_reason"]


@for_each_client_path
def test_cached_tokens_are_counted_once(path):
    stream = make_chat_stream("Hi", usage=make_usage_chunk(9000, 1, 8200))
    assert relay_and_parse(path, stream).usage == (9000, 8200, 1)
    stream = make_messages_stream(make_text_block("Hi"))
    assert relay_and_parse(path, stream, ANTHROPIC).usage == (10, 3, 5)


def test_input_tokens_are_never_negative():
    response = InMemoryRelay(MESSAGES, make_request(MESSAGES)).convert_chunks(
        make_chat_response({}, usage=make_usage_chunk(5, 1, 9))
    )
    assert json.loads(response)["usage"]["input_tokens"] == 0


@pytest.mark.parametrize("name", ["stop_reason", "matched_stop"])
@pytest.mark.parametrize(
    ("matched", "reason"), [("@@END", "stop_sequence"), (2, "end_turn"), (None, "end_turn")]
)
def test_a_matched_stop_string_is_named(name, matched, reason):
    response = make_streaming_relay(MESSAGES, stop_sequences=["@@END"]).convert_chunks(
        make_chat_stream("Hi", **{name: matched})
    )
    sequence = matched if reason == "stop_sequence" else None
    assert parse_events(response)[-2]["delta"] == {"stop_reason": reason, "stop_sequence": sequence}


def test_llamacpp_end_turn_at_a_stop_string_is_corrected():
    response = InMemoryRelay(MESSAGES, make_request(MESSAGES), ANTHROPIC).convert_chunks(
        load_recorded_response("messages_stop")[2]
    )
    assert json.loads(response)["stop_reason"] == "stop_sequence"


@for_each_client_path
@pytest.mark.parametrize("deltas", [[{"reasoning_content": "Well"}], []])
def test_exhausted_output_limit_finishes_with_length(path, deltas):
    response = relay_and_parse(path, make_chat_stream(*deltas, finish_reason="length"))
    assert (response.text, response.finish_reason, response.usage) == ("", "length", (10, 0, 5))


@for_each_client_path
def test_characters_survive_any_split(path):
    sample_text = "größe 森 🦊 \u2028\x85"
    stream = make_chat_stream(
        sample_text,
        make_tool_call_delta(json.dumps({"f": sample_text}, ensure_ascii=False), "stat", "k1"),
    )
    response = relay_and_parse(path, split_into_bytes(stream))
    assert (response.text, response.tool_calls[0][2]) == (sample_text, {"f": sample_text})


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
@pytest.mark.parametrize("invalid_bytes", [rb"\ud83e", b"\xf0\x9f"])
def test_an_incomplete_character_from_the_engine_is_replaced(path, invalid_bytes):
    assert (
        relay_and_parse(path, make_chat_stream("a@b").replace(b"@", invalid_bytes)).text
        == "a\ufffdb"
    )


@for_each_client_path
@pytest.mark.parametrize(
    "change",
    [
        (b"\n", b"\r\n"),
        (b"\n", b"\r"),
        (b"data: ", b"data:"),
        (b',"choices"', b',\ndata: "choices"'),
        (b"data: ", b":\n\ndata: "),
    ],
)
def test_any_valid_sse_framing_is_normalized(path, change):
    stream = make_chat_stream("One", " two")
    response = make_streaming_relay(path, stream_options={"include_usage": True}).convert_chunks(
        *split_into_bytes(stream.replace(*change))
    )
    assert parse_with_sdk(path, response) == relay_and_parse(path, stream)
    assert all(line.startswith((b"data: ", b"event: ")) for line in response.split(b"\n") if line)
    assert b"\r" not in response


def test_a_long_event_is_relayed_and_an_oversized_one_fails():
    assert len(relay_and_parse(CHAT, make_chat_stream("x" * 3_000_000)).text) == 3_000_000
    with pytest.raises(ApiError, match=f"over {MAX_EVENT_BYTES} bytes"):
        make_streaming_relay(CHAT).convert_chunks(b"data: ", *[b"x" * 2**20] * 17)


@for_each_client_path
def test_a_json_response_has_a_size_limit(path):
    with pytest.raises(ApiError, match=f"over {reader.MAX_PLAIN_BYTES} bytes"):
        InMemoryRelay(path, make_request(path)).convert_chunks(*[b" " * 2**20] * 33)


@for_each_client_path
@pytest.mark.parametrize(
    ("target", "stream"),
    [
        (OPENAI, encode_sse(make_chunk({"content": "a"}), make_chunk({"content": "b"}))),
        (OPENAI, encode_sse(make_chunk({"content": "a"}), b"[DONE]")),
        (OPENAI, load_recorded_response("ollama/runner_dies_mid_stream")[2]),
        (OPENAI, b""),
        (
            ANTHROPIC,
            make_messages_stream(make_text_block("a")).partition(b"event: message_delta")[0],
        ),
    ],
    ids=["closed", "done", "ollama", "empty", "messages"],
)
def test_stream_without_finish_reason_raises_truncation_error(path, target, stream):
    with pytest.raises(ApiError) as raised:
        make_streaming_relay(path, target).convert_chunks(stream)
    assert (raised.value.status, raised.value.code) == (502, "upstream_truncated")


def test_a_missing_terminator_is_supplied_and_only_at_the_end():
    converter = make_streaming_relay(CHAT).converter
    assert b"stop" not in converter.feed_data(
        encode_sse(make_chunk({"content": "a"}), make_chunk(None, "stop"))[:-1]
    )
    assert converter.feed_eof().endswith(b'"stop"}]}\n\ndata: [DONE]\n\n')


@for_each_client_path
def test_nothing_is_sent_before_the_first_output(path):
    converter = make_streaming_relay(path).converter
    assert (
        converter.feed_data(
            b":\n\n" * 3 + encode_sse(make_chunk({"role": "assistant", "content": ""}))
        )
        == b""
    )
    assert b"Hi" in converter.feed_data(encode_sse(make_chunk({"content": "Hi"})))
    converter = make_streaming_relay(path, ANTHROPIC).converter
    assert (
        converter.feed_data(
            encode_named_event("message_start", message=make_messages_response([]))
            + encode_named_event("ping")
        )
        == b""
    )


@for_each_client_path
@for_each_engine
def test_heartbeats_at_any_position_leave_content_unchanged(path, target):
    stream = make_chat_stream(
        {"reasoning_content": "Hm."},
        "A",
        "B",
        make_tool_call_delta("{", "stat", "k1"),
        make_tool_call_delta("}"),
    )
    if target is ANTHROPIC:
        blocks = (
            make_thinking_block("Hm."),
            make_text_block("A", "B"),
            make_tool_use_block("k1", "stat", "{", "}"),
        )
        stream = make_messages_stream(*blocks, stop="tool_use")
    relay = make_streaming_relay(path, target, stream_options={"include_usage": True})
    response = b""
    for line in stream.splitlines(keepends=True):
        response += relay.writer.encode_heartbeat() + relay.converter.feed_data(line)
    assert parse_with_sdk(path, response + relay.convert_chunks()) == relay_and_parse(
        path, stream, target
    )


def test_heartbeats_use_the_event_type_that_each_client_counts():
    chat, messages, responses = (make_streaming_relay(path).writer for path in CLIENT_PATHS)
    for _ in range(2):
        assert chat.encode_heartbeat() == b": keep-alive\n\n"
        assert parse_events(messages.encode_heartbeat())[-1]["delta"] == {
            "type": "text_delta",
            "text": "",
        }
        assert parse_events(responses.encode_heartbeat())[-1]["type"] == "response.in_progress"


@pytest.mark.parametrize("initial_events", [[], [TextDelta("Hi")]])
def test_a_failure_is_framed_for_each_caller(initial_events):
    writers = [make_streaming_relay(path).writer for path in CLIENT_PATHS]
    chat, messages, responses = (
        writer.write_events(initial_events)
        + writer.encode_error_event(make_upstream_error("Gone."))
        for writer in writers
    )
    assert parse_events(chat)[-1]["error"]["message"] == "Gone."
    assert b"event: error\n" in messages
    assert parse_events(messages)[-1]["error"]["type"] == "api_error"
    assert parse_events(responses)[0]["type"] == "response.created"
    assert parse_events(responses)[-1]["type"] == "response.failed"
    assert parse_events(responses)[-1]["response"]["error"]["message"] == "Gone."
    assert b"[DONE]" not in chat
    assert b"message_stop" not in messages


@for_each_client_path
def test_silently_truncated_prompt_raises_overflow_error(path):
    ollama, long_history = (
        make_target(engine="ollama", context=131072),
        [make_user_message("word " * 9000)],
    )
    converter = InMemoryRelay(path, make_request(path, long_history, stream=True), ollama).converter
    output = converter.feed_data(make_chat_stream("Hi", usage=make_usage_chunk(2000)))
    assert b'"stop"' not in output
    with pytest.raises(ApiError, match=r"prompt is too long: 10\d{3} tokens > 2000"):
        converter.feed_eof()
    with pytest.raises(ApiError, match="prompt is too long"):
        InMemoryRelay(path, make_request(path, long_history), ollama).convert_chunks(
            load_recorded_response("ollama/overflow")[2]
        )


@for_each_client_path
def test_tools_omitted_by_template_do_not_count_as_truncation(path):
    tools = [make_tool(path, schema={"description": "word " * 9000})]
    assert (
        relay_and_parse(
            path, make_chat_stream("Hi"), make_target(engine="ollama"), tools=tools
        ).text
        == "Hi"
    )


@for_each_client_path
def test_calls_that_failed_their_schema_are_never_delivered(path):
    response = make_messages_stream(
        make_tool_use_block("k1", "stat", "{}"), stop="schema_enforcement_failed"
    )
    with pytest.raises(ApiError, match="does not fit its schema"):
        relay_and_parse(path, response, CLOUD)


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
def test_translated_response_has_a_character_limit(path):
    converter = make_streaming_relay(path, OPENAI).converter
    half = encode_sse(make_chunk({"content": "a" * (MAX_CHARACTERS // 2)}))
    assert converter.feed_data(half) and converter.feed_data(half)
    with pytest.raises(ApiError, match=f"over {MAX_CHARACTERS} characters"):
        converter.feed_data(encode_sse(make_chunk({"content": "a"})))


def test_a_refusal_and_parts_are_text():
    assert (
        relay_and_parse(
            MESSAGES, make_chat_stream({"refusal": "No."}, finish_reason="content_filter")
        ).text
        == "No."
    )
    assert (
        relay_and_parse(MESSAGES, make_chat_stream({"content": [make_text_part("Hi")]})).text
        == "Hi"
    )


def test_a_prefill_is_continued_and_not_repeated():
    history = [make_user_message("Capital?"), make_assistant_message("It is")]
    stream = make_chat_stream("It", " is P", "aris")
    assert (
        relay_and_parse(MESSAGES, split_into_bytes(stream), LLAMA, history=history).text == " Paris"
    )
    assert (
        relay_and_parse(MESSAGES, make_chat_stream(" Paris"), LLAMA, history=history).text
        == " Paris"
    )
    request_body = json.loads(
        build_outbound(MESSAGES, make_request(MESSAGES, history), make_target(engine="vllm")).body
    )
    assert (request_body["continue_final_message"], request_body["add_generation_prompt"]) == (
        True,
        False,
    )
