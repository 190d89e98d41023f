"""Add each request's record to its client's usage, and save the totals periodically."""

from twisted.internet.task import LoopingCall

from anvil.clocks import MonotonicClock
from anvil.limits.usage import UsageTracker
from anvil.telemetry.records import DecisionRecord

USAGE_SAVE_INTERVAL_S = 5


class UsageCollector:
    def __init__(self, usage_tracker: UsageTracker, clock: MonotonicClock) -> None:
        self._usage_tracker = usage_tracker
        self._save_loop = LoopingCall(self._save_usage)
        self._save_loop.clock = clock

    def start_saving(self) -> None:
        self._save_loop.start(USAGE_SAVE_INTERVAL_S, now=False)

    def stop_saving(self) -> None:
        """Move pending usage into its table, which the limit store saves when it closes."""
        if self._save_loop.running:
            self._save_loop.stop()
        self._usage_tracker.flush_pending()

    def add_record(self, record: DecisionRecord) -> None:
        usage = self._usage_tracker.pending_usage[record.client_id]
        usage.requests += 1
        usage.last_used_at = record.started_at
        for attempt in record.attempts:
            usage.prompt_tokens += attempt.prompt_tokens or 0
            usage.cached_tokens += attempt.cache_read_input_tokens or 0
            usage.completion_tokens += attempt.completion_tokens or 0
            usage.cost_usd += attempt.cost_usd

    def _save_usage(self) -> None:
        if self._usage_tracker.pending_usage:
            self._usage_tracker.flush_pending()
            self._usage_tracker.table.schedule_save()
