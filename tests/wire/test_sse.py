"""The SSE parser, compared with a reference implementation."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anvil.wire.sse import (
    MAX_EVENT_BYTES,
    MAX_EVENT_LINES,
    SseEventTooLargeError,
    SseParser,
    SseStreamError,
    encode_events,
)

TOKENS = [b"data: ", b"data:", b"data", b"\n", b"\n\n", b"\r", b"\r\n", b":", b" ", b"a", b"id: 1"]
STREAMS = st.lists(st.sampled_from(TOKENS) | st.binary(max_size=2), max_size=30).map(b"".join)


def parse_chunks(*chunks):
    parser = SseParser()
    return [payload for data in chunks for payload in parser.feed_data(data)]


def parse_with_reference(stream):
    payloads, data = [], []
    for line in re.split(rb"\r\n|\r|\n", stream)[:-1]:
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif not line:
            payloads.append(b" ".join(data))
            data = []
    return [payload for payload in payloads if payload]


@given(STREAMS, st.lists(st.integers(0, 80), max_size=5).map(sorted))
def test_any_stream_matches_the_reference_parser_at_any_split(stream, offsets):
    chunks = [stream[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)]
    assert parse_chunks(*chunks) == parse_chunks(stream) == parse_with_reference(stream)


def test_only_cr_and_lf_end_a_line():
    unicode_separators = "a\u2028b\x85c\x0b".encode()
    assert parse_chunks(encode_events(unicode_separators, b"d")) == [unicode_separators, b"d"]


def test_an_event_is_returned_as_soon_as_it_ends():
    parser = SseParser()
    assert parser.feed_data(b"\xef\xbb\xbfdata: a\r\n\r") == [b"a"]
    assert parser.feed_data(b"\ndata: b\r") == []
    assert parser.feed_data(b"\n") == []
    assert parser.feed_data(b"\n") == [b"b"]


@pytest.mark.parametrize("event", [b"event: error\ndata: {}\n\n", b"error: {}\n\n"])
def test_an_error_event_is_raised(event):
    with pytest.raises(SseStreamError) as raised:
        parse_chunks(event)
    assert raised.value.data == b"{}"


def test_event_size_is_limited():
    with pytest.raises(SseEventTooLargeError):
        parse_chunks(b"data: ", bytes(MAX_EVENT_BYTES))


def test_event_line_count_is_limited():
    with pytest.raises(SseEventTooLargeError):
        SseParser().feed_data(b":\n" * (MAX_EVENT_LINES + 2) + b"\n")
