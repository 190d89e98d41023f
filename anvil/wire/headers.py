"""Encoding of HTTP header lines, which are stored as bytes that are ready to send."""

from collections.abc import Mapping
from urllib.parse import quote

Headers = dict[bytes, bytes]  # Names are in lower case; a repeated header's values are joined.

_PRINTABLE = bytes(range(0x20, 0x7F))


def encode_header(name: str, value: object) -> bytes:
    """Return one header line. Characters of `value` outside printable ASCII are percent-encoded."""
    return f"{name}: {quote(str(value), _PRINTABLE)}\r\n".encode()


def encode_headers(headers: Mapping[str, object]) -> bytes:
    return b"".join(encode_header(name, value) for name, value in headers.items())
