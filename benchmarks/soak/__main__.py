"""Run the soak test (`make soak`). It exits non-zero if any check fails, and requires Linux."""

import asyncio
import random
import statistics
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import click

from benchmarks.process_stats import read_cpu_seconds, read_resident_mb
from benchmarks.soak import audit
from benchmarks.soak.engine import ARRIVALS_FILE_NAME
from benchmarks.soak.environment import SoakEnvironment
from benchmarks.soak.load_generator import SoakLoadGenerator

PROGRESS_REPORT_COUNT = 10
IDLE_WAIT_S = 3
MIN_REQUEST_RATIO = 5 / 6  # The fraction of planned requests that must be sent: 200,000 by default.
MAX_GROWTH_MB = 5  # Between the medians of the run's third and fourth quarters.
MIN_MEMORY_CHECK_DURATION_S = 240  # In a shorter run, the bounded tables are still filling.


async def measure_idle_resources(environment: SoakEnvironment) -> dict[str, float]:
    """Return each gauge's minimum over several samples, as a probe or write can raise any one."""
    await asyncio.sleep(IDLE_WAIT_S)
    snapshots = []
    for _ in range(8):
        snapshots.append(audit.collect_resource_gauges(environment.gateway))
        await asyncio.sleep(0.3)
    return {name: min(snapshot[name] for snapshot in snapshots) for name in snapshots[0]}


async def monitor_memory(
    environment: SoakEnvironment, load_generator: SoakLoadGenerator, seconds: int
) -> list[float]:
    memory_samples_mb = []
    for second in range(1, seconds + 1):
        await asyncio.sleep(1)
        memory_samples_mb.append(read_resident_mb(environment.gateway.process.pid))
        if second % max(seconds // PROGRESS_REPORT_COUNT, 1) == 0:
            request_count = len(load_generator.scenarios)
            summary = f"{request_count:,} requests, {load_generator.violations.total()} violations"
            click.echo(f"{second:4} s: {summary}, {memory_samples_mb[-1]:.1f} MB", err=True)
    return memory_samples_mb


async def run_soak(
    environment: SoakEnvironment, seconds: int, rate: int, seed: int
) -> SoakLoadGenerator:
    load_generator = SoakLoadGenerator(environment, random.Random(seed))
    baseline = await measure_idle_resources(environment)
    deadline = time.monotonic() + seconds
    memory_samples_mb, *_ = await asyncio.gather(
        monitor_memory(environment, load_generator, seconds),
        load_generator.generate_load(deadline, rate),
        environment.inject_outages(deadline, random.Random(seed)),
        environment.reload_periodically(deadline, random.Random(seed)),
    )
    resource_deltas = {
        name: value - baseline[name]
        for name, value in (await measure_idle_resources(environment)).items()
    }
    if leaks := {name: value for name, value in resource_deltas.items() if value > 0}:
        load_generator.record_violation("resources leaked", leaks)
    quarter_medians_mb = [
        statistics.median(memory_samples_mb[seconds * index // 4 : seconds * (index + 1) // 4])
        for index in range(4)
    ]
    if (
        seconds >= MIN_MEMORY_CHECK_DURATION_S
        and quarter_medians_mb[3] - quarter_medians_mb[2] > MAX_GROWTH_MB
    ):
        load_generator.record_violation("memory kept growing", quarter_medians_mb)
    if len(load_generator.scenarios) < seconds * rate * MIN_REQUEST_RATIO:
        load_generator.record_violation(
            "the request rate was not sustained", len(load_generator.scenarios)
        )
    for violation in audit.find_delivery_violations(
        environment.directory / ARRIVALS_FILE_NAME,
        load_generator.scenarios,
        load_generator.answered_ids,
    ):
        load_generator.record_violation(*violation)
    cpu_s = read_cpu_seconds(environment.gateway.process.pid)
    print_metrics(
        f"{len(load_generator.scenarios):,} requests in {seconds} s",
        dict(load_generator.outcomes.most_common()),
    )
    print_metrics("Injected events", environment.events)
    print_metrics("Resources held when idle, compared with a new gateway", resource_deltas)
    medians = {
        f"median of quarter {index}": size for index, size in enumerate(quarter_medians_mb, 1)
    }
    print_metrics("Resident MB", medians | {"peak": max(memory_samples_mb)})
    print_metrics("Gateway", {"CPU seconds": cpu_s})
    return load_generator


def print_metrics(title: str, metrics: Mapping[str, float]) -> None:
    click.echo(f"\n{title}")
    for name, value in metrics.items():
        click.echo(f"  {round(value, 1):>10,g}  {name}")


@click.command(help=__doc__)
@click.option("--seconds", default=600, show_default=True, type=click.IntRange(4))
@click.option("--rate", default=400, show_default=True, help="Requests per second.")
@click.option("--seed", default=0, show_default=True)
def main(seconds: int, rate: int, seed: int) -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        SoakEnvironment(Path(directory)) as environment,
    ):
        environment.start_processes()
        load_generator = asyncio.run(run_soak(environment, seconds, rate, seed))
        environment.gateway.stop_process()
        log = environment.gateway.log_path.read_text()
    if "Server Shut Down" not in log:
        load_generator.record_violation("an unclean shutdown", log[-1500:])
    for traceback in log.split("Traceback")[1:]:
        load_generator.record_violation("a traceback in the log", traceback)
    for violation, count in load_generator.violations.items():
        click.echo(f"\nFAILED {count} times: {violation}\n  {load_generator.examples[violation]}")
    if load_generator.violations:
        raise SystemExit(1)
    click.echo("\nNo wrong, misdelivered or replayed reply, no leaked resource, and no traceback.")


if __name__ == "__main__":
    main()
