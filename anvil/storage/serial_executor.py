"""A FIFO queue that runs disk operations one at a time."""

from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, NamedTuple

from twisted.internet.defer import Deferred, maybeDeferred, succeed

from anvil.clocks import Reactor
from anvil.storage.threads import run_in_thread

type SerialTask[T] = Callable[[], Deferred[T] | Coroutine[Any, Any, T]]


class _QueuedTask(NamedTuple):
    task: SerialTask[Any]
    result: Deferred[Any]
    skip_if_cancelled: bool


class SerialExecutor:
    """Runs tasks one at a time, in submission order.

    Cancelling the Deferred of a task fails that Deferred immediately and discards the task's
    result or exception. It never interrupts the task: a thread cannot be stopped, so the next
    task would otherwise start while the thread was still using the file.
    """

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._queue: deque[_QueuedTask] = deque()
        self._is_running = False

    @property
    def queued_count(self) -> int:
        """The number of tasks that have not started."""
        return len(self._queue)

    def submit_task[T](
        self, task: SerialTask[T], *, skip_if_cancelled: bool = False
    ) -> Deferred[T]:
        """Queue `task`, which is called on the reactor thread, and return its result.

        With `skip_if_cancelled`, a task that is cancelled before it starts does not run. A task
        must not await another task of the same executor, which would deadlock.
        """
        result: Deferred[T] = Deferred()
        self._queue.append(_QueuedTask(task, result, skip_if_cancelled))
        if not self._is_running:
            self._is_running = True
            Deferred.fromCoroutine(self._run_queued_tasks())
        return result

    def submit_blocking_call[T](
        self, function: Callable[[], T], *, skip_if_cancelled: bool = False
    ) -> Deferred[T]:
        """Queue a task that calls `function` in the reactor's thread pool."""
        task = partial(run_in_thread, self._reactor, function)
        return self.submit_task(task, skip_if_cancelled=skip_if_cancelled)

    def wait_until_idle(self) -> Deferred[None]:
        """Return a Deferred that fires when every task submitted so far has finished."""
        return self.submit_task(lambda: succeed(None))

    async def _run_queued_tasks(self) -> None:
        # DeferredLock recurses for each task that returns without waiting, so a long queue of
        # such tasks would exceed the recursion limit.
        while self._queue:
            task, result, skip_if_cancelled = self._queue.popleft()
            if not (skip_if_cancelled and result.called):
                await maybeDeferred(task).addCallbacks(result.callback, result.errback)
        self._is_running = False
