"""Embedding and rerank requests, and the non-conversation base classes that audio also uses."""

import re
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct
from msgspec.json import Decoder

from anvil.dialects import codec
from anvil.dialects.codec import (
    JSON_CONTENT_TYPE,
    JSON_HEADER,
    NULL,
    OBJECT_DECODER,
    decode_client_json,
    decode_engine_json,
    encode_json,
)
from anvil.dialects.interfaces import (
    EngineTarget,
    Headers,
    OutboundRequest,
    RequestRequirements,
    ResponseConstraints,
    ResponseConverter,
    ResponseReader,
    ResponseWriter,
    Surface,
    TokenEstimate,
)
from anvil.dialects.json_depth import check_depth
from anvil.dialects.request import analysis, settings
from anvil.dialects.request.conversation import ModelName
from anvil.dialects.response.engine_errors import parse_engine_error
from anvil.dialects.response.events import CompletionInfo, ResponseEvent
from anvil.dialects.response.reader import BodyBuffer, make_truncation_error
from anvil.errors.api import ApiError, make_bad_request_error, make_upstream_error

MAX_BUFFERED_EMBEDDING_BYTES = 8 * 2**20
METADATA_SCAN_BYTES = 64 * 1024
_MODEL_FIELD = re.compile(rb'"model"\s*:\s*"(?:[^"\\]|\\.)*"')
_PROMPT_TOKENS = re.compile(rb'"prompt_tokens"\s*:\s*(\d{1,15})')


class NullResponseWriter:
    """A writer for responses whose format has no heartbeat or error event."""

    content_type = JSON_CONTENT_TYPE

    def write_events(self, events: Sequence[ResponseEvent]) -> bytes:
        return b""

    def finish_response(self, completion_info: CompletionInfo) -> bytes:
        return b""

    def encode_heartbeat(self) -> bytes:
        return b""

    def encode_error_event(self, error: ApiError) -> bytes:
        return b""


class PurposeEngineRequest(Struct):
    path: bytes
    headers: bytes
    body: bytes
    target: EngineTarget
    converter_factory: Callable[[bytes], ResponseConverter]  # Takes the response's content type.
    dropped_features: Sequence[str] = ()

    def create_reader(self, content_type: bytes) -> ResponseReader:
        raise make_bad_request_error("Only a conversation's reply can be verified.", "unsupported")

    def create_converter(self, writer: ResponseWriter, content_type: bytes) -> ResponseConverter:
        return self.converter_factory(content_type)

    def parse_error(self, status: int, headers: Headers, body: bytes) -> ApiError:
        return parse_engine_error(status, headers, body, self.target)


class PurposeRequest:
    model: str
    requirements: RequestRequirements
    stream = False
    output_limit: int | None = None

    def estimate_tokens(self) -> TokenEstimate:
        """Estimate all inputs together. Each is a separate prompt, so the lower bound is 0."""
        text_bytes = self.requirements.text_bytes
        return TokenEstimate(0, text_bytes // analysis.BYTES_PER_TOKEN, text_bytes)

    def hash_prefix(self) -> bytes:
        return b""

    def iter_user_texts(self) -> Iterator[str]:
        return iter(())

    def get_constraints(self) -> ResponseConstraints:
        return ResponseConstraints({})

    def create_writer(self) -> ResponseWriter:
        return NullResponseWriter()


class _PurposeUsage(Struct, gc=False):
    prompt_tokens: int | None = None
    total_tokens: int | None = None


_MODEL_NAME_DECODER = Decoder(ModelName)
_USAGE_DECODER: Decoder[_PurposeUsage | None] = Decoder(_PurposeUsage | None)


class JsonPurposeRequest(PurposeRequest):
    path: bytes
    # For each field: its valid first bytes, and their type name for the error message.
    required_fields: frozendict[str, tuple[bytes, str]]

    def __init__(self, body: bytes, headers: Headers) -> None:
        body = codec.validate_body(body, codec.ALL_BUT_COLONS)
        check_depth(body)
        body, self.fields = codec.decode_top_level_fields(body)
        self.model: str = decode_client_json(
            _MODEL_NAME_DECODER, self.fields.get("model", NULL), "model"
        )
        self.requirements = RequestRequirements(len(body))
        for name, (first_bytes, expected_type) in self.required_fields.items():
            if codec.get_first_byte(self.fields.get(name, NULL)) not in first_bytes:
                raise make_bad_request_error(f"{name} must be {expected_type}.")

    def build_outbound(self, target: EngineTarget, *, stream: bool) -> OutboundRequest:
        fields = self.fields.copy()
        settings.apply_extra_body(fields, target)
        return PurposeEngineRequest(
            self.path, JSON_HEADER, encode_json(fields), target, self.create_converter
        )

    def create_converter(self, content_type: bytes) -> ResponseConverter:
        return _ModelRenamingConverter(self.model)


class EmbeddingRequest(JsonPurposeRequest):
    surface: Surface = "embedding"
    path = b"/embeddings"
    required_fields = frozendict(input=(b'"[', "a string or a list"))

    def create_converter(self, content_type: bytes) -> ResponseConverter:
        return _EmbeddingConverter(self.model)


class RerankRequest(JsonPurposeRequest):
    surface: Surface = "rerank"
    path = b"/rerank"
    required_fields = frozendict(query=(b'"', "a string"), documents=(b"[", "a list"))


class _ModelRenamingConverter:
    """Relays a response with `model` set to the name in the client's request."""

    content_type = JSON_CONTENT_TYPE

    def __init__(self, model: str) -> None:
        self.completion_info = CompletionInfo()
        self._model = model
        self._body = BodyBuffer()

    def feed_data(self, data: bytes) -> bytes:
        return self._body.feed_data(data)

    def feed_eof(self) -> bytes:
        fields = decode_engine_json(OBJECT_DECODER, self._body.pop_body())
        if "data" not in fields and "results" not in fields:
            raise make_upstream_error("The engine's reply has no results.")
        if usage := decode_engine_json(_USAGE_DECODER, fields.get("usage", NULL)):
            self.completion_info.prompt_tokens = usage.prompt_tokens or usage.total_tokens
        fields["model"] = self._model
        return encode_json(fields)


class _EmbeddingConverter(_ModelRenamingConverter):
    """Streams a large batch without buffering it, since one can be hundreds of megabytes.

    The middle of the response has only numbers. `model` and `usage` are near its start or end.
    """

    _received_bytes = 0
    _tail = b""

    def feed_data(self, data: bytes) -> bytes:
        self._received_bytes += len(data)
        if self._received_bytes <= MAX_BUFFERED_EMBEDDING_BYTES:
            return self._body.feed_data(data)
        if self._tail:
            data = self._tail + data
        else:
            data = self._body.pop_body() + data
            data = self._rewrite_metadata(data[:METADATA_SCAN_BYTES]) + data[METADATA_SCAN_BYTES:]
        self._tail = data[-METADATA_SCAN_BYTES:]
        return data[:-METADATA_SCAN_BYTES]

    def feed_eof(self) -> bytes:
        if not self._tail:
            return super().feed_eof()
        if not self._tail.rstrip().endswith(b"}"):
            raise make_truncation_error()
        return self._rewrite_metadata(self._tail)

    def _rewrite_metadata(self, data: bytes) -> bytes:
        if match := _PROMPT_TOKENS.search(data):
            self.completion_info.prompt_tokens = int(match[1])
        return _MODEL_FIELD.sub(lambda _: b'"model":' + encode_json(self._model), data, count=1)
