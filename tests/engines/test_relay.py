"""The relay's deadlines, on a clock that the tests advance."""

from twisted.internet.defer import succeed
from twisted.internet.task import Clock

from anvil.engines.relay import EngineRelay
from anvil.wire.client import HttpConnectionPool
from anvil.wire.watchdog import Watchdog
from tests.wire.test_client import ClientStringTransport


class InMemoryPool(HttpConnectionPool):
    def open_connection(self):
        self.connection = self.buildProtocol(None)
        self.connection.makeConnection(ClientStringTransport())
        return succeed(self.connection)


def test_the_idle_timeout_does_not_apply_before_the_response_head():
    clock, results = Clock(), []
    watchdog = Watchdog(clock)
    pool = InMemoryPool(clock, watchdog, "http://127.0.0.1:1/v1")
    relay = EngineRelay(
        watchdog,
        lambda *_: lambda data, is_last: True,
        startup_timeout_s=400,
        idle_timeout_s=10,
        total_timeout_s=3600,
    )
    relay.send_request(pool, b"/chat/completions", b"", b"{}").addBoth(results.append)
    clock.pump([1] * 399)
    assert results == []
    pool.connection.dataReceived(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")
    assert results == [None]
