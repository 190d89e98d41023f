"""Atomic file replacement: a concurrent read or a crash never exposes partial content."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path


def write_file_atomically(path: Path, content: bytes | str, *, mode: int = 0o600) -> None:
    """Replace the content of `path` durably, creating its directory. This blocks on the disk.

    An existing file keeps its owner and mode, and a symlink is followed rather than replaced.
    `mode` applies only to a new file.
    """
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary_name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    temporary_path = Path(temporary_name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            with suppress(FileNotFoundError):
                existing_stat = target.stat()
                mode = stat.S_IMODE(existing_stat.st_mode)
                os.fchown(descriptor, existing_stat.st_uid, existing_stat.st_gid)
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_directory(target.parent)


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk, so that a new or renamed file survives a crash."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
