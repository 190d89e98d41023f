"""`/metrics`, in Prometheus's text format."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from twisted.internet.task import deferLater
lazy from prometheus_client import PROCESS_COLLECTOR, Metric, generate_latest
lazy from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from anvil import __version__
from anvil.api.site import NO_STORE_HEADER, ApiSite
from anvil.auth.caller import CallerRole
from anvil.clocks import Reactor
from anvil.gateway import snapshot
from anvil.gateway.pipeline import Gateway
from anvil.gateway.snapshot import TierSnapshot
from anvil.limits.store import LimitStore
from anvil.telemetry.recorder import DecisionRecorder
from anvil.wire.request import HttpRequest, HttpResponse

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
type GaugeSeries = Iterable[tuple[tuple[str, ...], float | None]]

# The name, help text and value of each gauge with a `tier` label. A value of None is omitted.
_TIER_GAUGES: tuple[tuple[str, str, Callable[[TierSnapshot], float | None]], ...] = (
    ("up", "Whether the tier accepts requests.", lambda tier: tier.state in ("up", "degraded")),
    ("drained", "Whether the tier is drained.", lambda tier: tier.state == "drained"),
    ("active_requests", "Requests that hold a slot.", lambda tier: tier.active_requests),
    ("queued_requests", "Requests that wait for a slot.", lambda tier: tier.queued_requests),
    ("max_concurrency", "The tier's slot count, if limited.", lambda tier: tier.max_concurrency),
    ("context_tokens", "The tier's context limit.", lambda tier: tier.context_limit),
    (
        "spent_usd",
        "US dollars spent or reserved today.",
        lambda tier: tier.budget.spent_usd if tier.budget else None,
    ),
    (
        "budget_usd",
        "The tier's daily budget in US dollars.",
        lambda tier: tier.budget.max_usd_per_day if tier.budget else None,
    ),
)


class _SingleFamilyCollector:
    def __init__(self, family: Metric) -> None:
        self.family = family

    def collect(self) -> list[Metric]:
        return [self.family]


def register_routes(
    site: ApiSite,
    gateway: Gateway,
    recorder: DecisionRecorder,
    reactor: Reactor,
    collect_metrics: Callable[[], Iterable[Metric]],
) -> None:
    @site.register_route("/metrics", role=CallerRole.OWNER)
    async def handle_scrape(request: HttpRequest) -> HttpResponse:
        tiers = (await snapshot.create_snapshot(gateway)).tiers
        recorder.flush_batch()
        chunks = []
        families = _collect_families(tiers, gateway.limit_store, recorder)
        for family in chain(families, collect_metrics(), PROCESS_COLLECTOR.collect()):
            chunks.append(generate_latest(_SingleFamilyCollector(family)))
            if len(family.samples) > 100:
                await deferLater(reactor, 0)  # Yield, so that many tiers do not block streams.
        return HttpResponse(200, b"".join(chunks), CONTENT_TYPE, NO_STORE_HEADER)


def _collect_families(
    tiers: list[TierSnapshot], limit_store: LimitStore, recorder: DecisionRecorder
) -> Iterator[Metric]:
    yield from recorder.metrics.collect_families()
    yield from _collect_tier_gauges(tiers)
    yield from _collect_member_gauges(tiers)
    routes = [((alias, tier.id), 1) for tier in tiers for alias in tier.aliases]
    yield _build_gauge("route_info", "The tier that serves each route.", ("route", "tier"), routes)
    yield _build_gauge("build_info", "anvil's version.", ("version",), [((__version__,), 1)])
    if limit_store.is_shared:
        yield _build_gauge(
            "cluster_up", "Whether Valkey is reachable.", (), [((), limit_store.is_reachable)]
        )
    lost_count = recorder.decision_log.lost_count
    yield CounterMetricFamily(
        "anvil_decision_log_lost", "Records never written to disk.", lost_count
    )


def _collect_tier_gauges(tiers: list[TierSnapshot]) -> Iterator[Metric]:
    for name, help_text, get_value in _TIER_GAUGES:
        series = [((tier.id,), get_value(tier)) for tier in tiers]
        yield _build_gauge(f"tier_{name}", help_text, ("tier",), series)


def _collect_member_gauges(tiers: list[TierSnapshot]) -> Iterator[Metric]:
    labels = ("tier", "member")
    members = {
        (tier.id, member.id): member for tier in tiers if tier.replicated for member in tier.members
    }
    up_series = [(label_values, member.state == "up") for label_values, member in members.items()]
    active_series = [
        (label_values, member.active_requests) for label_values, member in members.items()
    ]
    yield _build_gauge(
        "member_up", "Whether a replica is ready and not drained.", labels, up_series
    )
    yield _build_gauge(
        "member_active_requests", "A replica's active requests.", labels, active_series
    )


def _build_gauge(name: str, help_text: str, labels: tuple[str, ...], series: GaugeSeries) -> Metric:
    family = GaugeMetricFamily(f"anvil_{name}", help_text, labels=labels)
    for label_values, value in series:
        if value is not None:
            family.add_metric(label_values, value)
    return family
