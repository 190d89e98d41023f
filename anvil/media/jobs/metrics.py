"""Media job metrics. Every label value is a configured name or a constant defined by anvil."""

import collections
from collections.abc import Iterator

lazy from prometheus_client import Metric
lazy from prometheus_client.core import GaugeMetricFamily

from anvil.media.jobs.model import TERMINAL_STATES, Job, JobState
from anvil.media.jobs.repository import JobRepository
from anvil.telemetry.instruments import MetricCounter, MetricHistogram

DURATION_BUCKETS_S = (1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)


class JobMetrics:
    def __init__(self) -> None:
        self.stored_bytes = 0  # As of the last sweep.
        self._ended_jobs = MetricCounter(
            "media_jobs", "Media jobs, by outcome.", "workflow", "outcome"
        )
        self._duration = MetricHistogram(
            "media_job_duration_seconds",
            "Time from submission to completion.",
            DURATION_BUCKETS_S,
            "workflow",
        )

    def record_ended_job(self, job: Job) -> None:
        outcome = job.error["code"] if job.error else job.state.value
        self._ended_jobs.add_amount((job.workflow_id, outcome))
        if job.state is JobState.COMPLETED and job.started_at is not None:
            duration_s = max(job.updated_at - job.started_at, 0)
            self._duration.observe_value((job.workflow_id,), duration_s)

    def collect_metrics(self, repository: JobRepository) -> Iterator[Metric]:
        job_counts = collections.Counter(
            (job.service.resource_owner, job.state) for job in repository.open_jobs.values()
        )
        active_gauge = GaugeMetricFamily(
            "anvil_media_jobs_active",
            "Jobs that have not ended.",
            labels=("resource_owner", "state"),
        )
        resource_owners = {service.resource_owner for service in repository.media_config.services}
        for resource_owner in sorted(resource_owners):
            for state in JobState:
                if state not in TERMINAL_STATES:
                    job_count = job_counts[resource_owner, state]
                    active_gauge.add_metric((resource_owner, state.value), job_count)
        yield active_gauge
        yield GaugeMetricFamily(
            "anvil_media_stored_bytes", "Size of stored artifacts.", self.stored_bytes
        )
        yield self._ended_jobs.build_family()
        yield self._duration.build_family()
