"""Gauges of the process's resources. Each returns to its initial value when idle."""

from collections.abc import Iterator

lazy from prometheus_client import Metric
lazy from prometheus_client.core import GaugeMetricFamily

from anvil.wire.server import HttpServerFactory


def collect_resource_gauges(server: HttpServerFactory) -> Iterator[Metric]:
    timer_count = len(server.watchdog) + len(server.watchdog.clock.getDelayedCalls())
    for name, help_text, value in (
        ("connections", "Open client connections.", len(server.connections)),
        ("held_body_bytes", "Bytes of request bodies in memory.", server.buffered_bytes),
        ("timers", "Pending deadlines and timers.", timer_count),
    ):
        yield GaugeMetricFamily(f"anvil_{name}", help_text, value)
