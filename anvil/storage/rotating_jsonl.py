"""An append-only JSON Lines file with size-based rotation."""

import os
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

FILE_MODE = 0o600


def append_lines(
    paths: list[Path], lines: bytes, max_file_bytes: int, *, rotate_on_partial_line: bool = False
) -> None:
    """Append the newline-terminated `lines` to `paths[0]`. This blocks on the disk.

    `paths` is the current file followed by the rotated files, newest first. If the current file
    would exceed `max_file_bytes`, each file first replaces the next, and the oldest is dropped.

    A crash or a full disk can leave a partial last line. By default it is terminated, so readers
    must skip invalid lines. With `rotate_on_partial_line` the files are rotated instead, so only
    the last line of a file can be invalid.

    The file is opened on each call, so another program may move or delete it.
    """
    if _should_rotate(paths[0], max_file_bytes - len(lines), rotate_on_partial_line):
        for older_path, newer_path in pairwise(reversed(paths)):
            with suppress(FileNotFoundError):
                newer_path.replace(older_path)
    with open(paths[0], "a+b", opener=lambda name, flags: os.open(name, flags, FILE_MODE)) as file:
        if _has_partial_last_line(file):
            file.write(b"\n")
        file.write(lines)


def _should_rotate(path: Path, max_existing_bytes: int, rotate_on_partial_line: bool) -> bool:
    if not path.is_file():  # A device, such as /dev/null, must not be renamed.
        return False
    with suppress(FileNotFoundError), path.open("rb") as file:
        is_full = file.seek(0, os.SEEK_END) > max_existing_bytes
        return is_full or (rotate_on_partial_line and _has_partial_last_line(file))
    return False


def _has_partial_last_line(file: BinaryIO) -> bool:
    size = file.seek(0, os.SEEK_END)
    return size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
