"""A received HTTP request, and the methods that send its response."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any, Protocol
from urllib.parse import parse_qsl

from msgspec import Struct
from twisted.internet.interfaces import IConsumer, IPushProducer
from zope.interface import implementer

from anvil.wire.headers import Headers
from anvil.wire.twisted_internals import SendFunction

_REASON_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_STATUS_LINES = {
    status: f"HTTP/1.1 {status} {_REASON_PHRASES.get(status, 'Unknown')}\r\n".encode()
    for status in range(100, 1000)
}


class HttpResponse(Struct):
    """A complete, non-streamed response."""

    status: int = 200
    body: bytes = b""
    content_type: bytes = b"application/json"
    headers: bytes = b""


class HttpChannel(Protocol):
    """The part of a server connection that `HttpRequest` uses."""

    send_data: SendFunction
    is_paused: bool

    def on_response_ended(self, request: HttpRequest) -> None: ...


@implementer(IConsumer)
class HttpRequest:
    """A received request, and the writer of its response.

    Call `send_response`, or else `start_response`, then `write` any number of times, then
    `finish_response` or `abort_response`. These send nothing after the response has ended or the
    peer has disconnected.
    """

    is_admitted = False
    is_complete = False  # The entire body has been received.
    is_dispatched = False
    is_response_started = False
    is_ended = False
    body = b""
    max_body_bytes = 0
    response_headers = b""  # Header lines that are added to any response.
    context: Any = None  # For the application.
    on_disconnect: Callable[[], object] | None = None
    producer: IPushProducer | None = None
    _unsent_head = b""
    _is_chunked = False

    def __init__(
        self,
        channel: HttpChannel,
        method: bytes,
        target: bytes,
        headers: Headers,
        *,
        is_http_1_0: bool = False,
        keep_alive: bool = False,
    ) -> None:
        self.method = method
        self.path, _, self._query = target.partition(b"?")
        self.headers = headers
        self.is_http_1_0 = is_http_1_0  # HTTP/1.0 has no chunked encoding.
        self.keep_alive = keep_alive and not is_http_1_0
        self._channel = channel

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self._query.decode("latin-1"), keep_blank_values=True))

    def send_response(self, response: HttpResponse) -> None:
        body = response.body
        self.start_response(response.status, response.content_type, response.headers, len(body))
        self.finish_response(body)

    def start_response(
        self,
        status: int,
        content_type: bytes,
        headers: bytes = b"",
        content_length: int | None = None,
    ) -> None:
        """Prepare the response head, which is sent with the first `write`, even an empty one."""
        self.is_response_started = True
        if content_length is not None:
            headers += b"Content-Length: %d\r\n" % content_length
        elif not self.is_http_1_0:
            headers += b"Transfer-Encoding: chunked\r\n"
            self._is_chunked = self.method != b"HEAD"
        if not (self.keep_alive and self.is_complete):
            self.keep_alive = False
            headers += b"Connection: close\r\n"
        self._unsent_head = b"%bContent-Type: %b\r\n%b%b\r\n" % (
            _STATUS_LINES[status],
            content_type,
            self.response_headers,
            headers,
        )

    def write(self, data: bytes, terminator: bytes = b"") -> None:
        if self.is_ended:
            return
        if self._is_chunked and data:
            data = b"%b%x\r\n%b\r\n%b" % (self._unsent_head, len(data), data, terminator)
        else:
            data = self._unsent_head + (terminator if self.method == b"HEAD" else data + terminator)
        self._unsent_head = b""
        self._channel.send_data(data)

    def finish_response(self, data: bytes = b"") -> None:
        self.write(data, b"0\r\n\r\n" if self._is_chunked else b"")
        self._end_response()

    def abort_response(self, data: bytes = b"") -> None:
        """Send `data` and close without the final chunk, so that the peer detects the failure."""
        self.write(data)
        self.keep_alive = False
        self._end_response()

    def registerProducer(self, producer: IPushProducer, streaming: bool) -> None:  # type: ignore[override]
        """Register a push producer, replacing any earlier one. Pull producers are not supported."""
        self.producer = producer
        if self._channel.is_paused:
            producer.pauseProducing()

    def unregisterProducer(self) -> None:
        self.producer = None

    def notify_disconnect(self) -> None:
        """End the request because the peer disconnected, and call `on_disconnect`."""
        on_disconnect = self.on_disconnect
        self.is_ended, self.on_disconnect, self.producer = True, None, None
        if on_disconnect is not None:
            on_disconnect()

    def _end_response(self) -> None:
        if not self.is_ended:
            self.is_ended, self.on_disconnect, self.producer = True, None, None
            self._channel.on_response_ended(self)
