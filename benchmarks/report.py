"""The relay benchmark's results: medians for each gateway, ratios, and the printed table."""

import statistics
from collections.abc import Iterator

from attrs import frozen
from rich import box
from rich.table import Table

from benchmarks.gateways import BASELINE, RUST_ROUTERS

DIRECT = "no gateway"

# The metrics of each round, keyed by workload and then by gateway.
type Rounds = dict[str, dict[str, list[dict[str, float]]]]

# Workload, metric, title, and the target: anvil's maximum cost relative to the best Rust router.
_ROWS = [
    ("small", "cpu_us", "Small request, CPU µs", 1.0),
    ("agent", "cpu_us", "250 KB agent turn, CPU µs", 0.5),
    ("agent-messages", "cpu_us", "Agent turn from Messages, CPU µs", 1.0),
    ("agent-responses", "cpu_us", "Agent turn from Responses, CPU µs", 1.0),
    ("bursts", "cpu_us", "Token in bursts, CPU µs", 0.5),
    ("bursts-messages", "cpu_us", "Token in bursts to Messages, CPU µs", 0.5),
    ("bursts-responses", "cpu_us", "Token in bursts to Responses, CPU µs", 0.5),
    ("paced", "cpu_us", "Paced token, CPU µs", 1.5),
    ("latency", "latency_us", "One connection, median latency µs", None),
    ("crowd", "p99_delay_ms", "2,000 streams, p99 delay ms", None),
    ("crowd", "memory_mb", "2,000 streams, memory MB", None),
    ("crowd", "share_of_pace", "2,000 streams, share of 10 tokens/s sent", None),
    ("idle", "memory_mb", "Idle, memory MB", None),
]
_CAPTION = (
    "Medians. * This gateway does not translate, so the value is for the passthrough workload."
)


@frozen
class ComparisonRow:
    """One metric of one workload, for every gateway. The field names are `--json` keys."""

    workload: str
    figure: str
    title: str
    target: float | None
    medians: dict[str, float]
    passed_through: tuple[str, ...]  # Gateways whose median is for the passthrough workload.

    @property
    def anvil_to_baseline(self) -> float | None:
        return self._compute_ratio(self.medians.get("anvil"), self.medians.get(BASELINE))

    @property
    def anvil_to_rust(self) -> float | None:
        best = min(filter(None, map(self.medians.get, RUST_ROUTERS)), default=None)
        return self._compute_ratio(self.medians.get("anvil"), best)

    @property
    def litellm_to_anvil(self) -> float | None:
        return self._compute_ratio(self.medians.get("litellm"), self.medians.get("anvil"))

    def _compute_ratio(self, numerator: float | None, denominator: float | None) -> float | None:
        if numerator and denominator and self.figure != "share_of_pace":
            return numerator / denominator
        return None

    def format_median(self, gateway: str) -> str:
        return format_number(self.medians.get(gateway)) + "*" * (gateway in self.passed_through)


def get_passthrough_workload(workload: str) -> str:
    return workload.partition("-")[0]


def can_translate(gateway: str) -> bool:
    return gateway in ("anvil", BASELINE, "litellm")


def build_rows(rounds: Rounds) -> Iterator[ComparisonRow]:
    for workload, metric, title, target in _ROWS:
        if workload in rounds:
            measured = rounds[workload]
            passthrough = rounds.get(get_passthrough_workload(workload), {})
            substituted = {
                name: passthrough[name]
                for name in passthrough
                if name not in measured and not can_translate(name)
            }
            medians = {
                name: median
                for name, results in (measured | substituted).items()
                if results and (median := statistics.median(result[metric] for result in results))
            }
            yield ComparisonRow(workload, metric, title, target, medians, tuple(substituted))


def format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def build_table(rows: list[ComparisonRow], gateways: list[str]) -> Table:
    columns = [name for name in (*gateways, DIRECT) if any(name in row.medians for row in rows)]
    has_baseline = BASELINE in gateways
    ratio_headings = ["anvil/Rust", "target", "LiteLLM/anvil"]
    if has_baseline:
        ratio_headings.insert(0, "anvil/baseline")
    table = Table("", box=box.MARKDOWN, caption=_CAPTION)
    for heading in (*columns, *ratio_headings):
        table.add_column(heading, justify="right")
    for row in rows:
        has_missed_target = row.target and row.anvil_to_rust and row.anvil_to_rust > row.target
        target = f"{row.target}{' missed' if has_missed_target else ''}" if row.target else ""
        ratios = [format_number(row.anvil_to_rust), target, format_number(row.litellm_to_anvil)]
        if has_baseline:
            ratios.insert(0, format_number(row.anvil_to_baseline))
        table.add_row(row.title, *map(row.format_median, columns), *ratios)
    return table
