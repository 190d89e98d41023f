"""The receiving end of sd_notify(3), with which a child service reports that it is ready."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from twisted.internet.defer import maybeDeferred
from twisted.internet.interfaces import IReactorUNIXDatagram
from twisted.internet.protocol import DatagramProtocol

from anvil.clocks import Reactor

_MAX_TEMP_PATH_BYTES = 80  # The socket's path is 22 bytes longer, and macOS allows 103.


class ReadinessProtocol(DatagramProtocol):
    """Calls `on_ready` with the service's URLs for each notification that has `READY=1`."""

    noisy = False

    def __init__(self, on_ready: Callable[[str], object]) -> None:
        self._on_ready = on_ready

    def datagramReceived(self, datagram: bytes, addr: object) -> None:
        lines = datagram.decode(errors="replace").split("\n")
        fields = dict(line.partition("=")[::2] for line in lines)
        if fields.get("READY") == "1":
            self._on_ready(fields.get("X_ANVIL_URLS", ""))


@asynccontextmanager
async def listen_for_readiness(
    reactor: Reactor, on_ready: Callable[[str], object]
) -> AsyncIterator[str]:
    """Yield a value for `NOTIFY_SOCKET`: a socket in a directory that only this user can open."""
    is_temp_path_too_long = len(bytes(Path(gettempdir()))) > _MAX_TEMP_PATH_BYTES
    parent_directory = "/tmp" if is_temp_path_too_long else None
    with TemporaryDirectory(prefix="anvil-", dir=parent_directory) as directory:
        path = str(Path(directory, "notify"))
        protocol = ReadinessProtocol(on_ready)
        port = IReactorUNIXDatagram(reactor).listenUNIXDatagram(path, protocol, 8192, 0o600)
        try:
            yield path
        finally:
            await maybeDeferred(port.stopListening)
