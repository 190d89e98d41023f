"""Encoding and parsing of server-sent events with JSON data, as all inference APIs use."""

CONTENT_TYPE = b"text/event-stream"
MAX_EVENT_BYTES = 16 * 2**20
MAX_EVENT_LINES = 65536
KEEP_ALIVE = b": keep-alive\n\n"
_EVENT_SEPARATOR = b"\n\ndata: "


class SseEventTooLargeError(Exception):
    """An event exceeds `MAX_EVENT_BYTES` or `MAX_EVENT_LINES`."""


class SseStreamError(Exception):
    """An event named `error`, or one with a field of that name."""

    def __init__(self, data: bytes) -> None:
        self.data = data


def encode_events(*payloads: bytes) -> bytes:
    return b"data: %b\n\n" % _EVENT_SEPARATOR.join(payloads) if payloads else b""


def encode_named_event(name: bytes, payload: bytes) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name, payload)


class SseParser:
    """An incremental parser, which accepts a stream split at any byte."""

    __slots__ = ("_buffer", "_is_after_cr")

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._is_after_cr = False

    def feed_data(self, data: bytes) -> list[bytes]:
        """Return the data of each event that `data` completes, with lines joined by spaces.

        Raise `SseStreamError` for an error event, and `SseEventTooLargeError` for an oversized one.
        """
        if self._is_after_cr or 13 in data:
            data = self._normalize_newlines(data)
        if self._buffer or data[-2:] != b"\n\n" or len(data) > MAX_EVENT_BYTES:
            data = self._extract_complete_events(data)
        if data[:6] == b"data: ":
            payloads = data[6:-2].split(_EVENT_SEPARATOR)
            if 10 not in b"".join(payloads) and all(payloads):
                return payloads
        return [payload for event in data.split(b"\n\n") if (payload := _parse_event_data(event))]

    def _normalize_newlines(self, data: bytes) -> bytes:
        if not data:
            return data
        if self._is_after_cr:
            data = data.removeprefix(b"\n")
        self._is_after_cr = data.endswith(b"\r")
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _extract_complete_events(self, data: bytes) -> bytes:
        buffer = self._buffer
        search_start = max(len(buffer) - 1, 0)
        buffer += data
        if len(buffer) > MAX_EVENT_BYTES:
            raise SseEventTooLargeError
        if (end := buffer.rfind(b"\n\n", search_start)) < 0:
            return b""
        events = bytes(buffer[: end + 2])
        del buffer[: end + 2]
        return events


def _parse_event_data(event: bytes) -> bytes:
    if len(event) > MAX_EVENT_LINES and event.count(b"\n") > MAX_EVENT_LINES:
        raise SseEventTooLargeError
    lines = []
    is_error = False
    for line in event.removeprefix(b"\xef\xbb\xbf").split(b"\n"):
        field, _, value = line.partition(b":")
        if field in (b"data", b"error"):
            lines.append(value.removeprefix(b" "))
        is_error = (
            is_error or field == b"error" or (field == b"event" and value.strip() == b"error")
        )
    if is_error:
        raise SseStreamError(b" ".join(lines))
    return b" ".join(lines)
