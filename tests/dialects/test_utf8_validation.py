import pytest

from anvil.dialects.codec import UTF8_CHUNK_BYTES, validate_body
from anvil.errors.api import ApiError

OFFSETS = range(UTF8_CHUNK_BYTES - 4, UTF8_CHUNK_BYTES + 2)


@pytest.mark.parametrize("offset", OFFSETS)
def test_a_character_across_a_chunk_boundary_is_valid(offset):
    body = b"a" * offset + "\N{ROCKET}".encode()
    assert validate_body(body) == body


@pytest.mark.parametrize("offset", OFFSETS)
@pytest.mark.parametrize("invalid_bytes", [b"\xff", b"\xf0\x9f\x9a", b"\xf0\x9f\x9a}"])
def test_the_error_gives_the_offset_of_the_invalid_sequence(offset, invalid_bytes):
    with pytest.raises(ApiError, match=rf"not UTF-8 \(byte {offset}\)"):
        validate_body(b"a" * offset + invalid_bytes)
