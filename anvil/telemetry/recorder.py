"""The recorder, which passes each finished request's record to metrics, logs and observers."""

from collections import deque
from collections.abc import Callable

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall
from twisted.logger import Logger

from anvil.clocks import Reactor
from anvil.config.sections.server import ServerConfig
from anvil.telemetry.decision_log import DecisionLog
from anvil.telemetry.metrics import RequestMetrics
from anvil.telemetry.records import DecisionRecord
from anvil.telemetry.request_log import log_requests

MAX_RECENT_RECORDS = 10_000
BATCH_SIZE = 512
FLUSH_INTERVAL_S = 0.25

_log = Logger()


class DecisionRecorder:
    """Counts and logs records in batches. Call `flush_batch` before reading `metrics`."""

    def __init__(self, reactor: Reactor, server: ServerConfig) -> None:
        self.observers: list[Callable[[DecisionRecord], object]] = []
        # Oldest first.
        self.recent_records: deque[DecisionRecord] = deque(maxlen=MAX_RECENT_RECORDS)
        self.metrics = RequestMetrics()
        self.decision_log = DecisionLog(reactor, server.decision_log_path)
        self._reactor = reactor
        self._batch: list[DecisionRecord] = []
        self._timer: IDelayedCall | None = None
        self._is_closed = False

    def add_record(self, record: DecisionRecord) -> None:
        """Batch `record` and notify the observers. It must not be modified afterwards."""
        self.recent_records.append(record)
        self._batch.append(record)
        for observer in self.observers:
            try:
                observer(record)
            except Exception:  # noqa: BLE001 - an observer must not fail the request
                _log.failure("A decision record observer failed")
        if self._is_closed or len(self._batch) >= BATCH_SIZE:
            self.flush_batch()
        elif self._timer is None:
            self._timer = self._reactor.callLater(FLUSH_INTERVAL_S, self.flush_batch)

    def flush_batch(self) -> None:
        if self._timer is not None and self._timer.active():
            self._timer.cancel()
        batch, self._batch, self._timer = self._batch, [], None
        if batch:
            for record in batch:
                self.metrics.count_request(record)
            log_requests(batch)
            self.decision_log.append_records(batch)

    async def find_record(self, request_id: str) -> DecisionRecord | None:
        """Look up a record by gateway request id or, in `recent_records` only, by caller's id."""
        for record in reversed(self.recent_records):
            if record.gateway_request_id == request_id:
                return record
        matches = (
            record for record in reversed(self.recent_records) if record.request_id == request_id
        )
        return next(matches, None) or await self.decision_log.find_record(request_id)

    def apply_config(self, server: ServerConfig) -> None:
        self.flush_batch()
        self.decision_log.set_path(server.decision_log_path)

    def close_log(self) -> Deferred[None]:
        """Flush the batch and wait for its write. Later records are flushed immediately."""
        self._is_closed = True
        self.flush_batch()
        return self.decision_log.wait_for_writes()
