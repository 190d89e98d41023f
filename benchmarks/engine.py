"""A minimal-overhead engine: pre-rendered llama.cpp responses on keep-alive connections."""

import asyncio
import time
from collections.abc import Callable, Iterator

import httptools
import msgspec

from anvil.testing.llamacpp.generation import DONE_EVENT, FakeGeneration
from anvil.testing.script import Reply
from anvil.testing.server import LAST_CHUNK, encode_chunk
from benchmarks.traffic import END_MARKER

MODEL = "bench"
_MODEL_ENTRY = {"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": 131072}
_STATIC_RESPONSES = {b"/health": {}, b"/v1/models": {"object": "list", "data": [_MODEL_ENTRY]}}
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)

# Yields each write of one reply, and how many seconds to wait after it.
type ReplyScript = Callable[[], Iterator[tuple[bytes, float]]]


def make_tokens(count: int) -> list[str]:
    return [f" word{number}" for number in range(count)]


def make_plain_script(tokens: list[str]) -> ReplyScript:
    writes = [(encode_response(200, make_generation(tokens).build_response_body()), 0.0)]
    return lambda: iter(writes)


def make_burst_script(tokens: list[str], tokens_per_write: int) -> ReplyScript:
    generation = make_generation(tokens)
    chunks = [encode_chunk(generation.encode_delta_event(delta)) for delta in generation.deltas]
    writes = [
        b"".join(chunks[offset : offset + tokens_per_write])
        for offset in range(0, len(chunks), tokens_per_write)
    ]
    writes[0] = _encode_stream_start(generation) + writes[0]
    writes[-1] += encode_stream_end(generation)
    return lambda: ((data, 0.0) for data in writes)


class PacedScript:
    """Writes one token at a time until `is_finished`. A token contains its index and send time."""

    def __init__(self, tokens_per_second: float) -> None:
        self.is_finished = False
        self._interval_s = 1 / tokens_per_second
        generation = make_generation([])
        self._stream_start = _encode_stream_start(generation)
        self._stream_end = encode_stream_end(generation)
        self._token_template = generation.encode_delta_event({"content": " %d@%.6f"})
        self._last_token = encode_chunk(generation.encode_delta_event({"content": " end"}))

    def __call__(self) -> Iterator[tuple[bytes, float]]:
        due_time, index, unsent = time.monotonic(), 0, self._stream_start
        while not self.is_finished:
            now = time.monotonic()
            due_time = max(due_time + self._interval_s, now)
            yield unsent + encode_chunk(self._token_template % (index, now)), due_time - now
            index, unsent = index + 1, b""
        yield unsent + self._last_token + self._stream_end, 0.0


class BenchmarkEngine:
    """Answers a chat request from `script` if it contains `expected_marker_count` end markers."""

    def __init__(self) -> None:
        self.script: ReplyScript = make_plain_script([])
        self.expected_marker_count = 0

    async def start_server(self) -> None:
        self._server = await asyncio.get_running_loop().create_server(
            lambda: BenchmarkEngineProtocol(self), "127.0.0.1", 0, backlog=4096
        )
        self.port: int = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def stop_server(self) -> None:
        self._server.close()

    def handle_request(self, path: bytes, body: bytes) -> Iterator[tuple[bytes, float]]:
        if path != b"/v1/chat/completions":
            status = 200 if path in _STATIC_RESPONSES else 404
            return make_response_writes(status, _STATIC_RESPONSES.get(path, {}))
        if (marker_count := body.count(END_MARKER.encode())) != self.expected_marker_count:
            message = f"{marker_count} of {self.expected_marker_count} texts reached the engine"
            return make_response_writes(400, {"error": {"message": message}})
        return self.script()


class BenchmarkEngineProtocol(asyncio.Protocol):
    def __init__(self, engine: BenchmarkEngine) -> None:
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._path = b""
        self._body: list[bytes] = []

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:  # sglang-router tries gRPC first.
            self._transport.close()

    def on_url(self, chunk: bytes) -> None:
        self._path += chunk

    def on_body(self, chunk: bytes) -> None:
        self._body.append(chunk)

    def on_message_complete(self) -> None:
        writes = self._engine.handle_request(self._path, b"".join(self._body))
        self._path = b""
        self._body.clear()
        self._send_next_write(writes)

    def _send_next_write(self, writes: Iterator[tuple[bytes, float]]) -> None:
        if not self._transport.is_closing() and (write := next(writes, None)):
            self.send_data(write[0])
            self._loop.call_later(write[1], self._send_next_write, writes)

    def send_data(self, data: bytes) -> None:
        self._transport.write(data)


def make_generation(tokens: list[str], *, is_chat: bool = True) -> FakeGeneration:
    return FakeGeneration(
        Reply(tokens),
        {"stream_options": {"include_usage": True}},
        is_chat=is_chat,
        model=MODEL,
        prompt_tokens=100,
        remaining_tokens=len(tokens),
        reasoning_key="reasoning_content",
    )


def _encode_stream_start(generation: FakeGeneration) -> bytes:
    return STREAM_HEAD + encode_chunk(generation.encode_opening_event())


def encode_stream_end(generation: FakeGeneration) -> bytes:
    return encode_chunk(generation.encode_closing_events()) + encode_chunk(DONE_EVENT) + LAST_CHUNK


def make_response_writes(status: int, body: object) -> Iterator[tuple[bytes, float]]:
    return iter([(encode_response(status, body), 0.0)])


def encode_response(status: int, body: object) -> bytes:
    content = msgspec.json.encode(body)
    head = b"HTTP/1.1 %d \r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    return head % (status, len(content)) + content
