"""Measure the CPU, latency and memory cost of relaying: `python -m benchmarks.relay`.

Each gateway is pinned to one core, and the engine and the clients share another. The gateways
alternate within each round, so that other load on the machine affects all of them equally.
"""

import asyncio
import gc
import os
import resource
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click
from attrs import asdict, define, field
from rich.console import Console

from anvil.testing.processes import ProcessStartError, ServerProcess
from benchmarks import process_stats, report
from benchmarks.chart import render_chart
from benchmarks.client import InvalidReplyError
from benchmarks.engine import BenchmarkEngine
from benchmarks.gateways import (
    BASELINE,
    GATEWAY_LAUNCHERS,
    GatewayLauncher,
    find_nginx,
    start_anvil_gateway,
)
from benchmarks.options import OUTPUT_PATH, make_multi_choice_option, write_json
from benchmarks.report import DIRECT, can_translate, get_passthrough_workload
from benchmarks.workloads import WORKLOADS, BenchmarkTarget, RoundMetrics

ROUND_TIMEOUT_S = 60
WARM_UP_SCALE = 0.2  # The duration of a warm-up, as a fraction of a round's.


@define
class ComparisonRun:
    """The running gateways, with the metrics and failures of the rounds run against them."""

    targets: dict[str, BenchmarkTarget]
    rounds: report.Rounds = field(factory=dict)
    failures: list[str] = field(factory=list)

    async def measure_idle_memory(self) -> None:
        """Record each gateway's memory after a warm-up, so that lazily loaded code is counted."""
        self.rounds["idle"] = {}
        for name, target in self.targets.items():
            if target.pid and await self._run_round("latency", name, WARM_UP_SCALE):
                memory_mb = process_stats.read_resident_mb(target.pid)
                self.rounds["idle"][name] = [{"memory_mb": memory_mb}]

    async def run_workload(self, workload: str, round_count: int) -> None:
        """Run a warm-up and `round_count` rounds. A gateway that fails one gets no result."""
        names = [name for name in self.targets if should_run_workload(name, workload)]
        if not set(names) - {DIRECT}:
            self.rounds[workload] = {}
            return
        results = {
            name: [] for name in names if await self._run_round(workload, name, WARM_UP_SCALE)
        }
        for round_index in range(round_count):
            click.echo(f"{workload}: round {round_index + 1} of {round_count}", err=True)
            for name in list(results)[:: -1 if round_index % 2 else 1]:
                if metrics := await self._run_round(workload, name):
                    results[name].append(metrics)
                else:
                    del results[name]
        self.rounds[workload] = results

    async def _run_round(self, workload: str, name: str, scale: float = 1) -> RoundMetrics | None:
        gc.collect()
        gc.disable()  # A collection in this process would be measured as the gateway's delay.
        try:
            async with asyncio.timeout(ROUND_TIMEOUT_S):
                return await WORKLOADS[workload].run_round(self.targets[name], scale)
        except (InvalidReplyError, OSError, KeyError, ValueError) as error:
            self.failures.append(f"{name} failed {workload}: {error!r}")
            return None
        finally:
            gc.enable()


def should_run_workload(gateway: str, workload: str) -> bool:
    if gateway == DIRECT:
        return workload in ("latency", "crowd")
    if gateway == "litellm":
        return workload != "crowd"  # `crowd` needs many times LiteLLM's token rate on one core.
    return can_translate(gateway) or workload == get_passthrough_workload(workload)


async def run_comparison(
    launchers: dict[str, GatewayLauncher],
    selected_workloads: list[str],
    round_count: int,
    core: int,
) -> ComparisonRun:
    engine = BenchmarkEngine()
    await engine.start_server()
    comparison = ComparisonRun({DIRECT: BenchmarkTarget(engine.port, None, engine)})
    with ExitStack() as stack:
        stack.callback(engine.stop_server)
        temp_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start_gateway(name: str) -> ServerProcess:
            (temp_directory / name).mkdir()
            with process_stats.pin_to_core(core):
                return stack.enter_context(launchers[name](temp_directory / name, engine.url))

        for name in launchers:
            server = await asyncio.to_thread(start_gateway, name)
            click.echo(f"{name} is process {server.process.pid}", err=True)
            comparison.targets[name] = BenchmarkTarget(
                server.port, server.process.pid, engine, is_slow=name == "litellm"
            )
        await comparison.measure_idle_memory()
        workloads = set(selected_workloads)
        if not all(map(can_translate, launchers)):
            # A gateway that cannot translate is compared by its cost on the passthrough workload.
            workloads.update(map(get_passthrough_workload, selected_workloads))
        for workload in filter(workloads.__contains__, WORKLOADS):
            await comparison.run_workload(workload, round_count)
    return comparison


def validate_baseline(
    context: click.Context, option: click.Parameter, directory: Path | None
) -> Path | None:
    """Return `directory`. Raise `BadParameter` if anvil is not installed in it."""
    if directory and not all((directory / "bin" / name).exists() for name in ("anvil", "twistd")):
        raise click.BadParameter(
            f"{directory} has no bin/anvil or no bin/twistd. "
            "Specify a virtual environment in which anvil is installed."
        )
    return directory


@click.command(help=__doc__)
@make_multi_choice_option("--only", [*WORKLOADS, "idle"])
@make_multi_choice_option("--gateways", GATEWAY_LAUNCHERS)
@click.option(
    "--baseline",
    "baseline_directory",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    callback=validate_baseline,
    help="Also measure the anvil installed in this virtual environment, and report the ratio.",
)
@click.option("--rounds", default=5, show_default=True, type=click.IntRange(1))
@click.option("--json", "json_path", type=OUTPUT_PATH, help="Write every round's metrics here.")
@click.option("--svg", "svg_path", type=OUTPUT_PATH, help="Write a chart of the CPU cost here.")
def main(
    only: list[str],
    gateways: list[str],
    baseline_directory: Path | None,
    rounds: int,
    json_path: Path | None,
    svg_path: Path | None,
) -> None:
    if sys.platform != "linux" or len(cores := sorted(os.sched_getaffinity(0))) < 2:
        raise click.ClickException("This benchmark requires Linux and two cores.")
    launchers = {name: GATEWAY_LAUNCHERS[name] for name in gateways}
    if "nginx" in launchers and not find_nginx():
        click.echo("nginx is not installed, so it is skipped.", err=True)
        del launchers["nginx"]
    if baseline_directory:
        # The baseline runs next to anvil in each round, so that both see the same machine load.
        start_baseline = partial(start_anvil_gateway, virtual_environment=baseline_directory)
        launchers = {"anvil": start_anvil_gateway, BASELINE: start_baseline} | launchers
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    try:
        with process_stats.pin_to_core(cores[0]):
            comparison = asyncio.run(run_comparison(launchers, only, rounds, cores[-1]))
    except ProcessStartError as error:
        raise click.ClickException(str(error)) from error
    rows = list(report.build_rows(comparison.rounds))
    Console(width=170).print(report.build_table(rows, list(launchers)))
    if json_path:
        serialized = list(map(asdict, rows))
        write_json(
            json_path, rows=serialized, rounds=comparison.rounds, failures=comparison.failures
        )
    if svg_path:
        svg_path.write_text(render_chart(rows, list(launchers)))
    if comparison.failures:
        raise click.ClickException("\n".join(comparison.failures))


if __name__ == "__main__":
    main()
