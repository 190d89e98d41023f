"""Patches to a passthrough Messages request. Only values that the engine mishandles change."""

from collections.abc import Iterator
from typing import Any

from msgspec import Raw

from anvil.dialects.codec import (
    EMPTY_STRING,
    NULL,
    OBJECT_DECODER,
    QUOTE,
    JsonFields,
    encode_json,
    get_first_byte,
    is_blank,
    split_array,
    split_objects,
)
from anvil.dialects.interfaces import EngineTarget
from anvil.dialects.messages.prompt import build_json_instruction, sanitize_tool_call_id
from anvil.dialects.messages.request_types import (
    MessagesContentBlock,
    MessagesInputMessage,
    MessagesToolDefinition,
    strip_billing_line,
)
from anvil.dialects.request import schemas, settings, system_messages
from anvil.dialects.request.conversation import NO_HOSTED_TOOLS_NOTICE, Conversation, Role
from anvil.dialects.request.inbound import remove_tool_fields

_SYSTEM_ROLES = ("system", "developer")


def strip_system_billing_line(system: Raw) -> Raw:
    if get_first_byte(system) == QUOTE:
        return strip_billing_line(system)
    blocks = split_objects(system)
    for block in blocks:
        if "text" in block:
            block["text"] = strip_billing_line(block["text"])
    return Raw(encode_json([block for block in blocks if block.get("text") != EMPTY_STRING]))


def adapt_to_local_engine(
    fields: JsonFields,
    conversation: Conversation,
    tool_definitions: list[MessagesToolDefinition],
    target: EngineTarget,
    dropped_features: list[str],
) -> None:
    """Remove or replace the tools and options in `fields` that `target` does not support.

    A local engine has no hosted tools, and Ollama's would search the web.
    """
    capabilities = target.capabilities
    # An engine that ignores a named `tool_choice` gets only that function.
    sends_only_functions = not capabilities.accepts_hosted_tools or (
        capabilities.ignores_named_tool_choice and conversation.forced_tool is not None
    )
    if tool_definitions and sends_only_functions:
        conversation.check_tool_choice()
        fields["tools"] = _select_supported_tools(
            fields["tools"], conversation, tool_definitions, target, dropped_features
        )
        dropped_features += [
            feature for feature in conversation.dropped_features if feature.startswith("tool:")
        ]
    elif tool_definitions and capabilities.requires_simple_schemas:
        tools = zip(tool_definitions, split_array(fields["tools"]), strict=True)
        fields["tools"] = [
            _adapt_tool(tool, raw_tool, target, dropped_features) for tool, raw_tool in tools
        ]
    if tool_definitions and (
        not fields["tools"] or settings.should_omit_tools(conversation, target)
    ):
        remove_tool_fields(fields)
    has_no_tools_left = (
        sends_only_functions and conversation.has_dropped_tools and not conversation.tools
    )
    instructions = [NO_HOSTED_TOOLS_NOTICE] if has_no_tools_left else []
    if conversation.json_format and capabilities.ignores_messages_output_format:
        instructions.append(build_json_instruction(conversation.json_format))
    if instructions:
        added_parts = [{"type": "text", "text": text} for text in instructions]
        fields["system"] = system_messages.decode_parts(fields.get("system", NULL)) + added_parts


def patch_messages(
    fields: JsonFields, messages: list[MessagesInputMessage], target: EngineTarget
) -> None:
    has_misplaced_message = target.local and any(
        _is_misplaced(message, target) for message in messages
    )
    if not (has_misplaced_message or _needs_patches(messages, target)):
        return
    message_pairs = zip(messages, split_objects(fields["messages"]), strict=True)
    patched = [entry for pair in message_pairs for entry in _patch_message(*pair, target)]
    fields["messages"] = (
        [*system_messages.inline_system_messages(patched)]
        if target.local
        else [patched_message for _, patched_message in patched]
    )


def _select_supported_tools(
    raw_tools: Raw | list[Raw],
    conversation: Conversation,
    tool_definitions: list[MessagesToolDefinition],
    target: EngineTarget,
    dropped_features: list[str],
) -> list[Any]:
    names = {tool.name for tool in settings.select_tools(conversation, target)}
    return [
        _adapt_tool(tool, raw_tool, target, dropped_features)
        for tool, raw_tool in zip(tool_definitions, split_array(raw_tools), strict=True)
        if tool.name in names and tool.type in (None, "custom")
    ]


def _adapt_tool(
    tool: MessagesToolDefinition, raw_tool: Raw, target: EngineTarget, dropped_features: list[str]
) -> Raw | JsonFields:
    """Return `raw_tool`, with its schema simplified if `target` requires that."""
    schema = schemas.adapt_schema(tool.input_schema, target, dropped_features)
    if schema is tool.input_schema:
        return raw_tool
    return OBJECT_DECODER.decode(raw_tool) | {"input_schema": schema}


def _get_blocks(message: MessagesInputMessage) -> list[MessagesContentBlock]:
    return message.content if isinstance(message.content, list) else []


def _needs_patches(messages: list[MessagesInputMessage], target: EngineTarget) -> bool:
    if target.local and not target.strip_reasoning_history:
        return False
    for message in messages:
        for block in _get_blocks(message):
            if _get_block_patch(block, target) != {}:
                return True
    return False


def _is_misplaced(message: MessagesInputMessage, target: EngineTarget) -> bool:
    return message.role in _SYSTEM_ROLES or (
        target.capabilities.reorders_tool_results and _has_mixed_content(message)
    )


def _has_mixed_content(message: MessagesInputMessage) -> bool:
    """Return whether `message` has both tool results and other blocks.

    llama.cpp would move the text first, which separates the results from their calls.
    """
    return len({block.type == "tool_result" for block in _get_blocks(message)}) > 1


def _patch_message(
    message: MessagesInputMessage, raw_message: JsonFields, target: EngineTarget
) -> Iterator[tuple[Role, JsonFields]]:
    role: Role = "assistant" if message.role == "assistant" else "user"
    if message.role in _SYSTEM_ROLES:
        role = "system"
    blocks = _get_blocks(message)
    has_tool_results = role == "user" and any(block.type == "tool_result" for block in blocks)
    should_split = (
        has_tool_results
        and target.capabilities.reorders_tool_results
        and _has_mixed_content(message)
    )
    patches = [_get_block_patch(block, target) for block in blocks]
    if not should_split and patches.count({}) == len(patches):
        yield "tool" if has_tool_results else role, raw_message
        return
    groups: dict[Role, list[Any]] = {"tool": [], role: []}
    for block, raw_block, patch in zip(
        blocks, split_array(raw_message["content"]), patches, strict=True
    ):
        if patch is not None:
            is_result = has_tool_results and (block.type == "tool_result" or not should_split)
            group: Role = "tool" if is_result else role
            groups[group].append(OBJECT_DECODER.decode(raw_block) | patch if patch else raw_block)
    for group, content in groups.items():
        if content:
            yield group, raw_message | {"content": Raw(encode_json(content))}


def _get_block_patch(block: MessagesContentBlock, target: EngineTarget) -> JsonFields | None:
    """Return the fields to replace in `block`, or None if it must be removed."""
    if block.type == "thinking":
        should_drop = (
            target.strip_reasoning_history if target.local else not block.get_engine_signature()
        )
        return None if should_drop else {}
    if target.local:
        return {}
    if block.type == "text" and is_blank(block.text):  # From a heartbeat or a local model.
        return None
    if block.type == "tool_use":
        call_id = sanitize_tool_call_id(block.id)
        return {} if call_id == block.id else {"id": call_id}
    if block.type == "tool_result":
        call_id = sanitize_tool_call_id(block.tool_use_id)
        return {} if call_id == block.tool_use_id else {"tool_use_id": call_id}
    return {}
