"""Request bodies with `Content-Encoding: zstd`."""

import struct
import tracemalloc
from compression import zstd

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anvil.wire.compression import MAX_ZSTD_FRAMES, MAX_ZSTD_WINDOW_LOG, BodyDecompressor
from anvil.wire.parser import HttpProtocolError
from tests.wire.test_server import POST, InMemoryHttpClient, split_at_offsets

FRAME = zstd.compress(b"abc", options={zstd.CompressionParameter.checksum_flag: 1})
SKIPPABLE_FRAME = struct.pack("<II", 0x184D2A50, 4) + b"skip"


def make_request(body):
    return POST + b"Content-Encoding: zstd\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


def compress_with_window(window_log):
    """Return a frame without a content size, whose decoder must allocate the full window."""
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: window_log})
    return compressor.compress(b"abc") + compressor.flush()


@given(st.lists(st.binary(max_size=150), min_size=1, max_size=4), st.lists(st.integers(0, 2000)))
def test_frames_are_concatenated_at_any_split(contents, split_points):
    client = InMemoryHttpClient()
    raw_request = make_request(b"".join(map(zstd.compress, contents)))
    client.send_chunks(*split_at_offsets(raw_request * 2, split_points))
    assert [request.body for request in client.requests] == [b"".join(contents)] * 2


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        pytest.param(SKIPPABLE_FRAME + FRAME + SKIPPABLE_FRAME, b"abc", id="skippable_frames"),
        pytest.param(compress_with_window(MAX_ZSTD_WINDOW_LOG), b"abc", id="largest_window"),
        pytest.param(FRAME * MAX_ZSTD_FRAMES, b"abc" * MAX_ZSTD_FRAMES, id="max_frames"),
        pytest.param(zstd.compress(bytes(2**24)), bytes(2**24), id="larger_than_the_window"),
    ],
)
def test_a_body_at_the_limits_is_decompressed(body, expected):
    assert BodyDecompressor(b"ZSTD", len(expected)).finish_body(body) == expected


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        pytest.param(b"", "not one complete zstd stream", id="empty"),
        pytest.param(FRAME[:-1], "not one complete zstd stream", id="truncated"),
        pytest.param(FRAME + FRAME[:3], "not one complete zstd stream", id="partial_second_frame"),
        pytest.param(FRAME + b"trailing garbage", "not valid zstd", id="trailing_garbage"),
        pytest.param(FRAME + b"\n", "zstd", id="trailing_byte"),
        pytest.param(FRAME[:-4] + bytes(4), "checksum", id="wrong_checksum"),
        pytest.param(b'{"model": "a"}', "not valid zstd", id="uncompressed"),
        pytest.param(compress_with_window(MAX_ZSTD_WINDOW_LOG + 1), "memory", id="large_window"),
        pytest.param(FRAME * (MAX_ZSTD_FRAMES + 1), "over 1024 frames", id="too_many_frames"),
    ],
)
def test_an_invalid_body_is_rejected(body, expected_message):
    with pytest.raises(HttpProtocolError, match=expected_message) as raised:
        BodyDecompressor(b"zstd", 2**20).finish_body(body)
    assert raised.value.status == 400


@pytest.mark.parametrize("frame_sizes", [[1001], [1000, 1], [1001, 1], [400, 400, 400]])
def test_the_size_limit_covers_all_frames_before_the_body_ends(frame_sizes):
    body = b"".join(zstd.compress(bytes(size)) for size in frame_sizes) + FRAME
    partial_request = make_request(body)[: -len(FRAME)]
    assert InMemoryHttpClient().send_chunks(partial_request).startswith(b"HTTP/1.1 413")


def test_decompression_stops_at_the_size_limit():
    body = zstd.compress(bytes(2**26))
    tracemalloc.start()
    try:
        with pytest.raises(HttpProtocolError, match="once decompressed"):
            BodyDecompressor(b"zstd", 2**16).finish_body(body)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
