"""Read endpoints for the decision records of finished requests, and their statistics."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any

from msgspec import to_builtins

from anvil.api.queries import parse_limit, parse_query
from anvil.api.site import ApiSite, make_json_response
from anvil.auth.caller import CallerRole
from anvil.config.sections.router import normalize_name
from anvil.errors.api import ApiError
from anvil.gateway.pipeline import Gateway
from anvil.telemetry.metrics import compute_tokens_per_second
from anvil.telemetry.percentiles import compute_percentile
from anvil.telemetry.recorder import MAX_RECENT_RECORDS, DecisionRecorder
from anvil.telemetry.records import DecisionRecord
from anvil.wire.request import HttpRequest, HttpResponse

MAX_DECISIONS = 500
type Json = dict[str, Any]


def register_routes(site: ApiSite, gateway: Gateway, recorder: DecisionRecorder) -> None:
    def filter_records(model: str | None) -> Sequence[DecisionRecord]:
        if model is None:
            return recorder.recent_records
        name = normalize_name(model)
        records = [record for record in recorder.recent_records if record.route == name]
        if not records and name not in gateway.routing.aliases:
            message = f"{model[:100]!r} is not an alias, nor the route of any recent request."
            raise ApiError(404, "model_not_found", message)
        return records

    @site.register_route("/v1/decisions", role=CallerRole.OWNER)
    def handle_decisions(request: HttpRequest) -> HttpResponse:
        query = parse_query(request, "model", "limit")
        limit = parse_limit(query, 20, MAX_DECISIONS)
        records = _get_last_records(filter_records(query.get("model")), limit)
        return make_json_response({"records": list(map(_serialize_record, records))})

    @site.register_route("/v1/stats", role=CallerRole.OWNER)
    def handle_stats(request: HttpRequest) -> HttpResponse:
        query = parse_query(request, "model", "limit")
        limit = parse_limit(query, 100, MAX_RECENT_RECORDS)
        candidates = filter_records(query.get("model"))
        records = _get_last_records(candidates, limit)
        records_by_route = defaultdict(list)
        for record in records:
            records_by_route[record.route].append(record)
        return make_json_response(
            {
                "object": "router_stats",
                "available": len(recorder.recent_records),
                "matching": len(candidates),
                "count": len(records),
                "limit": limit,
                "model": query.get("model"),
                **compute_totals(records),
                "routes": {
                    route: compute_totals(route_records)
                    for route, route_records in records_by_route.items()
                    if route
                },
            }
        )

    @site.register_route("/v1/requests/<request_id>", role=CallerRole.OWNER)
    async def handle_get_request(request: HttpRequest, request_id: str) -> HttpResponse:
        if (record := await recorder.find_record(request_id)) is None:
            message = "No request with that id has finished here, or its record was discarded."
            raise ApiError(404, "request_not_found", message)
        return make_json_response({"object": "router_request", "record": _serialize_record(record)})


def _get_last_records(records: Sequence[DecisionRecord], limit: int) -> list[DecisionRecord]:
    return list(islice(reversed(records), limit))[::-1]


def _serialize_record(record: DecisionRecord) -> Json:
    attempts = [
        {
            **to_builtins(attempt),
            "tokens_per_second": compute_tokens_per_second(attempt, record.stream),
        }
        for attempt in record.attempts
    ]
    return {**to_builtins(record), "attempts": attempts}


def compute_totals(records: list[DecisionRecord]) -> Json:
    """Return the request, token and byte counts, latency statistics and cost of `records`."""
    attempts = [attempt for record in records for attempt in record.attempts]
    streamed_attempts = [
        record.attempts[-1] for record in records if record.stream and record.attempts
    ]
    served_count = sum(record.outcome == "served" for record in records)
    prompt_tokens = sum(attempt.prompt_tokens or 0 for attempt in attempts)
    completion_tokens = sum(attempt.completion_tokens or 0 for attempt in attempts)
    request_bytes = sum(record.request_bytes for record in records)
    response_bytes = sum(record.response_bytes for record in records)
    return {
        "requests": {
            "total": len(records),
            "succeeded": served_count,
            "failed": len(records) - served_count,
        },
        "tokens": {
            "prompt": prompt_tokens,
            "cached": sum(attempt.cache_read_input_tokens or 0 for attempt in attempts),
            "completion": completion_tokens,
            "total": prompt_tokens + completion_tokens,
        },
        "bytes": {
            "request": request_bytes,
            "response": response_bytes,
            "total": request_bytes + response_bytes,
        },
        "latency_ms": _summarize_samples([record.latency_ms for record in records]),
        "first_token_ms": _summarize_samples(
            [attempt.time_to_first_content_ms for attempt in streamed_attempts]
        ),
        "cost_usd": sum(attempt.cost_usd for attempt in attempts),
    }


def _summarize_samples(samples: Sequence[float | None]) -> Json:
    values = sorted(sample for sample in samples if sample is not None)
    statistics = {
        "average": sum(values) / len(values) if values else None,
        "p50": compute_percentile(values, 0.5),
        "p95": compute_percentile(values, 0.95),
    }
    rounded = {name: value and round(value, 3) for name, value in statistics.items()}
    return {"samples": len(values), **rounded}
