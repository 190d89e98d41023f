"""Measure the cost of a 256 MB artifact to the gateway and to a concurrent chat stream.

Run it as `python -m benchmarks.artifacts`.
"""

import hashlib
import json
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from twisted.internet import reactor

from anvil.testing.comfyui import FakeComfyUI, encode_png, encode_png_chunk
from anvil.testing.processes import ServerProcess, start_anvil, start_fake_llama
from benchmarks.process_stats import read_cpu_seconds, read_resident_mb

WORKFLOWS = Path(__file__).parent.parent / "etc/workflows"
TOKEN_INTERVAL_S = 0.01
TIER_TEMPLATE = """
[[router.tiers]]
id = "local"
base_url = "{}"
metadata_source = "upstream"
[router.model_routes]
chat = "local"
"""


def post_json(url: str, body: object) -> Any:
    return urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"}))


def call_tool(url: str, name: str, **arguments: object) -> Any:
    params = {"name": name, "arguments": arguments}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    return json.load(post_json(f"{url}/mcp", call))["result"]["structuredContent"]


def generate_artifact(url: str) -> Any:
    job = call_tool(url, "media_workflow_run", workflow_id="image.blank", parameters={"color": 0})
    return call_tool(url, "media_job_status", job_id=job["job_id"], wait_seconds=50)["artifacts"][0]


def download_artifact(artifact: Any, pause_s: float = 0) -> None:
    digest = hashlib.sha256()
    with urlopen(artifact["url"]) as reply:
        while chunk := reply.read(2**20):
            digest.update(chunk)
            time.sleep(pause_s)
    assert digest.hexdigest() == artifact["sha256"]


def measure_during_chat(gateway: ServerProcess, label: str, operation: Callable[[], Any]) -> Any:
    """Run `operation` while reading a chat stream, print the cost, and return its result."""
    pid = gateway.process.pid
    chat = {"model": "chat", "stream": True, "messages": [{"role": "user", "content": "Go"}]}
    with (
        post_json(f"{gateway.base_url}/chat/completions", chat) as stream,
        ThreadPoolExecutor() as pool,
    ):
        memory_mb, initial_cpu_s = [read_resident_mb(pid)], read_cpu_seconds(pid)
        arrivals = [time.monotonic()]
        future = pool.submit(operation)
        while not future.done():
            if stream.readline().startswith(b"data:"):
                arrivals.append(time.monotonic())
                memory_mb.append(read_resident_mb(pid))
    intervals_ms = [(later - earlier) * 1000 for earlier, later in pairwise(arrivals)]
    duration_s, cpu_s = arrivals[-1] - arrivals[0], read_cpu_seconds(pid) - initial_cpu_s
    print(
        f"{label:28} {duration_s:5.2f} s, {cpu_s:.2f} s of CPU, "
        f"{max(memory_mb) - memory_mb[0]:+.1f} MB; "
        f"between tokens {statistics.median(intervals_ms):.1f} ms, "
        f"at worst {max(intervals_ms):.1f} ms"
    )
    return future.result()


@contextmanager
def start_servers() -> Iterator[tuple[ServerProcess, FakeComfyUI]]:
    comfy = FakeComfyUI(reactor).start_server()
    threading.Thread(target=reactor.run, args=(False,), daemon=True).start()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options = ("--repeat", 2000, "--delay", TOKEN_INTERVAL_S)
        engine = stack.enter_context(start_fake_llama(directory, *options))
        config = (WORKFLOWS / "example.toml").read_text() + TIER_TEMPLATE.format(engine.base_url)
        config = config.replace("http://127.0.0.1:8188", comfy.url)
        config = config.replace("blank.json", str(WORKFLOWS / "blank.json"))
        yield stack.enter_context(start_anvil(directory, config)), comfy


def main() -> None:
    with start_servers() as (gateway, comfy):
        download_artifact(generate_artifact(gateway.url))  # Warm up, to exclude import time.
        comfy.content = encode_png(8, 8, 0, encode_png_chunk(b"IDAT", os.urandom(2**16)) * 4096)
        measure_during_chat(gateway, "nothing", lambda: time.sleep(2))
        artifact = measure_during_chat(
            gateway, "copying it from ComfyUI", lambda: generate_artifact(gateway.url)
        )
        measure_during_chat(
            gateway, "a download at full speed", lambda: download_artifact(artifact)
        )
        measure_during_chat(
            gateway, "a download at 100 MB/s", lambda: download_artifact(artifact, 0.01)
        )


if __name__ == "__main__":
    main()
