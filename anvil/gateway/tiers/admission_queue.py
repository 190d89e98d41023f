"""Step 6: `AdmissionQueue`, which enforces a tier's concurrency limit and assigns member slots."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

from attrs import define
from twisted.internet.defer import Deferred

from anvil.errors.api import ApiError, make_unavailable_error
from anvil.gateway.tiers.member_semaphore import UNLIMITED, MemberSemaphore
from anvil.gateway.tiers.selection import (
    STRATEGIES,
    RoundRobinStrategy,
    SelectableMember,
    SelectionHints,
)
from anvil.wire.watchdog import Watchdog

QUEUE_FULL_CODE = "queue_full"
QUEUE_TIMEOUT_CODE = "admission_timeout"

# Returns the members that can take a request now. Raises `ApiError` if there are none.
type ReadyMembersGetter[M: SelectableMember] = Callable[[], Sequence[M]]


@define(eq=False)
class QueuedRequest[M: SelectableMember]:
    client_name: str
    get_ready_members: ReadyMembersGetter[M]
    hints: SelectionHints
    queue_timeout_s: float
    result: Deferred[M]


class AdmissionQueue[M: SelectableMember]:
    """A fair queue: round-robin among clients, and FIFO within each client.

    It outlives a reload, so its counts carry over. A request that is assigned a member must call
    `release_slot` exactly once.
    """

    def __init__(self, watchdog: Watchdog, name: str) -> None:
        self.name = name
        self.active_count = 0
        self.queued_count = 0
        self.max_concurrency = UNLIMITED
        self.max_queue = 0
        self.strategy = RoundRobinStrategy()
        self.semaphores: dict[str, MemberSemaphore] = {}  # By member id.
        self.deadline = 0.0
        self._watchdog = watchdog
        self._now = watchdog.clock.seconds
        # By client name, in round-robin order.
        self._client_queues: dict[str, deque[QueuedRequest[M]]] = {}
        self._is_dispatching = False

    def apply_settings(self, max_concurrency: int, max_queue: int, strategy: str) -> None:
        self.max_concurrency, self.max_queue = max_concurrency, max_queue
        if type(self.strategy) is not STRATEGIES[strategy]:
            self.strategy = STRATEGIES[strategy]()

    def add_members(self, members: Sequence[M]) -> None:
        self.semaphores.update((member.id, member.semaphore) for member in members)

    def has_free_slot(self, ready_members: Sequence[M]) -> bool:
        return self.active_count < self.max_concurrency and any(
            member.semaphore.has_free_slot for member in ready_members
        )

    def try_acquire_slot(self, ready_members: Sequence[M], hints: SelectionHints) -> M | None:
        """Acquire a slot and return its member, or None. Queued requests are served first."""
        if self.queued_count:
            self._dispatch_waiters()
        return None if self._is_dispatching else self._assign_member(ready_members, hints)

    def wait_for_slot(
        self,
        client_name: str,
        get_ready_members: ReadyMembersGetter[M],
        hints: SelectionHints,
        queue_timeout_s: float,
        *,
        is_retry: bool = False,
    ) -> Deferred[M]:
        """Queue a request, and return a Deferred that fires with its member.

        Raise `ApiError` if the queue is full. `is_retry` is for a request that had already reached
        the front, and returns it there.
        """
        if (
            self.queued_count >= self.max_queue
            and not is_retry
            and not self._evict_from_longest_queue(client_name)
        ):
            raise self._make_queue_full_error()
        waiter = QueuedRequest(
            client_name,
            get_ready_members,
            hints,
            queue_timeout_s,
            Deferred(lambda _: self._remove_waiter(waiter)),
        )
        if is_retry:
            self._client_queues = {
                client_name: self._client_queues.pop(client_name, deque()),
                **self._client_queues,
            }
            self._client_queues[client_name].appendleft(waiter)
        else:
            self._client_queues.setdefault(client_name, deque()).append(waiter)
        self.queued_count += 1
        self._watchdog.watch_deadline(self, 0)
        self.deadline = 0  # Call `on_deadline` on every tick while any request is queued.
        return waiter.result

    def release_slot(self, member: M) -> None:
        member.semaphore.release_slot(self._now)
        self.active_count -= 1
        if self.queued_count:
            self._dispatch_waiters()

    def get_queue_positions(self, client_name: str) -> list[int]:
        """Return the 1-based queue positions of the client's requests."""
        return [
            position
            for position, waiter in enumerate(self._iter_waiters(), 1)
            if waiter.client_name == client_name
        ]

    def on_deadline(self) -> None:
        """Handle the changes that no release signals: outages, drains, new limits and timeouts."""
        for semaphore in self.semaphores.values():
            semaphore.set_contended(False)
        self._dispatch_waiters()
        now = self._now()
        for waiter in list(self._iter_waiters()):
            try:
                waiter.get_ready_members()
                if now - waiter.hints.arrived_at >= waiter.queue_timeout_s:
                    raise self._make_queue_timeout_error(waiter)
            except ApiError as error:
                self._reject_waiter(waiter, error)

    def _assign_member(self, ready_members: Sequence[M], hints: SelectionHints) -> M | None:
        free_members = [member for member in ready_members if member.semaphore.has_free_slot]
        if not free_members or self.active_count >= self.max_concurrency:
            return None
        member = self.strategy.choose_member(free_members, ready_members, hints, self._now())
        if member is not None:
            member.semaphore.acquire()
            self.active_count += 1
        return member

    def _dispatch_waiters(self) -> None:
        # Loop instead of recursing: a waiter that finishes synchronously re-enters this method.
        if self._is_dispatching:
            return
        self._is_dispatching = True
        try:
            while self.active_count < self.max_concurrency and self._dispatch_next_waiter():
                pass
        finally:
            self._is_dispatching = False

    def _dispatch_next_waiter(self) -> bool:
        if not any(semaphore.has_free_slot for semaphore in self.semaphores.values()):
            return False
        for waiter in self._iter_waiters():
            try:
                member = self._assign_member(waiter.get_ready_members(), waiter.hints)
            except ApiError as error:
                self._reject_waiter(waiter, error)
                return True
            if member is not None:
                self._remove_waiter(waiter)
                if client_queue := self._client_queues.pop(waiter.client_name, None):
                    self._client_queues[waiter.client_name] = client_queue  # Move it to the back.
                waiter.result.callback(member)
                return True
        return False

    def _iter_waiters(self) -> Iterator[QueuedRequest[M]]:
        for round_waiters in zip_longest(*self._client_queues.values()):
            yield from filter(None, round_waiters)

    def _evict_from_longest_queue(self, client_name: str) -> bool:
        """Evict the last request of the longest client queue, so that no client starves others.

        Return False, evicting nothing, unless that queue exceeds `client_name`'s by more than one.
        """
        longest_queue = max(self._client_queues.values(), key=len, default=deque())
        if len(longest_queue) <= len(self._client_queues.get(client_name, ())) + 1:
            return False
        self._reject_waiter(longest_queue[-1], self._make_queue_full_error())
        return True

    def _reject_waiter(self, waiter: QueuedRequest[M], error: ApiError) -> None:
        if not waiter.result.called:
            self._remove_waiter(waiter)
            waiter.result.errback(error)

    def _remove_waiter(self, waiter: QueuedRequest[M]) -> None:
        client_queue = self._client_queues[waiter.client_name]
        client_queue.remove(waiter)
        self.queued_count -= 1
        if not client_queue:
            del self._client_queues[waiter.client_name]
        if not self.queued_count:
            self._watchdog.remove_target(self)

    def _make_queue_full_error(self) -> ApiError:
        message = f"Tier {self.name} is busy, and its queue of {self.max_queue} is full."
        return make_unavailable_error(
            QUEUE_FULL_CODE, f"{message} Try again shortly.", retry_after=2
        )

    def _make_queue_timeout_error(self, waiter: QueuedRequest[M]) -> ApiError:
        message = f"Timeout: tier {self.name} had no free slot within {waiter.queue_timeout_s:g} s"
        return make_unavailable_error(
            QUEUE_TIMEOUT_CODE, f"{message} (server.admission_timeout_s).", retry_after=2
        )
