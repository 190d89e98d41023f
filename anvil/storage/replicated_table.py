"""Small persistent key-value tables whose entries can be merged between gateways."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from twisted.internet.defer import Deferred
from twisted.logger import Logger

from anvil.clocks import Reactor, WallClock
from anvil.errors.api import make_unavailable_error
from anvil.errors.config import SetupError
from anvil.storage.atomic_files import write_file_atomically
from anvil.storage.serial_executor import SerialExecutor
from anvil.storage.threads import run_in_thread
from anvil.storage.versioned_files import FormatVersionError, VersionedFile, decode_versioned_file

FORMAT_VERSION = 1
_log = Logger()


class TableEntry[T](Struct, frozen=True, omit_defaults=True):
    # Unix time. Of two entries with the same name, the later one wins.
    updated_at_ms: int = msgspec.field(name="stamp")
    value: T
    # The Unix time from which the entry may be deleted.
    expires_at: float | None = msgspec.field(name="until", default=None)


class _TableFile[T](VersionedFile):
    entries: dict[str, TableEntry[T]]


class ReplicatedTable[T]:
    """A last-writer-wins map from names to values, stored in the JSON file at `path`.

    No entry is deleted before its `expires_at`, so merges may be applied in any order.
    """

    def __init__(
        self,
        name: str,
        path: Path,
        value_type: Any,
        reactor: Reactor,
        wall_clock: WallClock,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.name = name
        self.value_type = value_type
        self.entries: dict[str, TableEntry[T]] = _read_entries(path, value_type)
        self._on_change = on_change
        self._path = path
        self._reactor = reactor
        self._wall_clock = wall_clock
        self._executor = SerialExecutor(reactor)
        self._change_count = self._saved_change_count = 0

    def list_items(self) -> list[tuple[str, T]]:
        return [(name, entry.value) for name, entry in self.entries.items()]

    def get_value(self, name: str, default: T) -> T:
        return self.entries[name].value if name in self.entries else default

    def set_value(self, name: str, value: T, expires_at: float | None = None) -> None:
        updated_at_ms = int(self._wall_clock() * 1000)
        if name in self.entries:  # The previous writer's clock may be ahead of this one.
            updated_at_ms = max(updated_at_ms, self.entries[name].updated_at_ms + 1)
        self.merge_entries({name: TableEntry(updated_at_ms, value, expires_at)})

    def discard_entry(self, name: str) -> None:
        """Remove a new entry that could not be saved."""
        del self.entries[name]
        self._on_change()

    def merge_entries(self, entries: Mapping[str, TableEntry[T]]) -> None:
        newer_entries = {
            name: entry
            for name, entry in entries.items()
            if name not in self.entries or entry.updated_at_ms > self.entries[name].updated_at_ms
        }
        if newer_entries:
            self.entries.update(newer_entries)
            self._change_count += 1
            self._on_change()

    async def save_changes(self) -> None:
        """Wait until every change so far is on disk, or raise a `state_not_saved` error.

        Concurrent calls share a write.
        """
        if not await self.schedule_save():
            raise make_unavailable_error(
                "state_not_saved",
                f"The gateway cannot write its {self.name} to disk. See the gateway's log.",
            )

    def schedule_save(self) -> Deferred[bool]:
        """Queue a write of every change so far, and return whether it succeeded.

        Cancelling the Deferred does not stop the write, so writes stay in order.
        """
        return self._executor.submit_task(partial(self._write_file, self._change_count))

    async def _write_file(self, required_change_count: int) -> bool:
        if self._saved_change_count >= required_change_count:
            return True
        change_count, now = self._change_count, self._wall_clock()
        self.entries = {
            name: entry
            for name, entry in self.entries.items()
            if entry.expires_at is None or entry.expires_at > now
        }
        content = msgspec.json.encode(_TableFile(FORMAT_VERSION, self.entries))
        try:
            await run_in_thread(self._reactor, write_file_atomically, self._path, content)
        except OSError as error:
            _log.error("Cannot write {path}: {reason}", path=self._path, reason=error.strerror)
            return False
        self._saved_change_count = change_count
        return True


def _read_entries(path: Path, value_type: Any) -> dict[str, TableEntry[Any]]:
    """Return the entries in `path`, or none if the file does not exist.

    Raise `SetupError` for an unusable file: treating it as empty would discard drains, budgets
    and keys.
    """
    try:
        content = path.read_bytes()
        return decode_versioned_file(content, _TableFile[value_type], FORMAT_VERSION).entries
    except FileNotFoundError:
        return {}
    except FormatVersionError as error:
        raise SetupError(path, str(error)) from None
    except OSError as error:
        raise SetupError(path, f"cannot be read: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        message = (
            f"is damaged or not anvil's ({error}); restore it, or move it to start with an empty "
            "table"
        )
        raise SetupError(path, message) from None
