"""The effect of each engine capability in isolation."""

from itertools import product

import pytest

from anvil.config.capabilities import EngineCapabilities
from tests.dialects.support import (
    CHAT,
    CLIENT_PATHS,
    MESSAGES,
    NAMED_TOOL_CHOICES,
    build_engine_body,
    make_request,
    make_target,
    make_tool,
)

for_each_dialect_pair = pytest.mark.parametrize(
    ("path", "dialect"), [*product(CLIENT_PATHS, ("openai", "anthropic"))]
)
PATTERN_SCHEMA = {"type": "object", "properties": {"f": {"type": "string", "pattern": r"\d"}}}


def make_capability_target(dialect, **capabilities):
    return make_target(dialect, capabilities=EngineCapabilities(**capabilities))


def make_named_choice_request(path):
    tools = [make_tool(path), make_tool(path, "read", PATTERN_SCHEMA)]
    return make_request(path, tools=tools, tool_choice=NAMED_TOOL_CHOICES[path])


@for_each_dialect_pair
def test_ignores_named_tool_choice_offers_that_tool_unchanged(path, dialect):
    engine_target = make_capability_target(dialect, ignores_named_tool_choice=True)
    tools = build_engine_body(path, make_named_choice_request(path), engine_target)["tools"]
    assert tools == [make_tool(CHAT if dialect == "openai" else MESSAGES, "read", PATTERN_SCHEMA)]


@for_each_dialect_pair
def test_requires_simple_schemas_removes_patterns_and_keeps_every_tool(path, dialect):
    engine_target = make_capability_target(dialect, requires_simple_schemas=True)
    tools = build_engine_body(path, make_named_choice_request(path), engine_target)["tools"]
    engine_path = CHAT if dialect == "openai" else MESSAGES
    assert tools == [make_tool(engine_path), make_tool(engine_path, "read")]


@for_each_dialect_pair
def test_ignores_tool_choice_none_offers_no_tools_in_that_dialect_only(path, dialect):
    choice = {"type": "none"} if path == MESSAGES else "none"
    body = make_request(path, tools=[make_tool(path)], tool_choice=choice)
    for_chat = build_engine_body(
        path, body, make_capability_target(dialect, ignores_chat_tool_choice_none=True)
    )
    for_messages = build_engine_body(
        path, body, make_capability_target(dialect, ignores_messages_tool_choice_none=True)
    )
    assert ("tools" in for_chat) is (dialect != "openai")
    assert ("tools" in for_messages) is (dialect != "anthropic")


def test_a_hosted_tool_is_kept_when_schemas_are_simplified():
    search = {"type": "web_search_20250305", "name": "web_search"}
    body = make_request(MESSAGES, tools=[search, make_tool(MESSAGES, schema=PATTERN_SCHEMA)])
    engine_target = make_capability_target("anthropic", requires_simple_schemas=True)
    assert build_engine_body(MESSAGES, body, engine_target)["tools"] == [
        search,
        make_tool(MESSAGES),
    ]
