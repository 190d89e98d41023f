"""An HTTP client that only buffers bytes during a measurement. They are parsed afterwards."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httptools

from benchmarks.gateways import TOKEN


class InvalidReplyError(Exception):
    """A gateway failed a request or changed a reply, so its measurement is invalid."""


def encode_request(port: int, path: str, body: bytes) -> bytes:
    head = (
        f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nAuthorization: Bearer {TOKEN}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


class BenchmarkClient(asyncio.Protocol):
    """One keep-alive connection, with at most one request in flight."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        self.reads: list[tuple[float, int]] = []  # Each read's time, and `len(chunks)` after it.
        self.on_body = self.chunks.append
        self._parser = httptools.HttpResponseParser(self)
        self._reply: asyncio.Future[bytes] | None = None

    def send_request(self, request: bytes) -> asyncio.Future[bytes]:
        if self.transport.is_closing():
            raise InvalidReplyError("the gateway closed a connection between requests")
        self.chunks.clear()
        self.reads.clear()
        self._reply = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._reply

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)
        self.reads.append((time.monotonic(), len(self.chunks)))

    def on_message_complete(self) -> None:
        status, body = self._parser.get_status_code(), b"".join(self.chunks)
        if status != 200:
            self._fail_request(f"status {status}: {body[:400]!r}")
        elif self._reply and not self._reply.done():
            self._reply.set_result(body)

    def connection_lost(self, error: Exception | None) -> None:
        self._fail_request(f"the gateway disconnected during a reply, after {self.chunks[-1:]!r}")

    def close_connection(self) -> None:
        if self._reply:
            self._reply.cancel()
        self.transport.close()

    def _fail_request(self, reason: str) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_exception(InvalidReplyError(reason))


@asynccontextmanager
async def connect_clients(port: int, count: int) -> AsyncIterator[list[BenchmarkClient]]:
    loop, clients = asyncio.get_running_loop(), []
    try:
        while len(clients) < count:
            clients.append((await loop.create_connection(BenchmarkClient, "127.0.0.1", port))[1])
        yield clients
    finally:
        for client in clients:
            client.close_connection()
