"""Translation of a `Conversation` into the fields of a Messages request."""

import re
from hashlib import sha256

from msgspec import Raw

from anvil.dialects.codec import JSON_HEADER, JsonFields, encode_string, is_blank, join_paragraphs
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

API_VERSION = b"2023-06-01"
HEADERS = JSON_HEADER + b"anthropic-version: %b\r\n" % API_VERSION
DEFAULT_OUTPUT_TOKENS = 8_192  # The API requires `max_tokens`.
MIN_THINKING_TOKENS = 1_024

_CLOUD_SAMPLING_FIELDS = {"temperature", "top_p", "top_k"}
_TOOL_CHOICE_TYPES = frozendict(auto="auto", none="none", required="any")
_VALID_ID = re.compile(r"[A-Za-z0-9_-]+")
_DATA_URL = re.compile(rb'"data:([\w.+-]+)\\?/([\w.+-]+)(?:;[^;,"]{1,100}){0,4}?;base64,')


def build_messages_fields(
    conversation: Conversation, target: EngineTarget, dropped_features: list[str]
) -> JsonFields:
    system_texts, turns = conversation.split_system_prompt()
    fields: JsonFields = {"model": target.model}
    output_config: JsonFields = {}
    if (json_format := conversation.json_format) and json_format.schema:
        output_config["format"] = {"type": "json_schema", "schema": json_format.schema}
    # Only Anthropic's API is known to enforce an output format.
    if json_format and (target.local or not json_format.schema):
        system_texts = [*system_texts, build_json_instruction(json_format)]
    if system_texts:
        fields["system"] = join_paragraphs(system_texts)
    fields["messages"] = _build_messages(turns, target)
    if conversation.tools and not settings.should_omit_tools(conversation, target):
        tools = settings.select_tools(conversation, target)
        fields["tools"] = [_build_tool(tool, target, dropped_features) for tool in tools]
        fields["tool_choice"] = _build_tool_choice(conversation)
    if conversation.stop_sequences:
        fields["stop_sequences"] = conversation.stop_sequences
    # Anthropic's current models reject sampling options, and other models do while thinking.
    has_fixed_sampling = "claude" in target.model or settings.resolve_thinking(conversation, target)
    supported_fields = set() if has_fixed_sampling else _CLOUD_SAMPLING_FIELDS
    fields |= settings.select_sampling_fields(
        conversation, target, supported_fields, dropped_features
    )
    if (effort := conversation.reasoning_effort) not in (None, "none") and not target.local:
        output_config["effort"] = "low" if effort == "minimal" else effort
    return fields | {"output_config": output_config} if output_config else fields


def build_json_instruction(json_format: JsonResponseFormat) -> Raw:
    schema_clause = (
        f" that fits this schema: {str(json_format.schema, 'utf-8')}" if json_format.schema else "."
    )
    return encode_string(f"Reply with nothing but one JSON object{schema_clause}")


def get_default_output_limit(target: EngineTarget) -> int:
    half_context = (target.context or 2 * DEFAULT_OUTPUT_TOKENS) // 2
    return target.output_limit or min(DEFAULT_OUTPUT_TOKENS, half_context)


def apply_thinking(
    fields: JsonFields, conversation: Conversation, target: EngineTarget, requested_limit: object
) -> None:
    """Add the `thinking` field, and keep its budget below `max_tokens`.

    An existing `thinking` field is unchanged if `max_tokens` equals `requested_limit`.
    """
    limit = settings.decode_if_raw(fields.get("max_tokens"))
    thinking = settings.coerce_to_dict(fields.get("thinking"))
    if thinking and limit == settings.decode_if_raw(requested_limit):
        return
    if not thinking:
        should_think = settings.resolve_thinking(conversation, target)
        if should_think is None or (should_think and conversation.tool_choice == "required"):
            return
        thinking = {"type": "adaptive" if should_think else "disabled"}
        if should_think and target.local:
            thinking = {"type": "enabled", "budget_tokens": DEFAULT_OUTPUT_TOKENS}
        fields["thinking"] = thinking
    budget = thinking.get("budget_tokens")
    if isinstance(budget, int) and isinstance(limit, int) and budget >= limit:
        if limit > MIN_THINKING_TOKENS:
            budget = max(limit * 3 // 4, MIN_THINKING_TOKENS)
            fields["thinking"] = thinking | {"budget_tokens": budget}
        else:  # No budget is valid under this limit, on vLLM and SGLang either.
            fields["thinking"] = {"type": "adaptive" if target.local else "disabled"}


def sanitize_tool_call_id(call_id: str) -> str:
    # Most ids are ASCII identifiers, which is a much faster test than the pattern.
    if (call_id.isascii() and call_id.isidentifier()) or _VALID_ID.fullmatch(call_id):
        return call_id
    return f"toolu_{sha256(call_id.encode()).hexdigest()[:24]}"


def _build_messages(turns: list[ConversationTurn], target: EngineTarget) -> list[JsonFields]:
    """Return messages with alternating roles, no blank text, and tool results first in each."""
    messages: list[JsonFields] = []
    id_mapper = _ToolCallIdMapper()
    result_count = 0  # In the last message.
    for turn in turns:
        if turn.role == "assistant":
            role, blocks = "assistant", _build_assistant_blocks(turn, target, id_mapper)
        elif turn.role == "tool":
            role, blocks = "user", [_build_tool_result(turn, id_mapper)]
        else:
            parts = turn.parts if turn.role == "user" else convert_system_turn(turn)
            role, blocks = "user", _build_blocks(parts)
        if not blocks:
            continue
        # llama.cpp would move a message's text before its results, away from their calls.
        needs_new_message = (
            result_count and turn.role != "tool" and target.capabilities.reorders_tool_results
        )
        if needs_new_message or not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": []})
            result_count = 0
        content = messages[-1]["content"]
        if turn.role == "tool":
            content.insert(result_count, blocks[0])
            result_count += 1
        else:
            content += blocks
    return messages


class _ToolCallIdMapper:
    """Makes tool-call ids unique. Anthropic rejects a history in which two calls share an id."""

    def __init__(self) -> None:
        self._use_counts: dict[str, int] = {}

    def allocate_call_id(self, call_id: str) -> str:
        self._use_counts[call_id] = self._use_counts.get(call_id, 0) + 1
        return self.get_result_id(call_id)

    def get_result_id(self, call_id: str) -> str:
        use_count = self._use_counts.get(call_id, 1)
        return sanitize_tool_call_id(call_id if use_count == 1 else f"{call_id} {use_count}")


def _build_assistant_blocks(
    turn: ConversationTurn, target: EngineTarget, id_mapper: _ToolCallIdMapper
) -> list[JsonFields]:
    should_replay_unsigned = target.local and not target.strip_reasoning_history
    blocks = [
        {"type": "thinking", "thinking": reasoning.text, "signature": reasoning.signature}
        for reasoning in turn.reasoning_blocks or ()
        if should_replay_unsigned or (reasoning.signature and not target.local)
    ]
    return [
        *blocks,
        *_build_blocks(turn.parts),
        *(
            {
                "type": "tool_use",
                "id": id_mapper.allocate_call_id(call.id),
                "name": call.name,
                "input": Raw(call.arguments),
            }
            for call in turn.tool_calls or ()
        ),
    ]


def _build_tool_result(turn: ConversationTurn, id_mapper: _ToolCallIdMapper) -> JsonFields:
    result: JsonFields = {
        "type": "tool_result",
        "tool_use_id": id_mapper.get_result_id(turn.tool_call_id),
    }
    texts = turn.get_texts()
    result["content"] = (
        join_paragraphs(texts) if len(texts) == len(turn.parts) else _build_blocks(turn.parts)
    )
    return result | {"is_error": True} if turn.is_error else result


def _build_blocks(parts: list[ContentPart]) -> list[JsonFields]:
    return [
        {"type": "text", "text": part} if isinstance(part, Raw) else _build_media_block(part)
        for part in parts
        if isinstance(part, MediaContent) or not is_blank(part)
    ]


def _build_media_block(media: MediaContent) -> JsonFields:
    source: JsonFields = {"type": "base64", "media_type": media.media_type, "data": media.data}
    if media.url and (data_url := _DATA_URL.match(media.url)):
        source["media_type"] = (data_url[1] + b"/" + data_url[2]).decode()
        source["data"] = Raw(b'"' + memoryview(media.url)[data_url.end() :])
    elif media.url:
        source = {"type": "url", "url": media.url}
    return {"type": "image" if media.part_type == "image" else "document", "source": source}


def _build_tool(
    tool: ToolDefinition, target: EngineTarget, dropped_features: list[str]
) -> JsonFields:
    fields: JsonFields = {"name": tool.name}
    if tool.description:
        fields["description"] = tool.description
    fields["input_schema"] = schemas.adapt_schema(tool.schema, target, dropped_features)
    return fields | {"strict": True} if tool.strict else fields


def _build_tool_choice(conversation: Conversation) -> JsonFields:
    choice: JsonFields = {"type": _TOOL_CHOICE_TYPES[conversation.tool_choice or "auto"]}
    if conversation.forced_tool:
        choice = {"type": "tool", "name": conversation.forced_tool}
    if conversation.parallel_tool_calls is False and conversation.tool_choice != "none":
        choice["disable_parallel_tool_use"] = True
    return choice
