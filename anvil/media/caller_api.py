"""The job service restricted to one caller's permissions, for MCP, A2A and downloads."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeGuard

from attrs import evolve, frozen
from msgspec import Meta

from anvil.auth.caller import Caller
from anvil.config.sections.media import WorkflowConfig
from anvil.errors.api import ApiError
from anvil.limits.store import LimitStore
from anvil.media import workflows
from anvil.media.jobs.model import Artifact, Job, JobState, format_timestamp
from anvil.media.jobs.service import JobService
from anvil.media.jobs.store import SqliteJobStore

Identifier = Annotated[str, Meta(min_length=1, max_length=128)]


@frozen
class CallerMediaApi:
    service: JobService
    limit_store: LimitStore
    caller: Caller
    base_url: str

    @property
    def workflows(self) -> list[WorkflowConfig]:
        all_workflows = self.service.repository.media_config.workflows
        return [workflow for workflow in all_workflows if self.caller.can_use_model(workflow.id)]

    async def run_workflow(
        self,
        workflow_id: str,
        version: str | None,
        parameters: Mapping[str, object],
        idempotency_key: str | None,
        context_id: str | None = None,
    ) -> Job:
        workflow = workflows.find_workflow(self.workflows, workflow_id, version)
        # A job counts against the key's rate limit. Its concurrency is bounded by the job queue.
        release = await self.limit_store.admit_request(evolve(self.caller, max_concurrency=None))
        release()
        return await self.service.submit_job(
            self.caller.name, workflow, parameters, idempotency_key, context_id
        )

    async def get_job(self, job_id: str) -> Job:
        job = await self.service.repository.run_query(SqliteJobStore.get_job, job_id)
        if not self._can_access(job):
            message = "You have no job with that id. It may have expired."
            raise ApiError(404, "job_not_found", message)
        return job

    async def wait_for_job(self, job: Job, timeout_s: float) -> Job:
        """Return the job when it ends, or in its current state after `timeout_s`."""
        clock = self.service.clock
        deadline = clock.seconds() + timeout_s
        while not job.has_ended and (remaining_s := deadline - clock.seconds()) > 0:
            job = await self.service.repository.wait_for_change(job, remaining_s)
        return job

    async def cancel_job(self, job_id: str) -> Job:
        job = await self.get_job(job_id)
        job = await self.service.repository.set_job_state(job, JobState.CANCELED)
        if job.state is not JobState.CANCELED:
            raise ApiError(409, "job_not_cancelable", f"The job has already {job.state}.")
        return job

    async def get_artifact(self, artifact_id: str) -> tuple[Job, Artifact]:
        job = await self.service.repository.run_query(
            SqliteJobStore.find_by_artifact_id, artifact_id
        )
        if not self._can_access(job):
            message = "You have no artifact with that id. It may have expired."
            raise ApiError(404, "artifact_not_found", message)
        return job, next(artifact for artifact in job.artifacts if artifact.id == artifact_id)

    def describe_artifact(self, job: Job, artifact: Artifact) -> dict[str, Any]:
        return {
            "artifact_id": artifact.id,
            "job_id": job.id,
            "media_type": artifact.media_type,
            "size": artifact.size,
            "sha256": artifact.sha256,
            "url": self.get_artifact_url(artifact),
            "expires_at": format_timestamp(job.expires_at),
        }

    def get_artifact_url(self, artifact: Artifact) -> str:
        return f"{self.base_url}/artifacts/{artifact.id}"

    def _can_access(self, job: Job | None) -> TypeGuard[Job]:
        if job is None or job.owner != self.caller.name:
            return False
        return job.expires_at is None or self.service.wall_clock() < job.expires_at
