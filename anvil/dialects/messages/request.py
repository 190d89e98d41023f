"""Parsing of Messages requests."""

import re
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct

from anvil.dialects.codec import (
    BRACE,
    EMPTY_STRING,
    JSON_HEADER,
    NULL,
    QUOTE,
    STRING_DECODER,
    encode_string,
    join_paragraphs,
    require_string,
    unpack_first_byte,
)
from anvil.dialects.interfaces import (
    EngineTarget,
    OutboundRequest,
    ResponseConverter,
    ResponseWriter,
)
from anvil.dialects.json_depth import MAX_SHALLOW_BYTES, check_depth
from anvil.dialects.messages import patches, request_types
from anvil.dialects.messages.passthrough import MessagesJsonPassthrough, MessagesStreamPassthrough
from anvil.dialects.messages.prompt import API_VERSION
from anvil.dialects.messages.request_types import (
    PLACEHOLDER_TOOL,
    MessagesContentBlock,
    MessagesInputMessage,
    MessagesMediaSource,
    MessagesToolDefinition,
    decode_blocks,
)
from anvil.dialects.messages.writer import MessagesWriter
from anvil.dialects.request.analysis import BYTES_PER_TOKEN
from anvil.dialects.request.conversation import (
    MESSAGE_COUNT_LIMIT,
    TOOL_COUNT_LIMIT,
    ContentPart,
    ConversationToolCall,
    ConversationTurn,
    JsonResponseFormat,
    MediaContent,
    ModelName,
    ReasoningBlock,
    Role,
    ToolDefinition,
    normalize_arguments,
)
from anvil.dialects.request.decoder import RequestDecoder
from anvil.dialects.request.inbound import SAMPLING_FIELDS, ConversationRequest, remove_tool_fields
from anvil.dialects.request.outbound import EngineRequest
from anvil.errors.api import make_bad_request_error

_ROLES: frozendict[str, Role] = frozendict(
    {
        "user": "user",
        "assistant": "assistant",
        "system": "system",
        "developer": "system",
    }
)
_HEADER_VALUE = re.compile(rb"[\w ,.-]{1,4096}")


class _MessagesToolChoice(Struct, gc=False):
    type: str
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _MessagesTypedObject(Struct, gc=False):
    """A thinking option or an output format."""

    type: str
    schema: Raw = NULL


class _MessagesOutputOptions(Struct, gc=False):
    effort: str | None = None
    format: _MessagesTypedObject | None = None


class _MessagesRequestBody(Struct, gc=False):
    model: ModelName
    messages: Annotated[list[MessagesInputMessage], MESSAGE_COUNT_LIMIT]
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    stream: bool | None = None
    system: Raw = NULL
    tools: Annotated[list[MessagesToolDefinition], TOOL_COUNT_LIMIT] | None = None
    tool_choice: _MessagesToolChoice | None = None
    stop_sequences: list[str] | None = None
    thinking: _MessagesTypedObject | None = None
    output_config: _MessagesOutputOptions | None = None
    output_format: _MessagesTypedObject | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class CountTokensRequest(ConversationRequest):
    """A Messages request in which `max_tokens` is optional."""

    known_fields = frozenset({*_MessagesRequestBody.__struct_fields__, "metadata", "cache_control"})
    decoder = RequestDecoder(
        _MessagesRequestBody, {*SAMPLING_FIELDS, "metadata", "context_management", "safeguards"}
    )
    checked_fields = ("system",)
    _request: _MessagesRequestBody

    def _read_request(self, request: _MessagesRequestBody) -> None:
        if not request.messages:
            raise make_bad_request_error("messages must not be empty.")
        self.model, self.stream = request.model, bool(request.stream)
        self.output_limit = request.max_tokens
        self._system_parts = self._parse_parts(request.system)
        stripped_parts = map(_strip_part_billing_line, self._system_parts)
        if system := [part for part in stripped_parts if part != EMPTY_STRING]:
            self.conversation.turns.append(ConversationTurn("system", system))
        for message in request.messages:
            self._read_message(message)
        self._detect_prefill()
        if request.tools or request.tool_choice:
            self._read_tools(request)
        self._read_settings(request)

    def create_writer(self) -> ResponseWriter:
        return MessagesWriter(
            self.model, self.stream, self.requirements.text_bytes // BYTES_PER_TOKEN
        )

    def build_outbound(self, target: EngineTarget, *, stream: bool) -> OutboundRequest:
        if target.dialect != "anthropic":
            return super().build_outbound(target, stream=stream)
        fields, conversation = self.copy_passthrough_fields(), self.conversation
        dropped_features: list[str] = []
        if target.local and any(
            _strip_part_billing_line(part) is not part for part in self._system_parts
        ):
            fields["system"] = patches.strip_system_billing_line(fields["system"])
        patches.adapt_to_local_engine(
            fields, conversation, self._request.tools or [], target, dropped_features
        )
        if not self.requirements.uses_tools:
            remove_tool_fields(fields)
        patches.patch_messages(fields, self._request.messages, target)
        # Only the translating reader removes an echoed prefill.
        is_prefill_echoed = conversation.prefill and target.capabilities.echoes_prefill
        passthrough_factory = None if is_prefill_echoed else self._create_passthrough
        request = EngineRequest(
            fields, conversation, target, stream, dropped_features, passthrough_factory
        )
        request.headers = JSON_HEADER + self._copy_header(b"anthropic-version", API_VERSION)
        request.headers += self._copy_header(b"anthropic-beta")
        return request

    def _check_element_depths(self, name: str, elements: list[Raw]) -> None:
        if name == "messages":
            for raw_message, message in zip(elements, self._request.messages, strict=True):
                if len(raw_message) > MAX_SHALLOW_BYTES:
                    check_depth(raw_message, message.count_checked_bytes())
        else:
            for raw_tool, tool in zip(elements, self._request.tools or (), strict=True):
                if len(raw_tool) > MAX_SHALLOW_BYTES:
                    check_depth(raw_tool, tool.count_checked_bytes())

    def _create_passthrough(
        self, target: EngineTarget, writer: ResponseWriter
    ) -> ResponseConverter:
        if self.stream and isinstance(writer, MessagesWriter):
            return MessagesStreamPassthrough(self.conversation, target, writer)
        return MessagesJsonPassthrough(self.conversation, target, self.model)

    def _copy_header(self, name: bytes, default: bytes = b"") -> bytes:
        value = self.headers.get(name, b"")
        value = value if _HEADER_VALUE.fullmatch(value) else default
        return b"%b: %b\r\n" % (name, value) if value else b""

    def _read_message(self, message: MessagesInputMessage) -> None:
        if (role := _ROLES.get(message.role)) is None:
            raise make_bad_request_error(f"A message's role cannot be {message.role[:40]!r}.")
        turns = self.conversation.turns
        if isinstance(message.content, str):
            turns.append(ConversationTurn(role, [encode_string(message.content)]))
            return
        turn = ConversationTurn(role, [])
        for block in message.content or ():
            if block.type == "text":
                turn.parts.append(require_string(block.text, "A text block's text"))
            elif block.type == "tool_result":
                parts = self._parse_parts(block.content)
                turns.append(
                    ConversationTurn(
                        "tool", parts, None, None, block.tool_use_id, bool(block.is_error)
                    )
                )
            elif block.type == "tool_use":
                turn.add_tool_call(
                    ConversationToolCall(block.id, block.name, _parse_arguments(block.input))
                )
            elif block.type == "thinking":
                text = require_string(block.thinking, "A thinking block's thinking")
                turn.add_reasoning_block(ReasoningBlock(text, block.get_engine_signature()))
            else:
                turn.parts += self._parse_non_text_block(block)
        if turn.parts or role == "assistant":
            turns.append(turn)

    def _detect_prefill(self) -> None:
        last_turn = self.conversation.turns[-1] if self.conversation.turns else None
        if (
            last_turn
            and last_turn.role == "assistant"
            and not last_turn.tool_calls
            and last_turn.get_texts()
        ):
            self.conversation.prefill = join_paragraphs(last_turn.get_texts())

    def _parse_parts(self, content: Raw, is_nested: bool = False) -> list[ContentPart]:
        if unpack_first_byte(content)[0] == QUOTE:
            return [content]
        parts: list[ContentPart] = []
        blocks = decode_blocks(content) if content is not NULL else []
        for block in blocks:
            if block.type == "text":
                parts.append(require_string(block.text, "A text block's text"))
            elif is_nested and block.type != "image":
                raise make_bad_request_error(
                    "A document or search result may contain only text and images."
                )
            else:
                parts += self._parse_non_text_block(block)
        if len(content) > MAX_SHALLOW_BYTES:
            checked_blocks = [block for block in blocks if block.type in ("text", "image")]
            check_depth(content, sum([block.count_checked_bytes() for block in checked_blocks]))
        return parts

    def _parse_non_text_block(self, block: MessagesContentBlock) -> list[ContentPart]:
        block_type, source = block.type, block.source
        if block_type in ("image", "document") and isinstance(source, MessagesMediaSource):
            return self._parse_attachment(block, source)
        if block_type == "tool_reference":
            return [encode_string(f"The tool {block.tool_name} is now available.")]
        if block_type == "search_result":
            return [
                encode_string(f"{block.title} ({source})"),
                *self._parse_parts(block.content, is_nested=True),
            ]
        if block_type.endswith(("_tool_use", "_tool_result", "_thinking")):
            self.conversation.record_dropped_feature(f"block:{block_type}")
        else:
            self.conversation.record_unsupported_feature(f"A block of type {block_type!r}")
        return []

    def _parse_attachment(
        self, block: MessagesContentBlock, source: MessagesMediaSource
    ) -> list[ContentPart]:
        media = MediaContent("image" if block.type == "image" else "file", filename=block.title)
        if source.type == "text":
            return [require_string(source.data, "A document's data")]
        if source.type == "content":
            return self._parse_parts(source.content, is_nested=True)
        if source.type == "base64":
            media.media_type = source.media_type
            media.data = require_string(source.data, "Base64 data")
        elif source.type == "url" and media.part_type == "image":
            media.url = require_string(source.url, "An image's url")
        else:
            self.conversation.record_unsupported_feature(f"The {block.type} source {source.type!r}")
        return [self.register_media(media)]

    def _read_tools(self, request: _MessagesRequestBody) -> None:
        """Read the tools, with deferred ones last, so that loading one changes the prompt least."""
        conversation, deferred_tools = self.conversation, []
        for tool in request.tools or ():
            if tool.type not in (None, "custom"):
                conversation.record_dropped_tool(tool.type or "")
                continue
            function = ToolDefinition.from_fields(
                tool.name, tool.description, tool.input_schema, tool.strict
            )
            if not tool.defer_loading:
                conversation.tools.append(function)
            elif tool.name != PLACEHOLDER_TOOL:
                deferred_tools.append(function)
        conversation.tools += deferred_tools
        if choice := request.tool_choice:
            self.set_tool_choice("required" if choice.type in ("any", "tool") else choice.type)
            conversation.forced_tool = choice.name if choice.type == "tool" else None
            if choice.disable_parallel_tool_use is not None:
                conversation.parallel_tool_calls = not choice.disable_parallel_tool_use
        self.set_tool_requirement(bool(request.tools))

    def _read_settings(self, request: _MessagesRequestBody) -> None:
        conversation, output_config = self.conversation, request.output_config
        conversation.stop_sequences = request.stop_sequences
        conversation.reasoning_effort = output_config.effort if output_config else None
        if output_format := (output_config and output_config.format) or request.output_format:
            conversation.json_format = JsonResponseFormat(
                None if output_format.schema == NULL else output_format.schema
            )
        self.set_thinking_type(request.thinking.type if request.thinking else None)
        self.read_template_thinking(request.chat_template_kwargs)


class MessagesRequest(CountTokensRequest):
    def _read_request(self, request: _MessagesRequestBody) -> None:
        super()._read_request(request)
        if self.output_limit is None:
            raise make_bad_request_error("max_tokens is required.")


def _parse_arguments(raw_input: Raw) -> str:
    if (first_byte := unpack_first_byte(raw_input)[0]) == BRACE:
        if len(raw_input) > MAX_SHALLOW_BYTES:
            check_depth(raw_input)
        return str(raw_input, "utf-8")
    if first_byte == QUOTE:
        return normalize_arguments(STRING_DECODER.decode(raw_input))
    return normalize_arguments(None if raw_input == NULL else str(raw_input, "utf-8"))


def _strip_part_billing_line(part: ContentPart) -> ContentPart:
    return request_types.strip_billing_line(part) if isinstance(part, Raw) else part
