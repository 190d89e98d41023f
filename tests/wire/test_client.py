"""The relay's HTTP client, on an in-memory transport."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from twisted.internet.testing import MemoryReactorClock, StringTransport

from anvil.wire.client import HttpConnectionPool
from anvil.wire.watchdog import Watchdog
from tests.wire.test_server import split_at_offsets

STATUS_LINE_OK = b"HTTP/1.1 200 OK\r\n"
RESPONSES = [
    STATUS_LINE_OK + b"Content-Length: 5\r\n\r\nhello",
    STATUS_LINE_OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n",
    b"HTTP/1.1 100 Continue\r\n\r\n" + STATUS_LINE_OK + b"Content-Length: 5\r\n\r\nhello",
]


class ClientStringTransport(StringTransport):
    def setTcpNoDelay(self, enabled):
        pass


class ClientExchange:
    def __init__(self):
        self.clock = MemoryReactorClock()
        self.pool = HttpConnectionPool(self.clock, Watchdog(self.clock), "http://127.0.0.1:1/v1")
        self.connection = self.pool.buildProtocol(None)
        self.connection.makeConnection(ClientStringTransport())
        self.connection.send_request(b"head", b"body", self)
        self.status, self.data, self.result = None, b"", None

    def receive_chunks(self, *chunks):
        for chunk in chunks:
            self.connection.dataReceived(chunk)
        return self

    def on_response_head(self, status, headers):
        self.status = status
        return True

    def on_response_body(self, data, is_last):
        self.data += data
        self.result = "complete" if is_last else None

    def on_connection_error(self, reason):
        self.result = reason


@given(st.sampled_from(RESPONSES), st.lists(st.integers(0), max_size=20))
def test_a_response_is_the_same_at_any_split(response, offsets):
    exchange = ClientExchange().receive_chunks(*split_at_offsets(response, offsets))
    assert (exchange.status, exchange.data, exchange.result) == (200, b"hello", "complete")


@given(st.sampled_from(RESPONSES), st.integers(1, 40))
def test_truncated_response_is_a_connection_error(response, missing_bytes):
    exchange = ClientExchange().receive_chunks(response[:-missing_bytes])
    exchange.connection.connectionLost()
    assert "closed the connection" in exchange.result


def test_a_response_without_a_length_ends_when_the_connection_closes():
    exchange = ClientExchange().receive_chunks(STATUS_LINE_OK + b"\r\nhello")
    exchange.connection.connectionLost()
    assert (exchange.data, exchange.result) == (b"hello", "complete")


@pytest.mark.parametrize(
    "response", [b"nonsense", STATUS_LINE_OK + b"X: " + b"x" * 70_000, RESPONSES[0] * 2]
)
def test_an_invalid_response_closes_its_connection(response):
    exchange = ClientExchange().receive_chunks(response)
    assert exchange.result not in (None, "complete")
    assert exchange.pool.pop_idle_connection() is None


def test_an_idle_connection_is_reused_but_expires_before_an_engine_would_close_it():
    exchange = ClientExchange().receive_chunks(RESPONSES[0])
    assert exchange.pool.pop_idle_connection() is exchange.connection
    exchange = ClientExchange().receive_chunks(RESPONSES[0])
    exchange.clock.pump([0.1] * 19)
    assert exchange.pool.pop_idle_connection() is None
    assert exchange.connection.transport.disconnecting


def test_unsolicited_data_closes_an_idle_connection():
    exchange = ClientExchange().receive_chunks(RESPONSES[0], RESPONSES[0])
    assert exchange.pool.pop_idle_connection() is None
