"""Measure each feature over HTTP at two sizes, 1:10 apart: `python -m benchmarks.features`.

Every case runs in a new gateway process, so that the added memory is attributable to that case.
"""

import http.client
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median

import click
from attrs import field, frozen
from msgspec.json import encode

from anvil.testing.processes import ServerProcess, start_anvil
from benchmarks import process_stats
from benchmarks.gateways import ALIAS
from benchmarks.traffic import CHAT, MESSAGES, RESPONSES, BenchmarkDialect, build_long_conversation

RUN_COUNT = 5
OPERATOR_TOKEN = "operator-token-of-the-benchmark"
CHAT_REPLY = {
    "choices": [{"message": {"role": "assistant", "content": "Done."}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 9, "completion_tokens": 2},
}
MESSAGES_REPLY = {
    "type": "message",
    "content": [{"type": "text", "text": "Done."}],
    "stop_reason": "end_turn",
    "usage": {"input_tokens": 9, "output_tokens": 2},
}


@frozen
class FeatureCase:
    path: str
    body: bytes = b""
    reply: bytes = encode(CHAT_REPLY)  # The engine's response body.
    content_type: str = "application/json"
    reply_type: str = "application/json"
    dialect: str = "openai"
    alias_count: int = 1
    method: str = field(default="POST", kw_only=True)


class FixedReplyHandler(BaseHTTPRequestHandler):
    case: FeatureCase

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", self.case.reply_type)
        self.send_header("Content-Length", str(len(self.case.reply)))
        self.end_headers()
        self.wfile.write(self.case.reply)

    def log_message(self, *_: object) -> None:
        pass


def encode_history(dialect: BenchmarkDialect, scale_tenths: int, model: str = ALIAS) -> bytes:
    """Return a request body with 200 messages for each unit of `scale_tenths`."""
    conversation = build_long_conversation(100 * scale_tenths)
    return encode({"model": model, **dialect.build_body(conversation)})


def make_translation_case_factory(
    dialect: BenchmarkDialect, upstream: str
) -> Callable[[int], FeatureCase]:
    reply = encode(CHAT_REPLY if upstream == "openai" else MESSAGES_REPLY)
    return lambda scale_tenths: FeatureCase(
        dialect.path, encode_history(dialect, scale_tenths), reply, dialect=upstream
    )


def make_image_case(scale_tenths: int) -> FeatureCase:
    source = {"type": "base64", "media_type": "image/png", "data": "A" * scale_tenths * 2_000_000}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}]}]
    return FeatureCase(
        MESSAGES.path, encode({"model": ALIAS, "max_tokens": 9, "messages": messages})
    )


def make_embeddings_case(scale_tenths: int) -> FeatureCase:
    rng, count = random.Random(0), 2048 * scale_tenths // 10
    vector = [round(rng.uniform(-1, 1), 9) for _ in range(1024)]
    data = [{"object": "embedding", "index": index, "embedding": vector} for index in range(count)]
    body = encode({"model": "embed", "input": ["A line of text."] * count})
    return FeatureCase("/v1/embeddings", body, encode({"model": "embed", "data": data}))


def make_transcription_case(scale_tenths: int) -> FeatureCase:
    part = b'--edge\r\nContent-Disposition: form-data; name="%b\r\n\r\n%b\r\n'
    audio = random.Random(0).randbytes(scale_tenths * 400_000)
    body = part % (b'model"', b"stt") + part % (b'file"; filename="a.wav"', audio) + b"--edge--\r\n"
    return FeatureCase(
        "/v1/audio/transcriptions", body, b'{"text":"Hi."}', "multipart/form-data; boundary=edge"
    )


def make_speech_case(scale_tenths: int) -> FeatureCase:
    body = encode({"model": "tts", "input": "Hello.", "voice": "any"})
    return FeatureCase(
        "/v1/audio/speech", body, bytes(scale_tenths * 400_000), reply_type="audio/wav"
    )


FEATURES: dict[str, Callable[[int], FeatureCase]] = {
    **{
        f"{dialect.path} to {upstream}, 2,000 messages": make_translation_case_factory(
            dialect, upstream
        )
        for dialect in (CHAT, MESSAGES, RESPONSES)
        for upstream in ("openai", "anthropic")
    },
    "anvil/auto, 2,000 messages": lambda scale_tenths: FeatureCase(
        CHAT.path, encode_history(CHAT, scale_tenths, "anvil/auto")
    ),
    "/v1/route, 2,000 messages": lambda scale_tenths: FeatureCase(
        "/v1/route", encode_history(CHAT, scale_tenths, "anvil/auto")
    ),
    "count_tokens, 2,000 messages": lambda scale_tenths: FeatureCase(
        "/v1/messages/count_tokens", encode_history(MESSAGES, scale_tenths)
    ),
    "Image, 20 MB, translated": make_image_case,
    "Embeddings, 2,048 vectors of 1,024": make_embeddings_case,
    "Transcription, 4 MB": make_transcription_case,
    "Speech, 4 MB": make_speech_case,
    "/v1/models, 200 aliases": lambda scale_tenths: FeatureCase(
        "/v1/models", alias_count=20 * scale_tenths, method="GET"
    ),
    "/metrics, 200 aliases": lambda scale_tenths: FeatureCase(
        "/metrics", alias_count=20 * scale_tenths, method="GET"
    ),
    "Reload, 200 aliases": lambda scale_tenths: FeatureCase(
        "/v1/admin/reload", alias_count=20 * scale_tenths
    ),
}


def build_config(case: FeatureCase, url: str) -> str:
    routes = "\n".join(f'"alias-{number}" = "local"' for number in range(1, case.alias_count))
    return f"""
        [router]
        purpose_models = [{{ id = "e", kind = "embedding", model = "embed", base_url = "{url}" }}]
        audio_routes = [
          {{ id = "in", purpose = "stt", model = "stt", base_url = "{url}" }},
          {{ id = "out", purpose = "tts", model = "tts", base_url = "{url}" }},
        ]
        [[router.tiers]]
        id = "local"
        base_url = "{url}"
        dialect = "{case.dialect}"
        model = "bench"
        context_limit = 4000000
        [router.model_routes]
        "{ALIAS}" = "local"
        {routes}
        [quality]
        ladder = ["{ALIAS}"]
    """


def send_request(anvil: ServerProcess, case: FeatureCase) -> None:
    headers = {"Authorization": f"Bearer {OPERATOR_TOKEN}", "Content-Type": case.content_type}
    with closing(http.client.HTTPConnection("127.0.0.1", anvil.port)) as connection:
        connection.request(case.method, case.path, case.body, headers)
        reply = connection.getresponse()
        body = reply.read()
    if reply.status != 200:
        raise click.ClickException(f"{case.path} returned status {reply.status}: {body[:300]!r}")


def measure_case(case: FeatureCase, url: str) -> tuple[float, float]:
    """Return the gateway's CPU time for one request, in ms, and its peak added memory, in MB."""
    FixedReplyHandler.case, cpu_times = case, []
    server, env = 'admin_auth_env = "OPERATOR"', {"OPERATOR": OPERATOR_TOKEN}
    with (
        tempfile.TemporaryDirectory() as directory,
        start_anvil(Path(directory), build_config(case, url), server=server, env=env) as anvil,
    ):
        pid = anvil.process.pid
        memory = process_stats.read_resident_mb(pid)
        for _ in range(RUN_COUNT + 1):
            before = process_stats.read_cpu_seconds(pid)
            send_request(anvil, case)
            time.sleep(0.02)  # The gateway frees the bodies after it has sent the reply.
            cpu_times.append(process_stats.read_cpu_seconds(pid) - before)
        return median(cpu_times[1:]) * 1000, process_stats.read_peak_mb(pid) - memory


def measure_startup_times() -> Iterator[float]:
    for _ in range(RUN_COUNT):
        start_time = time.monotonic()
        subprocess.run(
            [Path(sys.executable).with_name("anvil"), "--help"], check=True, capture_output=True
        )
        yield time.monotonic() - start_time


def main() -> None:
    print("| Feature | CPU ms, a tenth | CPU ms | MB added, a tenth | MB added |")
    print("|---|--:|--:|--:|--:|")
    with ThreadingHTTPServer(("127.0.0.1", 0), FixedReplyHandler) as engine:
        threading.Thread(target=engine.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{engine.server_port}/v1"
        for name, make_case in FEATURES.items():
            small_ms, small_mb = measure_case(make_case(1), url)
            ms, mb = measure_case(make_case(10), url)
            print(f"| {name} | {small_ms:.1f} | {ms:.1f} | {small_mb:.0f} | {mb:.0f} |", flush=True)
    print(f"\n`anvil --help` takes {median(measure_startup_times()):.3f} s.")


if __name__ == "__main__":
    main()
