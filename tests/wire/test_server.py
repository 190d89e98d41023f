"""The HTTP server, on an in-memory transport and a fake clock."""

import gzip

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st
from twisted.internet.defer import Deferred
from twisted.internet.task import Clock
from twisted.internet.testing import StringTransport

from anvil.wire.parser import MAX_PIPELINED_REQUESTS
from anvil.wire.request import HttpResponse
from anvil.wire.server import HttpServerFactory, HttpServerLimits
from anvil.wire.watchdog import Watchdog

GET = b"GET /a HTTP/1.1\r\nHost: h\r\n\r\n"
POST = b"POST /a HTTP/1.1\r\nHost: h\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"


class ServerStringTransport(StringTransport):
    def loseWriteConnection(self):
        self.disconnecting = True


class EchoApplication:
    """Responds with the request body, except at /hold, where the test sends the response."""

    def __init__(self):
        self.requests = []

    def admit_request(self, request):
        request.max_body_bytes = 1000
        if request.path == b"/private":
            request.send_response(HttpResponse(401))

    def handle_request(self, request):
        self.requests.append(request)
        if request.path != b"/hold":
            request.send_response(HttpResponse(200, request.body or b"empty"))

    def reject_request(self, request, error):
        request.send_response(HttpResponse(error.status, str(error).encode()))


class InMemoryHttpClient:
    def __init__(self, server=None, **limits):
        self.server = server or HttpServerFactory(
            EchoApplication(), Watchdog(Clock()), HttpServerLimits(**limits)
        )
        self.requests = self.server.application.requests
        self.transport = ServerStringTransport()
        self.connection = self.server.buildProtocol(None)
        self.connection.makeConnection(self.transport)

    def send_chunks(self, *chunks):
        for chunk in chunks:
            self.connection.dataReceived(chunk)
        received = self.transport.value()
        self.transport.clear()
        return received

    def advance_clock(self, seconds):
        self.server.watchdog.clock.pump([0.1] * int(seconds * 10))

    @property
    def is_closed(self):
        return self.transport.disconnecting


def split_at_offsets(data, offsets):
    boundaries = sorted({offset % (len(data) + 1) for offset in offsets})
    chunks = (
        data[start:end]
        for start, end in zip([0, *boundaries], [*boundaries, len(data)], strict=True)
    )
    return [chunk for chunk in chunks if chunk]


def parse_with_h11(data):
    """Return the complete requests that h11 parses from `data`, and whether it then raised."""
    connection, parsed_requests = h11.Connection(h11.SERVER), []
    connection.receive_data(data)
    try:
        while (event := connection.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
            if isinstance(event, h11.Request):
                head, body = event, b""
            elif isinstance(event, h11.Data):
                body += event.data
            elif isinstance(event, h11.EndOfMessage):
                parsed_requests.append((head.method, head.target, dict(head.headers), body))
                connection.send(h11.Response(status_code=204, headers=[]))
                connection.send(h11.EndOfMessage())
                connection.start_next_cycle()
    except h11.RemoteProtocolError, h11.LocalProtocolError:
        return parsed_requests, True
    return parsed_requests, False


@st.composite
def draw_request(draw):
    method = draw(st.sampled_from([b"GET", b"POST", b"PUT", b"DELETE"]))
    path = draw(st.from_regex(rb"/[a-g0-9/._-]{0,12}", fullmatch=True))
    names = st.from_regex(rb"X-[a-z]{1,6}", fullmatch=True)
    values = st.from_regex(rb"[!-~]([ -~]{0,10}[!-~])?", fullmatch=True)
    headers = draw(st.dictionaries(names, values, max_size=3))
    head = b"%b %b HTTP/1.1\r\nHost: h\r\n" % (method, path)
    head += b"".join(b"%b: %b\r\n" % header for header in headers.items())
    chunks = draw(st.lists(st.binary(min_size=1, max_size=30), max_size=4))
    if draw(st.booleans()):
        return head + b"Content-Length: %d\r\n\r\n%b" % (sum(map(len, chunks)), b"".join(chunks))
    body = b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)
    trailer = draw(st.sampled_from([b"", b"X-Trailer: t\r\n"]))
    return head + b"Transfer-Encoding: chunked\r\n\r\n" + body + b"0\r\n" + trailer + b"\r\n"


@given(st.lists(draw_request(), min_size=1, max_size=3), st.lists(st.integers(0), max_size=8))
def test_pipelined_requests_match_h11_at_any_split(raw_requests, offsets):
    data, client = b"".join(raw_requests), InMemoryHttpClient()
    client.send_chunks(*split_at_offsets(data, offsets))
    actual = [
        (request.method, request.path, request.headers, request.body) for request in client.requests
    ]
    assert (actual, False) == parse_with_h11(data)


@given(draw_request(), st.integers(0), st.binary(max_size=2), st.lists(st.integers(0), max_size=4))
def test_a_corrupted_request_has_the_same_framing_as_in_h11(
    raw_request, index, replacement, offsets
):
    index %= len(raw_request)
    data = raw_request[:index] + replacement + raw_request[index + 1 :]
    client = InMemoryHttpClient()
    client.send_chunks(*split_at_offsets(data, offsets))
    expected, _ = parse_with_h11(data)
    for actual, (*_, body) in zip(client.requests, expected, strict=False):
        assert actual.body == body
    unsplit_client = InMemoryHttpClient()
    unsplit_client.send_chunks(data)
    unsplit_bodies = [request.body for request in unsplit_client.requests]
    assert unsplit_bodies == [request.body for request in client.requests]


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab", 400),
        (POST + b"Content-Length: 3\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        (POST + b"Content-Length: -1\r\n\r\n", 400),
        (CHUNKED + b"zz\r\nab\r\n0\r\n\r\n", 400),
        (CHUNKED + b"1\r\nab\r\n0\r\n\r\n", 400),
        (CHUNKED + b"3e9\r\n" + b"x" * 1001, 413),
        (POST + b"Content-Length: 1001\r\n\r\n", 413),
        (POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n", 501),
        (POST + b"X: " + b"x" * 70_000, 431),
        (POST + b"X: y\r\n" * 20_000 + b"\r\n", 431),
        (b"GET /" + b"x" * 70_000 + b" HTTP/1.1\r\nHost: h\r\n\r\n", 431),
        (b"GET /a HTTP/1.1\r\n\r\n", 400),
        (b"GET /a HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n", 400),
        (b"CONNECT h:1 HTTP/1.1\r\nHost: h\r\n\r\n", 400),
        (b"\x16\x03\x01 a TLS hello", 400),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_an_invalid_request_is_rejected_and_its_connection_closed(data, status):
    client = InMemoryHttpClient()
    assert client.send_chunks(data, GET).startswith(b"HTTP/1.1 %d" % status)
    assert client.is_closed and client.requests == []


def test_100_continue_is_sent_only_for_an_admitted_request():
    head_suffix = b" HTTP/1.1\r\nHost: h\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n"
    client = InMemoryHttpClient()
    assert client.send_chunks(b"POST /a" + head_suffix) == b"HTTP/1.1 100 Continue\r\n\r\n"
    assert client.send_chunks(b"hi").endswith(b"hi")
    assert client.send_chunks(b"POST /private" + head_suffix).startswith(b"HTTP/1.1 401")


def test_head_response_has_content_length_and_no_body():
    received = InMemoryHttpClient().send_chunks(GET.replace(b"GET", b"HEAD"))
    assert received.endswith(b"Content-Length: 5\r\n\r\n")


def test_a_stream_to_an_http_1_0_client_has_no_chunks_and_ends_by_closing():
    client = InMemoryHttpClient()
    client.send_chunks(b"GET /hold HTTP/1.0\r\n\r\n")
    client.requests[0].start_response(200, b"text/plain")
    client.requests[0].write(b"one")
    client.requests[0].finish_response(b"two")
    assert client.send_chunks().endswith(b"Connection: close\r\n\r\nonetwo") and client.is_closed


def test_an_http_2_upgrade_is_ignored_and_the_body_is_read():
    offer = b"Connection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 2\r\n\r\nhi"
    assert InMemoryHttpClient().send_chunks(POST + offer).endswith(b"hi")


def test_pipelined_responses_keep_order_and_excess_data_pauses_reading():
    client = InMemoryHttpClient(max_pipelined_bytes=1000)
    assert client.send_chunks(GET.replace(b"/a", b"/hold"), GET * 200) == b""
    assert client.transport.producerState == "paused"
    client.requests[0].send_response(HttpResponse(201))
    received = client.send_chunks()
    assert received.startswith(b"HTTP/1.1 201") and received.count(b"200 OK") == 200
    assert client.transport.producerState == "producing"


def test_slow_request_body_gets_408():
    client = InMemoryHttpClient(request_timeout_s=3)
    client.send_chunks(POST + b"Content-Length: 900\r\n\r\n")
    for _ in range(4):
        received = client.send_chunks(b"x")
        client.advance_clock(1)
    assert (received + client.send_chunks()).startswith(b"HTTP/1.1 408")


def test_the_idle_timeout_exceeds_that_of_client_pools():
    client = InMemoryHttpClient()
    client.send_chunks(GET)
    client.advance_clock(100)
    assert not client.is_closed
    client.advance_clock(21)
    assert client.is_closed


def test_write_timeout_aborts_connection_and_notifies_request():
    client, disconnects = InMemoryHttpClient(write_timeout_s=5), []
    client.send_chunks(GET.replace(b"/a", b"/hold"))
    client.requests[0].on_disconnect = lambda: disconnects.append(True)
    client.advance_clock(200)
    client.connection.pauseProducing()
    client.advance_clock(4)
    assert not disconnects
    client.advance_clock(2)
    assert disconnects == [True] and client.is_closed


def test_total_buffered_bytes_are_limited_and_released():
    head = POST + b"Content-Length: 1000\r\n\r\n"
    first_client = InMemoryHttpClient(max_buffered_bytes=1500)
    first_client.send_chunks(head + b"x" * 900)
    second_client = InMemoryHttpClient(first_client.server)
    assert second_client.send_chunks(head + b"x" * 900).startswith(b"HTTP/1.1 503")
    assert first_client.send_chunks(b"x" * 100).startswith(b"HTTP/1.1 200")
    assert first_client.server.buffered_bytes == 0


def test_a_length_may_have_any_number_of_leading_zeros():
    head = POST + b"Content-Length: %b2\r\n\r\n" % (b"0" * 5000)
    assert InMemoryHttpClient().send_chunks(head, b"hi").endswith(b"\r\n\r\nhi")


@pytest.mark.parametrize("headers", [b"", b"Connection: upgrade\r\nUpgrade: h2c\r\n"])
def test_pipelined_requests_over_the_limit_get_429(headers):
    client = InMemoryHttpClient()
    received = client.send_chunks(b"GET /a HTTP/1.1\r\nHost: h\r\n%b\r\n" % headers * 5000)
    assert received.count(b"HTTP/1.1 200") == MAX_PIPELINED_REQUESTS
    assert received.rpartition(b"HTTP/1.1 ")[2].startswith(b"429") and client.is_closed


def make_gzip_request(body):
    return POST + b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


@given(st.binary(min_size=1, max_size=500), st.lists(st.integers(0, 2000), max_size=6))
def test_compressed_bodies_are_the_same_at_any_split(body, offsets):
    client = InMemoryHttpClient()
    client.send_chunks(*split_at_offsets(make_gzip_request(gzip.compress(body)) * 2, offsets))
    assert [request.body for request in client.requests] == [body, body]


def test_decompressed_size_is_limited_before_the_body_ends():
    client = InMemoryHttpClient()
    assert client.send_chunks(make_gzip_request(gzip.compress(bytes(900)))[:-4]) == b""
    assert client.server.buffered_bytes == 900
    oversized_request = make_gzip_request(gzip.compress(bytes(1001)))
    assert InMemoryHttpClient().send_chunks(oversized_request[:-4]).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    "body", [gzip.compress(b"a", mtime=0)[:-1], gzip.compress(b"a", mtime=0) + b"more"]
)
def test_a_compressed_body_must_be_one_complete_stream(body):
    assert InMemoryHttpClient().send_chunks(make_gzip_request(body)).startswith(b"HTTP/1.1 400")


def test_connection_count_is_limited():
    assert InMemoryHttpClient(max_connections=1).server.buildProtocol(None) is None


def test_shutdown_waits_for_responses_and_aborts_after_timeout():
    fast_client = InMemoryHttpClient()
    slow_client = InMemoryHttpClient(fast_client.server)
    for client in (fast_client, slow_client):
        client.send_chunks(GET.replace(b"/a", b"/hold"))
    closed = Deferred.fromCoroutine(fast_client.server.close_connections(5))
    fast_client.requests[0].send_response(HttpResponse(200))
    assert b"Connection: close" in fast_client.send_chunks() and not slow_client.is_closed
    fast_client.advance_clock(6)
    assert slow_client.is_closed and not closed.called
    for client in (fast_client, slow_client):
        client.connection.connectionLost()
    assert closed.called
