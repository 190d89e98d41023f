"""A small HTTP server that can send malformed responses. It shares no code with `anvil.wire`."""

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http.client import responses
from typing import Any

import httptools
from attrs import define, field
from twisted.internet import defer, protocol, task
from twisted.internet.defer import Deferred
from twisted.logger import Logger
from twisted.protocols.tls import TLSMemoryBIOFactory
from twisted.python.failure import Failure

from anvil.clocks import Reactor
from anvil.testing.script import Raw, Response

IDLE_TIMEOUT_S = 5
LAST_CHUNK = b"0\r\n\r\n"

log = Logger()


class OneShotEvent:
    """An event that fires once, and can be awaited before or after it fires."""

    def __init__(self) -> None:
        self.is_fired = False
        self._waiters: list[Deferred[None]] = []

    def wait_until_fired(self) -> Deferred[None]:
        if self.is_fired:
            return defer.succeed(None)
        self._waiters.append(Deferred(self._waiters.remove))
        return self._waiters[-1]

    def fire_event(self) -> None:
        self.is_fired = True
        while self._waiters:
            self._waiters.pop(0).callback(None)


@define(eq=False)
class ReceivedRequest:
    """A request as the server received it. Header names are in lower case."""

    method: str
    path: str
    query: str
    headers: dict[str, str]
    body: bytes = field(repr=False)
    connection: FakeServerConnection = field(repr=False)
    released: OneShotEvent = field(factory=OneShotEvent, repr=False)
    disconnected: OneShotEvent = field(factory=OneShotEvent, repr=False)

    @property
    def json(self) -> Any:
        return json.loads(self.body)

    def release(self) -> None:
        """Resume the response if it is held, and skip any later hold."""
        self.released.fire_event()

    def hung_up(self) -> Deferred[None]:
        """Return a Deferred that fires if the client disconnects before the response ends."""
        return self.disconnected.wait_until_fired()


class FakeServerConnection(protocol.Protocol):
    """Parses requests, and provides write methods for the coroutine that handles each one."""

    transport: Any

    def __init__(self, server: FakeHttpServer) -> None:
        self.closed = OneShotEvent()
        self.bytes_written = 0
        self._server = server
        self._parser = httptools.HttpRequestParser(self)
        self._requests: defer.DeferredQueue[ReceivedRequest] = defer.DeferredQueue()
        self._writable = OneShotEvent()
        self._writable.fire_event()
        self._target = b""
        self._headers: dict[str, str] = {}
        self._body: list[bytes] = []

    def connectionMade(self) -> None:
        self._server.connections.add(self)
        self._server.connection_count += 1
        self.transport.setTcpNoDelay(True)
        self.transport.registerProducer(self, True)
        self._serve_task = Deferred.fromCoroutine(self._serve_requests())

    def dataReceived(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_response(Response(400))

    def connectionLost(self, reason: Failure = protocol.connectionDone) -> None:
        self._server.connections.discard(self)
        self._serve_task.cancel()
        self.closed.fire_event()

    def on_url(self, data: bytes) -> None:
        self._target += data

    def on_header(self, name: bytes, value: bytes) -> None:
        key, text = name.decode("latin-1").lower(), value.decode("latin-1")
        self._headers[key] = f"{self._headers[key]}, {text}" if key in self._headers else text

    def on_body(self, data: bytes) -> None:
        self._body.append(data)

    def on_message_complete(self) -> None:
        path, _, query = self._target.decode("latin-1").partition("?")
        method = self._parser.get_method().decode()
        request = ReceivedRequest(method, path, query, self._headers, b"".join(self._body), self)
        self._target, self._headers, self._body = b"", {}, []
        self._requests.put(request)

    def pauseProducing(self) -> None:
        if self._writable.is_fired:
            self._writable = OneShotEvent()

    def resumeProducing(self) -> None:
        self._writable.fire_event()

    def stopProducing(self) -> None:
        """Do nothing, because `connectionLost` is called next."""

    async def _serve_requests(self) -> None:
        try:
            while True:
                request = await self._requests.get().addTimeout(
                    IDLE_TIMEOUT_S, self._server.reactor
                )
                await self._server.handle_request(request)
                if request.headers.get("connection", "").lower() == "close":
                    self.close()
        except defer.CancelledError:
            pass
        except defer.TimeoutError:
            self.close()
        except Exception:  # noqa: BLE001 - a faulty script must fail its test, not hang it
            log.failure("The fake engine's request handler failed")
            self.transport.abortConnection()

    def write(self, data: bytes) -> None:
        self.bytes_written += len(data)
        self.transport.write(data)

    def encode_head(self, status: int, headers: dict[str, str]) -> bytes:
        lines = [f"HTTP/1.1 {status} {responses.get(status, 'Unknown')}"]
        keep_alive_header = {"Keep-Alive": f"timeout={IDLE_TIMEOUT_S}, max=100"}
        default_headers = self._server.get_default_headers() | (
            keep_alive_header if status < 400 else {"Connection": "close"}
        )
        lines += [f"{name}: {value}" for name, value in (default_headers | headers).items()]
        return "\r\n".join([*lines, "", ""]).encode("latin-1")

    def encode_response(self, response: Response) -> bytes:
        body = response.body
        if isinstance(body, str):
            body = body.encode()
        elif not isinstance(body, bytes):
            body = encode_json(body)
        headers = {
            "Content-Type": "application/json; charset=utf-8",
            "Content-Length": str(len(body)),
        } | {name.title(): value for name, value in response.headers.items()}
        return self.encode_head(response.status, headers) + body

    def send_response(self, response: Response) -> None:
        self.write(self.encode_response(response))
        if response.status >= 400:
            self.close()

    async def send_raw(self, raw: Raw, request: ReceivedRequest) -> None:
        for data in raw.chunks:
            self.write(data)
            await self.flush()
        if raw.then == "hold":
            await request.released.wait_until_fired()
        if raw.then == "reset":
            self.transport.abortConnection()
        elif raw.then != "keep":
            self.close()

    async def wait_until_writable(self, delay_s: float = 0) -> None:
        """Yield to the reactor for `delay_s` seconds, then wait while the transport is paused."""
        await task.deferLater(self._server.reactor, delay_s)
        await self._writable.wait_until_fired()

    async def flush(self) -> None:
        """Wait until a client on the same reactor has received the written data, in one read."""
        # One reactor iteration each: TLS aggregates, the socket sends, the client reads, and
        # the client finishes processing.
        for _ in range(4):
            await self.wait_until_writable()

    def close(self) -> None:
        self.transport.unregisterProducer()
        self.transport.loseConnection()


class FakeHttpServer(protocol.ServerFactory):
    """A loopback listener that can be stopped, and started again on the same port."""

    noisy = False

    def __init__(
        self,
        reactor: Reactor,
        handle_request: Callable[[ReceivedRequest], Awaitable[None]],
        get_default_headers: Callable[[], dict[str, str]],
    ) -> None:
        self.reactor = reactor
        self.handle_request = handle_request
        self.get_default_headers = get_default_headers
        self.connections: set[FakeServerConnection] = set()
        self.connection_count = 0
        self._listening_port: Any = None

    def buildProtocol(self, addr: object) -> FakeServerConnection:
        return FakeServerConnection(self)

    def start_listening(self, port: int, tls: Any) -> int:
        factory: Any = TLSMemoryBIOFactory(tls, False, self, self.reactor) if tls else self
        self._listening_port = self.reactor.listenTCP(port, factory, 4096, "127.0.0.1")
        return int(self._listening_port.getHost().port)

    async def stop_listening(self) -> None:
        listening_port, self._listening_port = self._listening_port, None
        if listening_port:
            await listening_port.stopListening()
        for connection in (connections := list(self.connections)):
            # The TLS wrapper clears its transport just before it calls `connectionLost`.
            with suppress(AttributeError):
                connection.transport.abortConnection()
        for connection in connections:
            await connection.closed.wait_until_fired()


def encode_json(value: object) -> bytes:
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="backslashreplace")


def encode_chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)
