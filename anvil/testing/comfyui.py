"""A fake ComfyUI server that executes one type of graph: EmptyImage into SaveImage."""

import json
import struct
import time
import uuid
import zlib
from collections.abc import Awaitable, Callable
from typing import Any, Self
from urllib.parse import parse_qsl

from anvil.clocks import Reactor
from anvil.testing.script import Response
from anvil.testing.server import FakeHttpServer, ReceivedRequest

KNOWN_NODES = ("EmptyImage", "SaveImage", "CLIPTextEncode")
CHUNK_BYTES = 2**20


def encode_png_chunk(chunk_type: bytes, data: bytes = b"") -> bytes:
    return len(data).to_bytes(4) + chunk_type + data + zlib.crc32(chunk_type + data).to_bytes(4)


def encode_png(width: int, height: int, color: int, extra_chunks: bytes = b"") -> bytes:
    """Return a single-color PNG, with `extra_chunks` before the image data."""
    return (
        b"\x89PNG\r\n\x1a\n"
        + encode_png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
        + extra_chunks
        + encode_png_chunk(b"IDAT", zlib.compress((b"\0" + color.to_bytes(3) * width) * height))
        + encode_png_chunk(b"IEND")
    )


def _validate_graph(graph: dict[str, Any]) -> dict[str, Any] | None:
    def build_error(error_type: str, message: str, details: str = "") -> dict[str, Any]:
        return {"type": error_type, "message": message, "details": details, "extra_info": {}}

    for name, node in graph.items():
        if (class_type := node["class_type"]) not in KNOWN_NODES:
            message = f"Cannot execute because node {class_type} does not exist."
            error = build_error("invalid_prompt", message, f"Node ID '#{name}'")
            return {"error": error, "node_errors": {}}
        if (width := node["inputs"].get("width", 1)) < 1:
            width_error = build_error(
                "value_smaller_than_min", f"Value {width} smaller than min of 1", "width"
            )
            error = build_error(
                "prompt_outputs_failed_validation", "Prompt outputs failed validation"
            )
            return {
                "error": error,
                "node_errors": {name: {"errors": [width_error], "class_type": class_type}},
            }
    return None


class FakeComfyUI:
    """Prompts finish immediately or, if `should_hold` is set, when `finish_prompt` is called.

    `hooks` maps a path to a coroutine function that is awaited before the request is handled. If it
    returns a `Response`, that is sent instead of the default one.
    """

    def __init__(self, reactor: Reactor) -> None:
        self.should_hold = False
        self.content: bytes | None = None  # If set, saved instead of the generated image.
        self.hooks: dict[str, Callable[[ReceivedRequest], Awaitable[Response | None]]] = {}
        self.submitted_prompts: list[dict[str, Any]] = []  # The body of every queued prompt.
        self.queue: list[list[Any]] = []  # The first item is running.
        self.history: dict[str, Any] = {}
        self.files: dict[str, bytes] = {}
        self.port = 0
        self._server = FakeHttpServer(reactor, self._handle_request, dict)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def start_server(self) -> Self:
        self.port = self._server.start_listening(self.port, None)
        return self

    async def stop_server(self) -> None:
        await self._server.stop_listening()

    def clear_queue_and_history(self) -> None:
        """Simulate a restart, which keeps the output files."""
        self.queue.clear()
        self.history.clear()

    def enqueue_prompt(self, body: dict[str, Any]) -> Response:
        graph = body["prompt"]
        if error_body := _validate_graph(graph):
            return Response(400, error_body)
        prompt_id, number = body.get("prompt_id") or str(uuid.uuid4()), len(self.submitted_prompts)
        output_nodes = [name for name, node in graph.items() if node["class_type"] == "SaveImage"]
        self.submitted_prompts.append(body)
        self.queue.append([number, prompt_id, graph, {}, output_nodes])
        if not self.should_hold:
            self.finish_prompt()
        return Response(200, {"prompt_id": prompt_id, "number": number, "node_errors": {}})

    def finish_prompt(self, event: str = "execution_success", **details: object) -> None:
        """End the running prompt. `event` may be `execution_error` or `execution_interrupted`."""
        _, prompt_id, graph, _, output_nodes = item = self.queue.pop(0)
        is_success = event == "execution_success"
        event_data = {"prompt_id": prompt_id, "timestamp": int(time.time() * 1000)}
        self.history[prompt_id] = {
            "prompt": item,
            "outputs": {
                name: {"images": self._save_images(graph, name)}
                for name in output_nodes
                if is_success
            },
            "status": {
                "status_str": "success" if is_success else "error",
                "completed": is_success,
                "messages": [
                    ["execution_start", event_data],
                    ["execution_cached", event_data | {"nodes": []}],
                    [event, event_data | details],
                ],
            },
            "meta": {
                name: {"node_id": name, "display_node": name} for name in output_nodes if is_success
            },
        }

    def _save_images(self, graph: dict[str, Any], node_id: str) -> list[dict[str, str]]:
        inputs = graph[node_id]["inputs"]
        image = graph[inputs["images"][0]]["inputs"]
        metadata_chunk = encode_png_chunk(b"tEXt", b"prompt\0" + json.dumps(graph).encode())
        content = self.content or encode_png(
            image["width"], image["height"], image["color"], metadata_chunk
        )
        filenames = [
            f"{inputs['filename_prefix']}_{index + 1:05}_.png"
            for index in range(image["batch_size"])
        ]
        self.files |= dict.fromkeys(filenames, content)
        return [{"filename": filename, "subfolder": "", "type": "output"} for filename in filenames]

    async def _handle_request(self, request: ReceivedRequest) -> None:
        hook = self.hooks.get(request.path)
        response = (hook and await hook(request)) or self._route_request(request)
        connection = request.connection
        if not isinstance(content := response.body, bytes):
            connection.send_response(response)
            return
        headers = {**response.headers, "Content-Length": str(len(content))}
        connection.write(connection.encode_head(response.status, headers))
        for start in range(0, len(content), CHUNK_BYTES):
            connection.write(content[start : start + CHUNK_BYTES])
            await connection.wait_until_writable()

    def _route_request(self, request: ReceivedRequest) -> Response:
        match request.method, request.path.split("/")[1:]:
            case "POST", ["prompt"]:
                return self.enqueue_prompt(request.json)
            case "GET", ["queue"]:
                queue = {"queue_running": self.queue[:1], "queue_pending": self.queue[1:]}
                return Response(200, queue)
            case "POST", ["queue"]:
                deleted_ids = request.json.get("delete", [])
                self.queue[1:] = [item for item in self.queue[1:] if item[1] not in deleted_ids]
                return Response()
            case "POST", ["interrupt"]:
                target_id = request.json.get("prompt_id")
                if self.queue and target_id in (None, self.queue[0][1]):
                    self.finish_prompt("execution_interrupted")
                return Response()
            case "GET", ["history", prompt_id]:
                entry = self.history.get(prompt_id)
                return Response(200, {prompt_id: entry} if entry else {})
            case "GET", ["view"]:
                if content := self.files.get(dict(parse_qsl(request.query))["filename"]):
                    return Response(200, content, {"Content-Type": "image/png"})
        return Response(404)
