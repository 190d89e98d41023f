"""Real llama.cpp survives JSON at the nesting limit, and never receives deeper JSON."""

import urllib.error
import urllib.request

import pytest

from anvil.dialects.json_depth import MAX_JSON_DEPTH
from tests.dialects.support import (
    CHAT,
    MAX_ENVELOPE_DEPTH,
    encode_json,
    make_request,
    make_tool,
    make_tool_exchange,
    make_user_message,
)
from tests.real.test_alias import build_config

ARRAY, SCHEMA_ITEMS = (b"[", b"]"), (b'{"type":"array","items":', b"}")
# Each case is a request, the depth at its placeholder, and the text that opens and closes a level.
CASES = {
    "tool_default": (
        make_request(CHAT, tools=[make_tool(CHAT, schema={"default": "@"})]),
        5,
        ARRAY,
    ),
    "tool_schema": (
        make_request(
            CHAT, tools=[make_tool(CHAT, schema={"type": "object", "properties": {"a": "@"}})]
        ),
        6,
        SCHEMA_ITEMS,
    ),
    "reply_schema": (
        make_request(CHAT, response_format={"type": "json_schema", "json_schema": {"schema": "@"}}),
        3,
        SCHEMA_ITEMS,
    ),
    "template_options": (make_request(CHAT, chat_template_kwargs={"a": "@"}), 2, ARRAY),
    "message_field": (make_request(CHAT, [make_user_message("Hi") | {"extra": "@"}]), 3, ARRAY),
    "arguments": (
        make_request(
            CHAT,
            [make_user_message("Hi"), *make_tool_exchange(CHAT, arguments='{"a":@}')],
            tools=[make_tool(CHAT)],
        ),
        1,
        ARRAY,
    ),
}


@pytest.fixture(scope="module")
def engine(module_llama):
    return module_llama(tools=True)


def post_case(gateway, name, depth):
    template, placeholder_depth, (opening, closing) = CASES[name]
    levels = depth - placeholder_depth - 1
    nested = opening * levels + b"{}" + closing * levels
    body = encode_json(template | {"max_tokens": 2}).replace(b'"@"', b"@").replace(b"@", nested)
    try:
        with urllib.request.urlopen(gateway.url + CHAT, body) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        with error:
            return error.status, error.read()


@pytest.mark.parametrize("name", CASES)
def test_the_engine_survives_the_limit_and_deeper_json_is_rejected(anvil, engine, name):
    gateway = anvil(build_config(engine))
    status, body = post_case(gateway, name, MAX_JSON_DEPTH)
    assert status in (200, 400)  # The engine may reject the prompt or grammar as too large.
    assert b"nested too deeply" not in body
    excess_depth = MAX_JSON_DEPTH + MAX_ENVELOPE_DEPTH
    assert b"nested too deeply" in post_case(gateway, name, excess_depth)[1]
    assert post_case(gateway, name, 60_000)[0] == 400
    assert engine.get_status("/health") == 200
