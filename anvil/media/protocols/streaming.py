"""Streamed responses with backpressure: artifact downloads and job events."""

from collections.abc import AsyncIterator

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IPushProducer
from werkzeug.http import parse_range_header
from zope.interface import implementer

from anvil.errors.api import ApiError
from anvil.media.caller_api import CallerMediaApi
from anvil.wire.headers import encode_headers
from anvil.wire.request import HttpRequest


@implementer(IPushProducer)
class _BackpressureProducer:
    def __init__(self) -> None:
        self.resumed: Deferred[None] | None = None

    def pauseProducing(self) -> None:
        self.resumed = self.resumed or Deferred()

    def resumeProducing(self) -> None:
        resumed, self.resumed = self.resumed, None
        if resumed is not None:
            resumed.callback(None)

    def stopProducing(self) -> None:
        """Do nothing, because the handler is cancelled when the client disconnects."""


async def stream_chunks(request: HttpRequest, chunks: AsyncIterator[bytes]) -> None:
    """Write `chunks` and finish the response. Read no chunk while the transport is paused."""
    request.registerProducer(producer := _BackpressureProducer(), True)
    async for chunk in chunks:
        request.write(chunk)
        if producer.resumed is not None:
            await producer.resumed
    request.finish_response()


def resolve_byte_range(header: bytes, size: int) -> range | None:
    """Return the offsets that the `Range` header selects from a file of `size` bytes.

    Return None for a malformed header, another unit or multiple ranges, which HTTP lets a server
    ignore. Raise a 416 `ApiError` if the range selects no byte.
    """
    value = header.strip().decode("latin-1")
    parsed = parse_range_header(value)
    if value.lower() == "bytes=-0":  # Valid but unsatisfiable. Werkzeug treats it as malformed.
        byte_range = range(0)
    elif parsed and parsed.units == "bytes" and len(parsed.ranges) == 1:
        # A suffix longer than the file selects all of it. `range_for_length` would reject it.
        [(start, stop)] = parsed.ranges
        byte_range = range(size)[start:stop]
    else:
        return None
    if not byte_range:
        message = f"The artifact has {size} bytes, and the Range header selects none of them."
        raise ApiError(416, "bad_range", message, headers={"Content-Range": f"bytes */{size}"})
    return byte_range


async def serve_artifact(request: HttpRequest, media_api: CallerMediaApi, artifact_id: str) -> None:
    job, artifact = await media_api.get_artifact(artifact_id)
    artifact_store = media_api.service.artifact_store
    size, etag = artifact.size, f'"{artifact.sha256}"'
    await artifact_store.check_artifact_file(job, artifact)
    headers = {
        "Accept-Ranges": "bytes",
        "Cache-Control": "private, no-store",
        "Content-Disposition": f'inline; filename="{artifact.filename}"',
        "ETag": etag,
        "X-Content-Type-Options": "nosniff",
    }
    has_body = request.method != b"HEAD"
    is_etag_current = request.headers.get(b"if-range", etag.encode()) == etag.encode()
    range_header = request.headers.get(b"range", b"")
    requested_range = (
        resolve_byte_range(range_header, size) if has_body and is_etag_current else None
    )
    if requested_range:
        headers["Content-Range"] = f"bytes {requested_range[0]}-{requested_range[-1]}/{size}"
    byte_range = requested_range or range(size)
    status = 206 if requested_range else 200
    request.start_response(
        status, artifact.media_type.encode(), encode_headers(headers), len(byte_range)
    )
    body_range = byte_range if has_body else range(0)
    await stream_chunks(request, artifact_store.read_artifact(job, artifact, body_range))
