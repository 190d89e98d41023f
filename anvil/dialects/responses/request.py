"""Parsing of Responses requests. They are always translated, since no tier uses this dialect."""

from typing import Annotated, Any

from msgspec import Meta, Raw, Struct
from msgspec.json import Decoder

from anvil.dialects.codec import (
    EMPTY_STRING,
    NULL,
    QUOTE,
    JsonFields,
    decode_client_json,
    encode_string,
    get_first_byte,
    join_paragraphs,
    require_string,
    unpack_first_byte,
)
from anvil.dialects.interfaces import ResponseWriter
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
    normalize_arguments,
)
from anvil.dialects.request.decoder import RequestDecoder
from anvil.dialects.request.inbound import SAMPLING_FIELDS, ConversationRequest
from anvil.dialects.responses.tools import TOOL_SEARCH, ResponsesToolDefinition, ResponsesToolMapper
from anvil.dialects.responses.writer import SIGNATURE_PREFIX, ResponsesApiWriter
from anvil.errors.api import make_bad_request_error

_ROLES: frozendict[str, Role] = frozendict(system="system", developer="system", user="user")
_STATEFUL_FIELDS = ("previous_response_id", "conversation", "background", "prompt")
_IGNORED_FIELDS = ("store", "include", "metadata", "client_metadata", "prompt_cache_key", "user")


class _ResponsesContentPart(Struct, gc=False):
    type: str = "input_text"
    text: Raw = NULL
    refusal: Raw = NULL
    image_url: Raw = NULL
    detail: str | None = None
    file_data: Raw = NULL
    filename: str | None = None


class _ResponsesInputItem(Struct, gc=False):
    type: str | None = None
    role: str | None = None
    content: Raw = NULL
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: Raw = EMPTY_STRING
    output: Raw = NULL
    summary: Raw = NULL
    encrypted_content: str | None = None
    tools: Annotated[list[ResponsesToolDefinition], TOOL_COUNT_LIMIT] | None = None


class _ResponsesToolChoice(Struct, gc=False):
    type: str
    name: str | None = None
    namespace: str | None = None


class _ResponsesTextFormat(Struct, gc=False):
    type: str
    name: str = "reply"
    schema: Raw = NULL
    strict: bool | None = None


class _ResponsesTextOptions(Struct, gc=False):
    format: _ResponsesTextFormat | None = None
    verbosity: str | None = None


class _ResponsesReasoningOptions(Struct, gc=False):
    effort: str | None = None


class _ResponsesRequestBody(Struct, gc=False):
    model: ModelName
    input: str | Annotated[list[_ResponsesInputItem], MESSAGE_COUNT_LIMIT]
    instructions: Raw = NULL
    stream: bool | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: Annotated[list[ResponsesToolDefinition], TOOL_COUNT_LIMIT] | None = None
    tool_choice: str | _ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: _ResponsesTextOptions | None = None
    reasoning: _ResponsesReasoningOptions | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    previous_response_id: Any = None
    conversation: Any = None
    background: Any = None
    prompt: Any = None


_PARTS_DECODER: Decoder[list[_ResponsesContentPart] | None] = Decoder(
    Annotated[list[_ResponsesContentPart], MESSAGE_COUNT_LIMIT] | None
)


class ResponsesRequest(ConversationRequest):
    known_fields = frozenset({*_ResponsesRequestBody.__struct_fields__, *_IGNORED_FIELDS})
    decoder = RequestDecoder(_ResponsesRequestBody, {*SAMPLING_FIELDS, *_IGNORED_FIELDS})

    def _read_request(self, request: _ResponsesRequestBody) -> None:
        for name in _STATEFUL_FIELDS:
            if getattr(request, name):
                message = f"anvil stores nothing, so {name} cannot be used. Send the full input."
                raise make_bad_request_error(message, "unsupported")
        self.model, self.stream = request.model, bool(request.stream)
        self.output_limit = request.max_output_tokens
        self._tool_mapper = ResponsesToolMapper(self.conversation)
        self._tool_mapper.add_tools(request.tools)
        self._assistant_turn: ConversationTurn | None = None  # Later items may still extend it.
        self._pending_call_ids: set[str] = set()
        self._read_input(request)
        self._read_settings(request)

    def create_writer(self) -> ResponseWriter:
        conversation = self.conversation
        echoed_fields: JsonFields = {
            "tools": [],
            "tool_choice": conversation.tool_choice or "auto",
            "parallel_tool_calls": conversation.parallel_tool_calls is not False,
            "store": False,
        }
        return ResponsesApiWriter(self.model, self.stream, self._tool_mapper, echoed_fields)

    def _read_input(self, request: _ResponsesRequestBody) -> None:
        turns = self.conversation.turns
        if request.instructions not in (NULL, EMPTY_STRING):
            turns.append(
                ConversationTurn("system", [require_string(request.instructions, "instructions")])
            )
        if isinstance(request.input, str):
            turns.append(ConversationTurn("user", [encode_string(request.input)]))
            return
        for item in request.input:
            self._read_item(item)
        if not turns and not self.conversation.unsupported_feature:
            raise make_bad_request_error("input must not be empty.")

    def _read_item(self, item: _ResponsesInputItem) -> None:
        item_type = item.type or "message"
        if item_type in ("function_call_output", "custom_tool_call_output"):
            self._add_tool_result(item, self._parse_parts(item.output))
        elif item_type == "function_call":
            self._add_tool_call(item, item.name, normalize_arguments(item.arguments))
        elif item_type == "message":
            self._add_message(item)
        elif item_type == "reasoning":
            self._add_reasoning(item)
        elif item_type == "custom_tool_call":
            text = require_string(item.input, "A custom tool call's input")
            self._add_tool_call(item, item.name, f'{{"input":{str(text, "utf-8")}}}')
        elif item_type == "additional_tools":
            self._tool_mapper.add_tools(item.tools)
        elif item_type == "tool_search_call" and item.call_id:
            self._add_tool_call(item, TOOL_SEARCH, normalize_arguments(item.arguments))
        elif item_type == "tool_search_output":
            self._add_tool_search_output(item)
        elif item_type.endswith(("_call", "_call_output")) or item_type.startswith("mcp_"):
            self.conversation.record_dropped_feature(f"item:{item_type}")
        else:
            self.conversation.record_unsupported_feature(f"An input item of type {item_type!r}")

    def _ensure_assistant_turn(self) -> ConversationTurn:
        if self._assistant_turn is None:
            self._assistant_turn = ConversationTurn("assistant", [])
            self.conversation.turns.append(self._assistant_turn)
        return self._assistant_turn

    def _add_message(self, item: _ResponsesInputItem) -> None:
        parts = self._parse_parts(item.content)
        if item.role == "assistant":
            self._ensure_assistant_turn().parts += parts
        elif role := _ROLES.get(item.role or ""):
            self._assistant_turn = None
            self._pending_call_ids.clear()
            self.conversation.turns.append(ConversationTurn(role, parts))
        else:
            raise make_bad_request_error(
                "Each message in input needs a role, such as user or assistant."
            )

    def _add_reasoning(self, item: _ResponsesInputItem) -> None:
        parts = self._parse_parts(item.content) or self._parse_parts(item.summary)
        texts = [part for part in parts if isinstance(part, Raw)]
        signature = ""
        if item.encrypted_content and item.encrypted_content.startswith(SIGNATURE_PREFIX):
            signature = item.encrypted_content.removeprefix(SIGNATURE_PREFIX)
        if texts or signature:
            self._ensure_assistant_turn().add_reasoning_block(
                ReasoningBlock(join_paragraphs(texts), signature)
            )

    def _add_tool_call(self, item: _ResponsesInputItem, name: str, arguments: str) -> None:
        tool_call = ConversationToolCall(
            item.call_id or "", self._tool_mapper.flatten_name(name, item.namespace), arguments
        )
        self._ensure_assistant_turn().add_tool_call(tool_call)
        self._pending_call_ids.add(tool_call.id)

    def _add_tool_result(self, item: _ResponsesInputItem, parts: list[ContentPart]) -> None:
        self.conversation.turns.append(
            ConversationTurn("tool", parts, None, None, item.call_id or "")
        )
        self._pending_call_ids.discard(item.call_id or "")
        if not self._pending_call_ids:
            self._assistant_turn = None

    def _add_tool_search_output(self, item: _ResponsesInputItem) -> None:
        self._tool_mapper.add_tools(item.tools)
        if item.call_id:
            tool_names = ", ".join(tool.name for tool in item.tools or ()) or "none"
            self._add_tool_result(item, [encode_string(f"Tools now available: {tool_names}.")])

    def _parse_parts(self, content: Raw) -> list[ContentPart]:
        if content is NULL:
            return []
        if unpack_first_byte(content)[0] == QUOTE:
            return [content]
        parts: list[ContentPart] = []
        for part in decode_client_json(_PARTS_DECODER, content, "An item's content") or ():
            if part.type.endswith("text"):
                parts.append(require_string(part.text, "A text part's text"))
            elif part.type == "refusal":
                parts.append(require_string(part.refusal, "A refusal"))
            elif get_first_byte(part.image_url) == QUOTE:
                image = MediaContent("image", part.image_url, detail=part.detail)
                parts.append(self.register_media(image))
            elif get_first_byte(part.file_data) == QUOTE:
                file = MediaContent("file", part.file_data, filename=part.filename)
                parts.append(self.register_media(file))
            else:
                self.conversation.record_unsupported_feature(
                    f"A part of type {part.type!r} without its data"
                )
        return parts

    def _read_settings(self, request: _ResponsesRequestBody) -> None:
        conversation, choice = self.conversation, request.tool_choice
        conversation.parallel_tool_calls = request.parallel_tool_calls
        if isinstance(choice, str):
            self.set_tool_choice(choice)
        elif choice and choice.name and choice.type in ("function", "custom"):
            conversation.tool_choice = "required"
            conversation.forced_tool = self._tool_mapper.flatten_name(choice.name, choice.namespace)
        elif choice:
            conversation.record_unsupported_feature(f"A tool_choice of type {choice.type!r}")
        self.set_tool_requirement(bool(conversation.tools))
        if request.text and request.text.verbosity:
            conversation.record_dropped_feature("text.verbosity")
        if (text_format := request.text and request.text.format) and text_format.type != "text":
            schema = None if text_format.schema == NULL else text_format.schema
            conversation.json_format = JsonResponseFormat(
                schema, text_format.name, text_format.strict
            )
        self.set_reasoning_effort(request.reasoning.effort if request.reasoning else None)
        self.read_template_thinking(request.chat_template_kwargs)
