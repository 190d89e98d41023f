"""The state machine that runs one job to its end from any state, including after a crash."""

from contextlib import suppress
from functools import partial

from msgspec.structs import replace
from twisted.internet.defer import DeferredLock

from anvil.clocks import MonotonicClock, WallClock, to_monotonic
from anvil.errors.api import ApiError
from anvil.media.artifacts import ArtifactStore
from anvil.media.comfyui import ComfyClient, ComfyHistoryEntry, ComfyUnavailableError
from anvil.media.jobs.model import Artifact, Job, JobFailedError, JobState
from anvil.media.jobs.repository import JobRepository
from anvil.media.jobs.store import SqliteJobStore


class JobRunner:
    """Runs one step at a time, chosen by the job's state. Only the repository holds that state."""

    def __init__(
        self,
        job: Job,
        clock: MonotonicClock,
        wall_clock: WallClock,
        repository: JobRepository,
        artifact_store: ArtifactStore,
        comfyui: ComfyClient,
    ) -> None:
        self.submit_lock = DeferredLock()  # Stopping while this is held could lose the job.
        self._job_id = job.id
        self._clock = clock
        self._wall_clock = wall_clock
        self._start_time = to_monotonic(job.started_at or job.created_at, clock, wall_clock)
        self._repository = repository
        self._artifact_store = artifact_store
        self._comfyui = comfyui
        self._retry_timeout_s = job.service.patience_s
        self._reset_retry_deadline()

    async def run_job(self) -> None:
        while job := self._repository.open_jobs.get(self._job_id):
            with suppress(ApiError):  # The repository has logged the store error. Retry.
                await self._run_step(job)
            if self._repository.open_jobs.get(self._job_id) == job:
                await self._repository.wait_for_change(job, job.service.poll_interval_s)

    async def _run_step(self, job: Job) -> None:
        try:
            match job.state:
                case JobState.QUEUED:
                    await self._submit_job(job)
                case JobState.SUBMITTING | JobState.RUNNING:
                    await self._poll_job(job)
                case JobState.COLLECTING:
                    await self._collect_outputs(job)
                case _:
                    await self._release_job(job)
        except JobFailedError as job_error:
            self._reset_retry_deadline()
            await self._repository.set_job_state(job, JobState.FAILED, error=job_error.error)

    async def _submit_job(self, job: Job) -> None:
        configured_services = {
            (service.id, service.base_url) for service in self._repository.media_config.services
        }
        if (job.service.id, job.service.base_url) not in configured_services:
            message = (
                "The job's service was changed or removed while it was queued. It did not run."
            )
            raise JobFailedError("service_changed", message)
        try:  # Probe with a read, which can be retried until ComfyUI is up. A submission cannot.
            await self._comfyui.get_queue_state(job.prompt_id)
        except ComfyUnavailableError as connection_error:
            if self._can_retry:
                return
            message = f"The job did not run, because ComfyUI cannot be reached: {connection_error}."
            raise JobFailedError("service_unavailable", message) from None
        async with self.submit_lock:
            graph = await self._repository.run_query(SqliteJobStore.get_graph, job.id)
            self._start_time, now = self._clock.seconds(), self._wall_clock()
            job = await self._repository.set_job_state(
                job, JobState.SUBMITTING, is_active_in_backend=True, started_at=now
            )
            if graph is not None and not job.has_ended:
                await self._send_graph(job, graph)

    async def _send_graph(self, job: Job, graph: bytes) -> None:
        try:
            prompt_id = await self._comfyui.submit_prompt(job.prompt_id, graph)
        except JobFailedError as job_error:
            await self._repository.set_job_state(
                job, JobState.FAILED, error=job_error.error, is_active_in_backend=False
            )
        except ComfyUnavailableError:  # The prompt may have arrived. Later steps poll for it.
            self._reset_retry_deadline()
        else:
            # `set_job_state` would skip a job canceled meanwhile, which needs the id to stop.
            await self._repository.update_job(
                job, partial(replace, prompt_id=prompt_id, is_submission_confirmed=True)
            )

    async def _poll_job(self, job: Job) -> None:
        try:
            prompt_state = await self._comfyui.find_prompt(job.prompt_id)
        except ComfyUnavailableError as connection_error:
            # A busy ComfyUI can be unresponsive for minutes, so only the job's timeout applies.
            self._check_deadline(job, f" ComfyUI cannot be reached: {connection_error}.")
            return
        if isinstance(prompt_state, ComfyHistoryEntry):
            outputs = prompt_state.get_output_files(job.output_nodes)
            await self._repository.set_job_state(
                job, JobState.COLLECTING, is_submission_confirmed=True, outputs=outputs
            )
        elif prompt_state is None and (job.is_submission_confirmed or not self._can_retry):
            message = "ComfyUI lost the job, perhaps in a restart. It was not sent again."
            error = JobFailedError("lost", message).error
            await self._repository.set_job_state(
                job, JobState.FAILED, error=error, is_active_in_backend=False
            )
        elif prompt_state and job.state is JobState.SUBMITTING:
            await self._repository.set_job_state(
                job, JobState.RUNNING, is_submission_confirmed=True
            )
        else:
            self._check_deadline(job)
        if prompt_state:
            self._reset_retry_deadline()

    async def _collect_outputs(self, job: Job) -> None:
        await self._artifact_store.delete_artifacts(job)
        artifacts: list[Artifact] = []
        try:
            for output in job.outputs:
                stored_bytes = sum(artifact.size for artifact in artifacts)
                remaining_bytes = job.max_artifact_bytes - stored_bytes
                download = partial(self._comfyui.download_file, output, remaining_bytes)
                artifacts.append(await self._artifact_store.store_artifact(job, download))
        except ComfyUnavailableError as connection_error:
            if not self._can_retry:
                self._check_deadline(job, f" Its output could not be fetched: {connection_error}.")
            return
        except OSError as error:
            message = f"The gateway could not save the output: {error.strerror}."
            raise JobFailedError("storage_failed", message) from None
        await self._repository.set_job_state(
            job, JobState.COMPLETED, artifacts=tuple(artifacts), is_active_in_backend=False
        )

    async def _release_job(self, job: Job) -> None:
        """Cancel an ended job's prompt. The next job starts only after ComfyUI has dropped it."""
        try:
            if queue_state := await self._comfyui.get_queue_state(job.prompt_id):
                self._reset_retry_deadline()
                await self._repository.update_job(
                    job, partial(replace, is_submission_confirmed=True)
                )
                await self._comfyui.cancel_prompt(job.prompt_id, queue_state)
                return
            is_released = job.is_submission_confirmed
        except ComfyUnavailableError:
            is_released = False
        if is_released or not self._can_retry:
            await self._artifact_store.delete_artifacts(job)
            await self._repository.update_job(job, partial(replace, is_active_in_backend=False))

    def _check_deadline(self, job: Job, cause: str = "") -> None:
        if self._clock.seconds() >= self._start_time + job.timeout_s:
            message = f"The job exceeded the workflow's timeout_s of {job.timeout_s:g} s.{cause}"
            raise JobFailedError("deadline_exceeded", message)

    def _reset_retry_deadline(self) -> None:
        self._retry_deadline: float = self._clock.seconds() + self._retry_timeout_s

    @property
    def _can_retry(self) -> bool:
        return bool(self._clock.seconds() < self._retry_deadline)
