"""JSON encoding and decoding. Text that is only relayed stays `Raw`: validated, not decoded."""

import re
import struct
from codecs import BOM_UTF8, utf_8_decode
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from msgspec import DecodeError, Raw, ValidationError
from msgspec.json import Decoder, Encoder

from anvil.dialects.json_depth import MAX_SHALLOW_BYTES, check_depth, is_too_deep, make_depth_error
from anvil.errors.api import ApiError, make_bad_request_error, make_upstream_error

JsonFields = dict[str, Any]

JSON_CONTENT_TYPE = b"application/json"
JSON_HEADER = b"Content-Type: application/json\r\n"
NULL = Raw(b"null")
EMPTY_STRING = Raw(b'""')
QUOTE, BRACKET, BRACE = b'"[{'
MAX_LONE_SURROGATES = 10_000
MAX_SEPARATORS = 250_000
UTF8_CHUNK_BYTES = 2**15  # The discarded text of a chunk this size stays in the CPU cache.
SEPARATOR_CHECK_MIN_BYTES = 2**20  # A smaller body is fast to decode, whatever its content.
# Every value but the outermost follows a comma or a bracket, so their count bounds the decoding
# work.
ALL_BUT_SEPARATORS = bytes(set(range(256)) - set(b",[{"))
# For bodies whose nested values stay undecoded.
ALL_BUT_COLONS = bytes(set(range(256)) - set(b":"))

JSON_DECODE_ERRORS = (DecodeError, RecursionError, UnicodeDecodeError)
OBJECT_DECODER: Decoder[JsonFields] = Decoder(dict[str, Raw])
ARRAY_DECODER: Decoder[list[Any]] = Decoder(list[Raw])
STRING_DECODER = Decoder(str)
ANY_DECODER: Decoder[Any] = Decoder()
encode_json = Encoder(enc_hook=dict).encode  # The config's tables are read-only mappings.

_OBJECT_ARRAY_DECODER: Decoder[list[JsonFields]] = Decoder(list[dict[str, Raw]])
# Returns a 1-tuple, in half the time of `memoryview(value)[0]`. For per-message loops.
unpack_first_byte = struct.Struct("B").unpack_from
_validate_json = Decoder(Raw).decode
_BLANK_STRING = re.compile(rb'"(?: |\\[nrt])*+"')
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F]\w\w)"
)


def validate_body(body: bytes, ignored_bytes: bytes = ALL_BUT_SEPARATORS) -> bytes:
    """Return request `body` without a byte order mark.

    Raise a 400 if it is not UTF-8, or a 413 if it has over `MAX_SEPARATORS` bytes that are not in
    `ignored_bytes`.
    """
    if (
        len(body) > SEPARATOR_CHECK_MIN_BYTES
        and len(body.translate(None, ignored_bytes)) > MAX_SEPARATORS
    ):
        message = f"The request has over {MAX_SEPARATORS} JSON separators. Send less at once."
        raise ApiError(413, "request_too_large", message)
    if body.isascii():
        return body
    view, offset = memoryview(body), 0
    try:
        while offset < len(body):
            end = offset + UTF8_CHUNK_BYTES
            offset += utf_8_decode(view[offset:end], "strict", end >= len(body))[1]
    except UnicodeDecodeError as error:
        message = f"The request is not UTF-8 (byte {offset + error.start})."
        raise make_bad_request_error(message) from None
    return body.removeprefix(BOM_UTF8)


def decode_top_level_fields(body: bytes) -> tuple[bytes, JsonFields]:
    """Return validated `body`, with any lone surrogates replaced, and its top-level fields."""
    try:
        return body, OBJECT_DECODER.decode(body)
    except JSON_DECODE_ERRORS:
        body = _replace_lone_surrogates(body)
        return body, decode_client_json(OBJECT_DECODER, body)


def decode_client_json[T](
    decoder: Decoder[T], data: bytes | Raw, subject: str = "The request"
) -> T:
    """Decode client `data`, or raise a 400 whose message starts with `subject`."""
    try:
        return decoder.decode(data)
    except ValidationError as error:
        raise make_bad_request_error(f"{subject} is not valid: {str(error)[:300]}.") from None
    except DecodeError as error:
        raise make_bad_request_error(f"{subject} is not valid JSON: {error}.") from None
    except RecursionError:
        raise make_depth_error() from None


def decode_engine_json[T](decoder: Decoder[T], data: bytes | Raw) -> T:
    """Decode engine `data`, replacing invalid UTF-8 and lone surrogates, or raise a 502."""
    try:
        try:
            return decoder.decode(data)
        except JSON_DECODE_ERRORS:
            sanitized = _replace_lone_surrogates(str(data, errors="replace").encode())
            return decoder.decode(sanitized)
    except JSON_DECODE_ERRORS as error:
        raise make_upstream_error(f"The engine's reply cannot be read: {error}.") from None


def _replace_lone_surrogates(data: bytes) -> bytes:
    """Replace each lone surrogate escape in `data` with U+FFFD.

    Otherwise a harness that truncates text inside an emoji would get a 400 on every later turn.
    """
    masked = data.replace(b"\\\\", b"\xff")  # No UTF-8 text has this byte.
    return _LONE_SURROGATE.sub(rb"\\ufffd", masked, MAX_LONE_SURROGATES).replace(b"\xff", b"\\\\")


def classify_arguments(text: str) -> Literal["complete", "empty", "truncated", "malformed"]:
    """Classify tool-call arguments: a complete JSON object, blank, truncated, or invalid."""
    if not text.startswith("{"):
        text = text.lstrip()
        if not text.startswith("{"):
            return "malformed" if text else "empty"
    try:
        _validate_json(text)
    except (DecodeError, RecursionError) as error:
        return "truncated" if "truncated" in str(error) else "malformed"
    return "malformed" if len(text) > MAX_SHALLOW_BYTES and is_too_deep(text) else "complete"


def check_value_depth(value: Raw) -> None:
    """Call `check_depth` on `value`, unless it is a string."""
    if len(value) > MAX_SHALLOW_BYTES and unpack_first_byte(value)[0] != QUOTE:
        check_depth(value)


def split_array(array: Raw | list[Raw]) -> list[Any]:
    """Return the undecoded elements of `array` in a new list."""
    return array.copy() if isinstance(array, list) else ARRAY_DECODER.decode(array)


def split_objects(array: Raw | list[Raw]) -> list[JsonFields]:
    """Return the undecoded fields of each object in `array`."""
    if isinstance(array, list):
        return [*map(OBJECT_DECODER.decode, array)]
    return _OBJECT_ARRAY_DECODER.decode(array)


def get_first_byte(value: Raw) -> int:
    """Return the first byte of `value`, which identifies its JSON type."""
    return unpack_first_byte(value)[0]  # type: ignore[no-any-return]


def is_blank(text: Raw) -> bool:
    return _BLANK_STRING.fullmatch(text) is not None


def require_string(value: Raw, subject: str) -> Raw:
    if unpack_first_byte(value)[0] != QUOTE:
        raise make_bad_request_error(f"{subject} must be a string.")
    return value


def encode_string(text: str) -> Raw:
    return Raw(encode_json(text))


def join_strings(strings: Iterable[Raw], separator: bytes = b"") -> Raw:
    """Concatenate JSON `strings` into one, without decoding them. `separator` is JSON-escaped."""
    return Raw(b'"%b"' % separator.join([memoryview(string)[1:-1] for string in strings]))


def join_paragraphs(strings: Sequence[Raw]) -> Raw:
    return strings[0] if len(strings) == 1 else join_strings(strings, rb"\n\n")
