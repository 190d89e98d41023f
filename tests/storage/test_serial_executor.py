import sys
import threading
from functools import partial

import pytest
from twisted.internet import reactor
from twisted.internet.defer import CancelledError, Deferred, gatherResults, succeed
from twisted.trial.unittest import TestCase

from anvil.storage.serial_executor import SerialExecutor


class SerialExecutorTests(TestCase):
    def setUp(self):
        self.executor = SerialExecutor(reactor)
        self.events = []

    def block_executor(self):
        """Start a task that runs until the returned Deferred fires."""
        blocker = Deferred()
        self.executor.submit_task(lambda: blocker)
        return blocker

    def submit_event(self, event, **options):
        return self.executor.submit_task(lambda: succeed(self.events.append(event)), **options)

    async def test_blocking_calls_run_in_order_off_the_reactor_thread(self):
        def record_call(index):
            self.events.append(index)
            return threading.current_thread()

        threads = await gatherResults(
            [self.executor.submit_blocking_call(partial(record_call, index)) for index in range(20)]
        )
        assert self.events == list(range(20))
        assert threading.current_thread() not in threads

    async def test_an_exception_reaches_its_caller_and_the_next_task_runs(self):
        failing = self.executor.submit_blocking_call(lambda: 1 / 0)
        following = self.executor.submit_blocking_call(lambda: "result")
        with pytest.raises(ZeroDivisionError):
            await failing
        assert await following == "result"

    def test_a_task_that_raises_before_it_waits_does_not_stop_the_queue(self):
        self.failureResultOf(self.executor.submit_task(lambda: 1 / 0), ZeroDivisionError)
        self.successResultOf(self.submit_event("next"))

    async def test_the_next_task_waits_for_the_thread_of_a_cancelled_call(self):
        can_return = threading.Event()
        self.addCleanup(can_return.set)

        def write_slowly():
            can_return.wait(30)
            self.events.append("cancelled")

        cancelled = self.executor.submit_blocking_call(write_slowly, skip_if_cancelled=True)
        self.submit_event("next")
        cancelled.cancel()
        self.failureResultOf(cancelled, CancelledError)
        idle = self.executor.wait_until_idle()
        self.assertNoResult(idle)
        can_return.set()
        await idle
        assert self.events == ["cancelled", "next"]

    def test_a_cancelled_coroutine_runs_every_step_and_its_exception_is_discarded(self):
        first_step = Deferred()

        async def run_steps():
            await first_step
            self.events.append("second step")
            raise OSError

        result = self.executor.submit_task(run_steps)
        result.cancel()
        self.failureResultOf(result, CancelledError)
        first_step.callback(None)
        self.successResultOf(self.executor.wait_until_idle())
        assert self.events == ["second step"]

    def test_a_cancelled_queued_task_runs_unless_it_may_be_skipped(self):
        blocker = self.block_executor()
        write, read = self.submit_event("write"), self.submit_event("read", skip_if_cancelled=True)
        self.submit_event("other read", skip_if_cancelled=True)
        write.cancel()
        read.cancel()
        blocker.callback(None)
        self.failureResultOf(write, CancelledError)
        self.failureResultOf(read, CancelledError)
        assert self.events == ["write", "other read"]

    def test_a_task_submitted_by_a_callback_runs_last(self):
        blocker = self.block_executor()
        self.submit_event("first").addCallback(lambda _: self.submit_event("third"))
        self.submit_event("second")
        blocker.callback(None)
        assert self.events == ["first", "second", "third"]

    def test_a_long_queue_of_synchronous_tasks_does_not_recurse(self):
        blocker, task_count = self.block_executor(), 2 * sys.getrecursionlimit()
        for index in range(task_count):
            self.submit_event(index)
        assert self.executor.queued_count == task_count
        blocker.callback(None)
        assert (self.events, self.executor.queued_count) == (list(range(task_count)), 0)
