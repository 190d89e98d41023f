"""systemd's socket activation and sd_notify(3) protocols."""

import os
import socket
from contextlib import suppress
from pathlib import Path

FIRST_DESCRIPTOR = 3
# Importing Twisted removes LISTEN_* from os.environ and discards unnamed sockets.
INITIAL_ENVIRONMENT_PATH = Path("/proc/self/environ")


def get_inherited_sockets() -> list[socket.socket]:
    if not INITIAL_ENVIRONMENT_PATH.exists():
        return []
    entries = INITIAL_ENVIRONMENT_PATH.read_bytes().split(b"\0")
    variables = dict(entry.partition(b"=")[::2] for entry in entries)
    if variables.get(b"LISTEN_PID") != b"%d" % os.getpid():
        return []
    socket_count = int(variables.get(b"LISTEN_FDS", 0))
    return [socket.socket(fileno=FIRST_DESCRIPTOR + index) for index in range(socket_count)]


def send_notification(*lines: str) -> None:
    """Send `lines` to `NOTIFY_SOCKET` if it is set, ignoring socket errors."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock, suppress(OSError):
        sock.setblocking(False)
        sock.sendto("\n".join(lines).encode(), "\0" + address[1:] if address[0] == "@" else address)
