"""The SQLite job store. Every method blocks, and must be called from one thread at a time."""

import sqlite3
from pathlib import Path

import msgspec

from anvil.media.jobs.model import Job
from anvil.storage.sqlite_schema import ensure_schema
from anvil.storage.versioned_files import FormatVersionError

SCHEMA_VERSION = 1
SCHEMA = """
CREATE TABLE jobs (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    workflow_id TEXT NOT NULL,
    version TEXT NOT NULL,
    idempotency_key TEXT,
    expires_at REAL,  -- NULL while the job is open.
    size INTEGER NOT NULL DEFAULT 0,
    job BLOB NOT NULL,
    UNIQUE (owner, workflow_id, version, idempotency_key)
);
CREATE INDEX by_expiry ON jobs (expires_at, size);
CREATE TABLE graphs (job_id TEXT PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, graph BLOB);
CREATE TABLE artifacts (id TEXT PRIMARY KEY, job_id TEXT REFERENCES jobs ON DELETE CASCADE);
CREATE INDEX by_job ON artifacts (job_id);
"""
# The lock is held until the file is closed, so two gateways can never both send one job.
# The journal is truncated and freed pages are zeroed, so a deleted prompt does not remain on disk.
PRAGMAS = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = TRUNCATE;
PRAGMA journal_size_limit = 0;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
PRAGMA foreign_keys = ON;
BEGIN EXCLUSIVE;
COMMIT;
"""


class SqliteJobStore:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._db = sqlite3.connect(path, timeout=0, check_same_thread=False)
        try:
            self._db.executescript(PRAGMAS)
            ensure_schema(self._db, SCHEMA, SCHEMA_VERSION)
        except sqlite3.Error, FormatVersionError:
            self._db.close()
            raise

    def close_database(self) -> None:
        self._db.close()

    def add_job(self, job: Job, graph: bytes) -> None:
        with self._db:
            self._db.execute(
                "INSERT INTO jobs (id, owner, workflow_id, version, idempotency_key, job)"
                " VALUES (?, ?, ?, ?, ?, ?)",
                (job.id, *_get_idempotency_columns(job), msgspec.json.encode(job)),
            )
            self._db.execute("INSERT INTO graphs VALUES (?, ?)", (job.id, graph))

    def save_job(self, job: Job) -> None:
        """Update `job` and delete its graph, which only a queued job needs."""
        artifact_bytes = sum(artifact.size for artifact in job.artifacts)
        expires_at = None if job.is_open else job.expires_at
        with self._db:
            self._db.execute(
                "UPDATE jobs SET expires_at = ?, size = ?, job = ? WHERE id = ?",
                (expires_at, artifact_bytes, msgspec.json.encode(job), job.id),
            )
            self._db.execute("DELETE FROM graphs WHERE job_id = ?", (job.id,))
            self._db.executemany(
                "INSERT OR IGNORE INTO artifacts VALUES (?, ?)",
                [(artifact.id, job.id) for artifact in job.artifacts],
            )

    def remove_jobs(self, jobs: list[Job]) -> None:
        with self._db:
            self._db.executemany("DELETE FROM jobs WHERE id = ?", [(job.id,) for job in jobs])

    def get_graph(self, job_id: str) -> bytes | None:
        row = self._db.execute("SELECT graph FROM graphs WHERE job_id = ?", (job_id,)).fetchone()
        return row[0] if row else None

    def get_usage(self) -> tuple[int, int]:
        """Return the number of stored jobs and the total size of their artifacts in bytes."""
        query = "SELECT count(*), total(size) FROM jobs"
        job_count, artifact_bytes = self._db.execute(query).fetchone()
        return job_count, int(artifact_bytes)

    def get_job(self, job_id: str) -> Job | None:
        return self._select_job("id = ?", job_id)

    def find_by_idempotency_key(self, job: Job) -> Job | None:
        """Return the stored job with the owner, workflow, version and idempotency key of `job`."""
        where = "owner = ? AND workflow_id = ? AND version = ? AND idempotency_key = ?"
        return self._select_job(where, *_get_idempotency_columns(job))

    def find_by_artifact_id(self, artifact_id: str) -> Job | None:
        return self._select_job("id = (SELECT job_id FROM artifacts WHERE id = ?)", artifact_id)

    def list_open_jobs(self) -> list[Job]:
        return self._select_jobs("WHERE expires_at IS NULL ORDER BY rowid")

    def list_expired_jobs(self, now: float) -> list[Job]:
        return self._select_jobs("WHERE expires_at <= ? LIMIT 500", now)

    def list_recent_jobs(self, max_count: int) -> list[Job]:
        return self._select_jobs("ORDER BY rowid DESC LIMIT ?", max_count)

    def _select_job(self, where: str, *values: object) -> Job | None:
        return next(iter(self._select_jobs(f"WHERE {where}", *values)), None)

    def _select_jobs(self, clause: str, *values: object) -> list[Job]:
        rows = self._db.execute(f"SELECT job FROM jobs {clause}", values)
        return [msgspec.json.decode(encoded_job, type=Job) for [encoded_job] in rows]


def _get_idempotency_columns(job: Job) -> tuple[str | None, ...]:
    return job.owner, job.workflow_id, job.version, job.idempotency_key
