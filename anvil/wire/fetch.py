"""The HTTP client for everything but relaying: treq, with a timeout and a response size limit.

Redirects, cookies, gzip and connection reuse are disabled, so a request is never sent twice or to
another address.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, cast

from attrs import frozen
from treq.client import HTTPClient
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.endpoints import UNIXClientEndpoint
from twisted.internet.interfaces import IPushProducer, IStreamClientEndpoint
from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure
from twisted.web.client import URI, Agent, ResponseDone
from twisted.web.http import PotentialDataLoss
from twisted.web.http_headers import Headers
from twisted.web.iweb import IAgent, IAgentEndpointFactory, IBodyProducer, IResponse
from zope.interface import implementer

from anvil.clocks import Reactor
from anvil.wire.client import describe_failure
from anvil.wire.endpoints import create_client_endpoint
from anvil.wire.twisted_internals import create_non_logging_pool

FetchFailureType = Literal["timeout", "oversized", "unreachable"]


class FetchError(Exception):
    """A failed fetch. The message contains no address, so it is safe to show to any caller."""

    def __init__(self, failure_type: FetchFailureType, message: str) -> None:
        super().__init__(message)
        self.failure_type = failure_type


@frozen
class FetchResponse:
    status: int
    headers: Mapping[str, str]  # Names are in lower case.
    body: bytes

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300


class HttpFetcher:
    def __init__(
        self, reactor: Reactor, ca_file: Path | None = None, unix_path: str | None = None
    ) -> None:
        """Create a fetcher. If `unix_path` is set, it connects to that socket for every URL."""
        self._reactor = reactor
        self._agent = _IdentityEncodingAgent(reactor, ca_file, unix_path)

    def fetch_url(
        self,
        method: str,
        url: str,
        *,
        timeout: float,
        max_bytes: int,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        on_chunk: Callable[[bytes], object] | None = None,
    ) -> Deferred[FetchResponse]:
        """Send a request and return its response, for any status. Fail with `FetchError`.

        If `on_chunk` is given, it receives each chunk of a 2xx body, which is then not buffered. If
        it returns a Deferred, reading from the socket pauses until that fires.
        """
        # HTTPClient stores cookies, so each call creates a new one.
        response = HTTPClient(self._agent).request(
            method,
            url,
            headers=Headers({name: [value] for name, value in (headers or {}).items()}),
            data=body,
            allow_redirects=False,
            unbuffered=True,
        )
        protocol = _FetchBodyProtocol(cast(Deferred[IResponse], response), max_bytes, on_chunk)
        return protocol.start_with_timeout(timeout, self._reactor)


class _FetchBodyProtocol(Protocol):
    transport: IPushProducer  # type: ignore[assignment]  # None until the response head arrives.

    def __init__(
        self,
        response: Deferred[IResponse],
        max_bytes: int,
        on_chunk: Callable[[bytes], object] | None,
    ) -> None:
        self._result: Deferred[FetchResponse] = Deferred(
            lambda _: self._fail_fetch(CancelledError())
        )
        self._pending_response = response
        self._max_bytes = max_bytes
        self._received_bytes = 0
        self._chunks: list[bytes] = []
        self._on_chunk = on_chunk or self._chunks.append
        self._is_finished = False

    def start_with_timeout(self, timeout_s: float, reactor: Reactor) -> Deferred[FetchResponse]:
        timeout_error = FetchError("timeout", f"no response within {timeout_s:g} s")
        self._timer = reactor.callLater(timeout_s, self._fail_fetch, timeout_error)
        self._pending_response.addCallbacks(self._on_response, self._on_connection_error)
        return self._result

    def _on_response(self, response: IResponse) -> None:
        self._status = response.code
        self._headers = {
            name.decode("latin-1").lower(): values[-1].decode("latin-1")
            for name, values in response.headers.getAllRawHeaders()
        }
        if self._status >= 300:
            self._on_chunk = self._chunks.append
        response.deliverBody(self)

    def dataReceived(self, data: bytes) -> None:
        self._received_bytes += len(data)
        if self._received_bytes > self._max_bytes:
            message = f"the response is over {self._max_bytes} bytes"
            self._fail_fetch(FetchError("oversized", message))
        elif not self._is_finished:
            try:
                result = self._on_chunk(data)
            except Exception as error:  # noqa: BLE001 - propagated through the result Deferred
                self._fail_fetch(error)
            else:
                if isinstance(result, Deferred):
                    self.transport.pauseProducing()
                    result.addCallbacks(
                        self._resume_reading, lambda reason: self._fail_fetch(reason.value)
                    )

    def _resume_reading(self, _: object) -> None:
        if not self._is_finished:
            self.transport.resumeProducing()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        if not reason.check(ResponseDone, PotentialDataLoss):
            self._on_connection_error(reason)
        elif self._mark_finished():
            body = b"".join(self._chunks)
            self._result.callback(FetchResponse(self._status, self._headers, body))

    def _on_connection_error(self, reason: Failure) -> None:
        message = f"the connection failed ({describe_failure(reason)})"
        self._fail_fetch(FetchError("unreachable", message))

    def _fail_fetch(self, error: Exception) -> None:
        if not self._mark_finished():
            return
        if self.transport is None:
            self._pending_response.cancel()
        else:
            self.transport.stopProducing()
        self._result.errback(error)

    def _mark_finished(self) -> bool:
        """Cancel the timeout. Return True on the first call only."""
        is_first_call, self._is_finished = not self._is_finished, True
        if self._timer.active():
            self._timer.cancel()
        return is_first_call


@implementer(IAgent, IAgentEndpointFactory)
class _IdentityEncodingAgent:
    """Removes the encoding headers, because treq would decompress gzip without a size limit."""

    def __init__(self, reactor: Reactor, ca_file: Path | None, unix_path: str | None) -> None:
        self._unix_path = unix_path
        self._reactor = reactor
        self._ca_file = ca_file
        self._agent = Agent.usingEndpointFactory(reactor, self, create_non_logging_pool(reactor))

    def endpointForURI(self, uri: URI) -> IStreamClientEndpoint:
        if self._unix_path is not None:
            return UNIXClientEndpoint(self._reactor, self._unix_path)
        scheme, host = uri.scheme.decode(), uri.host.decode()
        return create_client_endpoint(self._reactor, scheme, host, uri.port, self._ca_file)

    def request(
        self,
        method: bytes,
        uri: bytes,
        headers: Headers | None = None,
        bodyProducer: IBodyProducer | None = None,
    ) -> Deferred[IResponse]:
        def remove_content_encoding(response: IResponse) -> IResponse:
            response.headers.removeHeader(b"content-encoding")
            return response

        if headers is not None:
            headers.removeHeader(b"accept-encoding")
        deferred: Deferred[IResponse] = self._agent.request(method, uri, headers, bodyProducer)
        return deferred.addCallback(remove_content_encoding)
