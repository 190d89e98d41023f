"""A fake engine that follows directives: `python -m benchmarks.soak.engine NAME MODEL PORT`.

It appends each request's id to `arrivals` before it responds, so that the entry survives SIGKILL.
"""

import asyncio
import os
import socket
import struct
import sys
from collections.abc import Iterator

import msgspec

from anvil.testing.llamacpp.generation import DONE_EVENT, encode_event
from anvil.testing.server import LAST_CHUNK, encode_chunk
from benchmarks.engine import (
    STREAM_HEAD,
    BenchmarkEngine,
    BenchmarkEngineProtocol,
    encode_response,
    encode_stream_end,
    make_generation,
    make_response_writes,
)
from benchmarks.soak.directives import EngineDirective

ARRIVALS_FILE_NAME = "arrivals"
CLOSE, RESET = b"(close)", b"(reset)"
WRITE_INTERVAL_S = 0.01
ERROR_BODY = {"error": {"code": 500, "message": "The engine failed.", "type": "server_error"}}

type Writes = list[tuple[bytes, float]]


class _SoakRequestBody(msgspec.Struct):
    model: str
    stream: bool = False


class SoakEngine(BenchmarkEngine):
    def __init__(self, name: str, model: str) -> None:
        self._name, self._model = name, model
        self._arrivals_fd = os.open(ARRIVALS_FILE_NAME, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def handle_request(self, path: bytes, body: bytes) -> Iterator[tuple[bytes, float]]:
        if (directive := EngineDirective.find_in_body(body)) is None:
            entry = {"id": self._model, "owned_by": "vllm", "max_model_len": 131072}
            return make_response_writes(200, {"object": "list", "data": [entry]})
        os.write(self._arrivals_fd, f"{directive.request_id} {self._name}\n".encode())
        request = msgspec.json.decode(body, type=_SoakRequestBody)
        if request.model != self._model:
            return make_response_writes(404, {"error": {"message": "There is no such model."}})
        is_targeted = self._name.startswith(directive.engine_prefix)
        chunks = _encode_reply_chunks(path, directive.make_tokens(self._name), request.stream)
        return iter(_apply_behavior(directive.behavior if is_targeted else "prompt", chunks))


def _encode_reply_chunks(path: bytes, tokens: list[str], stream: bool) -> list[bytes]:
    """Return a correct response as chunks. Without the last chunk, it is incomplete."""
    generation = make_generation(tokens, is_chat=path == b"/v1/chat/completions")
    if stream:
        events = [encode_chunk(generation.encode_delta_event(delta)) for delta in generation.deltas]
        opening_chunk = encode_chunk(generation.encode_opening_event() or b":\n\n")
        events[0] = STREAM_HEAD + opening_chunk + events[0]
        return [*events, encode_stream_end(generation)]
    vectors = {"data": [{"embedding": "".join(tokens)}]}
    full_response = encode_response(
        200, vectors if path == b"/v1/embeddings" else generation.build_response_body()
    )
    return [full_response[:-20], full_response[-20:]]


def _apply_behavior(behavior: str, chunks: list[bytes]) -> Writes:
    full_response, partial_response = b"".join(chunks), b"".join(chunks[:-1])
    is_streamed = full_response.startswith(STREAM_HEAD)
    if behavior == "paced":  # Split at offsets that ignore event and character boundaries.
        step = len(full_response) // 4 + 1
        return [(b"", WRITE_INTERVAL_S)] + [
            (full_response[offset : offset + step], WRITE_INTERVAL_S)
            for offset in range(0, 4 * step, step)
        ]
    endings = {
        "unfinished": (LAST_CHUNK, {"choices": []}),
        "error_event": (
            encode_chunk(encode_event(ERROR_BODY)) + encode_chunk(DONE_EVENT) + LAST_CHUNK,
            ERROR_BODY,
        ),
        "not_json": (encode_chunk(b"data: {\xff<html>\n\n") + LAST_CHUNK, "<html>"),
    }
    if behavior in endings:
        tail, plain_body = endings[behavior]
        if is_streamed:
            return [(partial_response, WRITE_INTERVAL_S), (tail, 0)]
        return [(encode_response(200, plain_body), 0)]
    writes = {
        "prompt": [full_response],
        "cut": [partial_response, CLOSE],
        "reset": [partial_response, RESET],
        "error": [encode_response(500, ERROR_BODY)],
        "not_http": [b"\x16\x03\x01 nonsense\r\n\r\n"],
        "silent": [],
        "stalled": [partial_response],
    }[behavior]
    return [(data, 0 if len(writes) == 1 else WRITE_INTERVAL_S) for data in writes]


def reset_connection(transport: asyncio.Transport) -> None:
    if not transport.is_closing():
        no_linger = struct.pack("ii", 1, 0)
        connection_socket = transport.get_extra_info("socket")
        connection_socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        transport.abort()


class _FailureInjectingProtocol(BenchmarkEngineProtocol):
    def send_data(self, data: bytes) -> None:
        if data is CLOSE:
            self._transport.close()
        elif data is RESET:
            reset_connection(self._transport)
        else:
            self._transport.write(data)


async def run_server(name: str, model: str, port: str) -> None:
    engine = SoakEngine(name, model)
    server = await asyncio.get_running_loop().create_server(
        lambda: _FailureInjectingProtocol(engine), "127.0.0.1", int(port), backlog=4096
    )
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(run_server(*sys.argv[1:]))
