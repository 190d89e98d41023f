"""Request metrics. Every label value is a configured name or a constant defined by anvil."""

from collections.abc import Iterator

lazy from prometheus_client import Metric

from anvil.telemetry.instruments import MetricCounter, MetricHistogram
from anvil.telemetry.records import AttemptRecord, DecisionRecord

DURATION_BUCKETS_S = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
TOKEN_RATE_BUCKETS = (1, 2.5, 5, 10, 20, 35, 50, 75, 100, 200, 500)


class RequestMetrics:
    def __init__(self) -> None:
        self.requests = MetricCounter(
            "requests", "Requests, by outcome.", "route", "dialect", "outcome"
        )
        self.attempts = MetricCounter(
            "attempts", "Attempts to serve a request from a tier.", "tier", "member", "outcome"
        )
        self.verifications = MetricCounter(
            "verifications", "Replies verified for a preset.", "work_class", "alias", "result"
        )
        self.prompt_tokens = MetricCounter(
            "prompt_tokens", "Prompt tokens, cached ones included.", "tier"
        )
        self.cached_tokens = MetricCounter(
            "cached_tokens", "Prompt tokens that the engine had cached.", "tier"
        )
        self.completion_tokens = MetricCounter("completion_tokens", "Tokens generated.", "tier")
        self.cost_usd = MetricCounter("cost_usd", "Dollars spent on cloud tiers.", "tier")
        self.request_duration = MetricHistogram(
            "request_duration_seconds",
            "Time from a request's arrival to its end.",
            DURATION_BUCKETS_S,
            "route",
        )
        self.queue_wait = MetricHistogram(
            "queue_wait_seconds", "Time spent waiting for a slot.", DURATION_BUCKETS_S, "tier"
        )
        self.first_token_latency = MetricHistogram(
            "first_token_seconds", "Time to a stream's first output.", DURATION_BUCKETS_S, "tier"
        )
        self.output_rate = MetricHistogram(
            "output_tokens_per_second",
            "Generation speed of each reply.",
            TOKEN_RATE_BUCKETS,
            "tier",
        )

    def count_request(self, record: DecisionRecord) -> None:
        route = record.route or ""
        self.requests.add_amount((route, record.dialect, record.outcome))
        self.request_duration.observe_value((route,), record.latency_ms / 1000)
        for attempt in record.attempts:
            if attempt.tier_id is not None:
                self._count_attempt(attempt, attempt.tier_id, record.stream)
            if attempt.failed_check or (attempt.verdict and attempt.outcome == "served"):
                result = attempt.failed_check or "accepted"
                self.verifications.add_amount((record.work_class or "", attempt.alias, result))

    def collect_families(self) -> Iterator[Metric]:
        return (instrument.build_family() for instrument in vars(self).values())

    def _count_attempt(self, attempt: AttemptRecord, tier_id: str, is_streaming: bool) -> None:
        labels = (tier_id,)
        self.attempts.add_amount((tier_id, attempt.member_id or "", attempt.outcome))
        self.queue_wait.observe_value(labels, attempt.admission_wait_ms / 1000)
        if is_streaming and attempt.time_to_first_content_ms is not None:
            self.first_token_latency.observe_value(labels, attempt.time_to_first_content_ms / 1000)
        if attempt.prompt_tokens:
            self.prompt_tokens.add_amount(labels, attempt.prompt_tokens)
        if attempt.cache_read_input_tokens:
            self.cached_tokens.add_amount(labels, attempt.cache_read_input_tokens)
        if attempt.completion_tokens:
            self.completion_tokens.add_amount(labels, attempt.completion_tokens)
        if (output_rate := compute_tokens_per_second(attempt, is_streaming)) is not None:
            self.output_rate.observe_value(labels, output_rate)
        if attempt.cost_usd:
            self.cost_usd.add_amount(labels, attempt.cost_usd)


def compute_tokens_per_second(attempt: AttemptRecord, is_streaming: bool) -> float | None:
    """Return the output rate, or None without a duration or with fewer than two tokens.

    It is measured from the first token of a streamed reply, and otherwise over the upstream call.
    """
    token_count, duration_ms = attempt.completion_tokens, attempt.upstream_duration_ms
    if not token_count or not duration_ms or token_count < 2:
        return None
    generation_ms = duration_ms - (attempt.time_to_first_content_ms or 0)
    if is_streaming and 1 <= generation_ms < duration_ms:
        return (token_count - 1) * 1000 / generation_ms
    return token_count * 1000 / duration_ms
