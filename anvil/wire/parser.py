"""An incremental HTTP request parser built on llhttp. It performs no I/O."""

from collections import deque

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, parse_url

from anvil.wire.headers import Headers
from anvil.wire.request import HttpChannel, HttpRequest

MAX_HEAD_BYTES = 64 * 1024
# One read could contain thousands of requests, all of which would run in one reactor iteration.
MAX_PIPELINED_REQUESTS = 256


class HttpProtocolError(Exception):
    """A request is not valid HTTP or exceeds a limit. `status` is the response status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def _make_head_too_large_error() -> HttpProtocolError:
    return HttpProtocolError(431, f"The request's headers are over {MAX_HEAD_BYTES} bytes.")


class HttpRequestQueueParser:
    """Appends a request to `requests` after its head, and sets its `is_complete` after its body."""

    def __init__(self, channel: HttpChannel) -> None:
        self.requests: deque[HttpRequest] = deque()
        self.partial_bytes = 0  # Bytes received of the incomplete body.
        self.is_in_message = False
        self._channel = channel
        self._target = b""
        self._headers: Headers = {}
        self._head_bytes = 0
        self._bytes_since_progress = 0  # Since the last head, body byte or end of a message.
        self._request: HttpRequest | None = None
        self._unread_chunks: list[bytes] = []
        self._body_chunks: list[bytes] = []
        self.on_body = self._unread_chunks.append
        self._llhttp = HttpRequestParser(self)

    def feed_data(self, data: bytes) -> None:
        while True:
            self._bytes_since_progress += len(data)
            try:
                self._llhttp.feed_data(data)
                break
            except HttpParserUpgrade as upgrade:
                data = self._restart_without_upgrade() + data[upgrade.args[0] :]
            except HttpParserError as error:
                if isinstance(error.__context__, HttpProtocolError):
                    raise error.__context__ from None
                raise HttpProtocolError(400, f"The request is not valid HTTP: {error}.") from None
        if self._unread_chunks:
            # Join the chunks of each read, so that small chunks use no more memory than large ones.
            self._body_chunks.append(b"".join(self._unread_chunks))
            self._unread_chunks.clear()
            self.partial_bytes += len(self._body_chunks[-1])
            self._bytes_since_progress = 0
        if self._bytes_since_progress > MAX_HEAD_BYTES:
            raise _make_head_too_large_error()

    def pop_partial_body(self) -> bytes:
        """Remove and return the body bytes received so far. `request.body` will exclude them."""
        body = b"".join(self._body_chunks)
        self._body_chunks.clear()
        return body

    def discard_partial_request(self) -> None:
        """Free the incomplete body immediately, because the connection may stay open."""
        self._body_chunks.clear()
        self._request = None
        self.partial_bytes = 0

    def break_reference_cycles(self) -> None:
        """Drop llhttp and the channel, which both hold references to this parser."""
        del self._llhttp, self._channel

    def on_url(self, part: bytes) -> None:
        self.is_in_message = True
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if not name:
            return
        self._head_bytes += len(name) + len(value) + 4
        if self._head_bytes > MAX_HEAD_BYTES:
            raise _make_head_too_large_error()
        name, value, headers = name.lower(), value.rstrip(), self._headers
        headers[name] = b"%b, %b" % (headers[name], value) if name in headers else value

    def on_headers_complete(self) -> None:
        llhttp, headers, target = self._llhttp, self._headers, self._target
        if llhttp.should_upgrade():
            return
        version = llhttp.get_http_version()
        if version != "1.1" and version != "1.0":
            raise HttpProtocolError(505, "Use HTTP/1.1.")
        if self._head_bytes + len(target) > MAX_HEAD_BYTES:
            raise _make_head_too_large_error()
        if version == "1.1" and b"," in headers.get(b"host", b","):
            raise HttpProtocolError(400, "An HTTP/1.1 request needs exactly one Host header.")
        if headers.get(b"transfer-encoding", b"chunked").lower() != b"chunked":
            raise HttpProtocolError(501, "The only Transfer-Encoding supported is chunked.")
        if len(self.requests) >= MAX_PIPELINED_REQUESTS:
            message = f"Over {MAX_PIPELINED_REQUESTS} requests are waiting on one connection."
            raise HttpProtocolError(429, message)
        if target.startswith(b"http"):
            url = parse_url(target)
            target = b"%b?%b" % (url.path or b"/", url.query or b"")
        self._request = HttpRequest(
            self._channel,
            llhttp.get_method(),
            target,
            headers,
            is_http_1_0=version == "1.0",
            keep_alive=llhttp.should_keep_alive(),
        )
        self.requests.append(self._request)
        self._headers = {}  # Collects trailers, which are discarded.
        self._bytes_since_progress = 0

    def on_message_complete(self) -> None:
        if (request := self._request) is None:
            return
        request.body = b"".join(self._body_chunks + self._unread_chunks)
        request.is_complete = True
        self._unread_chunks.clear()
        self._body_chunks.clear()
        self._request, self._target, self._headers, self.is_in_message = None, b"", {}, False
        self._head_bytes = self._bytes_since_progress = self.partial_bytes = 0

    def _restart_without_upgrade(self) -> bytes:
        """Replace llhttp, and return the head without its Upgrade header, to be parsed again.

        llhttp skips the body of a request that offers an upgrade, such as to HTTP/2.
        """
        method, target, headers = self._llhttp.get_method(), self._target, self._headers
        if headers.pop(b"upgrade", None) is None or method == b"CONNECT":
            raise HttpProtocolError(400, "This is not a proxy.")
        version = self._llhttp.get_http_version().encode()
        request_line = b"%b %b HTTP/%b\r\n" % (method, target, version)
        head = request_line + b"".join(b"%b: %b\r\n" % header for header in headers.items())
        self._target, self._headers, self._head_bytes, self._bytes_since_progress = b"", {}, 0, 0
        self._llhttp = HttpRequestParser(self)
        return head + b"\r\n"
