"""The service log's line for each request: a short JSON summary of its record."""

from collections.abc import Sequence

import msgspec
from twisted.logger import Logger

from anvil.telemetry.records import AttemptRecord, DecisionRecord

_NO_ATTEMPT = AttemptRecord("")
_encoder = msgspec.json.Encoder()
_log = Logger("anvil.requests")


class _RequestSummary(msgspec.Struct, gc=False):
    id: str
    at: float
    client: str
    dialect: str
    route: str | None
    tier: str | None
    member: str | None
    status: int
    outcome: str
    attempts: int
    prompt_tokens: int | None
    completion_tokens: int | None
    ms: int


def log_requests(records: Sequence[DecisionRecord]) -> None:
    """Log all `records` in one event, because a Twisted log event costs far more than a line."""
    lines = _encoder.encode_lines([_summarize_record(record) for record in records])
    _log.info("{lines}", lines=lines[:-1].decode())


def format_log_line(line: str) -> str:
    """Format a request's JSON log line for a terminal. Return any other `line` unchanged."""
    try:
        summary = msgspec.json.decode(line, type=_RequestSummary)
    except msgspec.DecodeError, RecursionError:
        return line
    route_text = " -> ".join(filter(None, (summary.client, summary.route, summary.tier)))
    result_text = f"{summary.status} {summary.outcome} in {summary.ms / 1000:.1f} s"
    if None not in (summary.prompt_tokens, summary.completion_tokens):
        result_text += f", {summary.prompt_tokens} tokens in and {summary.completion_tokens} out"
    return f"{route_text}: {result_text} ({summary.id})"


def _summarize_record(record: DecisionRecord) -> _RequestSummary:
    last_attempt = record.attempts[-1] if record.attempts else _NO_ATTEMPT
    return _RequestSummary(
        record.gateway_request_id,
        record.started_at,
        record.client_id,
        record.dialect,
        record.route,
        last_attempt.tier_id,
        last_attempt.member_id,
        record.status,
        record.outcome,
        len(record.attempts),
        last_attempt.prompt_tokens,
        last_attempt.completion_tokens,
        int(record.latency_ms),
    )
