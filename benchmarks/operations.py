"""Measure the cost of records, read endpoints and Valkey: `python -m benchmarks.operations`."""

import asyncio
import json
import shutil
import signal
import statistics
import tempfile
import time
import timeit
from contextlib import ExitStack
from pathlib import Path

import click
from twisted.logger import globalLogPublisher, textFileLogObserver

from anvil.cli.reactor_runner import run_with_reactor
from anvil.clocks import Reactor
from anvil.config.loader import parse_config
from anvil.service.gateway import GatewayProgram
from anvil.telemetry.recorder import BATCH_SIZE, MAX_RECENT_RECORDS
from anvil.telemetry.records import AttemptRecord, DecisionRecord
from anvil.testing.processes import ServerProcess, find_free_port, start_anvil
from benchmarks import engine as engines
from benchmarks.client import connect_clients, encode_request
from benchmarks.gateways import TOKEN
from benchmarks.process_stats import read_cpu_seconds, read_cpu_seconds_when_idle

ALIAS_COUNT = 200
LEASE_S = 10
READ_PATHS = (
    *("/metrics", "/v1/router/status", "/v1/health/tiers", "/v1/models/capabilities"),
    *("/v1/models/capacity", "/v1/models/fingerprints", "/v1/decisions?limit=500"),
    *("/v1/stats", "/v1/stats?limit=10000"),
)


def build_config(url: str, tier_count: int, alias_count: int) -> str:
    tier = f'base_url = "{url}"\nmetadata_source = "upstream"\nmax_concurrency = 1\n'
    return "\n".join(
        [
            "[router]\navailability_probe_interval = 3600\navailability_probe_timeout = 30",
            *(f'[[router.tiers]]\nid = "t{index}"\n{tier}' for index in range(tier_count)),
            "[router.model_routes]",
            *(f'a{index} = "t{index % tier_count}"' for index in range(alias_count)),
        ]
    )


def encode_chat_request(gateway: ServerProcess, alias_index: int = 0) -> bytes:
    body = {
        "model": f"a{alias_index}",
        "stream": True,
        "messages": [{"role": "user", "content": "Hi"}],
    }
    return encode_request(gateway.port, "/v1/chat/completions", json.dumps(body).encode())


async def measure_records(directory: Path, reactor: Reactor) -> None:
    """Print the CPU time of a token check, and of a record with its metrics, usage and logs."""
    server = '[server]\nstate_dir = "state"\ndecision_log_path = "decisions.jsonl"\n'
    server += 'listen = "127.0.0.1:0"\n'
    router_toml = build_config(f"http://127.0.0.1:{find_free_port()}", 1, 1)
    program = GatewayProgram(
        parse_config(server + router_toml, directory / "anvil.toml"), reactor, time.time
    )

    def record_request() -> None:
        attempt = AttemptRecord(
            "llm.primary", "local", "a", "sha256:" + "0" * 64, admission_wait_ms=0.2
        )
        attempt.time_to_first_content_ms, attempt.upstream_duration_ms = 212.34567, 1876.54321
        attempt.prompt_tokens, attempt.completion_tokens = 31000, 240
        attempt.cache_read_input_tokens = 30000
        record = DecisionRecord("req_" + "0" * 32, time.time(), "chat", "owner", attempts=[attempt])
        record.route, record.stream, record.latency_ms = "llm.primary", True, 1877.12345
        program.recorder.add_record(record)

    with (directory / "log").open("w") as log:
        globalLogPublisher.addObserver(observer := textFileLogObserver(log))
        for batch_size in (BATCH_SIZE, 25, 1):
            samples = []
            for _ in range(7):
                start_time = time.process_time()
                for _ in range(50):
                    for _ in range(batch_size):
                        record_request()
                    program.recorder.flush_batch()
                    await program.recorder.decision_log.wait_for_writes()
                samples.append((time.process_time() - start_time) / 50 / batch_size * 1e6)
            click.echo(
                f"A record, in batches of {batch_size}: {statistics.median(samples):.1f} µs CPU"
            )
        globalLogPublisher.removeObserver(observer)
    headers = {b"authorization": b"Bearer " + TOKEN.encode()}
    identify_s = min(
        timeit.repeat(lambda: program.authenticator.identify_caller(headers), number=10_000)
    )
    click.echo(f"Checking a token: {identify_s * 100:.2f} µs")


async def measure_read_endpoints(
    directory: Path, engine: engines.BenchmarkEngine, tier_count: int
) -> None:
    config = build_config(engine.url, tier_count, ALIAS_COUNT)
    with await asyncio.to_thread(start_anvil, directory, config) as gateway:
        async with connect_clients(gateway.port, 1) as [client]:
            for number in range(MAX_RECENT_RECORDS):
                await client.send_request(encode_chat_request(gateway, number % ALIAS_COUNT))
            await read_cpu_seconds_when_idle(gateway.process.pid)
            click.echo(
                f"{ALIAS_COUNT} aliases on {tier_count} tiers, after {MAX_RECENT_RECORDS} requests:"
            )
            for path in READ_PATHS:
                request, samples = (
                    f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode(),
                    [],
                )
                for _ in range(9):
                    start_time = read_cpu_seconds(gateway.process.pid)
                    body = await client.send_request(request)
                    samples.append((read_cpu_seconds(gateway.process.pid) - start_time) * 1000)
                median_ms = statistics.median(samples)
                click.echo(f"  {path:28}{median_ms:7.1f} ms CPU{len(body) / 1000:7.0f} KB")


async def measure_latency_ms(gateways: list[ServerProcess]) -> list[float]:
    """Return each gateway's median latency. They alternate, so that noise affects all equally."""
    samples: list[list[float]] = [[] for _ in gateways]
    for _ in range(10):
        for gateway, times in zip(gateways, samples, strict=True):
            async with connect_clients(gateway.port, 1) as [client]:
                for _ in range(200):
                    start_time = time.perf_counter()
                    await client.send_request(encode_chat_request(gateway))
                    times.append((time.perf_counter() - start_time) * 1000)
    return list(map(statistics.median, samples))


async def measure_cluster(directory: Path, engine: engines.BenchmarkEngine) -> None:
    port, config = find_free_port(), build_config(engine.url, 1, 1)
    cluster_config = (
        f'{config}\n[cluster]\nvalkey_url = "valkey://127.0.0.1:{port}"\nlease_s = {LEASE_S}'
    )
    program = shutil.which("valkey-server") or shutil.which("redis-server")
    with ExitStack() as stack:
        command = [program, "--bind", "127.0.0.1", "--port", port, "--save", ""]
        stack.enter_context(ServerProcess(command, port, directory))
        standalone, first_node, second_node = [
            stack.enter_context(await asyncio.to_thread(start_anvil, directory / str(index), toml))
            for index, toml in enumerate((config, cluster_config, cluster_config))
        ]
        standalone_ms, cluster_ms = await measure_latency_ms([standalone, first_node])
        click.echo(
            f"A request takes {standalone_ms:.2f} ms alone and {cluster_ms:.2f} ms with Valkey"
        )
        burst_script, engine.script = engine.script, engines.PacedScript(10)
        async with (
            connect_clients(first_node.port, 1) as [holder],
            connect_clients(second_node.port, 1) as [waiter],
        ):
            held_reply = holder.send_request(encode_chat_request(first_node))
            await asyncio.sleep(1)
            engine.script = burst_script
            queued_reply = waiter.send_request(encode_chat_request(second_node))
            await asyncio.sleep(1)
            held_reply.cancel()
            kill_time = time.monotonic()
            first_node.stop_process(signal.SIGKILL)
            await queued_reply
        recovery_s = time.monotonic() - kill_time
        click.echo(
            f"A killed gateway's slot was released after {recovery_s:.2f} s, on a {LEASE_S} s lease"
        )


async def run_socket_benchmarks(directory: Path) -> None:
    engine = engines.BenchmarkEngine()
    engine.script = engines.make_burst_script(engines.make_tokens(4), 4)
    await engine.start_server()
    for tier_count in (4, ALIAS_COUNT):
        await measure_read_endpoints(directory / f"reads-{tier_count}", engine, tier_count)
    await measure_cluster(directory / "cluster", engine)


@click.command(help=__doc__)
def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(run_socket_benchmarks(Path(name)))
        run_with_reactor(lambda reactor: measure_records(Path(name), reactor))


if __name__ == "__main__":
    main()
