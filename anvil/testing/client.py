"""An HTTP client for tests. It exposes partial responses, and can stall or disconnect."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from httptools import HttpResponseParser
from twisted.internet.defer import Deferred
from twisted.internet.endpoints import TCP4ClientEndpoint, connectProtocol
from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure

from anvil.clocks import Reactor
from anvil.testing.server import OneShotEvent


class ClientResponse(Protocol):
    """The response to one request, on a dedicated connection."""

    transport: Any

    def __init__(self, request: bytes) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}  # Names are in lower case.
        self.body = b""
        self.is_complete = False  # True once the HTTP framing has marked the end of the body.
        self.closed = OneShotEvent()
        self._request = request
        self._changed = OneShotEvent()
        self._parser = HttpResponseParser(self)

    @property
    def json(self) -> Any:
        return json.loads(self.body)

    @property
    def error_code(self) -> str:
        """The code of the error in the response body, or in a stream's last event."""
        error = self.events[-1] if self.status == 200 else self.json
        return str(error["error"]["code"])

    @property
    def events(self) -> list[Any]:
        """The JSON of each `data:` line."""
        lines = self.body.split(b"\n")[:-1]
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]

    @property
    def text(self) -> str:
        """The message content of a Chat Completions response, streamed or not."""
        if self.headers["content-type"].startswith("application/json"):
            return str(self.json["choices"][0]["message"]["content"])
        choices = [choice for event in self.events for choice in event.get("choices", ())]
        return "".join(choice["delta"].get("content") or "" for choice in choices)

    async def wait_for_body(self, expected: bytes = b"") -> ClientResponse:
        """Wait until the head has arrived and the body contains `expected`."""
        while not (self.status and expected in self.body):
            assert self.connected or not self.transport, (
                f"The response ended without {expected!r}: {self.body!r}"
            )
            await self._changed.wait_until_fired()
        return self

    async def wait_until_closed(self) -> ClientResponse:
        await self.closed.wait_until_fired()
        return self

    def abort_connection(self) -> None:
        self._request = b""
        if self.transport is not None:
            self.transport.abortConnection()

    def connectionMade(self) -> None:
        if self._request:
            self.transport.write(self._request)
        else:
            self.abort_connection()

    def dataReceived(self, data: bytes) -> None:
        self._parser.feed_data(data)
        self._notify_waiters()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self.connected = False
        self.closed.fire_event()
        self._notify_waiters()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode().lower()] = value.decode()

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        self.body += data

    def on_message_complete(self) -> None:
        self.is_complete = True
        self.transport.loseConnection()

    def _notify_waiters(self) -> None:
        changed, self._changed = self._changed, OneShotEvent()
        changed.fire_event()


class LoopbackClient:
    def __init__(self, reactor: Reactor, url: str) -> None:
        self.reactor = reactor
        self.url = url
        self.token: str | None = None  # The default for the `token` argument of each request.
        self._responses: list[ClientResponse] = []

    def open_request(
        self,
        method: str,
        path: str,
        body: object = b"",
        *,
        token: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> ClientResponse:
        """Send a request without waiting. A `body` that is not bytes is encoded as JSON."""
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        request_headers = {
            "Host": urlsplit(self.url).netloc,
            "Content-Type": "application/json",
            "Content-Length": len(content),
            **({"Authorization": f"Bearer {token or self.token}"} if token or self.token else {}),
            **(headers or {}),
        }
        head = "".join(f"{name}: {value}\r\n" for name, value in request_headers.items())
        return self.send_bytes(f"{method} {path} HTTP/1.1\r\n{head}\r\n".encode() + content)

    def send_bytes(self, request: bytes) -> ClientResponse:
        response, address = ClientResponse(request), urlsplit(self.url)
        endpoint = TCP4ClientEndpoint(self.reactor, "127.0.0.1", address.port or 80)
        connectProtocol(endpoint, response).addErrback(response.connectionLost)
        self._responses.append(response)
        return response

    def get(self, path: str, **options: Any) -> Deferred[ClientResponse]:
        return Deferred.fromCoroutine(self.open_request("GET", path, **options).wait_until_closed())

    def post(self, path: str, body: object = b"", **options: Any) -> Deferred[ClientResponse]:
        return Deferred.fromCoroutine(
            self.open_request("POST", path, body, **options).wait_until_closed()
        )

    async def close_connections(self) -> None:
        for response in self._responses:
            response.abort_connection()
        while self._responses:
            await self._responses.pop().wait_until_closed()
