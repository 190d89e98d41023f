"""The job service, which accepts jobs, schedules their runners and deletes expired jobs."""

import hashlib
import secrets
import uuid
from collections.abc import Mapping
from contextlib import suppress
from math import inf
from pathlib import Path

import msgspec
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.task import LoopingCall, deferLater
from twisted.logger import Logger
from twisted.python.failure import Failure

from anvil.clocks import Reactor, WallClock, to_monotonic
from anvil.config.sections.media import MediaConfig, WorkflowConfig
from anvil.errors.api import ApiError
from anvil.media import workflows
from anvil.media.artifacts import ArtifactStore
from anvil.media.comfyui import ComfyClient
from anvil.media.jobs.metrics import JobMetrics
from anvil.media.jobs.model import Job, JobFailedError, JobState, iter_startable_jobs
from anvil.media.jobs.repository import JobRepository
from anvil.media.jobs.runner import JobRunner
from anvil.media.jobs.store import SqliteJobStore
from anvil.wire.fetch import HttpFetcher

SWEEP_INTERVAL_S = 10

_log = Logger()


class JobService:
    def __init__(
        self,
        reactor: Reactor,
        wall_clock: WallClock,
        state_directory: Path,
        media_config: MediaConfig,
    ) -> None:
        self.clock = self._reactor = reactor
        self.wall_clock = wall_clock
        self.repository = JobRepository(
            reactor, wall_clock, state_directory / "jobs.sqlite", media_config, self._on_job_changed
        )
        self.artifact_store = ArtifactStore(reactor, state_directory / "artifacts")
        self.metrics = JobMetrics()
        self._fetcher = HttpFetcher(reactor)
        self._runners: dict[str, tuple[JobRunner, Deferred[None]]] = {}
        self._queued_since: dict[str, float] = {}  # Monotonic time, by the id of a queued job.
        self._sweep_loop = LoopingCall(lambda: Deferred.fromCoroutine(self.expire_jobs()))
        self._sweep_loop.clock = reactor

    def start_service(self) -> None:
        self._sweep_loop_done = self._sweep_loop.start(SWEEP_INTERVAL_S)

    def apply_config(self, media_config: MediaConfig) -> None:
        self.repository.apply_config(media_config)
        self._dispatch_jobs()

    async def stop_service(self) -> None:
        """Stop the runners. Jobs are unchanged here and in ComfyUI, and resume at next start."""
        self._sweep_loop.stop()
        await self._sweep_loop_done
        for runner, runner_task in list(self._runners.values()):
            async with runner.submit_lock:
                # This may run on the stack of the runner's lock release, where `cancel` is a no-op.
                await deferLater(self._reactor, 0)
                runner_task.cancel()
            await runner_task
        await self.repository.close_store()

    async def submit_job(
        self,
        owner: str,
        workflow: WorkflowConfig,
        parameters: Mapping[str, object],
        idempotency_key: str | None = None,
        context_id: str | None = None,
    ) -> Job:
        values = workflows.resolve_parameters(workflow, parameters)
        [service] = (
            candidate
            for candidate in self.repository.media_config.services
            if candidate.id == workflow.service
        )
        job_id, now = f"job_{secrets.token_hex(16)}", self.wall_clock()
        job = Job(
            id=job_id,
            owner=owner,
            workflow_id=workflow.id,
            version=workflow.version,
            idempotency_key=idempotency_key,
            digest=hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest(),
            context_id=context_id or job_id,
            service=service,
            output_nodes=workflow.output_nodes,
            timeout_s=workflow.timeout_s,
            max_artifact_bytes=workflow.max_artifact_bytes,
            prompt_id=str(uuid.uuid4()),
            created_at=now,
            updated_at=now,
        )
        return await self.repository.add_job(job, workflows.render_graph(workflow, values, job_id))

    async def list_recent_jobs(self, max_count: int) -> list[dict[str, object]]:
        """Summarize all callers' jobs, newest first, without parameters or artifact ids."""
        return [
            job.build_summary()
            | {
                "owner": job.owner,
                "service": job.service.id,
                "resource_owner": job.service.resource_owner,
                "artifact_count": len(job.artifacts),
                "artifact_bytes": sum(artifact.size for artifact in job.artifacts),
            }
            for job in await self.repository.run_query(SqliteJobStore.list_recent_jobs, max_count)
        ]

    async def expire_jobs(self) -> None:
        """Delete jobs older than `retention_s`, and fail jobs queued for `queue_timeout_s`."""
        with suppress(ApiError):  # The repository has logged it, and the next sweep retries.
            await self._delete_expired_jobs()
            await self._fail_timed_out_jobs()
            self._dispatch_jobs()

    async def _delete_expired_jobs(self) -> None:
        run_query = self.repository.run_query
        expired_jobs = await run_query(SqliteJobStore.list_expired_jobs, self.wall_clock())
        for job in expired_jobs:
            await self.artifact_store.delete_artifacts(job)
        await run_query(SqliteJobStore.remove_jobs, expired_jobs)
        _, self.metrics.stored_bytes = await run_query(SqliteJobStore.get_usage)

    async def _fail_timed_out_jobs(self) -> None:
        queue_timeout_s = self.repository.media_config.queue_timeout_s
        message = f"The job did not start within media.queue_timeout_s of {queue_timeout_s:g} s."
        error = JobFailedError("queue_timeout", message).error
        for job in list(self.repository.open_jobs.values()):
            is_waiting = job.state is JobState.QUEUED and job.id not in self._runners
            deadline = self._queued_since.get(job.id, inf) + queue_timeout_s
            if is_waiting and self.clock.seconds() >= deadline:
                await self.repository.set_job_state(job, JobState.FAILED, error=error)

    def _on_job_changed(self, previous: Job | None, job: Job) -> None:
        if job.state is not JobState.QUEUED:
            self._queued_since.pop(job.id, None)
        elif job.id not in self._queued_since:
            self._queued_since[job.id] = to_monotonic(job.created_at, self.clock, self.wall_clock)
        if job.has_ended and previous and not previous.has_ended:
            self.metrics.record_ended_job(job)
        self._dispatch_jobs()

    def _dispatch_jobs(self) -> None:
        if not self._sweep_loop.running:
            return
        jobs = self.repository.open_jobs.values()
        max_running = self.repository.media_config.max_running
        for job in list(iter_startable_jobs(jobs, self._runners, max_running)):
            comfyui = ComfyClient(self._fetcher, job.service)
            runner = JobRunner(
                job, self.clock, self.wall_clock, self.repository, self.artifact_store, comfyui
            )
            runner_task = Deferred.fromCoroutine(runner.run_job())
            self._runners[job.id] = runner, runner_task
            runner_task.addBoth(self._on_runner_finished, job)

    def _on_runner_finished(self, failure: Failure | None, job: Job) -> None:
        del self._runners[job.id]
        if failure and not failure.check(CancelledError):
            _log.failure(
                "The runner of {job} failed; the next sweep restarts it", failure, job=job.id
            )
