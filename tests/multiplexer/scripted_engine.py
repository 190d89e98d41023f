"""A fake engine that starts in milliseconds, controlled by files in its working directory.

Like vLLM, it has a single model name. Its response echoes the request body.
"""

import json
import os
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

OPTIONS = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
MODEL_NAME = OPTIONS.get("--name") or OPTIONS["--alias"]


def append_history(event):
    with Path("history").open("a") as history:
        print(event, file=history)


def wait_for_release():
    while not Path("released").exists():
        time.sleep(0.005)


class ScriptedEngineHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        key = OPTIONS.get("--api-key")
        if self.path == OPTIONS.get("--health", "/health"):
            self.write_json(
                503 if "--slow" in OPTIONS and not Path("released").exists() else 200, {}
            )
        elif key and self.headers["Authorization"] != f"Bearer {key}":
            self.write_json(401, {})
        elif self.path == "/v1/models":
            self.write_json(
                200, {"data": [{"id": MODEL_NAME, "owned_by": "vllm", "max_model_len": 3000}]}
            )
        elif self.path.startswith("/self"):
            self.write_json(200, {"pid": os.getpid(), "env": dict(os.environ), "path": self.path})
        else:
            self.write_json(404, {})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if body.get("stream"):
            return self.write_stream(body)
        choice = {"message": {"role": "assistant", "content": MODEL_NAME}, "finish_reason": "stop"}
        return self.write_json(body.get("status", 200), {"choices": [choice], "request_body": body})

    def write_stream(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.write_event({"choices": [{"index": 0, "delta": {"content": MODEL_NAME}}]})
        if body.get("hold"):
            wait_for_release()
        if body.get("crash"):
            print("out of memory", file=sys.stderr, flush=True)
            os._exit(9)
        self.write_event({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]})
        self.wfile.write(b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n")

    def write_event(self, event):
        data = f"data: {json.dumps(event)}\n\n".encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def write_json(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def on_sigterm(*_):
    append_history(f"-{MODEL_NAME}")
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, on_sigterm)
    print("arguments:", *sys.argv[1:], flush=True)
    if Path("broken").exists():
        sys.exit("cannot allocate the maximum context length")
    append_history(f"+{MODEL_NAME}")
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(
        ("127.0.0.1", int(OPTIONS["--port"])), ScriptedEngineHandler
    ).serve_forever()
