"""`MemberSemaphore`, which counts the active requests on one member."""

from collections.abc import Callable

from twisted.internet.defer import DeferredSemaphore

UNLIMITED = 2**31


class MemberSemaphore(DeferredSemaphore):
    """A semaphore that is acquired only when it has a token. Requests wait in `AdmissionQueue`.

    It outlives a reload. If `limit` falls below the number of holders, the excess holders return no
    token, so the documented attributes `tokens` and `limit` stay within Twisted's invariants.
    """

    parallelism = UNLIMITED  # Requests that the engine runs concurrently; it queues the rest.
    underutilized_since = 0.0  # When `active_count` last fell below `parallelism`.
    _is_contended = False
    _excess_count = 0

    def __init__(self, limit: int = UNLIMITED) -> None:
        super().__init__(limit)

    @property
    def active_count(self) -> int:
        return self.limit - self.tokens + self._excess_count

    @property
    def has_free_slot(self) -> bool:
        return self.tokens > 0 and not self._is_contended

    def release_slot(self, get_time: Callable[[], float]) -> None:
        if self.limit - self.tokens + self._excess_count == self.parallelism:
            self.underutilized_since = get_time()
        if self._excess_count:
            self._excess_count -= 1
        else:
            self.release()

    def set_contended(self, is_contended: bool) -> None:
        """Record whether another gateway was just found to hold the remaining slots."""
        self._is_contended = is_contended

    def set_limit(self, limit: int, engine_slot_count: int | None = None) -> None:
        remaining = limit - self.active_count
        self.limit, self.tokens, self._excess_count = limit, max(remaining, 0), max(-remaining, 0)
        self.parallelism = limit if limit != UNLIMITED else engine_slot_count or UNLIMITED
