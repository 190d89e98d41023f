"""The cache directory for the embedded engine and its models, and helpers for installing there."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

# Called with the task's label, the completed bytes, and the total bytes (None if unknown).
ProgressCallback = Callable[[str, int, int | None], None]


class InstallError(Exception):
    """An engine or a model could not be installed. The message gives the cause and a remedy."""


def ignore_progress(task: str, completed: int, total: int | None) -> None:
    """Discard a progress report."""


def get_cache_directory() -> Path:
    return platformdirs.user_cache_path("anvil")


@contextmanager
def lock_directory(directory: Path, on_progress: ProgressCallback) -> Iterator[None]:
    """Create `directory` and hold an exclusive inter-process lock on it.

    The lock is released if the process dies. Raise `InstallError` for any `OSError`, including one
    from the `with` block.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / ".lock").open("w") as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                on_progress(f"Waiting for another anvil process to unlock {directory}", 0, None)
                fcntl.flock(lock_file, fcntl.LOCK_EX)
            yield
    except OSError as error:
        raise InstallError(
            f"Cannot write in {directory}: {error.strerror or error}. "
            "Set XDG_CACHE_HOME to use another cache directory."
        ) from error


@contextmanager
def require_engine_extra() -> Iterator[None]:
    """Raise `InstallError` if the `with` block imports a library that the base install lacks."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InstallError(
            f"{error.name} is not installed. Install anvil with its [engine] extra, "
            "or give the URL of an engine that is already running."
        ) from error
