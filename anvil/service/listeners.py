"""A service's listening sockets, bound from `server.listen` or inherited from systemd."""

import os
import socket
from contextlib import chdir, suppress
from pathlib import Path
from typing import cast

from twisted.internet import tcp
from twisted.internet.address import IPv4Address, IPv6Address, UNIXAddress
from twisted.internet.defer import maybeDeferred
from twisted.internet.endpoints import serverFromString
from twisted.internet.error import CannotListenError
from twisted.internet.interfaces import IListeningPort, IOpenSSLContextFactory
from twisted.internet.protocol import ServerFactory
from twisted.protocols.tls import TLSMemoryBIOFactory
from twisted.python.failure import Failure

from anvil.clocks import Reactor
from anvil.config.addresses import get_listen_scheme, is_loopback, parse_host_and_port
from anvil.service.systemd import get_inherited_sockets

BACKLOG = 4096

type _ListenAddress = IPv4Address | IPv6Address | UNIXAddress


class ListenError(Exception):
    """A service cannot listen. `str(error)` is the complete message for the user."""


class ServiceListeners:
    """Binds in the constructor. Paths in `listen` are relative to `base_directory`."""

    def __init__(
        self, reactor: Reactor, factory: ServerFactory, listen: str, base_directory: Path
    ) -> None:
        self._binder = binder = _SocketBinder(reactor, get_inherited_sockets())
        self._scheme = get_listen_scheme(listen)
        try:
            if address := parse_host_and_port(listen):
                binder.listenTCP(address[1], factory, interface=address[0])
            elif listen.startswith("systemd:"):
                binder.adopt_sockets(factory)
            else:
                with chdir(base_directory):
                    failures: list[Failure] = []
                    serverFromString(binder, listen).listen(factory).addErrback(failures.append)
                    for failure in failures:
                        failure.raiseException()
        except CannotListenError as error:
            reason = getattr(error.socketError, "strerror", None) or error.socketError
            raise ListenError(f"cannot listen on {listen}: {reason}") from None
        except Exception as error:  # noqa: BLE001 - endpoint plugins and OpenSSL raise any type
            raise ListenError(f"cannot listen on {listen}: {error}") from None

    @property
    def urls(self) -> list[str]:
        return [self._format_url(port.getHost()) for port in self._binder.ports]

    @property
    def is_local_only(self) -> bool:
        addresses = [port.getHost() for port in self._binder.ports]
        return all(
            isinstance(address, UNIXAddress) or is_loopback(address.host) for address in addresses
        )

    async def stop_listening(self) -> None:
        for port in self._binder.ports:
            if self._binder.inherited_sockets:
                # systemd owns the socket, which queues new connections until the next start.
                port.stopReading()
            else:
                await maybeDeferred(port.stopListening)

    def _format_url(self, address: _ListenAddress) -> str:
        if isinstance(address, UNIXAddress):
            return f"unix:{os.fsdecode(address.name or b'')}"
        host = f"[{address.host}]" if ":" in address.host else address.host
        return f"{self._scheme}://{host}:{address.port}"


class _NonLoggingTlsFactory(TLSMemoryBIOFactory):
    noisy = False


class _SocketBinder:
    """A reactor proxy that applies an endpoint's TLS settings to inherited sockets too."""

    def __init__(self, reactor: Reactor, inherited_sockets: list[socket.socket]) -> None:
        self.ports: list[tcp.Port] = []
        self.inherited_sockets = inherited_sockets
        self._reactor = reactor

    def __getattr__(self, name: str) -> object:
        return getattr(self._reactor, name)

    def listenTCP(
        self, port: int, factory: ServerFactory, backlog: int = 0, interface: str = ""
    ) -> IListeningPort:
        if self.inherited_sockets:
            return self.adopt_sockets(factory)
        if interface and ":" not in interface:
            interface = socket.gethostbyname(interface)
        return self._add_port(self._reactor.listenTCP(port, factory, BACKLOG, interface))

    def listenSSL(
        self,
        port: int,
        factory: ServerFactory,
        contextFactory: IOpenSSLContextFactory,
        backlog: int = 0,
        interface: str = "",
    ) -> IListeningPort:
        tls_factory = _NonLoggingTlsFactory(contextFactory, False, factory)
        return self.listenTCP(port, cast(ServerFactory, tls_factory), backlog, interface)

    def listenUNIX(
        self,
        address: str,
        factory: ServerFactory,
        backlog: int = 0,
        mode: int = 0o666,
        wantPID: bool = False,
    ) -> IListeningPort:
        if self.inherited_sockets:
            return self.adopt_sockets(factory)
        path = str(Path(address).absolute())
        return self._add_port(self._reactor.listenUNIX(path, factory, BACKLOG, mode, wantPID))

    def adopt_sockets(self, factory: ServerFactory) -> IListeningPort:
        if not self.inherited_sockets:
            raise OSError("systemd passed no socket")
        for inherited_socket in self.inherited_sockets:
            with inherited_socket:
                self._add_port(self._adopt_socket(inherited_socket, factory))
        return self.ports[-1]

    def _add_port(self, port: IListeningPort) -> IListeningPort:
        self.ports.append(cast(tcp.Port, port))  # `unix.Port` is a subclass of `tcp.Port`.
        return port

    def _adopt_socket(
        self, inherited_socket: socket.socket, factory: ServerFactory
    ) -> IListeningPort:
        inherited_socket.setblocking(False)
        socket_name = inherited_socket.getsockname()
        mode = Path(socket_name).stat().st_mode if isinstance(socket_name, str) else None
        port = self._reactor.adoptStreamPort(
            inherited_socket.fileno(), inherited_socket.family, factory
        )
        if mode is not None:
            # Twisted makes an adopted Unix socket world-writable and reduces its backlog.
            inherited_socket.listen(BACKLOG)
            with suppress(PermissionError):
                Path(socket_name).chmod(mode)
        return port
