"""Parsing of Chat and Completions requests."""

from typing import Annotated, Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from anvil.dialects.chat import patches
from anvil.dialects.chat.passthrough import ChatJsonPassthrough, ChatStreamPassthrough
from anvil.dialects.chat.writer import ChatWriter, CompletionWriter
from anvil.dialects.codec import (
    ARRAY_DECODER,
    BRACKET,
    NULL,
    QUOTE,
    decode_client_json,
    get_first_byte,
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
    count_part_bytes,
    normalize_arguments,
)
from anvil.dialects.request.decoder import RequestDecoder
from anvil.dialects.request.inbound import (
    MAX_UNSPLIT_BYTES,
    SAMPLING_FIELDS,
    ConversationRequest,
    remove_tool_fields,
)
from anvil.dialects.request.outbound import EngineRequest
from anvil.dialects.request.settings import should_omit_tools
from anvil.errors.api import make_bad_request_error

_ROLES: frozendict[str, Role] = frozendict(
    {
        "system": "system",
        "developer": "system",
        "user": "user",
        "assistant": "assistant",
        "tool": "tool",
    }
)
# A request with any other unknown top-level field is still valid, but takes more passes to decode.
_COMMON_EXTRA_FIELDS = (
    SAMPLING_FIELDS
    | {"store", "user", "metadata", "safety_identifier", "service_tier", "verbosity"}
    | {"prompt_cache_key", "prompt_cache_retention", "cache_prompt", "id_slot"}
    | {"logit_bias", "logprobs", "top_logprobs", "modalities", "prediction", "echo", "suffix"}
    | {"grammar", "structured_outputs", "options", "provider", "usage", "include_reasoning"}
)


class _ChatFunctionCall(Struct, gc=False):
    name: str
    arguments: str | dict[str, Any] | None = None


class _ChatRequestToolCall(Struct, gc=False):
    id: str | None = None
    function: _ChatFunctionCall | None = None


class _ChatRequestMessage(Struct, gc=False):
    role: str
    content: Raw = NULL
    tool_calls: list[_ChatRequestToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: Raw = NULL
    reasoning: Raw = NULL


class _ChatAttachment(Struct, gc=False):
    url: Raw = NULL
    detail: str | None = None
    file_data: Raw = NULL
    filename: str | None = None


class _ChatContentPart(Struct, gc=False):
    type: str
    text: Raw = NULL
    refusal: Raw = NULL
    image_url: Raw = NULL
    file: _ChatAttachment | None = None
    input_audio: Raw = NULL
    audio_url: Raw = NULL
    input_video: Raw = NULL
    video_url: Raw = NULL


class _ChatSchemaDefinition(Struct, gc=False):
    name: str = "reply"
    description: Raw = NULL
    parameters: Raw = NULL
    schema: Raw = NULL
    strict: bool | None = None


class _ChatTypedObject(Struct, gc=False):
    """A tool, a tool choice or a response format."""

    type: str = "function"
    function: _ChatSchemaDefinition | None = None
    json_schema: _ChatSchemaDefinition | None = None


class _ChatThinkingOption(Struct, gc=False):
    type: str | None = None
    effort: str | None = None


class _ChatStreamOptions(Struct, gc=False):
    include_usage: bool | None = None


class _OpenAIRequestBody(Struct, gc=False, kw_only=True):
    model: ModelName
    stream: bool | None = None
    stream_options: _ChatStreamOptions | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    n: int | None = None
    stop: str | list[str] | None = None


class _ChatRequestBody(_OpenAIRequestBody, gc=False, kw_only=True):
    messages: Annotated[list[_ChatRequestMessage], MESSAGE_COUNT_LIMIT]
    tools: Annotated[list[_ChatTypedObject], TOOL_COUNT_LIMIT] | None = None
    tool_choice: str | _ChatTypedObject | None = None
    functions: list[Raw] | None = None
    parallel_tool_calls: bool | None = None
    response_format: _ChatTypedObject | None = None
    reasoning_effort: str | None = None
    # Other APIs' thinking options, which harnesses send according to the model name.
    reasoning: _ChatThinkingOption | bool | None = None
    thinking: _ChatThinkingOption | bool | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class _CompletionRequestBody(_OpenAIRequestBody, gc=False, kw_only=True):
    prompt: Raw


_PARTS_DECODER = Decoder(Annotated[list[_ChatContentPart], MESSAGE_COUNT_LIMIT] | None)
_ATTACHMENT_DECODER = Decoder(_ChatAttachment)


class _OpenAIRequest(ConversationRequest):
    writer_class = ChatWriter

    def _read_common_fields(self, request: _OpenAIRequestBody) -> None:
        self.model = request.model
        self.stream = bool(request.stream)
        self._include_usage = bool(request.stream_options and request.stream_options.include_usage)
        self.output_limit = None
        for limit in (request.max_tokens, request.max_completion_tokens, request.n_predict):
            if limit is not None:  # A later field overrides an earlier one, as in llama.cpp.
                self.output_limit = limit if limit > 0 else None
        if stop := request.stop:
            self.conversation.stop_sequences = [stop] if isinstance(stop, str) else stop
        if request.n is not None and request.n > 1:
            self.requirements.choice_count = request.n
            self.conversation.record_unsupported_feature("n above 1")

    def create_writer(self) -> ResponseWriter:
        return self.writer_class(self.model, self.stream, self._include_usage)

    def _create_passthrough(
        self, target: EngineTarget, writer: ResponseWriter
    ) -> ResponseConverter:
        if self.stream:
            return ChatStreamPassthrough(self.conversation, target, self.model, self._include_usage)
        return ChatJsonPassthrough(self.conversation, target, self.model)


class CompletionRequest(_OpenAIRequest):
    writer_class = CompletionWriter
    decoder = RequestDecoder(_CompletionRequestBody, _COMMON_EXTRA_FIELDS, MAX_UNSPLIT_BYTES)

    def _read_request(self, request: _CompletionRequestBody) -> None:
        self._read_common_fields(request)
        if get_first_byte(request.prompt) == QUOTE:
            self.conversation.turns.append(ConversationTurn("user", [request.prompt]))
        elif get_first_byte(request.prompt) == BRACKET:
            prompts = ARRAY_DECODER.decode(request.prompt)  # Or the token ids of a single prompt.
            self.requirements.choice_count *= (
                sum(get_first_byte(prompt) in (QUOTE, BRACKET) for prompt in prompts) or 1
            )
        else:
            raise make_bad_request_error("prompt must be a string or a list.")

    def build_outbound(self, target: EngineTarget, *, stream: bool) -> OutboundRequest:
        if target.dialect != "openai":
            message = "This model's engine has no /v1/completions. Use /v1/chat/completions."
            raise make_bad_request_error(message, "unsupported")
        fields = self.copy_passthrough_fields()
        request = EngineRequest(
            fields, self.conversation, target, stream, (), self._create_passthrough
        )
        request.path = b"/completions"
        return request


class ChatRequest(_OpenAIRequest):
    known_fields = frozenset({*_ChatRequestBody.__struct_fields__, "store"})
    decoder = RequestDecoder(_ChatRequestBody, _COMMON_EXTRA_FIELDS, MAX_UNSPLIT_BYTES)
    _request: _ChatRequestBody

    def _read_request(self, request: _ChatRequestBody) -> None:
        if not request.messages:
            raise make_bad_request_error("messages must not be empty.")
        self._read_common_fields(request)
        self._patch_flags: set[str] = set()  # For `patches.patch_messages`.
        self.conversation.turns = [self._parse_turn(message) for message in request.messages]
        if request.tools or request.tool_choice:
            self._read_tools(request)
        if request.functions:
            self.conversation.record_unsupported_feature("functions (use tools)")
        if request.response_format:
            self._read_response_format(request.response_format)
        self._read_thinking(request)

    def build_outbound(self, target: EngineTarget, *, stream: bool) -> OutboundRequest:
        if target.dialect != "openai":
            return super().build_outbound(target, stream=stream)
        fields, conversation = self.copy_passthrough_fields(), self.conversation
        dropped_features: list[str] = []
        if not self.requirements.uses_tools or should_omit_tools(conversation, target):
            remove_tool_fields(fields)
        elif (
            target.capabilities.ignores_named_tool_choice
            or target.capabilities.requires_simple_schemas
        ) and self._has_only_function_tools():
            patches.patch_tools(fields, conversation, target, dropped_features)
        if self._patch_flags:
            patches.patch_messages(fields, conversation, self._patch_flags, target)
        if conversation.json_format and (schema := conversation.json_format.schema):
            patches.patch_response_format(fields, schema, target, dropped_features)
        return EngineRequest(
            fields, conversation, target, stream, dropped_features, self._create_passthrough
        )

    def _check_element_depths(self, name: str, elements: list[Raw]) -> None:
        if name == "messages":
            for raw_message, message in zip(elements, self._request.messages, strict=True):
                size = len(raw_message)
                if size > MAX_SHALLOW_BYTES and size - len(message.content) > MAX_SHALLOW_BYTES:
                    check_depth(raw_message, _count_checked_bytes(message))
        elif self._has_only_function_tools():
            for raw_tool, tool in zip(elements, self.conversation.tools, strict=True):
                if len(raw_tool) > MAX_SHALLOW_BYTES:
                    check_depth(raw_tool, len(tool.schema) + len(tool.description or ""))
        else:
            super()._check_element_depths(name, elements)

    def _has_only_function_tools(self) -> bool:
        """Return whether every tool is a function. If not, the engine reports the error."""
        return len(self.conversation.tools) == len(self._request.tools or ())

    def _parse_turn(self, message: _ChatRequestMessage) -> ConversationTurn:
        content = message.content
        parts: list[ContentPart] = (
            [content] if unpack_first_byte(content)[0] == QUOTE else self._parse_parts(content)
        )
        role = _ROLES.get(message.role)
        if role == "tool" and not message.tool_calls:
            return ConversationTurn(role, parts, None, None, message.tool_call_id or "")
        if role == "assistant":
            tool_calls = self._parse_tool_calls(message.tool_calls) if message.tool_calls else None
            if message.reasoning_content is NULL and message.reasoning is NULL:
                return ConversationTurn(role, parts, tool_calls)
            return ConversationTurn(role, parts, tool_calls, self._parse_reasoning(message))
        if message.tool_calls:  # llama.cpp parses the arguments in any role.
            _check_arguments_depth(message.tool_calls)
        if role == "system":
            if message.role != role or message is not self._request.messages[0]:
                self._patch_flags.add(patches.MISPLACED_SYSTEM_MESSAGE)
        elif role is None:
            self.conversation.record_unsupported_feature(f"A message with role {message.role!r}")
        return ConversationTurn(role or "user", parts, None, None, message.tool_call_id or "")

    def _parse_reasoning(self, message: _ChatRequestMessage) -> list[ReasoningBlock] | None:
        blocks = None
        for name in ("reasoning", "reasoning_content"):
            if get_first_byte(text := getattr(message, name)) == QUOTE and len(text) > len('""'):
                self._patch_flags.add(name)
                blocks = [ReasoningBlock(text)]
        return blocks

    def _parse_parts(self, content: Raw) -> list[ContentPart]:
        if content == NULL:
            return []
        parts: list[ContentPart] = []
        for part in decode_client_json(_PARTS_DECODER, content, "A message's content") or ():
            if part.type == "text":
                parts.append(require_string(part.text, "A text part's text"))
            elif part.type == "refusal":
                parts.append(require_string(part.refusal, "A refusal"))
            elif part.type == "image_url":
                parts.append(self.register_media(_parse_image(part.image_url)))
            elif part.file and get_first_byte(part.file.file_data) == QUOTE:
                file = MediaContent("file", part.file.file_data, filename=part.file.filename)
                parts.append(self.register_media(file))
            else:
                self._record_unsupported_part(part)
        if len(content) > MAX_SHALLOW_BYTES:
            check_depth(content, count_part_bytes(parts))
        return parts

    def _record_unsupported_part(self, part: _ChatContentPart) -> None:
        self.conversation.record_unsupported_feature(f"A content part of type {part.type!r}")
        self.requirements.audio_count += part.type in ("input_audio", "audio_url")
        self.requirements.video_count += part.type in ("input_video", "video_url")
        for media in (part.input_audio, part.audio_url, part.input_video, part.video_url):
            self.exclude_from_text_bytes(media)

    def _parse_tool_calls(
        self, tool_calls: list[_ChatRequestToolCall]
    ) -> list[ConversationToolCall]:
        parsed_calls = []
        for tool_call in tool_calls:
            if (function := tool_call.function) is None:
                self.conversation.record_unsupported_feature("A tool call without a function")
                continue
            arguments = normalize_arguments(function.arguments)
            if arguments is not function.arguments:
                self._patch_flags.add(patches.INVALID_TOOL_CALL)
            parsed_calls.append(ConversationToolCall(tool_call.id or "", function.name, arguments))
        if len(parsed_calls) != len(tool_calls):  # Passthrough then patches none of the arguments.
            _check_arguments_depth(tool_calls)
        return parsed_calls

    def _read_tools(self, request: _ChatRequestBody) -> None:
        conversation, choice = self.conversation, request.tool_choice
        for tool in request.tools or ():
            if (function := tool.function) is None:
                conversation.record_unsupported_feature(f"A tool of type {tool.type!r}")
            else:
                conversation.tools.append(
                    ToolDefinition.from_fields(
                        function.name, function.description, function.parameters, function.strict
                    )
                )
        conversation.parallel_tool_calls = request.parallel_tool_calls
        if isinstance(choice, str):
            self.set_tool_choice(choice)
        elif choice and choice.function:
            conversation.tool_choice, conversation.forced_tool = "required", choice.function.name
        elif choice:
            conversation.record_unsupported_feature(f"A tool_choice of type {choice.type!r}")
        self.set_tool_requirement(bool(request.tools))

    def _read_response_format(self, response_format: _ChatTypedObject) -> None:
        if (spec := response_format.json_schema) and response_format.type == "json_schema":
            schema = None if spec.schema == NULL else spec.schema
            self.conversation.json_format = JsonResponseFormat(schema, spec.name, spec.strict)
        elif response_format.type == "json_object":
            self.conversation.json_format = JsonResponseFormat()

    def _read_thinking(self, request: _ChatRequestBody) -> None:
        option = request.reasoning or request.thinking
        if isinstance(option, _ChatThinkingOption):
            self.set_thinking_type(option.type)
            self.set_reasoning_effort(option.effort)
        self.set_reasoning_effort(request.reasoning_effort)
        if request.enable_thinking is not None:
            self.conversation.thinking = request.enable_thinking
        self.read_template_thinking(request.chat_template_kwargs)


def _check_arguments_depth(tool_calls: list[_ChatRequestToolCall]) -> None:
    for call in tool_calls:
        if call.function and isinstance(call.function.arguments, str):
            check_depth(call.function.arguments)


def _count_checked_bytes(message: _ChatRequestMessage) -> int:
    """Return a lower bound on the bytes of `message` that are strings or of checked depth."""
    byte_count = len(message.content)
    if message.reasoning_content is not NULL or message.reasoning is not NULL:
        texts = (message.reasoning_content, message.reasoning)
        byte_count += sum([len(text) for text in texts if get_first_byte(text) == QUOTE])
    for call in message.tool_calls or ():
        if call.function and isinstance(call.function.arguments, str):
            byte_count += len(call.function.arguments)
    return byte_count


def _parse_image(source: Raw) -> MediaContent:
    if get_first_byte(source) == QUOTE:
        return MediaContent("image", source)
    image = decode_client_json(_ATTACHMENT_DECODER, source, "An image_url")
    return MediaContent("image", require_string(image.url, "An image's url"), detail=image.detail)
