"""Mapping of engine errors, and rejection of invalid requests."""

import json

import pytest

from anvil.dialects.registry import DIALECTS
from anvil.errors.api import ApiError, ErrorSource, make_overflow_error
from tests.dialects.support import (
    ANTHROPIC,
    CHAT,
    MESSAGES,
    OPENAI,
    RESPONSES,
    InMemoryRelay,
    build_outbound,
    encode_json,
    encode_sse,
    for_each_client_path,
    load_recorded_response,
    make_chat_stream,
    make_chunk,
    make_request,
    make_target,
    make_tool,
    make_tool_call_delta,
    make_tool_exchange,
    make_user_message,
    parse_request,
)


def parse_engine_error(status, body, headers=None, target=OPENAI):
    body = body if isinstance(body, bytes) else encode_json(body)
    return build_outbound(CHAT, make_request(CHAT), target).parse_error(status, headers or {}, body)


def get_rejection_message(path, body):
    with pytest.raises(ApiError) as raised:
        build_outbound(path, body, ANTHROPIC if path == CHAT else OPENAI)
    assert raised.value.status == 400
    return raised.value.message


@pytest.mark.parametrize(
    ("name", "status", "code", "error_source"),
    [
        ("overflow", 400, "context_length_exceeded", ErrorSource.CALLER),
        ("bad_json", 400, "invalid_request", ErrorSource.CALLER),
        ("image_unsupported", 400, "invalid_request", ErrorSource.CALLER),
        ("tool_history_bad_arguments", 400, "invalid_request", ErrorSource.CALLER),
        ("embeddings_overflow", 400, "invalid_request", ErrorSource.CALLER),
        ("chat_on_embedding_model", 400, "invalid_request", ErrorSource.CALLER),
        ("kv_exhausted_plain", 503, "kv_cache_full", ErrorSource.GATEWAY),
        ("chat_loading", 503, "engine_unavailable", ErrorSource.GATEWAY),
        ("bad_key", 502, "upstream_auth", ErrorSource.ENGINE),
        ("embeddings_unsupported", 502, "upstream_error", ErrorSource.ENGINE),
        ("ollama/unknown_model", 502, "upstream_error", ErrorSource.ENGINE),
    ],
)
def test_recorded_errors_map_to_status_code_and_source(name, status, code, error_source):
    engine_status, _, body = load_recorded_response(name)
    error = parse_engine_error(engine_status, body)
    assert (error.status, error.code, error.error_source) == (status, code, error_source)


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"type": "exceed_context_size_error", "n_prompt_tokens": 21000, "n_ctx": 16384}},
        {"error": {"message": "maximum context length is 16384 tokens. Got 21000."}},
        {"message": "Input length (21000 tokens) exceeds the maximum allowed length (16384)"},
        {"message": "The input (21000 tokens) is longer than the model's context length (16384)."},
        {"error": {"message": "prompt is too long: 21000 tokens > 16384 maximum"}},
    ],
)
def test_overflow_message_is_normalized(body):
    assert parse_engine_error(400, body).message == make_overflow_error(21000, 16384).message


def test_an_overflow_without_token_counts_uses_the_known_context():
    body = {"error": {"code": "context_length_exceeded", "message": "Too much."}}
    assert (
        "> 4096 maximum" in parse_engine_error(400, body, target=make_target(context=4096)).message
    )
    assert parse_engine_error(400, body).message.startswith("prompt is too long")


@for_each_client_path
def test_the_overflow_body_has_the_format_that_harnesses_match(path):
    body = json.loads(DIALECTS[path].encode_error_body(make_overflow_error(21000, 16384)))
    assert body.get("type") == ("error" if path == MESSAGES else None)
    assert body["error"]["type"] == "invalid_request_error"
    assert body["error"]["code"] == "context_length_exceeded"
    assert body["error"]["message"].startswith("prompt is too long: 21000 tokens > 16384")


@pytest.mark.parametrize(
    ("header_value", "expected_delay_s"), [(b"7", 7), (b"900", 30), (b"soon", 5), (b"0", 1)]
)
def test_rate_limit_keeps_clamped_retry_after(header_value, expected_delay_s):
    error = parse_engine_error(429, b"slow down", {b"retry-after": header_value})
    assert (error.status, error.retry_after) == (429, expected_delay_s)


def test_a_rejected_key_is_not_quoted():
    assert (
        "canary" not in parse_engine_error(401, {"error": "Incorrect key: canary-up***71"}).message
    )


def test_a_grammar_error_is_explained():
    error = parse_engine_error(
        400, {"error": {"message": "Failed to initialize samplers: failed to parse grammar"}}
    )
    assert "fewer tools or simpler schemas" in error.message


def test_multiplexer_errors_are_relayed_unchanged():
    log = "x" * 3000 + " maximum context length is 9"
    error = parse_engine_error(503, {"error": {"code": "recipe_start_failed", "message": log}})
    assert (error.status, error.code, error.message) == (503, "recipe_start_failed", log)


@pytest.mark.parametrize("body", [b"", b"<html>\xff", b"[" * 9999, b"null", b'{"error":7}'])
def test_unparsable_error_body_returns_502(body):
    assert parse_engine_error(500, body).status == 502


@for_each_client_path
@pytest.mark.parametrize(
    "event_format", [b'data: {"error":%b}', b"data: %b", b"event: error\ndata: %b", b"error: %b"]
)
def test_an_error_inside_a_stream_is_raised_before_any_output(path, event_format):
    error = encode_json(
        {"code": 400, "message": "This model's maximum context length is 9 tokens."}
    )
    converter = InMemoryRelay(path, make_request(path, stream=True)).converter
    assert converter.feed_data(encode_sse(make_chunk({"role": "assistant"}))) == b""
    with pytest.raises(ApiError) as raised:
        converter.feed_data(event_format % error + b"\n\n" + encode_sse(b"[DONE]"))
    assert raised.value.code == "context_length_exceeded"


@for_each_client_path
@pytest.mark.parametrize(
    ("name", "target"),
    [("kv_exhausted_stream_1", OPENAI), ("kv_exhausted_messages_stream", ANTHROPIC)],
)
def test_a_full_kv_pool_is_not_an_overflow(path, name, target):
    with pytest.raises(ApiError) as raised:
        InMemoryRelay(path, make_request(path, stream=True), target).convert_chunks(
            load_recorded_response(name)[2]
        )
    assert (raised.value.status, raised.value.code) == (503, "kv_cache_full")


@for_each_client_path
def test_an_aborted_reply_is_a_failure(path):
    with pytest.raises(ApiError, match="aborted the reply"):
        InMemoryRelay(path, make_request(path, stream=True)).convert_chunks(
            encode_sse(make_chunk({"content": "a"}, "abort"))
        )


@for_each_client_path
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"model":', "not valid JSON"),
        (b"[]", "Expected `object`"),
        (b'{"model":"\xe9"}', "not UTF-8"),
        (b'{"model":7}', r"\$.model"),
        (b'{"x":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deeply"),
    ],
    ids=range(6),
)
def test_a_bad_body_is_refused_with_its_cause(path, body, cause):
    with pytest.raises(ApiError, match=cause) as raised:
        parse_request(path, body)
    assert raised.value.status == 400


@for_each_client_path
def test_counts_over_their_limits_are_rejected(path):
    assert "length <= 20000" in get_rejection_message(
        path, make_request(path, [make_user_message("a")] * 20_001)
    )
    assert "length <= 2048" in get_rejection_message(
        path, make_request(path, tools=[make_tool(path)] * 2049)
    )
    with pytest.raises(ApiError) as raised:
        parse_request(path, make_request(path, extra=["many"] * 250_001))
    assert raised.value.status == 413


@for_each_client_path
def test_schemas_over_the_size_limit_are_rejected(path):
    assert "over 524288 bytes" in get_rejection_message(
        path, make_request(path, tools=[make_tool(path, schema={"a": "b" * 2**20})])
    )


@for_each_client_path
def test_deeply_nested_request_returns_400(path):
    nested_value = {"a": "@"}
    history = [
        make_user_message("Hi"),
        *make_tool_exchange(
            path, arguments=json.dumps(nested_value) if path == MESSAGES else nested_value
        ),
    ]
    body = make_request(
        path,
        history,
        tools=[make_tool(path, schema=nested_value)],
        chat_template_kwargs=nested_value,
    )
    statuses = set()
    for depth in [*range(800, 1000, 3), 50_000]:
        try:
            inbound = parse_request(
                path, encode_json(body).replace(b'"@"', b"[" * depth + b"]" * depth)
            )
            for dialect in ("openai", "anthropic"):
                assert call_at_stack_depth(
                    9,
                    inbound.build_outbound,
                    make_target(dialect, engine="llamacpp", thinking=True),
                )
        except ApiError as error:
            statuses.add(error.status)
    assert statuses == {400}


@for_each_client_path
def test_deeply_nested_response_returns_502(path):
    stream, statuses = make_chat_stream(make_tool_call_delta({"a": "@"}, "stat", "k1")), set()
    for depth in [*range(800, 1000), 50_000]:
        try:
            relay = InMemoryRelay(path, make_request(path, stream=True))
            assert relay.convert_chunks(stream.replace(b'"@"', b"[" * depth + b"]" * depth))
        except ApiError as error:
            statuses.add(error.status)
    assert statuses == {502}


def call_at_stack_depth(frame_count, build, target):
    return (
        call_at_stack_depth(frame_count - 1, build, target)
        if frame_count
        else build(target, stream=True)
    )


@for_each_client_path
def test_a_deep_schema_is_refused(path):
    schema = {}
    for _ in range(130):
        schema = {"not": schema}
    with pytest.raises(ApiError, match="nested over 128"):
        parse_request(
            path, make_request(path, tools=[make_tool(path, schema=schema)])
        ).get_constraints()


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"messages": []}, "must not be empty"),
        (CHAT, {"messages": [make_user_message(7)]}, "content"),
        (CHAT, {"messages": [make_user_message([{"type": "text"}])]}, "must be a string"),
        (CHAT, {"max_tokens": "9"}, "max_tokens"),
        (CHAT, {"n": 2}, "n above 1"),
        (CHAT, {"messages": [make_user_message([{"type": "input_audio"}])]}, "input_audio"),
        (CHAT, {"tool_choice": "required", "tools": []}, "no tools"),
        (MESSAGES, {"max_tokens": None}, "max_tokens is required"),
        (MESSAGES, {"messages": [{"role": "robot", "content": "a"}]}, "robot"),
        (
            MESSAGES,
            {"messages": [make_user_message([{"type": "image", "source": {"type": "file"}}])]},
            "'file'",
        ),
        (MESSAGES, {"tool_choice": {"type": "any"}}, "no tools"),
        (
            MESSAGES,
            {"tools": [make_tool(MESSAGES)], "tool_choice": {"type": "tool", "name": "x"}},
            "'x'",
        ),
        (RESPONSES, {"previous_response_id": "resp_1"}, "stores nothing"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (
            RESPONSES,
            {"input": [make_user_message([{"type": "input_image", "file_id": "f"}])]},
            "input_image",
        ),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "web_search"),
    ],
)
def test_invalid_or_untranslatable_field_is_named_in_the_error(path, fields, cause):
    assert cause in get_rejection_message(path, make_request(path, **fields))


def test_completions_need_an_openai_engine():
    with pytest.raises(ApiError, match="no /v1/completions"):
        build_outbound("/v1/completions", {"model": "m", "prompt": "a"}, ANTHROPIC)
