"""The job record, its states, and the rules for queueing and starting jobs.

    queued ─► submitting ─► running ─► collecting ─► completed

Any state before the last can also lead to `failed` or `canceled`. No state is entered twice, and
`submitting` is on disk before the graph is sent, so no job is submitted twice.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from msgspec import Struct, field

from anvil.config.sections.media import MediaConfig, MediaServiceConfig
from anvil.errors.api import ApiError, ErrorSource


class JobState(StrEnum):
    QUEUED = "queued"
    SUBMITTING = "submitting"
    RUNNING = "running"
    COLLECTING = "collecting"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELED = "canceled"


TERMINAL_STATES = (JobState.COMPLETED, JobState.FAILED, JobState.CANCELED)


class JobFailedError(Exception):
    """A job failed. Its owner sees `message`, which must not reveal the graph or the service."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.error = {"code": code, "message": message}


class ComfyOutputFile(Struct, frozen=True):
    """A file stored by ComfyUI. The fields are the query parameters of its `/view` endpoint."""

    filename: str
    subfolder: str = ""
    type: str = "output"


class Artifact(Struct, frozen=True):
    id: str
    media_type: str
    size: int
    sha256: str

    @property
    def filename(self) -> str:
        return f"{self.id}.{self.media_type.partition('/')[2]}"


class Job(Struct, frozen=True, kw_only=True):
    """A media job. It embeds the config values that it needs, so a reload cannot redirect it."""

    id: str
    owner: str
    workflow_id: str
    version: str
    idempotency_key: str | None
    digest: str  # The SHA-256 of the parameter values.
    context_id: str
    service: MediaServiceConfig
    output_nodes: tuple[str, ...]
    timeout_s: float
    max_artifact_bytes: int
    prompt_id: str
    created_at: float
    updated_at: float
    state: JobState = JobState.QUEUED
    started_at: float | None = None
    expires_at: float | None = None
    # ComfyUI may still be running the prompt, even after the job has ended.
    is_active_in_backend: bool = field(name="engaged", default=False)
    # ComfyUI is known to have received the prompt.
    is_submission_confirmed: bool = field(name="confirmed", default=False)
    outputs: tuple[ComfyOutputFile, ...] = ()
    artifacts: tuple[Artifact, ...] = ()
    error: dict[str, str] | None = None

    @property
    def has_ended(self) -> bool:
        return self.state in TERMINAL_STATES

    @property
    def is_open(self) -> bool:
        """Whether the job has not ended, or ComfyUI may still be running it."""
        return self.is_active_in_backend or not self.has_ended

    def build_summary(self) -> dict[str, Any]:
        return {
            "job_id": self.id,
            "workflow_id": self.workflow_id,
            "version": self.version,
            "state": self.state.value,
            "created_at": format_timestamp(self.created_at),
            "started_at": format_timestamp(self.started_at),
            "updated_at": format_timestamp(self.updated_at),
            "expires_at": format_timestamp(self.expires_at),
            "error": self.error,
        }


def format_timestamp(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    utc_time = datetime.fromtimestamp(seconds, UTC)
    return utc_time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def check_queue_capacity(job: Job, open_jobs: Iterable[Job], media_config: MediaConfig) -> None:
    """Raise `ApiError` if `job` does not fit in the queue of its resource owner.

    `max_queue_per_caller` prevents one caller from filling that queue.
    """
    resource_owner = job.service.resource_owner
    queued_owners = [
        other.owner
        for other in open_jobs
        if other.state is JobState.QUEUED and other.service.resource_owner == resource_owner
    ]
    if (caller_job_count := queued_owners.count(job.owner)) >= media_config.max_queue_per_caller:
        message = (
            f"You have {caller_job_count} jobs waiting, which is the limit. "
            "Wait for one, or cancel one."
        )
        raise ApiError(429, "too_many_jobs", message)
    if len(queued_owners) >= media_config.max_queue:
        message = f"The queue is full, with {len(queued_owners)} jobs waiting. Try again later."
        raise ApiError(503, "queue_full", message, error_source=ErrorSource.GATEWAY)


def iter_startable_jobs(
    jobs: Collection[Job], active_job_ids: Collection[str], max_running: Mapping[str, int]
) -> Iterator[Job]:
    """Yield the open `jobs` that need a runner and that `max_running` allows to start.

    `jobs` is ordered oldest first. The jobs in `active_job_ids` already have a runner.
    """
    running_counts = Counter(
        job.service.resource_owner
        for job in jobs
        if job.is_active_in_backend or job.id in active_job_ids
    )
    for job in jobs:
        resource_owner = job.service.resource_owner
        if job.id in active_job_ids:
            continue
        if job.is_active_in_backend:
            yield job
        elif running_counts[resource_owner] < max_running.get(resource_owner, 1):
            running_counts[resource_owner] += 1
            yield job
