"""Records of how each request was routed. They never hold a prompt, reply, URL or secret."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct


class AttemptRecord(Struct):
    """One attempt to serve a request from one alias."""

    alias: str
    tier_id: str | None = None
    member_id: str | None = None
    fingerprint: str | None = None
    outcome: str = "served"  # Or an error code.
    error_source: str | None = msgspec.field(name="blame", default=None)
    verdict: str | None = None  # The quality router sets this and `failed_check`.
    failed_check: str | None = None
    admission_wait_ms: float = 0
    time_to_first_content_ms: float | None = None
    upstream_duration_ms: float | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    completion_tokens: int | None = None
    output_limit_requested: int | None = None
    output_limit_applied: int | None = None
    dropped: Sequence[str] = ()
    cost_usd: float = 0


class DecisionRecord(Struct):
    gateway_request_id: str
    started_at: float
    dialect: str
    client_id: str
    request_id: str | None = None  # This id and the next three are optional caller input.
    session_id: str | None = None
    task_id: str | None = None
    workbench_run_id: str | None = None
    route: str | None = None  # A configured alias or preset, never a caller's free text.
    work_class: str | None = None
    stream: bool = False
    status: int = 200
    outcome: str = "served"  # Or an error code.
    attempts: list[AttemptRecord] = []
    request_bytes: int = 0
    response_bytes: int = 0
    latency_ms: float = 0
