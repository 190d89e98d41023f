"""The limit on JSON nesting, in the scanner, in every dialect, and in an engine's replies."""

import json
import re
from itertools import accumulate
from unittest.mock import patch

import pytest
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st

from anvil.dialects import json_depth
from anvil.dialects.codec import classify_arguments
from anvil.dialects.json_depth import DEPTH_ERROR_MESSAGE, MAX_JSON_DEPTH, is_too_deep
from anvil.dialects.request.inbound import MAX_UNSPLIT_BYTES
from anvil.dialects.request.unparsed import check_unparsed_depth
from anvil.errors.api import ApiError
from anvil.quality.verification.cpu_budget import CpuBudget
from anvil.quality.verification.json_schema import check_json_schema
from benchmarks import traffic
from tests.dialects.support import (
    CHAT,
    CLIENT_PATHS,
    CLOUD,
    ENGINE_TARGETS,
    LLAMA,
    MAX_ENVELOPE_DEPTH,
    MESSAGES,
    OPENAI,
    RESPONSES,
    SCHEMA,
    InMemoryRelay,
    build_outbound,
    encode_json,
    get_at_path,
    iter_paths,
    make_assistant_message,
    make_chat_response,
    make_request,
    make_target,
    make_text_part,
    make_tool,
    make_tool_call_delta,
    make_tool_exchange,
    make_user_message,
    parse_request,
)

COUNT_TOKENS = "/v1/messages/count_tokens"
EXPECTED_MESSAGE = "nested too deeply: over 1000 levels"
TRANSLATED_FIELDS = (
    "sampling_field",
    "template_options",
    "tool_schema",
    "call_arguments",
    "response_schema",
)
LONG_TEXT = 'x = {"a": [1]}]]\\\n' * 100

STRINGS = st.text('[]{}"\\ ,:n\né', max_size=8)
LONG_STRINGS = st.builds(lambda prefix, text: prefix + text * 300, STRINGS, STRINGS)
VALUES = st.recursive(
    st.none() | st.integers(0, 9) | STRINGS | LONG_STRINGS,
    lambda values: st.lists(values, max_size=4) | st.dictionaries(STRINGS, values, max_size=4),
    max_leaves=20,
)


def get_target(path):
    """Return a target that speaks the dialect of `path`, or else the Chat target."""
    return make_target("anthropic") if path.startswith(MESSAGES) else OPENAI


def make_nested_array(depth):
    return "[" * depth + "]" * depth


def get_reference_depth(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(get_reference_depth, value), default=0) if isinstance(value, list) else 0


@given(
    VALUES, st.integers(-1, 1), st.sampled_from([1, 2, 3, 61, 2**16]), st.sampled_from([None, 1])
)
def test_the_scan_agrees_with_a_reference_at_any_chunk_size(value, excess, chunk_bytes, indent):
    limit = max(0, get_reference_depth(value) - excess)
    with patch.multiple(
        json_depth, MAX_JSON_DEPTH=limit, MAX_SHALLOW_BYTES=2 * limit, SCAN_CHUNK_BYTES=chunk_bytes
    ):
        assert is_too_deep(json.dumps(value, indent=indent)) == (get_reference_depth(value) > limit)


@given(VALUES, st.integers(0, 1))
def test_strings_never_change_the_result(value, excess):
    padding = MAX_JSON_DEPTH + excess - get_reference_depth(value)
    assert is_too_deep(b"[" * padding + encode_json(value) + b"]" * padding) == bool(excess)


@pytest.mark.parametrize("separator", [",", " ,"])
def test_a_string_that_repeats_the_structure_between_two_others_does_not_hide_it(separator):
    string = f'"{separator}{make_nested_array(MAX_JSON_DEPTH)},"'
    assert is_too_deep(f'["a{string}b",{string}]')


@pytest.mark.parametrize("text", ["]", "}]", '"]', "\\", '\\"]', "]" * 300])
@pytest.mark.parametrize("excess", [0, 1])
def test_closing_brackets_in_strings_do_not_hide_depth(text, excess):
    depth = MAX_JSON_DEPTH + excess
    assert is_too_deep(f"[{json.dumps(text)}," * depth + "0" + "]" * depth) == bool(excess)


@pytest.mark.parametrize("path", CLIENT_PATHS)
def test_opening_brackets_in_strings_do_not_count(path):
    text = '[{"\\' * 5000
    history = [
        make_user_message(text),
        *make_tool_exchange(path, arguments=json.dumps({"f": text}), result=text),
    ]
    assert build_outbound(path, make_request(path, history, extra=[text]), get_target(path))


def make_long_history(path):
    """Return a history with more containers than the depth limit, and no unknown ones."""
    part = {"type": "input_text" if path == RESPONSES else "text", "text": "a"}
    return [make_user_message([part, part]), *make_tool_exchange(path)] * 300


def make_request_templates(path):
    """Return requests by the name of the field that holds the placeholder `"@"`."""
    dialect = MESSAGES if path == COUNT_TOKENS else path
    text_type = "input_text" if path == RESPONSES else "text"
    long_message = make_user_message(LONG_TEXT)
    deep_object = {"a": "@"}
    arguments = json.dumps(deep_object) if dialect == MESSAGES else deep_object
    output_format = {"type": "json_schema", "schema": deep_object}
    format_fields = {
        CHAT: {"response_format": {"type": "json_schema", "json_schema": {"schema": deep_object}}},
        MESSAGES: {"output_format": output_format},
        RESPONSES: {"text": {"format": output_format}},
    }
    requests = {
        "call_arguments": make_request(dialect, make_tool_exchange(dialect, arguments=arguments)),
        "response_schema": make_request(dialect, **format_fields[dialect]),
        "result_field": make_request(
            dialect, make_tool_exchange(dialect, result=[make_text_part("a") | deep_object])
        ),
        "unknown_field": make_request(dialect, [long_message], extra="@"),
        "sampling_field": make_request(dialect, seed="@"),
        "template_options": make_request(dialect, chat_template_kwargs={"a": "@"}),
        "tool_schema": make_request(dialect, tools=[make_tool(dialect, schema={"default": "@"})]),
        "tool_field": make_request(dialect, tools=[make_tool(dialect) | {"extra": "@"}]),
        "message_field": make_request(dialect, [long_message, long_message | {"extra": "@"}]),
        "long_history": make_request(dialect, make_long_history(dialect), extra="@"),
        "part_field": make_request(
            dialect, [make_user_message([{"type": text_type, "text": "a", "extra": "@"}])]
        ),
        "duplicate_key": make_request(
            dialect, [make_user_message("a") | {"extra": "@", "duplicate": 1}]
        ),
    }
    if path == RESPONSES:  # It is always translated, which drops the other fields.
        requests = {name: requests[name] for name in TRANSLATED_FIELDS}
    return [pytest.param(path, body, id=f"{path}-{name}") for name, body in requests.items()]


REQUEST_TEMPLATES = [
    *(
        template
        for path in (*CLIENT_PATHS, COUNT_TOKENS)
        for template in make_request_templates(path)
    ),
    ("/v1/completions", {"model": "m", "prompt": ["@"]}),
    ("/v1/embeddings", {"model": "m", "input": ["@"]}),
    ("/v1/rerank", {"model": "m", "query": "q", "documents": ["@"]}),
    ("/v1/audio/speech", {"model": "m", "input": "a", "voice": "@"}),
]


def get_placeholder_depth(template):
    prefix = encode_json(template).replace(encode_json(LONG_TEXT), b"").partition(b'"@"')[0]
    return sum((byte in b"[{") - (byte in b"]}") for byte in prefix)


def fill_template(template, depth):
    nested = make_nested_array(depth - get_placeholder_depth(template))
    return (
        encode_json(template).replace(b'"@"', nested.encode()).replace(b'"duplicate"', b'"extra"')
    )


@pytest.mark.parametrize(("path", "template"), REQUEST_TEMPLATES)
def test_a_request_at_the_limit_is_relayed(path, template):
    assert build_outbound(path, fill_template(template, MAX_JSON_DEPTH), get_target(path))


@pytest.mark.parametrize(("path", "template"), REQUEST_TEMPLATES)
@pytest.mark.parametrize("depth", [MAX_JSON_DEPTH + MAX_ENVELOPE_DEPTH, 20_000, 60_000, 200_000])
@pytest.mark.parametrize("padding_bytes", [0, MAX_UNSPLIT_BYTES])
def test_a_request_over_the_limit_is_rejected(path, template, depth, padding_bytes):
    template = template | {"metadata": "a" * padding_bytes}
    with pytest.raises(ApiError, match=EXPECTED_MESSAGE) as raised:
        build_outbound(path, fill_template(template, depth), get_target(path))
    assert raised.value.status == 400


@pytest.mark.parametrize("path", CLIENT_PATHS)
@pytest.mark.parametrize("depth", [MAX_JSON_DEPTH + 1, 20_000])
def test_a_deep_field_that_translation_drops_is_not_sent(path, depth):
    template = make_request(path, [make_user_message("a") | {"extra": "@"}], extra="@")
    body = fill_template(template, depth)
    assert b"[[" not in build_outbound(path, body, CLOUD if path == CHAT else OPENAI).body


def make_full_request(path, text):
    """Return a request with every type of message, part and option, and `text` in each string."""
    url = f"data:image/png;base64,{'A' * len(text)}"
    text_part, arguments = make_text_part(text), json.dumps({"f": text})
    if path == CHAT:
        parts = [text_part, {"type": "image_url", "image_url": {"url": url}}]
        extra_messages = [
            {"role": "system", "content": text},
            make_assistant_message(text, reasoning_content=text, reasoning=text),
        ]
        spec = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
        options = {"response_format": spec, "stream_options": {}}
    elif path == MESSAGES:
        image = {"type": "image", "source": {"type": "base64", "data": text}}
        document = {"type": "document", "source": {"type": "content", "content": [text_part]}}
        parts = [text_part, image, document]
        thinking = {"type": "thinking", "thinking": text, "signature": text}
        extra_messages = [{"role": "system", "content": text}, make_assistant_message([thinking])]
        options = {
            "system": [text_part],
            "thinking": {"type": "adaptive"},
            "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        }
    else:
        parts = [text_part, {"type": "input_image", "image_url": url}]
        extra_messages = [
            {"type": "reasoning", "summary": [text_part]},
            {"type": "custom_tool_call", "name": "edit", "input": text},
            {"type": "additional_tools", "tools": [make_tool(path, "added")]},
        ]
        spec = {"type": "json_schema", "schema": SCHEMA}
        options = {"instructions": text, "text": {"format": spec}}
    tool = make_tool(path)
    tool.get("function", tool)["description"] = text
    history = [
        make_user_message(parts),
        *extra_messages,
        *make_tool_exchange(path, arguments=arguments, result=parts),
        *make_tool_exchange(path, "k2", result=text),
    ]
    tools = [tool, {"type": "web_search"}] if path == MESSAGES else [tool]
    options |= {"seed": 1, "chat_template_kwargs": {"a": 1}, "stream": True}
    return make_request(path, history, tools=tools, **options)


# Keys that a parser reads in some objects, and only relays in others.
INSERTED_KEYS = ["extra", "content", "text", "input", "arguments", "reasoning", "description"]
INSERTED_KEYS += ["data", "thinking", "input_schema", "output", "tools", "system", "metadata"]
JSON_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"')
PROPERTY_EXAMPLE_COUNT = max(200, settings().max_examples)
PROPERTY_TARGETS = {
    "llamacpp": LLAMA,
    "llamacpp-messages": make_target("anthropic", engine="llamacpp"),
    "openai": make_target(local=False),
    "anthropic": CLOUD,
}


def measure_depth(data):
    brackets = re.sub(rb"[^][{}]", b"", JSON_STRING.sub(b"", data))
    return max(accumulate(1 if byte in b"[{" else -1 for byte in brackets), default=0)


def measure_relayed_depth(body):
    """Return the greatest depth of `body` and of the `arguments` strings of its tool calls."""
    request = json.loads(body)
    history = get_objects(request.get("messages", request.get("input")))
    tool_calls = [call for message in history for call in get_objects(message.get("tool_calls"))]
    functions = get_objects([*history, *(call.get("function") for call in tool_calls)])
    arguments = [function.get("arguments") for function in functions if "role" not in function]
    texts = [text.encode() for text in arguments if isinstance(text, str)]
    return max(map(measure_depth, [body, *texts]))


def get_objects(value):
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


@st.composite
def draw_nested_request(draw, path):
    """Draw a request with one value at any position nested to the limit, or well over it."""
    text = draw(st.sampled_from(["a", LONG_TEXT * 2, "é" * MAX_UNSPLIT_BYTES]))
    request = json.loads(json.dumps(make_full_request(path, text)))
    if draw(st.booleans()):
        request["uncommon_field"] = 1
    *parent_path, key = draw(st.sampled_from(list(iter_paths(request))[1:]))
    parent = get_at_path(request, parent_path)
    action = draw(st.sampled_from(["replace", "insert", "duplicate"]))
    if isinstance(parent, list) or action == "replace":
        parent[key] = "@"
    elif action == "insert":
        key = draw(st.sampled_from(INSERTED_KEYS))
        parent[key] = "@"
    else:
        parent |= {key: "@", "@duplicate": parent[key]}
    depth = MAX_JSON_DEPTH + draw(st.sampled_from([0, MAX_ENVELOPE_DEPTH + 1, 2000]))
    is_string = key == "arguments" and draw(st.booleans())
    levels = depth - 1 - (0 if is_string else len(parent_path) + 1)
    opening, closing = draw(st.sampled_from([("[", "]"), ('{"]":', "}")]))
    nested = f'{{"a":{opening * levels}0{closing * levels}}}'
    if is_string:
        nested = json.dumps(nested).replace("[", draw(st.sampled_from(["[", r"\u005b"])))
    body = encode_json(request).replace(b'"@duplicate"', encode_json(key))
    return body.replace(b'"@"', nested.encode()), depth


@pytest.mark.parametrize("path", CLIENT_PATHS)
@pytest.mark.parametrize("target", PROPERTY_TARGETS.values(), ids=PROPERTY_TARGETS)
def test_no_engine_receives_excess_depth_and_the_limit_itself_is_allowed(path, target):
    @settings(max_examples=PROPERTY_EXAMPLE_COUNT)
    @given(draw_nested_request(path))
    def check_example(example):
        body, depth = example
        try:
            engine_body = build_outbound(path, body, target).body
        except ApiError as error:
            assert error.status == 400
            assert depth > MAX_JSON_DEPTH or error.message != DEPTH_ERROR_MESSAGE
        else:
            assert measure_relayed_depth(engine_body) <= MAX_JSON_DEPTH + MAX_ENVELOPE_DEPTH

    check_example()


@pytest.mark.parametrize("path", CLIENT_PATHS)
def test_an_unparsed_request_is_rejected_exactly_for_excess_depth(path):
    @settings(max_examples=PROPERTY_EXAMPLE_COUNT)
    @given(draw_nested_request(path))
    def check_example(example):
        body, depth = example
        try:
            check_unparsed_depth(path, body)
        except ApiError:
            assert depth > MAX_JSON_DEPTH
        else:
            assert measure_relayed_depth(body) <= MAX_JSON_DEPTH + MAX_ENVELOPE_DEPTH

    check_example()


def make_history(path, role, arguments):
    """Return a history with one tool call whose `arguments` are JSON inside a string."""
    if path == MESSAGES:
        return [
            make_assistant_message(
                [{"type": "tool_use", "id": "k", "name": "stat", "input": arguments}]
            )
        ]
    call, result = make_tool_exchange(path, arguments=arguments)
    return [call | {"role": role}, result]


for_each_history = pytest.mark.parametrize(
    ("path", "role"), [*((path, "assistant") for path in CLIENT_PATHS), (CHAT, "user")]
)


@for_each_history
@pytest.mark.parametrize("engine", ENGINE_TARGETS)
def test_arguments_at_the_limit_are_relayed(path, role, engine):
    arguments = f'{{"a":{make_nested_array(MAX_JSON_DEPTH - 1)}}}'
    body = build_outbound(
        path, make_request(path, make_history(path, role, arguments)), engine
    ).body
    assert b"invalid_arguments" not in body


@for_each_history
@pytest.mark.parametrize("depth", [MAX_JSON_DEPTH, 100_000])
@pytest.mark.parametrize("bracket", [b"[", rb"\u005b"])
def test_arguments_over_the_limit_are_rejected(path, role, depth, bracket):
    history = make_history(path, role, f'{{"a":{"@" * depth}{"]" * depth}}}')
    with pytest.raises(ApiError, match=EXPECTED_MESSAGE):
        parse_request(path, encode_json(make_request(path, history)).replace(b"@", bracket))


@pytest.mark.parametrize("path", CLIENT_PATHS)
def test_a_long_history_is_not_scanned(path):
    body = make_request(path, make_long_history(path), tools=[make_tool(path)])
    with patch.object(json_depth, "_scan_for_excess_depth") as scan:
        build_outbound(path, body, get_target(path))
    scan.assert_not_called()


@pytest.mark.parametrize("dialect", [traffic.CHAT, traffic.MESSAGES, traffic.RESPONSES])
@pytest.mark.parametrize("target", ENGINE_TARGETS)
def test_an_ordinary_agent_turn_is_checked_by_length_alone(dialect, target):
    body = dialect.encode_request(traffic.build_agent_turn(), stream=True)
    with patch.object(json_depth, "has_many_opening_brackets") as count_brackets:
        build_outbound(dialect.path, body, target)
    count_brackets.assert_not_called()


@pytest.mark.parametrize("dialect", [traffic.CHAT, traffic.MESSAGES, traffic.RESPONSES])
def test_an_unparsed_agent_turn_is_not_scanned(dialect):
    turn = traffic.build_agent_turn()
    body = dialect.encode_request(evolve(turn, steps=turn.steps * 4), stream=True)
    with patch.object(json_depth, "_scan_for_excess_depth") as scan:
        check_unparsed_depth(dialect.path, body)
    scan.assert_not_called()


DEEP_ARGUMENTS = f'{{"a":{make_nested_array(MAX_JSON_DEPTH)}}}'


def test_a_model_call_over_the_limit_is_malformed():
    assert classify_arguments(DEEP_ARGUMENTS) == "malformed"
    with pytest.raises(ApiError) as raised:
        InMemoryRelay(MESSAGES, make_request(MESSAGES)).convert_chunks(
            make_chat_response(make_tool_call_delta(DEEP_ARGUMENTS, "stat", "k1"))
        )
    assert (raised.value.status, raised.value.code) == (502, "invalid_tool_call")


def test_a_reply_over_the_limit_does_not_reach_the_schema_validator():
    assert check_json_schema(DEEP_ARGUMENTS, {}, CpuBudget()) == "is nested over 1000 levels deep"


def test_an_engine_error_over_the_limit_is_quoted_as_text():
    body = f'{{"message":{make_nested_array(30_000)}}}'.encode()
    assert (
        '{"message":[[['
        in build_outbound(CHAT, make_request(CHAT)).parse_error(500, {}, body).message
    )
