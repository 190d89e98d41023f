"""The relay's HTTP/1.1 client and connection pool. A request is never retried."""

from pathlib import Path
from typing import Protocol, cast
from urllib.parse import quote, urlsplit

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser
from twisted.internet import protocol
from twisted.internet.defer import Deferred
from twisted.internet.error import ConnectionDone
from twisted.internet.interfaces import IAddress, IHandshakeListener
from twisted.python.failure import Failure
from zope.interface import implementer

from anvil.clocks import Reactor
from anvil.wire.endpoints import create_client_endpoint
from anvil.wire.headers import Headers
from anvil.wire.parser import MAX_HEAD_BYTES
from anvil.wire.twisted_internals import (
    StreamTransport,
    free_write_buffer,
    make_send_function,
    send_buffers,
)
from anvil.wire.watchdog import Watchdog

# Engines close an idle connection after 5 s. A request sent at that moment would be lost.
IDLE_TIMEOUT_S = 1.5
MAX_COPIED_BODY_BYTES = 2**15  # Above this, a vectored send costs less than a copy.


class HttpResponseHandler(Protocol):
    """Response callbacks.

    `on_response_head` is called once, then `on_response_body` for each read until `is_last`.
    `on_connection_error` may end the sequence at any point.
    """

    def on_response_head(self, status: int, headers: Headers) -> bool:
        """Handle the final response head. Return whether the connection may be reused."""

    def on_response_body(self, data: bytes, is_last: bool) -> None: ...

    def on_connection_error(self, reason: str) -> None: ...


@implementer(IHandshakeListener)
class HttpClientConnection(protocol.Protocol):
    """A connection to an engine, with at most one request in flight."""

    transport: StreamTransport

    def __init__(self, pool: HttpConnectionPool) -> None:
        self.deadline = 0.0
        self.is_established = not pool.uses_tls  # No request bytes are sent while this is False.
        self._pool = pool
        self._handler: HttpResponseHandler | None = None
        self._headers: Headers = {}
        self._status = 0  # Nonzero once the final (non-1xx) head is parsed.
        self._is_head_delivered = False
        self._bytes_since_progress = 0
        self._is_complete = False
        self._is_reusable = False
        self.is_paused = False
        self._unread_chunks: list[bytes] = []
        self.on_body = self._unread_chunks.append
        self._llhttp = HttpResponseParser(self)

    def connectionMade(self) -> None:
        self._send = make_send_function(self.transport)
        self.transport.setTcpNoDelay(True)

    def handshakeCompleted(self) -> None:
        self.is_established = True

    def send_request(self, head: bytes, body: bytes, handler: HttpResponseHandler) -> None:
        self._handler = handler
        self._headers = {}
        self._status = self._bytes_since_progress = 0
        self._is_head_delivered = self._is_complete = False
        if len(body) <= MAX_COPIED_BODY_BYTES:
            self._send(head + body)
        else:
            send_buffers(self.transport, (head, body))

    def pause_reading(self) -> None:
        self.is_paused = True
        self.transport.pauseProducing()

    def resume_reading(self) -> None:
        self.is_paused = False
        self.transport.resumeProducing()

    def abort_connection(self) -> None:
        """Close the connection immediately. The handler receives no further callbacks."""
        self._handler = None
        self._pool.discard_connection(self)
        self.transport.abortConnection()

    on_deadline = abort_connection

    def dataReceived(self, data: bytes) -> None:
        if (handler := self._handler) is None:
            return self.abort_connection()
        try:
            self._llhttp.feed_data(data)
        except HttpParserError, HttpParserUpgrade:
            return self._fail_request("its response was not valid HTTP")
        if not self._is_head_delivered and self._status:
            self._is_head_delivered = True
            self._is_reusable &= handler.on_response_head(self._status, self._headers)
            if self._handler is None:
                return None
        if self._unread_chunks or self._is_complete:
            body = b"".join(self._unread_chunks)
            self._unread_chunks.clear()
            self._bytes_since_progress = 0
            if is_last := self._is_complete:
                self._release_connection()
            return handler.on_response_body(body, is_last)
        self._bytes_since_progress += len(data)
        if self._bytes_since_progress > MAX_HEAD_BYTES:
            self._fail_request(f"its response headers were over {MAX_HEAD_BYTES} bytes")
        return None

    def connectionLost(self, reason: Failure = protocol.connectionDone) -> None:
        self._pool.discard_connection(self)
        del self._llhttp  # Break the reference cycle with the parser.
        free_write_buffer(self.transport)
        handler, self._handler = self._handler, None
        if handler is None:
            return
        has_framing = b"content-length" in self._headers or b"transfer-encoding" in self._headers
        if self._is_head_delivered and not has_framing and reason.check(ConnectionDone):
            handler.on_response_body(b"", True)
        elif self._is_head_delivered:
            handler.on_connection_error("it closed the connection during the response")
        else:
            cause = describe_failure(reason)
            handler.on_connection_error(f"it closed the connection without a response ({cause})")

    def on_message_begin(self) -> None:
        if self._status:
            raise HttpParserError("a second response to one request")
        self._headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if (status := self._llhttp.get_status_code()) >= 200:
            self._status = status
            # An engine may send an error status before it has read the entire request.
            self._is_reusable = status < 300 and self._llhttp.should_keep_alive()

    def on_message_complete(self) -> None:
        self._is_complete = self._status != 0

    def _release_connection(self) -> None:
        if not self._is_reusable:
            self.abort_connection()
            return
        self._handler = None
        if self.is_paused:
            self.resume_reading()
        self.deadline = self._pool.add_idle_connection(self)

    def _fail_request(self, reason: str) -> None:
        handler = self._handler
        self.abort_connection()
        if handler is not None:
            handler.on_connection_error(reason)


def describe_failure(failure: Failure) -> str:
    """Return the cause of a connection `failure`, without any address."""
    error = failure.value
    while reasons := getattr(error, "reasons", None):
        error = reasons[0].value
    module, name = type(error).__module__, type(error).__name__
    if module.startswith(("OpenSSL", "service_identity")):
        return "TLS failed: its certificate may not be trusted"
    return name


class HttpConnectionPool(protocol.ClientFactory):
    """Keep-alive connections to one server. Request paths are appended to the path of `url`."""

    noisy = False

    def __init__(
        self, reactor: Reactor, watchdog: Watchdog, url: str, ca_file: Path | None = None
    ) -> None:
        parts = urlsplit(url)
        self._endpoint = create_client_endpoint(
            reactor, parts.scheme, parts.hostname or "", parts.port, ca_file
        )
        self.uses_tls = parts.scheme == "https"
        self._path_prefix = quote(parts.path.rstrip("/"), "/%:@").encode()
        self._host = parts.netloc.encode("idna")
        self._watchdog = watchdog
        self._idle_connections: dict[HttpClientConnection, None] = {}
        self._is_closed = False

    def build_request_head(
        self, method: bytes, path: bytes, headers: bytes, content_length: int
    ) -> bytes:
        return b"%b %b%b HTTP/1.1\r\nHost: %b\r\n%bContent-Length: %d\r\n\r\n" % (
            method,
            self._path_prefix,
            path,
            self._host,
            headers,
            content_length,
        )

    def pop_idle_connection(self) -> HttpClientConnection | None:
        """Remove and return the most recently used idle connection, or None if there is none."""
        if not self._idle_connections:
            return None
        connection, _ = self._idle_connections.popitem()
        self._watchdog.remove_target(connection)
        return connection

    def open_connection(self) -> Deferred[HttpClientConnection]:
        return cast("Deferred[HttpClientConnection]", self._endpoint.connect(self))

    def buildProtocol(self, addr: IAddress | None) -> HttpClientConnection:
        return HttpClientConnection(self)

    def add_idle_connection(self, connection: HttpClientConnection) -> float:
        """Return the idle deadline of `connection`. A closed pool aborts it, and returns 0."""
        if self._is_closed:
            connection.abort_connection()
            return 0.0
        self._idle_connections[connection] = None
        return self._watchdog.watch_deadline(connection, IDLE_TIMEOUT_S)

    def discard_connection(self, connection: HttpClientConnection) -> None:
        self._idle_connections.pop(connection, None)
        self._watchdog.remove_target(connection)

    def close_pool(self) -> None:
        """Close idle connections and disable reuse. Current and later requests still work."""
        self._is_closed = True
        for connection in list(self._idle_connections):
            connection.abort_connection()
