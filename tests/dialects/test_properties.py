"""Property tests: generated responses parsed by the SDKs, and mutated requests and responses."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anvil.dialects.registry import DIALECTS
from anvil.errors.api import ApiError
from tests.dialects.sdk_clients import SdkResult, relay_and_parse
from tests.dialects.support import (
    ALIAS,
    ANTHROPIC,
    CHAT,
    CLIENT_PATHS,
    CLOUD,
    ENGINE_TARGETS,
    JSON,
    LLAMA,
    MESSAGES,
    OPENAI,
    SSE,
    InMemoryRelay,
    encode_json,
    encode_sse,
    for_each_client_path,
    for_each_engine,
    get_at_path,
    iter_paths,
    load_recorded_requests,
    make_chat_response,
    make_chat_stream,
    make_messages_response,
    make_messages_stream,
    make_request,
    make_target,
    make_text_block,
    make_text_part,
    make_thinking_block,
    make_tool_call_delta,
    make_tool_exchange,
    make_tool_use_block,
    make_usage_chunk,
    make_user_message,
    parse_events,
    parse_request,
    split_at_offsets,
)

TEXTS = st.text(st.sampled_from('ab "\\\n\r{}\u2028é🦊') | st.characters(codec="utf-8"), max_size=8)
FRAGMENTS = st.lists(TEXTS.filter(bool), max_size=3)
OFFSETS = st.lists(st.integers(0, 5000), max_size=6)
SCALARS = st.none() | st.booleans() | st.integers(-2, 99) | TEXTS
ARGUMENTS = st.dictionaries(TEXTS, SCALARS | st.lists(SCALARS, max_size=2), max_size=3)
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def make_engine_responses(target, reasoning_texts, texts, tool_calls, finish_reason, offsets):
    """Return one engine response in both its streamed and its JSON form."""
    split_calls = [
        (call_id, name, split_at_offsets(json.dumps(arguments), *offsets))
        for call_id, name, arguments in tool_calls
    ]
    if target is OPENAI:
        deltas = [*({"reasoning_content": item} for item in reasoning_texts), *texts]
        for index, (call_id, name, fragments) in enumerate(split_calls):
            deltas.append(make_tool_call_delta(fragments[0], name, call_id, index))
            deltas += [make_tool_call_delta(item, index=index) for item in fragments[1:]]
        message = {"content": "".join(texts), "reasoning_content": "".join(reasoning_texts)}
        message["tool_calls"] = [
            make_tool_call_delta("".join(fragments), name, call_id, None)["tool_calls"][0]
            for call_id, name, fragments in split_calls
        ]
        usage = make_usage_chunk(10, 5, 3)
        stream = make_chat_stream(*deltas, finish_reason=finish_reason, usage=usage)
        return stream, make_chat_response(message, finish_reason, usage)
    blocks = [
        make_thinking_block(*reasoning_texts),
        make_text_block(*texts),
        *(
            make_tool_use_block(call_id, name, *fragments)
            for call_id, name, fragments in split_calls
        ),
    ]
    content = [{"type": "thinking", "thinking": "".join(reasoning_texts), "signature": "sealed"}]
    content.append(make_text_part("".join(texts)))
    content += [
        {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        for call_id, name, arguments in tool_calls
    ]
    stop = STOP_REASONS[finish_reason]
    response = make_messages_response(content, stop, output_tokens=5)
    return make_messages_stream(*blocks, stop=stop), encode_json(response)


@for_each_client_path
@for_each_engine
def test_sdks_parse_streamed_and_json_responses_identically(path, target):
    finish_reasons = st.sampled_from(["stop", "length"])

    @given(FRAGMENTS, FRAGMENTS, st.lists(ARGUMENTS, max_size=3), finish_reasons, OFFSETS)
    def check_example(reasoning_texts, texts, arguments, finish_reason, offsets):
        tool_calls = [(f"k{index}", f"tool{index}", item) for index, item in enumerate(arguments)]
        finish_reason = "tool_calls" if tool_calls else finish_reason
        stream, json_body = make_engine_responses(
            target, reasoning_texts, texts, tool_calls, finish_reason, offsets
        )
        expected = SdkResult(
            "".join(texts), "".join(reasoning_texts), tool_calls, finish_reason, (10, 3, 5), ALIAS
        )
        assert relay_and_parse(path, split_at_offsets(stream, *offsets), target) == expected
        assert (
            relay_and_parse(path, split_at_offsets(json_body, *offsets), target, stream=False)
            == expected
        )

    check_example()


UNEXPECTED_VALUES = SCALARS | st.sampled_from(
    [[], {}, [{}], [[]], 1e300, 2**70, "{", "{}", "tool_use", "text"]
)


@st.composite
def draw_mutation(draw, originals):
    """Draw one of `originals`, with a few values removed, replaced or copied within it."""
    value = json.loads(json.dumps(draw(st.sampled_from(originals))))
    for _ in range(draw(st.integers(1, 4))):
        if not (paths := list(iter_paths(value))[1:]):
            break
        *parents, key = draw(st.sampled_from(paths))
        action = draw(st.sampled_from(["remove", "replace", "replace", "copy"]))
        if action == "remove":
            del get_at_path(value, parents)[key]
        else:
            replacement = (
                get_at_path(value, draw(st.sampled_from(paths)))
                if action == "copy"
                else draw(UNEXPECTED_VALUES)
            )
            get_at_path(value, parents)[key] = json.loads(json.dumps(replacement))
    return value


def build_seed_requests(path):
    bodies = [
        body for recorded_path, body in load_recorded_requests().values() if recorded_path == path
    ]
    system_message = {"role": "developer", "content": [make_text_part("Be brief.")]}
    with_system_messages = make_request(
        path,
        [
            system_message,
            system_message,
            make_user_message([make_text_part("Go.")]),
            system_message,
            *make_tool_exchange(path),
            system_message,
        ],
    )
    return [
        with_system_messages,
        *(body | {"tools": body.get("tools", [])[-2:]} for body in bodies),
    ]


@for_each_client_path
@pytest.mark.parametrize(
    "target",
    [
        LLAMA,
        make_target(engine="ollama", strip_reasoning_history=True, output_limit=9),
        CLOUD,
        make_target("anthropic", engine="llamacpp"),
    ],
    ids=["llamacpp", "ollama", "cloud", "llamacpp-messages"],
)
def test_mutated_request_raises_only_api_error(path, target):
    @given(draw_mutation(build_seed_requests(path)))
    def check_example(body):
        try:
            inbound = parse_request(path, body)
            inbound.estimate_tokens()
            inbound.hash_prefix()
            inbound.get_constraints()
            list(inbound.iter_user_texts())
            assert json.loads(inbound.build_outbound(target, stream=True).body)["model"] == "served"
        except ApiError as error:
            assert error.status == 400
            assert json.loads(DIALECTS[path].encode_error_body(error))["error"]["message"]

    check_example()


TOOL_CALLS = [("k0", "a", {"f": "oak"}), ("k1", "b", {})]
ENGINE_RESPONSES = {
    target.dialect: make_engine_responses(
        target, ["Hm", "."], ["A", "B"], TOOL_CALLS, "tool_calls", [1, 7]
    )
    for target in ENGINE_TARGETS
}


def collect_stream_content(path, response):
    """Return the content of a stream, ignoring chunk boundaries and generated ids."""
    content = {}
    for event in parse_events(response):
        for key_path in iter_paths(event):
            value = get_at_path(event, key_path)
            name = key_path[-1] if key_path else None
            if isinstance(value, str) and name in CONTENT_FIELDS:
                key = (event.get("type"), event.get("index"), name) if path != CHAT else name
                content[str(key)] = content.get(str(key), "") + value
    return {key: value for key, value in content.items() if value}


CONTENT_FIELDS = {
    "content",
    "text",
    "thinking",
    "reasoning_content",
    "delta",
    "partial_json",
    "arguments",
}
CONTENT_FIELDS |= {"name", "finish_reason", "stop_reason"}


def try_convert_stream(path, target, chunks):
    relay = InMemoryRelay(path, make_request(path, stream=True), target)
    try:
        content = collect_stream_content(path, relay.convert_chunks(*chunks))
        return content, relay.converter.completion_info
    except ApiError:
        return None


@for_each_client_path
@for_each_engine
def test_mutated_stream_result_is_independent_of_chunking(path, target):
    @given(draw_mutation([parse_events(ENGINE_RESPONSES[target.dialect][0])]), OFFSETS)
    def check_example(payloads, offsets):
        stream = encode_sse(*payloads)
        expected = try_convert_stream(path, target, [stream])
        assert try_convert_stream(path, target, split_at_offsets(stream, *offsets)) == expected
        assert try_convert_stream(path, target, stream.splitlines(keepends=True)) == expected

    check_example()


@for_each_client_path
@for_each_engine
def test_mutated_json_response_raises_only_api_error(path, target):
    @given(draw_mutation([json.loads(ENGINE_RESPONSES[target.dialect][1])]))
    def check_example(response):
        try:
            relay = InMemoryRelay(path, make_request(path), target)
            assert json.loads(relay.convert_chunks(encode_json(response)))["model"] == ALIAS
        except ApiError as error:
            assert error.status >= 500

    check_example()


NOISE = st.binary(max_size=4) | st.sampled_from([rb"\ud83e", b"\n", b"\r", b'"', b"\xff", b"1e999"])


@given(
    st.sampled_from(CLIENT_PATHS),
    st.sampled_from(ENGINE_TARGETS),
    st.booleans(),
    st.integers(0, 5000),
    NOISE,
)
def test_inserted_bytes_raise_only_api_error(path, target, stream, offset, noise):
    corrupted = noise.join(split_at_offsets(ENGINE_RESPONSES[target.dialect][not stream], offset))
    try:
        assert InMemoryRelay(
            path, make_request(path, stream=stream), target, SSE if stream else JSON
        ).convert_chunks(corrupted)
    except ApiError as error:
        assert error.status >= 500
    body = encode_json(make_request(MESSAGES if target is ANTHROPIC else CHAT, system="Be brief."))
    try:
        assert (
            parse_request(path, noise.join(split_at_offsets(body, offset)))
            .build_outbound(target, stream=stream)
            .body.decode()
        )
    except ApiError as error:
        assert error.status == 400
