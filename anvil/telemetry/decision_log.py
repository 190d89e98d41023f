"""The decision log: one JSON line on disk for each `DecisionRecord`.

If the disk is slow or full, records are dropped and requests are unaffected.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from twisted.internet.defer import Deferred
from twisted.logger import Logger

from anvil.clocks import Reactor
from anvil.storage.rotating_jsonl import append_lines
from anvil.storage.serial_executor import SerialExecutor
from anvil.storage.threads import run_in_thread
from anvil.telemetry.records import DecisionRecord

FORMAT_VERSION = 1
MAX_FILE_BYTES = 16 * 2**20
ROTATED_FILE_COUNT = 4
MAX_BACKLOG_BYTES = 8 * 2**20
SEARCH_BLOCK_BYTES = 2**20

_encoder = msgspec.json.Encoder()
_log = Logger()


class _DecisionLogLine(msgspec.Struct, gc=False):
    version: int
    record: DecisionRecord


class DecisionLog:
    def __init__(self, reactor: Reactor, path: Path | None) -> None:
        self.path = path
        self.lost_count = 0  # Records that were never written.
        self._reactor = reactor
        self._executor = SerialExecutor(reactor)
        self._backlog_bytes = 0
        self._is_failing = False

    def set_path(self, path: Path | None) -> None:
        """Write later records to `path`. Queued writes keep their previous path."""
        self.path = path

    def append_records(self, records: Sequence[DecisionRecord]) -> None:
        """Queue `records` for writing, or drop them if the backlog exceeds `MAX_BACKLOG_BYTES`."""
        if self.path is None:
            return
        if self._backlog_bytes > MAX_BACKLOG_BYTES:
            self._record_loss(len(records), "the disk is too slow")
            return
        lines = _encoder.encode_lines(
            [_DecisionLogLine(FORMAT_VERSION, record) for record in records]
        )
        self._backlog_bytes += len(lines)
        self._executor.submit_task(partial(self._write_lines, self.path, lines, len(records)))

    async def find_record(self, gateway_request_id: str) -> DecisionRecord | None:
        if self.path is None:
            return None
        search = partial(_search_log_files, self.path, gateway_request_id)
        return await self._executor.submit_blocking_call(search, skip_if_cancelled=True)

    def wait_for_writes(self) -> Deferred[None]:
        return self._executor.wait_until_idle()

    async def _write_lines(self, path: Path, lines: bytes, record_count: int) -> None:
        try:
            await run_in_thread(self._reactor, _append_to_log, path, lines)
        except OSError as error:
            self._record_loss(record_count, error.strerror)
        else:
            self._is_failing = False
        finally:
            self._backlog_bytes -= len(lines)

    def _record_loss(self, record_count: int, reason: str | None) -> None:
        self.lost_count += record_count
        if not self._is_failing:
            _log.error("Cannot write records to {path}: {reason}", path=self.path, reason=reason)
        self._is_failing = True


def _list_log_files(path: Path) -> list[Path]:
    generations = range(1, ROTATED_FILE_COUNT + 1)
    return [path, *(path.with_name(f"{path.name}.{generation}") for generation in generations)]


def _append_to_log(path: Path, lines: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    append_lines(_list_log_files(path), lines, MAX_FILE_BYTES)


def _search_log_files(path: Path, gateway_request_id: str) -> DecisionRecord | None:
    line_prefix = b'{"version":%d,"record":{"gateway_request_id":%b' % (
        FORMAT_VERSION,
        _encoder.encode(gateway_request_id),
    )
    for log_path in filter(Path.is_file, _list_log_files(path)):
        with suppress(OSError, msgspec.DecodeError), log_path.open("rb") as file:
            while block := file.read(SEARCH_BLOCK_BYTES) + file.readline(SEARCH_BLOCK_BYTES):
                if (offset := block.find(line_prefix)) >= 0:
                    line = block[offset:].partition(b"\n")[0]
                    return msgspec.json.decode(line, type=_DecisionLogLine).record
    return None
