"""Forwarding of one request to a loaded engine, and of its response, byte for byte."""

from twisted.internet.interfaces import IPushProducer

from anvil.config.sections.server import ServerConfig
from anvil.engines.relay import BodyConsumer, EngineRelay
from anvil.errors.api import ApiError
from anvil.wire.client import HttpConnectionPool
from anvil.wire.headers import Headers
from anvil.wire.request import HttpRequest
from anvil.wire.watchdog import Watchdog

# Content-Encoding is omitted, because the server has already decompressed the body.
REQUEST_HEADERS = (
    *(b"content-type", b"accept", b"authorization", b"x-api-key"),
    *(b"anthropic-version", b"anthropic-beta", b"traceparent", b"x-request-id"),
)
RESPONSE_HEADERS = (b"retry-after", b"content-encoding", b"cache-control")


async def forward_request(
    request: HttpRequest,
    path: bytes,
    body: bytes,
    pool: HttpConnectionPool,
    watchdog: Watchdog,
    server_config: ServerConfig,
) -> None:
    """Relay `request` to the engine behind `pool`, and stream the response to the client.

    Raise `ApiError` for a failure before the response has started. After that, abort the response.
    """

    def on_response_head(status: int, headers: Headers, producer: IPushProducer) -> BodyConsumer:
        content_length = headers.get(b"content-length")
        content_type = headers.get(b"content-type", b"application/octet-stream")
        request.start_response(
            status,
            content_type,
            _format_header_lines(headers, RESPONSE_HEADERS),
            int(content_length) if content_length else None,
        )
        request.registerProducer(producer, True)
        return on_response_body

    def on_response_body(data: bytes, is_last: bool) -> bool:
        (request.finish_response if is_last else request.write)(data)
        return True

    # The gateway can recognize model output, and disconnects at its own deadlines. These timeouts
    # are for other clients, so that an unresponsive engine does not hold its GPU indefinitely.
    idle_timeout_s = max(server_config.startup_timeout_s, server_config.idle_timeout_s)
    relay = EngineRelay(
        watchdog,
        on_response_head,
        server_config.total_timeout_s,
        idle_timeout_s,
        server_config.total_timeout_s,
    )
    header_lines = _format_header_lines(request.headers, REQUEST_HEADERS)
    try:
        await relay.send_request(pool, path, header_lines, body, request.method)
    except ApiError:
        if not request.is_response_started:
            raise
        request.abort_response()


def _format_header_lines(headers: Headers, names: tuple[bytes, ...]) -> bytes:
    return b"".join(b"%b: %b\r\n" % (name, headers[name]) for name in names if name in headers)
