"""`/v1/stats/timeline`: the totals of `/v1/stats`, by the interval in which each request ended."""

from collections import deque
from typing import Any

from anvil.api.monitoring.decisions import compute_totals
from anvil.api.queries import parse_query
from anvil.api.site import ApiSite, make_json_response
from anvil.auth.caller import CallerRole
from anvil.clocks import WallClock
from anvil.errors.api import make_bad_request_error
from anvil.telemetry.recorder import DecisionRecorder
from anvil.telemetry.records import DecisionRecord
from anvil.wire.request import HttpRequest, HttpResponse

INTERVAL_COUNT = 60
STEP_S_BY_WINDOW = frozendict({"5m": 5, "1h": 60, "24h": 1440})


def register_routes(site: ApiSite, recorder: DecisionRecorder, wall_clock: WallClock) -> None:
    @site.register_route("/v1/stats/timeline", role=CallerRole.OWNER)
    def handle_timeline(request: HttpRequest) -> HttpResponse:
        window = parse_query(request, "window").get("window", "5m")
        if window not in STEP_S_BY_WINDOW:
            raise make_bad_request_error(f"window must be one of {', '.join(STEP_S_BY_WINDOW)}.")
        return make_json_response(
            build_timeline(recorder.recent_records, wall_clock(), STEP_S_BY_WINDOW[window])
        )


def build_timeline(
    recent_records: deque[DecisionRecord], now: float, step_s: int
) -> dict[str, Any]:
    """Return the totals of `INTERVAL_COUNT` intervals of `step_s` seconds, up to `now`.

    The last interval is incomplete. `since` is set if earlier records have been evicted.
    """
    start = (now // step_s - INTERVAL_COUNT + 1) * step_s
    intervals: list[list[DecisionRecord]] = [[] for _ in range(INTERVAL_COUNT)]
    for record in reversed(recent_records):
        if (ended_at := _get_end_time(record)) < start:
            break
        intervals[min(int((ended_at - start) // step_s), INTERVAL_COUNT - 1)].append(record)
    is_truncated = (
        len(recent_records) == recent_records.maxlen and _get_end_time(recent_records[0]) > start
    )
    return {
        "object": "router_timeline",
        "start": start,
        "end": now,
        "step_s": step_s,
        "since": _get_end_time(recent_records[0]) if is_truncated else None,
        "totals": compute_totals([record for interval in intervals for record in interval]),
        "intervals": list(map(compute_totals, intervals)),
    }


def _get_end_time(record: DecisionRecord) -> float:
    return record.started_at + record.latency_ms / 1000
