import pytest

from anvil.errors.api import ApiError
from anvil.media.protocols.streaming import resolve_byte_range

FILE_SIZE = 100
HUGE_NUMBER = b"9" * 40


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (b"bytes=0-0", range(1)),
        (b"BYTES=10-19", range(10, 20)),
        (b"bytes=99-", range(99, 100)),
        (b"bytes=10-100", range(10, 100)),
        (b"bytes=10-" + HUGE_NUMBER, range(10, 100)),
        (b"bytes=-1", range(99, 100)),
        (b"bytes=-100", range(100)),
        (b"bytes=-101", range(100)),
        (b"bytes=-" + HUGE_NUMBER, range(100)),
    ],
)
def test_a_single_range_is_clamped_to_the_file(header, expected):
    assert resolve_byte_range(header, FILE_SIZE) == expected


@pytest.mark.parametrize(
    "header", [b"bytes=100-", b"bytes=100-200", b"bytes=-0", b"bytes=%b-" % HUGE_NUMBER]
)
def test_a_range_outside_the_file_is_unsatisfiable(header):
    with pytest.raises(ApiError) as raised:
        resolve_byte_range(header, FILE_SIZE)
    assert (raised.value.status, raised.value.code) == (416, "bad_range")


@pytest.mark.parametrize(
    "header",
    [
        b"",
        b"bytes",
        b"bytes=",
        b"bytes=-",
        b"bytes=5",
        b"bytes=5-1",
        b"bytes=--5",
        b"bytes=1--5",
        b"bytes=+1-5",
        b"bytes=1_0-20",
        b"bytes=\xb2-\xb3",
        b"bytes=0-1,",
        b"bytes=0-1,3-4",
        b"bytes=200-300,400-",
        b"items=0-1",
        pytest.param(b"bytes=0-" + b"9" * 5000, id="over-the-digit-limit-of-int"),
    ],
)
def test_malformed_and_multiple_ranges_are_ignored(header):
    assert resolve_byte_range(header, FILE_SIZE) is None
