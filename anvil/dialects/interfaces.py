"""The interfaces through which other packages use a dialect.

    client bytes -> Dialect.parse_request -> InboundRequest -> OutboundRequest -> engine
    client <- ResponseWriter <- events <- ResponseReader <- engine bytes

A `ResponseConverter` connects a reader to a writer or, between equal dialects, passes bytes
through. Any method may raise `ApiError`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from anvil.config.capabilities import GENERIC_CAPABILITIES, EngineCapabilities
from anvil.dialects.response.events import CompletionInfo, ResponseEvent
from anvil.errors.api import ApiError

Surface = Literal["chat", "embedding", "rerank", "stt", "tts"]
Headers = Mapping[bytes, bytes]  # Names are in lower case.


class RequestRequirements(Struct, gc=False):
    """The capabilities and size that a request requires of a tier."""

    text_bytes: int = 0  # Tools and tool results count; base64 media does not.
    uses_tools: bool = False
    image_count: int = 0
    video_count: int = 0
    audio_count: int = 0
    choice_count: int = 1  # The number of replies requested. The output limit applies to each.


class TokenEstimate(Struct, gc=False):
    """An estimate of a prompt's token count, made without a tokenizer."""

    lower_bound: int  # No tokenizer gives fewer.
    expected: int
    upper_bound: int  # Conservative: real text seldom gives more.


class ResponseConstraints(Struct):
    """The constraints that a request sets on its response."""

    tools: Mapping[str, Any]  # Argument schemas, by `ToolCallStart` name.
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None
    requires_json: bool = False
    response_schema: Any = None


class EngineTarget(Struct):
    """The engine that a request is built for, and the settings that the gateway controls."""

    dialect: Literal["openai", "anthropic"]
    model: str
    local: bool = True
    context: int | None = None
    output_limit: int | None = None  # Caps every limit field, including those in `extra_body`.
    thinking: bool | None = None  # The alias's setting. The request's setting overrides it.
    strip_reasoning_history: bool = False
    extra_body_defaults: Mapping[str, Any] = frozendict()
    extra_body: Mapping[str, Any] = frozendict()
    capabilities: EngineCapabilities = GENERIC_CAPABILITIES


class ResponseWriter(Protocol):
    """Encodes one client response. Without streaming, only `finish_response` returns bytes."""

    content_type: bytes

    def write_events(self, events: Sequence[ResponseEvent]) -> bytes: ...

    def finish_response(self, completion_info: CompletionInfo) -> bytes: ...

    def encode_heartbeat(self) -> bytes:
        """Return bytes that reset the client's idle timer and add no content."""

    def encode_error_event(self, error: ApiError) -> bytes:
        """Return the error event that ends a stream whose status line has been sent."""


class ResponseReader(Protocol):
    """Parses an engine's 2xx response into events. Chunks may be split at any byte."""

    completion_info: CompletionInfo

    def feed_data(self, data: bytes) -> Sequence[ResponseEvent]: ...

    def feed_eof(self) -> Sequence[ResponseEvent]:
        """Return the remaining events. Raise `ApiError` if the response is incomplete."""


class ResponseConverter(Protocol):
    """Converts an engine's 2xx response for the client. Chunks may be split at any byte."""

    content_type: bytes
    completion_info: CompletionInfo

    def feed_data(self, data: bytes) -> bytes:
        """Return the bytes to send: none before the first output, or without streaming."""

    def feed_eof(self) -> bytes:
        """Return the remaining bytes. Raise `ApiError` if the response is incomplete."""


class OutboundRequest(Protocol):
    """A request encoded for one engine."""

    path: bytes  # Relative to the engine's /v1, such as b"/chat/completions".
    headers: bytes  # Complete header lines: Content-Type, and any that the dialect requires.
    body: bytes
    dropped_features: Sequence[str]  # Features omitted from `body`, for the decision record.

    def create_reader(self, content_type: bytes) -> ResponseReader: ...

    def create_converter(
        self, writer: ResponseWriter, content_type: bytes
    ) -> ResponseConverter: ...

    def parse_error(self, status: int, headers: Headers, body: bytes) -> ApiError:
        """Convert the engine's error response to the `ApiError` for the client."""


class InboundRequest(Protocol):
    """A client's request, parsed only as far as routing needs."""

    surface: Surface
    model: str  # As the client sent it.
    stream: bool
    output_limit: int | None  # The client's limit, from any of the limit fields.
    requirements: RequestRequirements

    def estimate_tokens(self) -> TokenEstimate:
        """Estimate the prompt's size. This decodes all text, so use it only near a limit."""

    def hash_prefix(self) -> bytes:
        """Return a digest of the first turns, which is stable as the conversation grows."""

    def iter_user_texts(self) -> Iterator[str]:
        """Yield the text of each user turn, newest first, without tool results."""

    def get_constraints(self) -> ResponseConstraints: ...

    def build_outbound(self, target: EngineTarget, *, stream: bool) -> OutboundRequest:
        """Build the request for `target`, or raise a 400 if it cannot be sent there.

        `stream` is the value sent to the engine. To use a converter, it must equal `self.stream`.
        """

    def create_writer(self) -> ResponseWriter: ...


class Dialect(Protocol):
    name: str

    def parse_request(self, body: bytes, headers: Headers) -> InboundRequest: ...

    def encode_error_body(self, error: ApiError) -> bytes: ...
