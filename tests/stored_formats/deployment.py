"""Run anvil's processes on a copy of the fixture, against one stub of all upstream servers."""

import json
import re
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from datetime import datetime
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic, sleep

from anvil.testing.processes import ServerProcess, find_free_port
from tests.stored_formats.fixture_files import FIXTURE_DIRECTORY, JOB_DATABASE, read_json

OWNER_TOKEN = "fixture-owner-token"
OPERATOR_TOKEN = "anvil-operator-fixture-not-a-secret-1"
CLIENT_KEYS = {
    "alice": "anvil-fixture-not-a-secret-2",
    "bob": "anvil-fixture-not-a-secret-3",
    "carol": "anvil-fixture-not-a-secret-4",
    "dave": "anvil-fixture-not-a-secret-5",
}
ENGINE_RESPONSES = read_json("engine_responses.json")
PNG_BYTES = min(FIXTURE_DIRECTORY.glob("state/media/artifacts/*/*")).read_bytes()

# Two hours after the fixture was written: the same budget day, after dave's key has expired.
START_TIME = datetime.fromisoformat("2099-06-15T14:00:00Z").timestamp()
# Twisted binds time.time at import, so the replacement must come first.
TWISTD_WITH_CLOCK = f"""
import time
time.time = lambda start=time.monotonic(): {START_TIME} + time.monotonic() - start
from twisted.scripts.twistd import run
run()
"""


def wait_until(predicate, timeout_s=30):
    deadline = monotonic() + timeout_s
    while not predicate():
        assert monotonic() < deadline, f"The condition was still false after {timeout_s} s."
        sleep(0.05)


class UpstreamStub(ThreadingHTTPServer):
    """Serve ComfyUI and every engine.

    Engine metadata is replayed from the fixture, so a change to the fakes changes no fingerprint.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), UpstreamHandler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.inference_requests = []
        self.submitted_prompts = []
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def close(self):
        self.shutdown()
        self.server_close()


class UpstreamHandler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(ConnectionError):  # A gateway that stops aborts its open requests.
            super().handle()

    def do_GET(self):
        path = self.path.partition("?")[0]
        if path in ENGINE_RESPONSES:
            self.send_json(ENGINE_RESPONSES[path])
        elif path == "/queue":
            self.send_json({"queue_running": [], "queue_pending": []})
        elif path.startswith("/history/"):
            outputs = {"2": {"images": [{"filename": "a.png", "subfolder": "", "type": "output"}]}}
            self.send_json({path.removeprefix("/history/"): {"outputs": outputs}})
        elif path == "/view":
            self.send_body(PNG_BYTES, "image/png")
        else:
            self.send_json({}, 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/prompt":
            self.server.submitted_prompts.append(body)
            self.send_json({"prompt_id": body["prompt_id"]})
        elif self.path.endswith("/v1/chat/completions"):
            self.server.inference_requests.append(body)
            self.send_completion(is_stream=body.get("stream"))
        elif self.path.endswith("/v1/messages"):  # Tests check only the request.
            self.server.inference_requests.append(body)
            self.send_json({}, 400)
        else:
            self.do_GET()

    def send_completion(self, is_stream):
        message = {"role": "assistant", "reasoning_content": "A greeting.", "content": "Hello."}
        choice = {"index": 0, "delta" if is_stream else "message": message, "finish_reason": "stop"}
        completion = {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 4}}
        if is_stream:
            events = f"data: {json.dumps(completion)}\n\ndata: [DONE]\n\n"
            self.send_body(events.encode(), "text/event-stream")
        else:
            self.send_json(completion)

    def send_json(self, value, status=200):
        self.send_body(json.dumps(value).encode(), "application/json", status)

    def send_body(self, body, content_type, status=200):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        """Keep the access log out of the test output."""


@dataclass
class DeploymentResponse:
    status: int
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class StoredDeployment(ExitStack):
    """A copy of the fixture, in which every address belongs to this test."""

    def __init__(self, parent_directory):
        super().__init__()
        self.directory = parent_directory.resolve() / "deployment"
        self.config_path = self.directory / "anvil.toml"
        self.port = find_free_port()
        self.upstream = self.enter_context(closing(UpstreamStub()))
        self.environment = {
            "HOME": str(self.directory),
            "USER": "tester",
            "XDG_CACHE_HOME": str(self.directory / "cache"),
            "OWNER_TOKEN": OWNER_TOKEN,
            "COMFY_TOKEN": "fixture-comfy-token",
        }
        shutil.copytree(FIXTURE_DIRECTORY, self.directory)
        for name in ("anvil.toml", "cache/anvil/catalog.json"):
            path = self.directory / name
            path.write_text(self.relocate_text(path.read_text()))
        for name, target in read_json("symlinks.json").items():
            (self.directory / name).symlink_to(self.relocate_text(target))
        # Each job embeds the URL of its ComfyUI service.
        with closing(sqlite3.connect(self.directory / JOB_DATABASE)) as database, database:
            update = "UPDATE jobs SET job = CAST(replace(job, '127.0.0.1:8188', ?) AS BLOB)"
            database.execute(update, [self.upstream.address])

    def relocate_text(self, text):
        """Replace the fixture's directory and addresses with those of this copy."""
        addresses = {"26845": f"127.0.0.1:{self.port}"}
        text = re.sub(
            r"127\.0\.0\.1:(\d+)",
            lambda match: addresses.get(match[1], self.upstream.address),
            text,
        )
        return text.replace("/srv/anvil", str(self.directory))

    def append_config(self, text):
        self.config_path.write_text(f"{self.config_path.read_text()}\n{text}\n")

    def start_process(self, command, port):
        return self.enter_context(ServerProcess(command, port, self.directory, self.environment))

    def start_twistd(self, plugin, port, health_path):
        command = [sys.executable, "-P", "-c", TWISTD_WITH_CLOCK, "--nodaemon", "--pidfile="]
        process = self.start_process([*command, plugin, "-c", self.config_path], port)
        return process.wait_until_ready(health_path)

    def start_gateway(self):
        return self.start_twistd("anvil", self.port, "/healthz")

    def run_cli(self, *arguments):
        """Run `anvil ARGUMENTS --json`, which must succeed, and return its decoded output."""
        result = subprocess.run(
            [sys.executable, "-P", "-m", "anvil", *arguments, "-c", self.config_path, "--json"],
            cwd=self.directory,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def send_request(self, path, body=None, token=OWNER_TOKEN, headers=None):
        """Send a GET request, or a POST request if there is a `body`."""
        headers = {"Authorization": f"Bearer {token}", **(headers or {})}
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            if body is None:
                connection.request("GET", path, headers=headers)
            else:
                headers["Content-Type"] = "application/json"
                connection.request("POST", path, json.dumps(body), headers)
            response = connection.getresponse()
            return DeploymentResponse(response.status, response.read())

    def send_chat(self, model, token=OWNER_TOKEN, **fields):
        body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], **fields}
        return self.send_request("/v1/chat/completions", body, token)

    def get_tier_status(self, tier_id):
        tiers = self.send_request("/v1/router/status").json["tiers"]
        return next(tier for tier in tiers if tier["id"] == tier_id)
