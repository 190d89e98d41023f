"""Metadata removal. Pillow wrote the JPEG and GIF samples, and ComfyUI 0.3.64 wrote the others."""

from contextlib import suppress
from io import BytesIO
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anvil.media.formats import MediaFileReader, UnsupportedMediaError, strip_metadata
from anvil.testing.comfyui import encode_png, encode_png_chunk

SAMPLES = {
    path.suffix[1:]: path.read_bytes() for path in Path(__file__).with_name("samples").iterdir()
}


def sanitize_content(content):
    media_type, chunks = strip_metadata(MediaFileReader(BytesIO(content)))
    return media_type, b"".join(chunks)


@pytest.mark.parametrize("extension", sorted(SAMPLES))
def test_no_format_leaks_the_graph(extension):
    media_type, sanitized = sanitize_content(SAMPLES[extension])
    assert media_type.partition("/")[2] == extension.replace("apng", "png")
    assert b"EmptyImage" in SAMPLES[extension]
    assert b"EmptyImage" not in sanitized
    assert sanitize_content(sanitized) == (media_type, sanitized)


@pytest.mark.parametrize("extension", ["webp", "mp4", "webm"])
def test_formats_with_offsets_keep_their_length(extension):
    assert len(sanitize_content(SAMPLES[extension])[1]) == len(SAMPLES[extension])


def test_a_png_keeps_only_the_chunks_that_affect_rendering():
    gamma = encode_png_chunk(b"gAMA", b"\0\0\xb1\x8f")
    metadata_chunks = b"".join(
        encode_png_chunk(chunk_type, b"secret")
        for chunk_type in (b"iTXt", b"zTXt", b"eXIf", b"comf")
    )
    _, sanitized = sanitize_content(encode_png(4, 4, 255, metadata_chunks + gamma) + b"secret")
    assert sanitized == encode_png(4, 4, 255, gamma)


@pytest.mark.parametrize(
    "content", [b"", b"<svg onload=alert(1)></svg>", SAMPLES["png"][:-5], SAMPLES["mp4"][:-5]]
)
def test_unknown_and_truncated_files_are_rejected(content):
    with pytest.raises(UnsupportedMediaError):
        sanitize_content(content)


@given(st.sampled_from(sorted(SAMPLES)), st.dictionaries(st.integers(0, 800), st.integers(0, 255)))
def test_a_corrupt_file_is_rejected_or_does_not_grow(extension, mutations):
    content = bytes(mutations.get(index, byte) for index, byte in enumerate(SAMPLES[extension]))
    with suppress(UnsupportedMediaError):
        assert len(sanitize_content(content)[1]) <= len(content)
