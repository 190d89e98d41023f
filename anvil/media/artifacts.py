"""Artifact storage: one directory for each job, with one file for each artifact."""

import hashlib
import os
import secrets
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

from twisted.internet.defer import Deferred

from anvil.clocks import Reactor
from anvil.errors.api import ApiError
from anvil.media.formats import (
    CHUNK_BYTES,
    FORMATS,
    MediaFileReader,
    UnsupportedMediaError,
    strip_metadata,
)
from anvil.media.jobs.model import Artifact, Job, JobFailedError
from anvil.storage.atomic_files import sync_directory
from anvil.storage.serial_executor import SerialExecutor
from anvil.storage.threads import run_in_thread

SPOOL_BUFFER_BYTES = 2**20


class ArtifactStore:
    def __init__(self, reactor: Reactor, directory: Path) -> None:
        self._directory = directory
        self._reactor = reactor

    async def store_artifact(
        self, job: Job, download: Callable[[Callable[[bytes], object]], Awaitable[None]]
    ) -> Artifact:
        """Store the bytes that `download` passes to its callback, with their metadata removed."""
        directory = self._directory / job.id
        await run_in_thread(self._reactor, directory.mkdir, mode=0o700, parents=True, exist_ok=True)
        raw_file = await run_in_thread(self._reactor, lambda: TemporaryFile(dir=directory))  # noqa: SIM115
        executor = SerialExecutor(self._reactor)
        try:
            spool = _SpoolWriter(executor, raw_file)
            await download(spool.write_chunk)
            await spool.flush_buffer()
            return await executor.submit_blocking_call(partial(_save_artifact, raw_file, directory))
        finally:
            await executor.submit_blocking_call(raw_file.close)  # Freeing a large file is slow.

    async def read_artifact(
        self, job: Job, artifact: Artifact, byte_range: range
    ) -> AsyncIterator[bytes]:
        path = self._directory / job.id / artifact.id
        for start in range(byte_range.start, byte_range.stop, CHUNK_BYTES):
            byte_count = min(CHUNK_BYTES, byte_range.stop - start)
            yield await run_in_thread(self._reactor, _read_chunk, path, start, byte_count)

    async def check_artifact_file(self, job: Job, artifact: Artifact) -> None:
        """Raise a 404 `ApiError` if the artifact's file is missing or truncated."""
        path = self._directory / job.id / artifact.id
        await run_in_thread(self._reactor, _read_chunk, path, artifact.size - 1, 1)

    async def delete_artifacts(self, job: Job) -> None:
        await run_in_thread(
            self._reactor, shutil.rmtree, self._directory / job.id, ignore_errors=True
        )


class _SpoolWriter:
    """Writes to a file in order, off the reactor thread. After one failure, every write fails."""

    def __init__(self, executor: SerialExecutor, file: BinaryIO) -> None:
        self._executor = executor
        self._file = file
        self._buffer = bytearray()
        self._error: OSError | None = None

    def write_chunk(self, data: bytes) -> Deferred[None] | None:
        self._buffer += data
        return self.flush_buffer() if len(self._buffer) >= SPOOL_BUFFER_BYTES else None

    def flush_buffer(self) -> Deferred[None]:
        buffer, self._buffer = self._buffer, bytearray()
        return self._executor.submit_blocking_call(partial(self._append_to_file, buffer))

    def _append_to_file(self, data: bytearray) -> None:
        # A download can end while a write is in progress, and then only the last flush is awaited.
        if self._error is not None:
            raise self._error
        try:
            self._file.write(data)
        except OSError as error:
            self._error = error
            raise


def _read_chunk(path: Path, offset: int, byte_count: int) -> bytes:
    try:
        with path.open("rb", buffering=0) as file:
            chunk = os.pread(file.fileno(), byte_count, offset)
    except FileNotFoundError:
        chunk = b""
    if len(chunk) < byte_count:
        raise ApiError(404, "artifact_not_found", "The artifact's file is missing or truncated.")
    return chunk


def _save_artifact(raw_file: BinaryIO, directory: Path) -> Artifact:
    """Copy `raw_file` into `directory` without its metadata, or raise `JobFailedError`.

    The write is not atomic, because nothing refers to the file until its job completes.
    """
    artifact_id, digest = f"art_{secrets.token_hex(16)}", hashlib.sha256()
    try:
        media_type, chunks = strip_metadata(MediaFileReader(raw_file))
        with (directory / artifact_id).open("xb") as file:
            for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
    except UnsupportedMediaError:
        message = f"The output is not a complete file of one of these types: {', '.join(FORMATS)}."
        raise JobFailedError("unsupported_output", message) from None
    sync_directory(directory)
    sync_directory(directory.parent)
    return Artifact(artifact_id, media_type, size, digest.hexdigest())
