"""The limit on JSON nesting.

msgspec has no depth option, and only stops when the C stack runs out, tens of thousands of levels
down. Engines copy and render JSON recursively, and llama.cpp crashes before that. A typed decode
cannot enforce the limit either: it skips unknown fields and discards the earlier values of a
duplicate key, and both are relayed. So depth is measured on the bytes of each relayed value.

Each level takes two bytes, so the lengths that decoding provides exclude almost every value.
A longer value has its opening brackets counted, and is scanned only if there are too many.
"""

from msgspec import Raw

from anvil.errors.api import ApiError, make_bad_request_error

MAX_JSON_DEPTH = 1_000  # Arrays and objects inside one another, the outermost included.
MAX_SHALLOW_BYTES = 2 * MAX_JSON_DEPTH  # Valid JSON of this size cannot exceed the limit.
SCAN_CHUNK_BYTES = 2**16
DEPTH_ERROR_MESSAGE = f"The request's JSON is nested too deeply: over {MAX_JSON_DEPTH} levels."

_BRACE = ord("{")
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}'))


def make_depth_error() -> ApiError:
    return make_bad_request_error(DEPTH_ERROR_MESSAGE)


def check_depth(document: bytes | str | Raw, checked_bytes: int = 0) -> None:
    """Raise a 400 `ApiError` if JSON `document` is nested deeper than `MAX_JSON_DEPTH`.

    `checked_bytes` is at most the total length of values inside `document` that are strings or
    have passed this check. If the remainder is short, those values count from their first level.
    """
    if len(document) - checked_bytes > MAX_SHALLOW_BYTES and is_too_deep(document):
        raise make_depth_error()


def is_too_deep(document: bytes | str | Raw) -> bool:
    """Return whether JSON `document` is nested deeper than `MAX_JSON_DEPTH`, in linear time.

    The result for invalid JSON is unspecified, since no parser accepts it.
    """
    if len(document) <= MAX_SHALLOW_BYTES:
        return False
    data = document.encode(errors="replace") if isinstance(document, str) else b"" + document
    return has_many_opening_brackets(data) and _scan_for_excess_depth(data)


def has_many_opening_brackets(data: bytes) -> bool:
    """Return whether `data` has over `MAX_JSON_DEPTH` of `[` and `{`, in strings or not."""
    # `replace` uses memchr, and is ten times faster here than `count`.
    return _BRACE in data.replace(b"[", b"{").replace(b"{", b" ", MAX_JSON_DEPTH)


def _scan_for_excess_depth(document: bytes) -> bool:
    """Track the exact depth, one chunk at a time, until it exceeds the limit or the input ends."""
    depth, in_string, pending_escape = 0, False, b""
    for offset in range(0, len(document), SCAN_CHUNK_BYTES):
        chunk = pending_escape + document[offset : offset + SCAN_CHUNK_BYTES]
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        pending_escape = b"\\" if chunk.endswith(b"\\") else b""
        tokens = chunk.translate(_BRACES_TO_BRACKETS, _NON_STRUCTURAL_BYTES)
        segments = tokens.replace(b'""', b"").split(b'"')
        brackets = b"[" * depth + b"".join(segments[in_string::2])
        in_string ^= len(segments) % 2 == 0
        depth = max(0, 2 * brackets.count(b"[") - len(brackets))
        if _measure_depth(brackets + b"]" * depth) > MAX_JSON_DEPTH:
            return True
    return False


def _measure_depth(brackets: bytes) -> int:
    """Return the depth of a balanced sequence of `[` and `]`."""
    # Removing every innermost pair lowers the depth by one. Repeat while that shrinks the input
    # geometrically, and then visit the few innermost pairs that remain.
    removed_levels = 0
    while 8 * len(outer := brackets.replace(b"[]", b"")) < 7 * len(brackets):
        brackets = outer
        removed_levels += 1
    depth = max_depth = 0
    for segment in brackets.split(b"[]")[:-1]:
        depth += 2 * segment.count(b"[") - len(segment)
        max_depth = max(max_depth, depth + 1)
    return removed_levels + max_depth
