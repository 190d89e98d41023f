"""The engine request for a conversation, and the choice of converter for its response."""

from collections.abc import Callable, Sequence

from anvil.dialects.chat.prompt import build_chat_fields
from anvil.dialects.chat.reader import ChatReader
from anvil.dialects.codec import JSON_HEADER, JsonFields, encode_json
from anvil.dialects.interfaces import (
    EngineTarget,
    Headers,
    ResponseConverter,
    ResponseReader,
    ResponseWriter,
)
from anvil.dialects.messages import prompt as messages_prompt
from anvil.dialects.messages.reader import MessagesReader
from anvil.dialects.request import settings
from anvil.dialects.request.conversation import Conversation
from anvil.dialects.response.engine_errors import parse_engine_error
from anvil.dialects.response.reader import TranslatingConverter, is_event_stream
from anvil.errors.api import ApiError

# Creates the converter for a response that is already in the client's dialect.
PassthroughFactory = Callable[[EngineTarget, ResponseWriter], ResponseConverter]


class EngineRequest:
    def __init__(
        self,
        fields: JsonFields,
        conversation: Conversation,
        target: EngineTarget,
        stream: bool,
        dropped_features: Sequence[str],
        passthrough_factory: PassthroughFactory | None = None,
    ) -> None:
        requested_limit = fields.get("max_tokens")
        settings.apply_extra_body(fields, target)
        settings.apply_stream_options(fields, target, stream)
        settings.apply_output_limit(fields, target)
        thinking = settings.resolve_thinking(conversation, target) if target.local else None
        if thinking is not None:
            settings.apply_thinking(fields, conversation, target, thinking)
        if target.dialect == "openai":
            self.path, self.headers = b"/chat/completions", JSON_HEADER
        else:
            self.path, self.headers = b"/messages", messages_prompt.HEADERS
            fields.setdefault("max_tokens", messages_prompt.get_default_output_limit(target))
            messages_prompt.apply_thinking(fields, conversation, target, requested_limit)
        self.body = encode_json(fields)
        self.dropped_features = dropped_features
        self._conversation = conversation
        self._target = target
        self._passthrough_factory = passthrough_factory

    def create_reader(self, content_type: bytes) -> ResponseReader:
        reader_class = ChatReader if self._target.dialect == "openai" else MessagesReader
        return reader_class(self._conversation, self._target, is_event_stream(content_type))

    def create_converter(self, writer: ResponseWriter, content_type: bytes) -> ResponseConverter:
        # An engine may ignore `stream`, and then its response must be translated.
        has_same_framing = is_event_stream(content_type) == is_event_stream(writer.content_type)
        if self._passthrough_factory and has_same_framing:
            return self._passthrough_factory(self._target, writer)
        return TranslatingConverter(self.create_reader(content_type), writer)

    def parse_error(self, status: int, headers: Headers, body: bytes) -> ApiError:
        return parse_engine_error(status, headers, body, self._target)


def translate_conversation(
    conversation: Conversation, output_limit: int | None, target: EngineTarget, stream: bool
) -> EngineRequest:
    conversation.check_translatable()
    dropped_features = conversation.dropped_features.copy()
    build_fields = (
        build_chat_fields if target.dialect == "openai" else messages_prompt.build_messages_fields
    )
    fields = build_fields(conversation, target, dropped_features)
    if output_limit is not None:
        fields[settings.get_limit_field(target)] = output_limit
    return EngineRequest(fields, conversation, target, stream, dropped_features)
