"""`HttpFetcher` against a fake engine, and the private Twisted attributes that anvil uses."""

import gzip

import pytest
from twisted.internet import abstract, tcp
from twisted.web.client import HTTPConnectionPool

from anvil.testing.gateway import GatewayTestCase
from anvil.testing.llamacpp import Hold, Raw, Response
from anvil.wire.fetch import FetchError, HttpFetcher

RESPONSE_HEAD = b"HTTP/1.1 200 OK\r\nContent-Length: 5000\r\n\r\n"


class HttpFetcherTests(GatewayTestCase):
    def setUp(self):
        self.engine = self.start_fake_llama()
        self.fetcher = HttpFetcher(self.reactor)

    def fetch_response(self, response, timeout=30):
        self.engine.overrides["/x"] = response
        return self.fetcher.fetch_url(
            "GET", self.engine.url + "/x", timeout=timeout, max_bytes=1000
        )

    async def test_redirects_cookies_and_decompression_are_disabled(self):
        redirect = Response(302, b"", {"Location": "/health", "Set-Cookie": "a=b"})
        assert (await self.fetch_response(redirect)).status == 302
        compressed_body = gzip.compress(b"x" * 100_000)
        gzip_response = Response(200, compressed_body, {"Content-Encoding": "gzip"})
        assert (await self.fetch_response(gzip_response)).body == compressed_body
        assert [probe.path for probe in self.engine.probes] == ["/x", "/x"]
        assert not {"cookie", "accept-encoding"} & self.engine.probes[1].headers.keys()

    async def assert_fetch_fails(self, response, expected_failure_type, timeout=30):
        with pytest.raises(FetchError) as raised:
            await self.fetch_response(response, timeout)
        assert raised.value.failure_type == expected_failure_type

    async def test_the_timeout_applies_to_the_head(self):
        await self.assert_fetch_fails(Hold(), "timeout", timeout=0.1)

    async def test_the_timeout_applies_to_the_body(self):
        response = Raw(RESPONSE_HEAD + b"x", then="hold")
        await self.assert_fetch_fails(response, "timeout", timeout=0.1)

    async def test_a_body_over_max_bytes_is_oversized(self):
        await self.assert_fetch_fails(Raw(RESPONSE_HEAD + b"x" * 1001, then="hold"), "oversized")

    async def test_a_truncated_body_is_a_connection_failure(self):
        await self.assert_fetch_fails(Raw(RESPONSE_HEAD + b"x"), "unreachable")


def test_twisted_has_the_private_attributes_that_anvil_uses():
    epoll = pytest.importorskip("twisted.internet.epollreactor")
    assert (tcp.Connection.dataBuffer, HTTPConnectionPool._factory.noisy) == (b"", True)
    assert "_tempDataLen" in abstract.FileDescriptor.write.__code__.co_names
    poll_names = set(epoll.EPollReactor.doPoll.__code__.co_names)
    assert {"_poller", "_selectables", "_doReadOrWrite"} <= poll_names
