"""The authoritative job state. Changes are serialized, and are on disk before they are visible."""

import sqlite3
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, Concatenate

from msgspec.structs import replace
from twisted.internet.defer import Deferred
from twisted.logger import Logger

from anvil.clocks import Reactor, WallClock
from anvil.config.sections.media import MediaConfig
from anvil.errors.api import ApiError, ErrorSource
from anvil.media.jobs.model import TERMINAL_STATES, Job, JobState, check_queue_capacity
from anvil.media.jobs.store import SqliteJobStore
from anvil.storage.serial_executor import SerialExecutor
from anvil.storage.threads import run_in_thread
from anvil.storage.versioned_files import FormatVersionError

MAX_JOBS = 100_000

_log = Logger()


class JobRepository:
    def __init__(
        self,
        reactor: Reactor,
        wall_clock: WallClock,
        path: Path,
        media_config: MediaConfig,
        on_change: Callable[[Job | None, Job], None],
    ) -> None:
        self.media_config = media_config
        self.open_jobs: dict[str, Job] = {}  # Oldest first.
        self._reactor = reactor
        self._wall_clock = wall_clock
        self._path = path
        self._on_change = on_change
        self._executor = SerialExecutor(reactor)
        self._store: SqliteJobStore | None = None
        self._is_closed = False
        self._last_error = ""
        self._waiters: dict[Deferred[Job], str] = {}

    def apply_config(self, media_config: MediaConfig) -> None:
        self.media_config = media_config

    def run_query[**P, T](
        self, method: Callable[Concatenate[SqliteJobStore, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Deferred[T]:
        """Call the `SqliteJobStore` method in a thread, after all queued operations."""
        return self._run_serialized(
            lambda store: self._run_blocking(lambda: method(store, *args, **kwargs))
        )

    def add_job(self, job: Job, graph: bytes) -> Deferred[Job]:
        """Store and return `job`, or return the existing job with the same idempotency key."""

        async def insert_job(store: SqliteJobStore) -> Job:
            if existing_job := await self._run_blocking(lambda: store.find_by_idempotency_key(job)):
                if existing_job.digest == job.digest:
                    return existing_job
                message = "That idempotency key was used with other parameters. Choose a new one."
                raise ApiError(409, "idempotency_conflict", message)
            check_queue_capacity(job, self.open_jobs.values(), self.media_config)
            job_count, stored_bytes = await self._run_blocking(store.get_usage)
            if job_count >= MAX_JOBS or stored_bytes >= self.media_config.max_stored_bytes:
                message = "The media store is full until older jobs expire. Contact the operator."
                raise ApiError(503, "storage_full", message, error_source=ErrorSource.GATEWAY)
            await self._run_blocking(lambda: store.add_job(job, graph))
            return self._publish_job(job)

        return self._run_serialized(insert_job)

    def set_job_state(self, job: Job, state: JobState, **changes: Any) -> Deferred[Job]:
        """Apply `state` and `changes`, and return the job. A job that has ended is not changed."""

        def apply_transition(current: Job) -> Job:
            if current.has_ended:
                return current
            now = self._wall_clock()
            expires_at = now + self.media_config.retention_s if state in TERMINAL_STATES else None
            return replace(current, state=state, updated_at=now, expires_at=expires_at, **changes)

        return self.update_job(job, apply_transition)

    def update_job(self, job: Job, update: Callable[[Job], Job]) -> Deferred[Job]:
        """Apply `update` to the current version of `job` if it is open, and return the job."""

        async def apply_update(store: SqliteJobStore) -> Job:
            if (current := self.open_jobs.get(job.id)) is None:
                return await self._run_blocking(lambda: store.get_job(job.id)) or job
            if (updated := update(current)) == current:
                return current
            await self._run_blocking(lambda: store.save_job(updated))
            return self._publish_job(updated)

        return self._run_serialized(apply_update)

    async def wait_for_change(self, job: Job, timeout_s: float) -> Job:
        """Return the job's current version once it differs from `job`, or after `timeout_s`."""
        current = (
            self.open_jobs.get(job.id)
            or await self.run_query(SqliteJobStore.get_job, job.id)
            or job
        )
        if current != job:
            return current
        if self._is_closed:
            raise _make_shutdown_error()
        waiter: Deferred[Job] = Deferred()
        self._waiters[waiter] = job.id
        timer = self._reactor.callLater(timeout_s, waiter.callback, job)
        try:
            return await waiter
        finally:
            del self._waiters[waiter]
            if timer.active():
                timer.cancel()

    async def close_store(self) -> None:
        self._is_closed = True
        await self._executor.wait_until_idle()  # A running operation may be opening the store.
        if self._store is not None:
            await self._executor.submit_blocking_call(self._store.close_database)
        for waiter in list(self._waiters):
            waiter.errback(_make_shutdown_error())

    def _publish_job(self, job: Job) -> Job:
        previous = self.open_jobs.get(job.id)
        if job.is_open:
            self.open_jobs[job.id] = job
        else:
            del self.open_jobs[job.id]
        self._on_change(previous, job)
        for waiter, job_id in list(self._waiters.items()):
            if job_id == job.id and not waiter.called:
                waiter.callback(job)
        return job

    def _run_serialized[T](
        self, operation: Callable[[SqliteJobStore], Coroutine[Any, Any, T]]
    ) -> Deferred[T]:
        """Queue `operation`. It runs to completion even if the returned Deferred is cancelled."""

        async def run_operation() -> T:
            if self._is_closed:
                raise _make_shutdown_error()
            return await operation(self._store or await self._open_store())

        return self._executor.submit_task(run_operation)

    async def _open_store(self) -> SqliteJobStore:
        store = await self._run_blocking(lambda: SqliteJobStore(self._path))
        jobs = await self._run_blocking(store.list_open_jobs)
        self._store = store
        for job in jobs:
            self.open_jobs[job.id] = job
        for job in jobs:
            self._on_change(job, job)
        return store

    async def _run_blocking[T](self, operation: Callable[[], T]) -> T:
        try:
            result = await run_in_thread(self._reactor, operation)
        except (sqlite3.Error, OSError, FormatVersionError) as error:
            reason = _describe_store_error(error)
            if reason != self._last_error:
                _log.error("Cannot use {path}: {reason}", path=self._path, reason=reason)
            self._last_error = reason
            message = "The job store cannot be used. See the gateway's log."
            raise ApiError(
                503, "store_unavailable", message, error_source=ErrorSource.GATEWAY
            ) from None
        self._last_error = ""
        return result


def _describe_store_error(error: Exception) -> str:
    match error:
        case sqlite3.Error(sqlite_errorcode=sqlite3.SQLITE_BUSY):
            return "another anvil is using it"
        case FormatVersionError():
            return f"it {error}"
    return str(error)


def _make_shutdown_error() -> ApiError:
    message = "The gateway is stopping. Jobs resume when it restarts."
    return ApiError(503, "shutting_down", message, error_source=ErrorSource.GATEWAY)
