"""Patches to a passthrough Chat request. Only values that the engine would mishandle change."""

from collections.abc import Container
from itertools import takewhile
from typing import Any

from msgspec import Raw

from anvil.dialects.chat.prompt import get_reasoning_fields
from anvil.dialects.codec import (
    OBJECT_DECODER,
    JsonFields,
    encode_string,
    join_paragraphs,
    split_array,
    split_objects,
)
from anvil.dialects.interfaces import EngineTarget
from anvil.dialects.request import schemas, system_messages
from anvil.dialects.request.conversation import (
    Conversation,
    ConversationToolCall,
    ConversationTurn,
    Role,
)

# Patch flags, for message content that some engines cannot accept unchanged.
INVALID_TOOL_CALL = "invalid_tool_call"
MISPLACED_SYSTEM_MESSAGE = "misplaced_system_message"
_REASONING_FIELDS = ("reasoning_content", "reasoning")
_LEGACY_RESULT_ROLE = encode_string("function")


def patch_messages(
    fields: JsonFields,
    conversation: Conversation,
    patch_flags: Container[str],
    target: EngineTarget,
) -> None:
    """Patch the reasoning, tool-call arguments and system messages in `fields` for `target`.

    `patch_flags` also contains the name of each message field that holds reasoning.
    """
    present_fields = tuple(name for name in _REASONING_FIELDS if name in patch_flags)
    target_fields = (
        present_fields
        if target.capabilities.reasoning_field == "unknown"
        else get_reasoning_fields(target)
    )
    if target.strip_reasoning_history:
        target_fields = ()
    should_move_reasoning = present_fields not in ((), target_fields)
    should_move_system = MISPLACED_SYSTEM_MESSAGE in patch_flags and target.local
    if not (should_move_reasoning or should_move_system or INVALID_TOOL_CALL in patch_flags):
        return
    messages = split_objects(fields["messages"])
    for message, turn in zip(messages, conversation.turns, strict=True):
        if turn.reasoning_blocks and should_move_reasoning:
            for name in _REASONING_FIELDS:
                message.pop(name, None)
            message |= dict.fromkeys(target_fields, turn.reasoning_blocks[0].text)
        if turn.tool_calls and INVALID_TOOL_CALL in patch_flags:
            message["tool_calls"] = _replace_arguments(message["tool_calls"], turn.tool_calls)
    fields["messages"] = (
        _merge_system_messages(messages, conversation.turns) if should_move_system else messages
    )


def patch_tools(
    fields: JsonFields,
    conversation: Conversation,
    target: EngineTarget,
    dropped_features: list[str],
) -> None:
    """Patch the tools and `tool_choice` in `fields` for `target`. All tools must be functions."""
    tools, forced_tool = conversation.tools, conversation.forced_tool
    raw_tools = None
    for index, tool in enumerate(tools):
        schema = schemas.adapt_schema(tool.schema, target, dropped_features)
        if schema is not tool.schema:
            fields["tools"] = raw_tools = raw_tools or split_array(fields["tools"])
            raw_tools[index] = _replace_nested_field(
                raw_tools[index], "function", "parameters", schema
            )
    if forced_tool and target.capabilities.ignores_named_tool_choice:
        conversation.check_tool_choice()
        index = [tool.name for tool in tools].index(forced_tool)
        fields["tools"] = [(raw_tools or split_array(fields["tools"]))[index]]
        fields["tool_choice"] = "required"


def patch_response_format(
    fields: JsonFields, original: Raw, target: EngineTarget, dropped_features: list[str]
) -> None:
    if (schema := schemas.adapt_schema(original, target, dropped_features)) is not original:
        response_format = fields["response_format"]
        fields["response_format"] = _replace_nested_field(
            response_format, "json_schema", "schema", schema
        )


def _merge_system_messages(
    messages: list[JsonFields], turns: list[ConversationTurn]
) -> list[JsonFields]:
    """Return `messages` with at most one system message, at the start.

    Chat templates may reject a second one, and Ollama's omit developer messages.
    """
    system_turns = list(takewhile(lambda turn: turn.role == "system", turns))
    system_prefix = [messages[0] | {"role": "system"}] if system_turns else []
    if len(system_turns) > 1:
        system_prefix[0]["content"] = join_paragraphs(
            [text for turn in system_turns for text in turn.get_texts()]
        )
    role_message_pairs: list[tuple[Role, JsonFields]] = [
        ("tool" if message["role"] == _LEGACY_RESULT_ROLE else turn.role, message)
        for turn, message in zip(turns, messages, strict=True)
    ]
    return [
        *system_prefix,
        *system_messages.inline_system_messages(role_message_pairs[len(system_turns) :]),
    ]


def _replace_nested_field(outer: Raw, name: str, inner_name: str, value: object) -> JsonFields:
    """Return the fields of `outer`, with `outer[name][inner_name]` set to `value`."""
    fields = OBJECT_DECODER.decode(outer)
    fields[name] = OBJECT_DECODER.decode(fields[name]) | {inner_name: value}
    return fields


def _replace_arguments(raw_calls: Raw, parsed_calls: list[ConversationToolCall]) -> list[Any]:
    original_calls = split_array(raw_calls)
    if len(original_calls) != len(
        parsed_calls
    ):  # Some are not functions, so the engine is not local.
        return original_calls
    return [
        _replace_nested_field(original, "function", "arguments", parsed_call.arguments)
        for original, parsed_call in zip(original_calls, parsed_calls, strict=True)
    ]
