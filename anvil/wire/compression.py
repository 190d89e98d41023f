"""Incremental, size-limited decompression of request bodies."""

import zlib
lazy from compression import zstd

from anvil.wire.parser import HttpProtocolError

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
MAX_ZSTD_WINDOW_LOG = 23  # 8 MiB, the largest window that RFC 9659 allows in HTTP.
MAX_ZSTD_FRAMES = 1_024  # Each frame allocates a decoder, regardless of its size.


class _ZstdFrameDecompressor:
    """Decompress consecutive zstd frames, through the interface of a zlib decompressor."""

    unused_data = b""  # Bytes after a frame must be another frame.

    def __init__(self) -> None:
        self._frame_count = 0
        self._frame = self._start_frame()

    @property
    def eof(self) -> bool:
        return self._frame.eof

    def decompress(self, data: bytes, max_length: int) -> bytes:
        """Return at most `max_length` bytes. Input is left unread only if that many are returned.

        Raises:
            ValueError: The data is not zstd, or exceeds the window or frame limit.
        """
        chunks = []
        while data and max_length:
            if self._frame.eof:
                self._frame = self._start_frame()
            try:
                chunks.append(self._frame.decompress(data, max_length))
            except zstd.ZstdError as error:
                raise ValueError(error) from None
            max_length -= len(chunks[-1])
            data = self._frame.unused_data
        return b"".join(chunks)

    def _start_frame(self) -> zstd.ZstdDecompressor:
        self._frame_count += 1
        if self._frame_count > MAX_ZSTD_FRAMES:
            raise ValueError(f"it has over {MAX_ZSTD_FRAMES} frames")
        options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: MAX_ZSTD_WINDOW_LOG}
        return zstd.ZstdDecompressor(options=options)


class BodyDecompressor:
    """Decompresses a body as it arrives, because a large one is too slow to process in one call.

    Raises `HttpProtocolError` for an unsupported `encoding` (415), invalid data (400) or more than
    `max_bytes` of output (413).
    """

    def __init__(self, encoding: bytes, max_bytes: int) -> None:
        self._encoding = name = encoding.decode("latin-1").lower()
        if name not in ("gzip", "deflate", "zstd", "identity"):
            message = f"Content-Encoding {name[:40]!r} is not supported. Use gzip, zstd or none."
            raise HttpProtocolError(415, message)
        self.decompressed_bytes = 0
        self._max_bytes = max_bytes
        self._decompressor: zlib._Decompress | _ZstdFrameDecompressor | None = None
        if name == "zstd":
            self._decompressor = _ZstdFrameDecompressor()
        elif name != "identity":
            self._decompressor = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._chunks: list[bytes] = []

    def feed_data(self, data: bytes) -> None:
        if self._decompressor is not None:
            max_length = self._max_bytes + 1 - self.decompressed_bytes
            try:
                data = self._decompressor.decompress(data, max_length)
            except (zlib.error, ValueError) as error:
                message = f"The body is not valid {self._encoding}: {error}."
                raise HttpProtocolError(400, message) from None
            if self._decompressor.unused_data:
                raise self._make_framing_error()
        self._chunks.append(data)
        self.decompressed_bytes += len(data)
        if self.decompressed_bytes > self._max_bytes:
            message = f"The request's body is over {self._max_bytes} bytes once decompressed."
            raise HttpProtocolError(413, message)

    def finish_body(self, data: bytes) -> bytes:
        """Decompress the final `data`, and return the complete body."""
        self.feed_data(data)
        if self._decompressor is not None and not self._decompressor.eof:
            raise self._make_framing_error()
        return b"".join(self._chunks)

    def _make_framing_error(self) -> HttpProtocolError:
        return HttpProtocolError(400, f"The body is not one complete {self._encoding} stream.")
