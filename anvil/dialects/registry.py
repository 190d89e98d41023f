"""The table of dialects, by request path."""

from collections.abc import Callable, Mapping

from anvil.dialects.chat import writer as chat_writer
from anvil.dialects.chat.request import ChatRequest, CompletionRequest
from anvil.dialects.interfaces import Dialect, Headers, InboundRequest
from anvil.dialects.json_depth import make_depth_error
from anvil.dialects.messages import writer as messages_writer
from anvil.dialects.messages.request import CountTokensRequest, MessagesRequest
from anvil.dialects.purposes.audio import SpeechRequest, TranscriptionRequest
from anvil.dialects.purposes.request import EmbeddingRequest, RerankRequest
from anvil.dialects.responses.request import ResponsesRequest
from anvil.errors.api import ApiError


class _RegisteredDialect:
    def __init__(
        self,
        name: str,
        request_parser: Callable[[bytes, Headers], InboundRequest],
        error_encoder: Callable[[ApiError], bytes] = chat_writer.encode_error_body,
    ) -> None:
        self.name = name
        self._request_parser = request_parser
        self._error_encoder = error_encoder

    def parse_request(self, body: bytes, headers: Headers) -> InboundRequest:
        try:
            return self._request_parser(body, headers)
        except RecursionError:
            raise make_depth_error() from None

    def encode_error_body(self, error: ApiError) -> bytes:
        return self._error_encoder(error)


DIALECTS: Mapping[str, Dialect] = frozendict(
    {
        "/v1/chat/completions": _RegisteredDialect("chat", ChatRequest),
        "/v1/completions": _RegisteredDialect("completions", CompletionRequest),
        "/v1/messages": _RegisteredDialect(
            "messages", MessagesRequest, messages_writer.encode_error_body
        ),
        "/v1/responses": _RegisteredDialect("responses", ResponsesRequest),
        "/v1/embeddings": _RegisteredDialect("embeddings", EmbeddingRequest),
        "/v1/rerank": _RegisteredDialect("rerank", RerankRequest),
        "/v1/audio/transcriptions": _RegisteredDialect("transcriptions", TranscriptionRequest),
        "/v1/audio/speech": _RegisteredDialect("speech", SpeechRequest),
    }
)
COUNT_TOKENS_DIALECT: Dialect = _RegisteredDialect(
    "messages", CountTokensRequest, messages_writer.encode_error_body
)
