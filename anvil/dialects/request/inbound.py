"""The base class of parsed Chat, Messages and Responses requests."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, cast

from msgspec import Raw

from anvil.dialects.codec import (
    OBJECT_DECODER,
    JsonFields,
    check_value_depth,
    encode_json,
    validate_body,
)
from anvil.dialects.interfaces import (
    EngineTarget,
    Headers,
    OutboundRequest,
    RequestRequirements,
    ResponseConstraints,
    ResponseWriter,
    Surface,
    TokenEstimate,
)
from anvil.dialects.json_depth import check_depth
from anvil.dialects.request import analysis, schemas
from anvil.dialects.request.conversation import Conversation, MediaContent, ToolChoice
from anvil.dialects.request.decoder import RequestDecoder
from anvil.dialects.request.outbound import translate_conversation
from anvil.errors.api import ApiError, make_bad_request_error

MAX_UNSPLIT_BYTES = 2**14  # Counting the brackets of such a body costs less than splitting it.
# Sampling options, including local engines' extensions. Translation copies them unchanged.
SAMPLING_FIELDS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty"}
    | {"repeat_penalty", "repetition_penalty", "chat_template_kwargs"}
)


class ConversationRequest(ABC):
    surface: Surface = "chat"
    decoder: RequestDecoder
    known_fields: frozenset[str]  # Translation reports any other field as dropped.
    checked_fields: tuple[str, ...] = ()  # Top-level fields whose depth `_read_request` checks.
    model: str
    stream: bool
    output_limit: int | None
    _token_estimate: TokenEstimate | None = None
    _split_fields: JsonFields | None = None

    def __init__(self, body: bytes, headers: Headers) -> None:
        body = validate_body(body)
        self.headers = headers
        self.conversation = Conversation()
        try:
            body, request, self._fields = self.decoder.decode_request(body)
            self._body, self._request = body, request
            self.requirements = RequestRequirements(len(body))
            self._read_request(request)
        except ApiError:
            check_depth(body)  # Excess depth takes precedence, whichever error came first.
            raise
        if len(body) > schemas.MAX_SCHEMA_BYTES:
            schemas.check_total_size(self.conversation)
        if (json_format := self.conversation.json_format) and json_format.schema:
            check_depth(json_format.schema)

    def copy_passthrough_fields(self) -> JsonFields:
        """Return a copy of the undecoded top-level fields. Raise if one is nested too deeply."""
        if len(body := self._body) <= MAX_UNSPLIT_BYTES:
            check_depth(body)
            return self._fields.copy() if self._fields else OBJECT_DECODER.decode(body)
        if self._split_fields is None:
            fields = self.decoder.split_fields(body, self._fields)
            for name, value in fields.items():
                if isinstance(value, list):
                    self._check_element_depths(name, value)
                elif value is not None and name not in self.checked_fields:
                    check_value_depth(value)
            self._split_fields = fields
        return self._split_fields.copy()

    def _check_element_depths(self, name: str, elements: list[Raw]) -> None:
        """Check the depth of each element of the top-level array `name`."""
        for element in elements:
            check_depth(element)

    @abstractmethod
    def _read_request(self, request: Any) -> None:
        """Populate `conversation`, `requirements`, `model`, `stream` and `output_limit`."""

    @abstractmethod
    def create_writer(self) -> ResponseWriter: ...

    def build_outbound(self, target: EngineTarget, *, stream: bool) -> OutboundRequest:
        """Translate the request. Subclasses override this to pass through an equal dialect."""
        conversation = self.conversation
        fields = self._fields or self.decoder.get_extra_fields(self._request)
        for name, value in fields.items():
            if name in SAMPLING_FIELDS:
                if type(value) is Raw:
                    check_value_depth(value)
                conversation.sampling[name] = value
            elif name not in self.known_fields:
                conversation.record_dropped_feature(name)
        return translate_conversation(conversation, self.output_limit, target, stream)

    def estimate_tokens(self) -> TokenEstimate:
        if self._token_estimate is None:
            self._token_estimate = analysis.estimate_tokens(self.conversation)
        return self._token_estimate

    def hash_prefix(self) -> bytes:
        return analysis.hash_prefix(self.conversation)

    def iter_user_texts(self) -> Iterator[str]:
        return analysis.iter_user_texts(self.conversation)

    def get_constraints(self) -> ResponseConstraints:
        return analysis.extract_constraints(self.conversation)

    def register_media(self, media: MediaContent) -> MediaContent:
        self.requirements.image_count += media.part_type == "image"
        self.exclude_from_text_bytes(media.url or media.data)
        return media

    def exclude_from_text_bytes(self, value: Raw) -> None:
        self.requirements.text_bytes -= len(value)

    def set_tool_choice(self, choice: str) -> None:
        if choice in ("auto", "none", "required"):
            self.conversation.tool_choice = cast(ToolChoice, choice)
        else:
            self.conversation.record_unsupported_feature(f"The tool_choice {choice!r}")

    def set_tool_requirement(self, has_tools: bool) -> None:
        self.requirements.uses_tools = has_tools
        if not has_tools and self.conversation.tool_choice == "required":
            raise make_bad_request_error(
                "tool_choice requires a tool call, but the request has no tools."
            )

    def read_template_thinking(self, options: JsonFields | None) -> None:
        if not options:
            return
        check_depth(encode_json(options))
        if isinstance(enable_thinking := options.get("enable_thinking"), bool):
            self.conversation.thinking = enable_thinking

    def set_thinking_type(self, thinking_type: str | None) -> None:
        if thinking_type in ("enabled", "disabled"):
            self.conversation.thinking = thinking_type == "enabled"
        elif thinking_type:
            self.conversation.is_thinking_adaptive = True

    def set_reasoning_effort(self, effort: str | None) -> None:
        if effort:
            self.conversation.reasoning_effort = effort
            self.conversation.thinking = effort != "none"


def remove_tool_fields(fields: JsonFields) -> None:
    """Remove the tool fields: engines reject empty `tools`, and `tool_choice` without tools."""
    for name in ("tools", "tool_choice", "parallel_tool_calls"):
        fields.pop(name, None)
