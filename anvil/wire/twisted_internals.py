"""Every use of Twisted's private attributes."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import cast

from twisted.internet import main, tcp
from twisted.internet.interfaces import IConsumer, IPushProducer, ITCPTransport, ITransport
lazy from twisted.internet.epollreactor import EPollReactor
lazy from twisted.web.client import HTTPConnectionPool

from anvil.clocks import Reactor

SendFunction = Callable[[bytes], None]


class StreamTransport(ITCPTransport, IConsumer, IPushProducer):
    """The interfaces that anvil's HTTP protocols use of a TCP, TLS or Unix transport."""

    bufferSize: int


def make_send_function(transport: ITransport) -> SendFunction:
    """Return a `transport.write` that sends immediately if the write buffer is empty.

    Twisted would wait until the next reactor iteration.
    """
    if not isinstance(transport, tcp.Connection):  # TLS, or a test's transport.
        return transport.write
    send_now = transport.getHandle().send

    def send_data(data: bytes) -> None:
        if not (transport.dataBuffer or transport._tempDataLen):
            try:
                sent_bytes = send_now(data)
            except OSError:  # The socket is full or broken. `transport.write` handles both.
                sent_bytes = 0
            if sent_bytes == len(data):
                return
            data = data[sent_bytes:]
        transport.write(data)

    return send_data


def send_buffers(transport: ITransport, buffers: Sequence[bytes]) -> None:
    """Send `buffers` as `make_send_function` does, without first copying them into one."""
    sent_bytes = 0
    if isinstance(transport, tcp.Connection) and not (
        transport.dataBuffer or transport._tempDataLen
    ):
        with suppress(OSError):
            sent_bytes = transport.getHandle().sendmsg(buffers)
    for buffer in buffers:
        transport.write(buffer[sent_bytes:])
        sent_bytes = max(0, sent_bytes - len(buffer))


def free_write_buffer(transport: ITransport) -> None:
    """Free the write buffer of a closed `transport`.

    Twisted's reference cycles would otherwise retain it until the next garbage collection.
    """
    transport = getattr(transport, "transport", transport)  # The socket beneath TLS.
    if isinstance(transport, tcp.Connection):
        transport.dataBuffer, transport._tempDataBuffer, transport._tempDataLen = b"", [], 0


def create_non_logging_pool(reactor: Reactor) -> HTTPConnectionPool:
    """Return a non-persistent pool for an Agent, which does not log each probe's connection."""

    class NonLoggingFactory(HTTPConnectionPool._factory):  # type: ignore[misc,valid-type]
        noisy = False

    class NonLoggingPool(HTTPConnectionPool):
        _factory = NonLoggingFactory

    return NonLoggingPool(reactor, persistent=False)  # type: ignore[no-untyped-call]


class _MonotonicTimeMixin:
    """Base `seconds`, and so every timer, on a clock that wall-clock changes do not affect."""

    seconds = staticmethod(time.monotonic)


class _DirectEpollMixin:
    """Dispatch epoll events without Twisted's per-event log contexts."""

    def doPoll(self: EPollReactor, timeout: float | None) -> None:  # type: ignore[misc]
        selectables = self._selectables
        timeout_s = -1 if timeout is None else timeout
        for descriptor, event in self._poller.poll(timeout_s, len(selectables)):
            if (selectable := selectables.get(descriptor)) is not None:
                self._doReadOrWrite(selectable, descriptor, event)

    doIteration = doPoll


def install_reactor() -> Reactor:
    """Install and return a monotonic subclass of the selected reactor, or of the default one.

    `twistd --reactor` installs its reactor before anvil is loaded, so that instance is replaced.
    Call this before anything uses the global reactor. Later calls return the same instance.
    """
    selected = import_module("twisted.internet.reactor")
    if isinstance(selected, _MonotonicTimeMixin):
        return cast(Reactor, selected)
    bases: tuple[type, ...] = (_MonotonicTimeMixin, type(selected))
    if sys.platform == "linux" and isinstance(selected, EPollReactor):
        bases = (_DirectEpollMixin, *bases)
    selected.removeReader(selected.waker)
    selected.waker.connectionLost(None)
    del sys.modules["twisted.internet.reactor"]
    reactor: Reactor = type(f"Monotonic{type(selected).__name__}", bases, {})()
    main.installReactor(reactor)
    return reactor
