"""The HTTP/1.1 server: one request at a time per connection, with timeouts and buffer limits."""

from typing import Protocol

from attrs import frozen
from twisted.internet import protocol
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IAddress, IPushProducer, ISSLTransport
from twisted.python.failure import Failure
from zope.interface import implementer

from anvil.wire.compression import BodyDecompressor
from anvil.wire.parser import HttpProtocolError, HttpRequestQueueParser
from anvil.wire.request import HttpRequest
from anvil.wire.twisted_internals import StreamTransport, free_write_buffer, make_send_function
from anvil.wire.watchdog import Watchdog

NO_DEADLINE = float("inf")
READ_BUFFER_BYTES = 512 * 1024  # Large enough to receive an agent's request in one read.


@frozen
class HttpServerLimits:
    idle_timeout_s: float = 120  # Exceeds the idle timeout of client pools. Codex's is 90 s.
    request_timeout_s: float = 30  # To receive a request, plus body size / `min_bytes_per_s`.
    min_bytes_per_s: int = 16 * 1024
    write_timeout_s: float = 120  # While the peer is not reading the response.
    linger_s: float = 10  # For a peer that is still uploading to read an error response.
    shutdown_grace_s: float = 0.2  # For an idle connection to send a request during shutdown.
    max_pipelined_bytes: int = 256 * 1024
    max_connections: int = 16384
    # The total of all request bodies. Relaying them uses three times as much memory.
    max_buffered_bytes: int = 2**29


class HttpApplication(Protocol):
    def admit_request(self, request: HttpRequest) -> None:
        """Inspect the request's head, and either respond or set `request.max_body_bytes`."""

    def handle_request(self, request: HttpRequest) -> None:
        """Handle an admitted request whose body is complete."""

    def reject_request(self, request: HttpRequest, error: HttpProtocolError) -> None:
        """Respond to a request that is not valid HTTP or exceeds a limit."""


@implementer(IPushProducer)
class HttpServerConnection(protocol.Protocol):
    transport: StreamTransport
    _decompressor: BodyDecompressor | None = None

    def __init__(self, server: HttpServerFactory) -> None:
        self.deadline = NO_DEADLINE
        self.is_paused = False
        self._server = server
        self._limits = server.limits
        self._parser = HttpRequestQueueParser(self)
        self._requests = self._parser.requests
        # Reported after the responses to earlier pipelined requests.
        self._pending_error: HttpProtocolError | None = None
        self._receive_started_at: float | None = None
        self._pipelined_bytes = 0
        self._buffered_bytes = 0
        self._is_processing = False
        self._is_closing = False

    def connectionMade(self) -> None:
        self.send_data = make_send_function(self.transport)
        self.transport.bufferSize = READ_BUFFER_BYTES
        self.transport.registerProducer(self, True)
        if hasattr(self.transport, "setTcpNoDelay") and hasattr(self.transport.getHost(), "port"):
            self.transport.setTcpNoDelay(True)
        self._server.connections.add(self)
        self.deadline = self._server.watchdog.watch_deadline(self, self._limits.request_timeout_s)

    def connectionLost(self, reason: Failure = protocol.connectionDone) -> None:
        self._drop_requests()
        self._pending_error = None  # Its traceback frames reference this connection.
        self._parser.break_reference_cycles()
        free_write_buffer(self.transport)
        self._server.remove_connection(self)

    def dataReceived(self, data: bytes) -> None:
        if self._is_closing or self._pending_error:
            return
        if self.is_paused or (self._requests and self._requests[0].is_complete):
            self._pipelined_bytes += len(data)
            if self._pipelined_bytes > self._limits.max_pipelined_bytes:
                self.transport.pauseProducing()
        try:
            self._parser.feed_data(data)
        except HttpProtocolError as error:
            self._pending_error = error
        self._process_requests()

    def pauseProducing(self) -> None:
        if not self.is_paused:
            self.is_paused = True
            self.deadline = self._server.watchdog.now + self._limits.write_timeout_s
        if self._requests and (producer := self._requests[0].producer):
            producer.pauseProducing()

    def resumeProducing(self) -> None:
        self.is_paused = False
        self._process_requests()
        if self._requests and (producer := self._requests[0].producer):
            producer.resumeProducing()

    def stopProducing(self) -> None:
        """Do nothing: Twisted calls `connectionLost` next."""

    def on_deadline(self) -> None:
        if self._receive_started_at is None or self._is_closing or self.is_paused:
            self.abort_connection()
        else:
            self._pending_error = HttpProtocolError(408, "The request arrived too slowly.")
            self._process_requests()

    def abort_connection(self) -> None:
        self.deadline = NO_DEADLINE
        self._drop_requests()
        self.transport.abortConnection()

    def begin_shutdown(self) -> None:
        """Close after the next response, or after `shutdown_grace_s` if no request arrives.

        Closing an idle connection immediately would fail a request that is already in transit.
        """
        for request in self._requests:
            request.keep_alive = False
        if not self._requests and not self._parser.is_in_message and not self.is_paused:
            grace_deadline = self._server.watchdog.now + self._limits.shutdown_grace_s
            self.deadline = min(self.deadline, grace_deadline)

    def on_response_ended(self, request: HttpRequest) -> None:
        self._receive_started_at = None
        if request.keep_alive:
            self._requests.popleft()
            self._set_buffered_bytes(0)
            self._process_requests()
            return
        self._drop_requests()
        self.transport.unregisterProducer()
        if request.is_complete:
            self.deadline = self._server.watchdog.now + self._limits.write_timeout_s
            self.transport.loseConnection()
            return
        # Closing while the peer is sending would reset the connection before it reads the response.
        self.deadline = self._server.watchdog.now + self._limits.linger_s
        self.transport.resumeProducing()
        if not ISSLTransport.providedBy(self.transport):
            self.transport.loseWriteConnection()

    def _process_requests(self) -> None:
        if self._is_processing:  # Re-entered by a synchronous response. The outer loop continues.
            return
        self._is_processing = True
        try:
            while not (self._is_closing or self.is_paused) and self._process_first_request():
                pass
        finally:
            self._is_processing = False

    def _process_first_request(self) -> bool:
        """Process `_requests[0]`. Return False if progress needs more data or a response."""
        request = self._requests[0] if self._requests else None
        if request is not None and request.is_dispatched:
            self.deadline = NO_DEADLINE  # The application enforces the timeouts from here.
            return False
        try:
            if request is None or not request.is_complete:
                return self._process_partial_request(request)
            if request.is_admitted or self._admit_request(request):
                self._enforce_body_limits(request, len(request.body))
                if encoding := request.headers.get(b"content-encoding"):
                    decompressor = self._get_decompressor(request, encoding)
                    request.body = decompressor.finish_body(request.body)
                    self._decompressor = None
                    self._enforce_body_limits(request, len(request.body))
                request.is_dispatched = True
                request.keep_alive &= self._server.is_accepting
                self._server.application.handle_request(request)
        except HttpProtocolError as error:
            self._decompressor = None
            if request is None:
                request = HttpRequest(self, b"GET", b"", {})
            self._server.application.reject_request(request, error)
        return True

    def _admit_request(self, request: HttpRequest) -> bool:
        request.is_admitted = True
        self._server.application.admit_request(request)
        return not request.is_ended

    def _process_partial_request(self, request: HttpRequest | None) -> bool:
        if self._pending_error:
            raise self._pending_error
        if self._pipelined_bytes:
            self._pipelined_bytes = 0
            self.transport.resumeProducing()
        now, limits = self._server.watchdog.now, self._limits
        body_bytes = self._parser.partial_bytes
        if not self._parser.is_in_message:
            self.deadline = now + (
                limits.idle_timeout_s if self._server.is_accepting else limits.shutdown_grace_s
            )
            return False
        if self._receive_started_at is None:
            self._receive_started_at = now
        upload_time_s = body_bytes / limits.min_bytes_per_s
        self.deadline = self._receive_started_at + limits.request_timeout_s + upload_time_s
        if request is None:
            return False
        if not request.is_admitted:
            if not self._admit_request(request):
                return True
            self._enforce_body_limits(request, 0)
            expects_continue = request.headers.get(b"expect", b"").lower() == b"100-continue"
            if expects_continue and not request.is_http_1_0:
                self.send_data(b"HTTP/1.1 100 Continue\r\n\r\n")
        if encoding := request.headers.get(b"content-encoding"):
            decompressor = self._get_decompressor(request, encoding)
            decompressor.feed_data(self._parser.pop_partial_body())
            body_bytes = max(body_bytes, decompressor.decompressed_bytes)
        self._enforce_body_limits(request, body_bytes)
        return False

    def _get_decompressor(self, request: HttpRequest, encoding: bytes) -> BodyDecompressor:
        if self._decompressor is None:
            self._decompressor = BodyDecompressor(encoding, request.max_body_bytes)
        return self._decompressor

    def _enforce_body_limits(self, request: HttpRequest, body_bytes: int) -> None:
        # float(), because a Content-Length with leading zeros may exceed int()'s digit limit.
        size_bytes = body_bytes or float(request.headers.get(b"content-length", 0))
        if size_bytes > request.max_body_bytes:
            message = f"The request's body is over {request.max_body_bytes} bytes."
            raise HttpProtocolError(413, message)
        self._set_buffered_bytes(body_bytes)
        if body_bytes and self._server.buffered_bytes > self._limits.max_buffered_bytes:
            message = "Too many large requests are in progress. Try again shortly."
            raise HttpProtocolError(503, message)

    def _set_buffered_bytes(self, body_bytes: int) -> None:
        self._server.buffered_bytes += body_bytes - self._buffered_bytes
        self._buffered_bytes = body_bytes

    def _drop_requests(self) -> None:
        self._is_closing = True
        self._decompressor = None
        self._set_buffered_bytes(0)
        self._parser.discard_partial_request()
        while self._requests:
            self._requests.popleft().notify_disconnect()


class HttpServerFactory(protocol.ServerFactory):
    noisy = False

    def __init__(
        self,
        application: HttpApplication,
        watchdog: Watchdog,
        limits: HttpServerLimits | None = None,
    ) -> None:
        self.application = application
        self.watchdog = watchdog
        self.limits = limits or HttpServerLimits()
        self.connections: set[HttpServerConnection] = set()
        self.buffered_bytes = 0
        self.is_accepting = True
        self._shutdown_waiters: list[Deferred[None]] = []

    def buildProtocol(self, addr: IAddress | None) -> HttpServerConnection | None:
        if len(self.connections) >= self.limits.max_connections:
            return None
        return HttpServerConnection(self)

    def remove_connection(self, connection: HttpServerConnection) -> None:
        self.watchdog.remove_target(connection)
        self.connections.discard(connection)
        while self._shutdown_waiters and not self.connections:
            self._shutdown_waiters.pop().callback(None)

    async def close_connections(self, timeout_s: float) -> None:
        """Wait for open requests to finish, and abort the connections left after `timeout_s`."""
        self.is_accepting = False
        if not self.connections:
            return
        all_closed: Deferred[None] = Deferred()
        self._shutdown_waiters.append(all_closed)
        for connection in self.connections:
            connection.begin_shutdown()
        timer = self.watchdog.clock.callLater(timeout_s, self._abort_connections)
        await all_closed
        if timer.active():
            timer.cancel()

    def _abort_connections(self) -> None:
        for connection in list(self.connections):
            connection.abort_connection()
