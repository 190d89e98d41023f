"""Detection of image and video formats by magic number, and removal of their metadata.

ComfyUI writes the complete graph, with its prompts and model names, into the files that it saves.
No image data is decoded: each parser only seeks from one header to the next.
"""

import re
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

CHUNK_BYTES = 256 * 1024


class UnsupportedMediaError(Exception):
    """The file has an unknown format, or is truncated or malformed."""


class ByteRangeEdit(NamedTuple):
    """An edit that replaces the bytes from `start` up to `end` with `replacement`."""

    start: int
    end: int
    replacement: bytes = b""


class MediaFileReader:
    """Reads a file at any offset. A read past the end raises `UnsupportedMediaError`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = file.seek(0, 2)

    def read_bytes(self, start: int, byte_count: int) -> bytes:
        self.check_bounds(start + byte_count)
        self._file.seek(start)
        return self._file.read(byte_count)

    def read_integer(self, start: int, byte_count: int) -> int:
        return int.from_bytes(self.read_bytes(start, byte_count))

    def check_bounds(self, end: int) -> int:
        if end > self.size:
            raise UnsupportedMediaError
        return end


# Every chunk that affects rendering. A denylist would miss private chunks, such as `comf`.
PNG_ALLOWED_CHUNKS = (
    b"IHDR PLTE IDAT tRNS cHRM gAMA iCCP sBIT sRGB cICP mDCV cLLI bKGD pHYs acTL fcTL fdAT"
)
WEBP_ALLOWED_CHUNKS = (b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF", b"ICCP")
WEBP_METADATA_FLAGS = 0b1100
JPEG_ALLOWED_SEGMENTS = (0xE0, 0xE2, 0xEE)  # JFIF, the colour profile and Adobe's colour transform.
JPEG_START_OF_SCAN = 0xDA  # The image data follows this marker.
EBML_SEGMENT, EBML_TAGS, EBML_VOID = 0x18538067, 0x1254C367, b"\xec"


def _iter_png_edits(source: MediaFileReader) -> Iterator[ByteRangeEdit]:
    start, allowed_chunks = 8, PNG_ALLOWED_CHUNKS.split()
    while True:
        chunk_type = source.read_bytes(start + 4, 4)
        end = source.check_bounds(start + 12 + source.read_integer(start, 4))
        if chunk_type == b"IEND":
            yield ByteRangeEdit(end, source.size)
            return
        if chunk_type not in allowed_chunks:
            yield ByteRangeEdit(start, end)
        start = end


def _iter_jpeg_edits(source: MediaFileReader) -> Iterator[ByteRangeEdit]:
    start = 2
    while (marker := source.read_integer(start + 1, 1)) != JPEG_START_OF_SCAN:
        end = source.check_bounds(start + 2 + source.read_integer(start + 2, 2))
        if marker >= 0xE0 and marker not in JPEG_ALLOWED_SEGMENTS:
            yield ByteRangeEdit(start, end)
        start = end


def _iter_gif_edits(source: MediaFileReader) -> Iterator[ByteRangeEdit]:
    def get_palette_size(flags_offset: int) -> int:
        flags = source.read_integer(flags_offset, 1)
        return 6 << (flags & 7) if flags & 0x80 else 0

    start = 13 + get_palette_size(10)
    while source.read_bytes(start, 1) != b";":
        label = source.read_bytes(start, 2)
        end = start + (11 + get_palette_size(start + 9) if label.startswith(b",") else 2)
        while length := source.read_integer(end, 1):
            end += 1 + length
        if label == b"!\xfe" or (label == b"!\xff" and source.read_bytes(start + 3, 3) == b"XMP"):
            yield ByteRangeEdit(start, end + 1)
        start = end + 1


# The formats below hold sizes and offsets, so their metadata becomes padding of the same length.


def _iter_webp_edits(source: MediaFileReader) -> Iterator[ByteRangeEdit]:
    start = 12
    while start < source.size:
        chunk_type, length_field = source.read_bytes(start, 4), source.read_bytes(start + 4, 4)
        size = int.from_bytes(length_field, "little")
        end = source.check_bounds(start + 8 + size + size % 2)
        if chunk_type == b"VP8X" and size:
            flags = source.read_integer(start + 8, 1) & ~WEBP_METADATA_FLAGS
            yield ByteRangeEdit(start + 8, start + 9, bytes([flags]))
        elif chunk_type not in WEBP_ALLOWED_CHUNKS:
            yield _make_padding_edit(start, end, b"JUNK" + length_field)
        start = end


def _iter_mp4_edits(
    source: MediaFileReader, start: int = 0, stop: int | None = None, depth: int = 0
) -> Iterator[ByteRangeEdit]:
    stop = source.size if stop is None else stop
    while start < stop:
        size, box_type = source.read_integer(start, 4), source.read_bytes(start + 4, 4)
        body_start = start + 8
        if size == 1:
            size, body_start = source.read_integer(body_start, 8), body_start + 8
        end = start + size if size else stop
        if not body_start <= end <= stop:
            raise UnsupportedMediaError
        if (box_type, depth) in ((b"moov", 0), (b"trak", 1)):
            yield from _iter_mp4_edits(source, body_start, end, depth + 1)
        elif box_type in (b"udta", b"meta", b"uuid"):
            extended_size = source.read_bytes(start + 8, body_start - start - 8)
            yield _make_padding_edit(start + 4, end, b"free" + extended_size)
        start = end


def _iter_webm_edits(source: MediaFileReader) -> Iterator[ByteRangeEdit]:
    def read_varint(start: int) -> tuple[int, int]:
        """Return an EBML integer, including its length marker bit, and its width in bytes."""
        width = 9 - source.read_integer(start, 1).bit_length()  # Leading zeros encode the width.
        return source.read_integer(start, width), width

    start = 0
    while start < source.size:
        element_id, id_width = read_varint(start)
        size, size_width = read_varint(start + id_width)
        body_start, size_mask = start + id_width + size_width, (1 << 7 * size_width) - 1
        should_descend = element_id == EBML_SEGMENT or size & size_mask == size_mask
        end = body_start if should_descend else source.check_bounds(body_start + (size & size_mask))
        if element_id == EBML_TAGS and end - start >= 9:
            void_header = EBML_VOID + (1 << 56 | end - start - 9).to_bytes(8)
            yield _make_padding_edit(start, end, void_header)
        start = end


def _make_padding_edit(start: int, end: int, header: bytes) -> ByteRangeEdit:
    return ByteRangeEdit(start, end, header.ljust(end - start, b"\0"))


FORMATS: dict[str, tuple[bytes, Callable[[MediaFileReader], Iterator[ByteRangeEdit]]]] = {
    "image/png": (rb"\x89PNG\r\n\x1a\n", _iter_png_edits),
    "image/jpeg": (rb"\xff\xd8\xff", _iter_jpeg_edits),
    "image/gif": (rb"GIF8[79]a", _iter_gif_edits),
    "image/webp": (rb"RIFF....WEBP", _iter_webp_edits),
    # AVIF and HEIF share the container, but store their image index in the `meta` box.
    "video/mp4": (rb"....ftyp(?!avi[fs]|hei[cx]|m[is]f1)", _iter_mp4_edits),
    "video/webm": (rb"\x1a\x45\xdf\xa3", _iter_webm_edits),
}


def strip_metadata(source: MediaFileReader) -> tuple[str, Iterator[bytes]]:
    """Return the media type of `source`, and an iterator over its content without metadata.

    The call and the iterator both may raise `UnsupportedMediaError`.
    """
    magic = source.read_bytes(0, 12)
    for media_type, (signature, iter_edits) in FORMATS.items():
        if re.match(signature, magic, re.DOTALL):
            return media_type, _apply_edits(source, iter_edits(source))
    raise UnsupportedMediaError


def _apply_edits(source: MediaFileReader, edits: Iterator[ByteRangeEdit]) -> Iterator[bytes]:
    def read_range(start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, CHUNK_BYTES):
            yield source.read_bytes(offset, min(CHUNK_BYTES, end - offset))

    position = 0
    for edit in edits:
        yield from read_range(position, edit.start)
        yield edit.replacement
        position = edit.end
    yield from read_range(position, source.size)
