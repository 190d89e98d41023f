"""Translation of a `Conversation` into the fields of a Chat request."""

import re

from msgspec import Raw

from anvil.dialects.chat.writer import build_tool_call
from anvil.dialects.codec import (
    EMPTY_STRING,
    JsonFields,
    encode_string,
    join_paragraphs,
    join_strings,
)
from anvil.dialects.interfaces import EngineTarget
from anvil.dialects.request import schemas, settings
from anvil.dialects.request.conversation import (
    ContentPart,
    Conversation,
    ConversationTurn,
    JsonResponseFormat,
    MediaContent,
    ToolDefinition,
    convert_system_turn,
)

_ERROR_PREFIX = encode_string("Error: ")
_ATTACHMENT_NOTICE = encode_string("The result is attached to the next message.")
_CLOUD_SAMPLING_FIELDS = {"temperature", "top_p", "seed", "presence_penalty", "frequency_penalty"}
_NON_REASONING_MODEL = re.compile(r"gpt-[34]|chatgpt-")


def get_reasoning_fields(target: EngineTarget) -> tuple[str, ...]:
    """Return the message fields for replayed reasoning.

    A chat template reads only one, so an unknown local engine gets both.
    """
    if (reasoning_field := target.capabilities.reasoning_field) != "unknown":
        return (reasoning_field,)
    return ("reasoning_content", "reasoning") if target.local else ("reasoning_content",)


def build_chat_fields(
    conversation: Conversation, target: EngineTarget, dropped_features: list[str]
) -> JsonFields:
    fields: JsonFields = {"model": target.model, "messages": _build_messages(conversation, target)}
    if conversation.tools and not settings.should_omit_tools(conversation, target):
        fields |= _build_tool_fields(conversation, target, dropped_features)
    if conversation.json_format:
        fields["response_format"] = _build_response_format(
            conversation.json_format, target, dropped_features
        )
    if conversation.prefill and target.capabilities.requires_prefill_flags:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    if conversation.stop_sequences:
        fields["stop"] = conversation.stop_sequences
    effort = settings.resolve_reasoning_effort(conversation)
    fields |= settings.select_sampling_fields(
        conversation, target, _get_cloud_sampling_fields(target, effort), dropped_features
    )
    if effort and target.local:
        _add_local_effort(fields, effort, conversation, target)
    elif effort and _NON_REASONING_MODEL.match(target.model):
        dropped_features.append("effort")
    elif effort:
        fields["reasoning_effort"] = effort
    return fields


def _get_cloud_sampling_fields(target: EngineTarget, effort: str | None) -> set[str]:
    """Return the supported sampling fields. OpenAI's models reject most while reasoning."""
    if target.local or effort == "none" or _NON_REASONING_MODEL.match(target.model):
        return _CLOUD_SAMPLING_FIELDS
    return {"seed"} if settings.OPENAI_MODEL_PATTERN.match(target.model) else _CLOUD_SAMPLING_FIELDS


def _add_local_effort(
    fields: JsonFields, effort: str, conversation: Conversation, target: EngineTarget
) -> None:
    """Add `effort` to `fields`, unless it controls thinking, as on Ollama: see `apply_thinking`."""
    controls_thinking = target.capabilities.thinking_switch == "reasoning_effort"
    if controls_thinking or settings.resolve_thinking(conversation, target) is False:
        return
    if target.capabilities.effort_location == "request":
        fields["reasoning_effort"] = effort
    else:
        fields.setdefault(
            settings.TEMPLATE_OPTIONS_FIELD,
            target.extra_body_defaults.get(settings.TEMPLATE_OPTIONS_FIELD),
        )
        settings.set_template_option(fields, target, "reasoning_effort", effort)


def _build_messages(conversation: Conversation, target: EngineTarget) -> list[JsonFields]:
    """Return the Chat messages for `conversation`.

    Strict chat templates require a single, leading system message, and no consecutive user
    messages.
    """
    system_texts, turns = conversation.split_system_prompt()
    messages: list[JsonFields] = (
        [{"role": "system", "content": join_paragraphs(system_texts)}] if system_texts else []
    )
    reasoning_fields = () if target.strip_reasoning_history else get_reasoning_fields(target)
    pending_parts: list[ContentPart] = []  # User content since the last reply, except results.
    for turn in turns:
        if turn.role == "tool":
            content = _build_tool_result(turn, pending_parts)
            messages.append({"role": "tool", "tool_call_id": turn.tool_call_id, "content": content})
        elif turn.role == "assistant":
            if pending_parts:
                messages.append({"role": "user", "content": _build_content(pending_parts)})
                pending_parts = []
            messages.append(_build_assistant_message(turn, reasoning_fields))
        else:
            pending_parts += (
                (turn.parts or [EMPTY_STRING]) if turn.role == "user" else convert_system_turn(turn)
            )
    if pending_parts:
        messages.append({"role": "user", "content": _build_content(pending_parts)})
    return messages


def _build_assistant_message(
    turn: ConversationTurn, reasoning_fields: tuple[str, ...]
) -> JsonFields:
    message: JsonFields = {"role": "assistant", "content": _build_content(turn.parts)}
    if turn.reasoning_blocks:
        message |= dict.fromkeys(
            reasoning_fields, join_paragraphs([block.text for block in turn.reasoning_blocks])
        )
    if turn.tool_calls:
        message["tool_calls"] = [
            build_tool_call(call.id, call.name, call.arguments) for call in turn.tool_calls
        ]
    return message


def _build_tool_result(turn: ConversationTurn, pending_parts: list[ContentPart]) -> Raw:
    """Return the text of `turn`, and add its media to `pending_parts`.

    A tool message can only contain text, so the media goes in the next user message.
    """
    texts = turn.get_texts()
    if len(texts) < len(turn.parts):
        pending_parts.append(
            encode_string(f"Attached to the result of tool call {turn.tool_call_id}:")
        )
        pending_parts += [part for part in turn.parts if isinstance(part, MediaContent)]
        texts = texts or [_ATTACHMENT_NOTICE]
    text = join_paragraphs(texts)
    return join_strings([_ERROR_PREFIX, text]) if turn.is_error else text


def _build_content(parts: list[ContentPart]) -> Raw | list[JsonFields]:
    texts = [part for part in parts if isinstance(part, Raw)]
    if len(texts) == len(parts):
        return join_paragraphs(texts)
    return [_build_part(part) for part in parts]


def _build_part(part: ContentPart) -> JsonFields:
    if isinstance(part, Raw):
        return {"type": "text", "text": part}
    url = part.url or join_strings([encode_string(f"data:{part.media_type};base64,"), part.data])
    if part.part_type == "file":
        file = {"filename": part.filename or "document.pdf", "file_data": url}
        return {"type": "file", "file": file}
    detail = {"detail": part.detail} if part.detail in ("low", "high") else {}
    return {"type": "image_url", "image_url": {"url": url, **detail}}


def _build_tool_fields(
    conversation: Conversation, target: EngineTarget, dropped_features: list[str]
) -> JsonFields:
    tools = settings.select_tools(conversation, target)
    choice: str | JsonFields | None = conversation.tool_choice
    if conversation.forced_tool and not target.capabilities.ignores_named_tool_choice:
        choice = {"type": "function", "function": {"name": conversation.forced_tool}}
    fields: JsonFields = {"tools": [_build_tool(tool, target, dropped_features) for tool in tools]}
    if choice:
        fields["tool_choice"] = choice
    if conversation.parallel_tool_calls is not None:
        fields["parallel_tool_calls"] = conversation.parallel_tool_calls
    elif target.capabilities.defaults_to_single_tool_call:
        # The other dialects allow parallel calls by default.
        fields["parallel_tool_calls"] = True
    return fields


def _build_tool(
    tool: ToolDefinition, target: EngineTarget, dropped_features: list[str]
) -> JsonFields:
    function: JsonFields = {"name": tool.name}
    if tool.description:
        function["description"] = tool.description
    function["parameters"] = schemas.adapt_schema(tool.schema, target, dropped_features)
    if tool.strict:
        function["strict"] = True
    return {"type": "function", "function": function}


def _build_response_format(
    json_format: JsonResponseFormat, target: EngineTarget, dropped_features: list[str]
) -> JsonFields:
    if json_format.schema is None:
        return {"type": "json_object"}
    spec: JsonFields = {
        "name": json_format.name,
        "schema": schemas.adapt_schema(json_format.schema, target, dropped_features),
    }
    if json_format.strict is not None:
        spec["strict"] = json_format.strict
    return {"type": "json_schema", "json_schema": spec}
