"""Checks for resources that the gateway leaked, and for misrouted or replayed requests."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from anvil.testing.processes import ServerProcess
from benchmarks.gateways import TOKEN
from benchmarks.soak.scenarios import SoakScenario

GAUGES = {
    "slots": "anvil_tier_active_requests",
    "replica slots": "anvil_member_active_requests",
    "queued requests": "anvil_tier_queued_requests",
    "connections": "anvil_connections",
    "buffered body bytes": "anvil_held_body_bytes",
    "timers": "anvil_timers",
}


def collect_resource_gauges(gateway: ServerProcess) -> dict[str, float]:
    socket_count = 0
    for descriptor in Path(f"/proc/{gateway.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            socket_count += os.fspath(descriptor.readlink()).startswith("socket:")
    sums = _fetch_metric_sums(gateway)
    reserved_usd = sums["anvil_tier_spent_usd"] - sums.get("anvil_cost_usd_total", 0)
    gauges = {name: sums[gauge] for name, gauge in GAUGES.items()}
    return gauges | {"sockets": socket_count, "reserved USD": round(abs(reserved_usd), 4)}


def _fetch_metric_sums(gateway: ServerProcess) -> dict[str, float]:
    with closing(HTTPConnection("127.0.0.1", gateway.port, timeout=30)) as connection:
        connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {TOKEN}"})
        metrics_text = connection.getresponse().read().decode()
    sums: dict[str, float] = {}
    for family in text_string_to_metric_families(metrics_text):
        for sample in family.samples:
            sums[sample.name] = sums.get(sample.name, 0) + sample.value
    return sums


def find_delivery_violations(
    arrivals_path: Path, scenarios: Sequence[SoakScenario], answered_ids: set[int]
) -> Iterator[tuple[str, object]]:
    """Yield a description and an example for each request that reached the wrong engines.

    A request for an alias may reach one of its engines, once. A request for a preset may reach
    each rung at most once.
    """
    engines_by_request: defaultdict[int, list[str]] = defaultdict(list)
    for line in arrivals_path.read_text().splitlines():
        request_id, engine = line.split()
        engines_by_request[int(request_id)].append(engine)
    for scenario in scenarios:
        engines = engines_by_request.get(scenario.directive.request_id, [])
        attempt_count = (
            max(Counter(engines).values(), default=0) if "/" in scenario.name else len(engines)
        )
        if attempt_count > 1:
            yield "replayed", (scenario, engines)
        if not set(engines) <= set(scenario.engines):
            yield "sent to another tier", (scenario, engines)
        if engines and scenario.disconnect_phase in ("in the head", "in the body"):
            yield "relayed before it was complete", scenario
        if not engines and scenario.directive.request_id in answered_ids:
            yield "answered by no engine", scenario
