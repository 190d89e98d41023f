"""A parser for the header of a GGUF file, which reads none of the weights.

The gguf package builds an array for each token of the vocabulary, which takes seconds per model.
"""

import math
import mmap
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attrs import frozen

MAX_HEADER_BYTES = 256 * 2**20
MAX_ENTRIES = 2**16  # Limits the key count and the tensor count separately.
MAX_ARRAY_ITEMS = 1024  # Enough for a value per layer. Longer arrays describe the vocabulary.
MAX_STRINGS = 2**23

_STRING_TYPE, _ARRAY_TYPE = 8, 9
_STRUCT_FORMATS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_SHARD_PATTERN = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)

# Matches a batch of short strings, each a 64-bit length and its bytes, without a Python loop.
_STRING_BATCH_SIZE = 512
_SHORT_STRINGS_PATTERN = re.compile(
    b"(?:%b){%d}+"
    % (b"|".join(rb"\x%02x\0{7}.{%d}" % (size, size) for size in range(256)), _STRING_BATCH_SIZE),
    re.DOTALL,
)

FILE_TYPES = frozendict(
    {
        **dict(enumerate(("F32", "F16", "Q4_0", "Q4_1"))),
        **dict(enumerate(("Q8_0", "Q5_0", "Q5_1", "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L"), start=7)),
        **dict(enumerate(("Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "IQ2_XXS"), start=14)),
        **dict(enumerate(("IQ2_XS", "Q2_K_S", "IQ3_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL"), start=20)),
        **dict(
            enumerate(("IQ3_S", "IQ3_M", "IQ2_S", "IQ2_M", "IQ4_XS", "IQ1_M", "BF16"), start=26)
        ),
        **dict(enumerate(("TQ1_0", "TQ2_0", "MXFP4_MOE", "NVFP4", "Q1_0"), start=36)),
    }
)


class InvalidModelError(ValueError):
    """A model's files cannot be used. The caller prefixes the message with the model's name."""


@frozen
class GgufHeader:
    metadata: Mapping[str, Any]  # Omits arrays longer than MAX_ARRAY_ITEMS.
    parameter_count: int  # Excludes the model's other shards.

    def get_architecture_value(self, key: str) -> Any:
        """Return the value of `ARCHITECTURE.key`, such as `llama.context_length`, or None."""
        return self.metadata.get(f"{self.metadata.get('general.architecture')}.{key}")


def read_header(path: Path) -> GgufHeader:
    """Parse the header of `path`, which blocks for tens of milliseconds.

    Raise `InvalidModelError` if it is malformed, or `OSError` if it is unreadable.
    """
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise InvalidModelError("is not a GGUF file")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _GgufReader(data).parse_header()


def list_shards(path: Path) -> list[Path]:
    """Return the paths of all shards of the model at `path`, in order. Some may not exist."""
    match = _SHARD_PATTERN.fullmatch(path.name)
    if match is None or not int(match[2]):
        return [path]
    stem, shard_count, suffix = match.groups()
    return [
        path.with_name(f"{stem}-{shard_number:05}-of-{shard_count}{suffix}")
        for shard_number in range(1, int(shard_count) + 1)
    ]


def get_model_name(path: Path) -> str:
    """Return the file name without its suffix and shard number."""
    return match[1] if (match := _SHARD_PATTERN.fullmatch(path.name)) else path.stem


class _GgufReader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._offset = 4

    def parse_header(self) -> GgufHeader:
        version, tensor_count, key_count = self._unpack_values("IQQ")
        if version not in (2, 3):
            raise InvalidModelError("is not little-endian GGUF of version 2 or 3")
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise InvalidModelError(f"declares over {MAX_ENTRIES} keys or tensors")
        pairs = (
            (self._read_string(), self._read_value(*self._unpack_values("I")))
            for _ in range(key_count)
        )
        metadata = {key: value for key, value in pairs if value is not None}
        tensors = [self._read_tensor_info() for _ in range(tensor_count)]
        # No tensor type takes less than a bit for each weight.
        if any(
            self._offset + offset + element_count // 8 > len(self._data)
            for element_count, offset in tensors
        ):
            raise InvalidModelError("is truncated; download it again")
        return GgufHeader(metadata, sum(element_count for element_count, _ in tensors))

    def _read_tensor_info(self) -> tuple[int, int]:
        """Return the next tensor's element count and data offset."""
        self._skip_bytes(*self._unpack_values("Q"))
        (dimension_count,) = self._unpack_values("I")
        if dimension_count > 8:
            raise InvalidModelError("has a corrupt tensor table")
        *shape, _, offset = self._unpack_values(f"{dimension_count}QIQ")
        return math.prod(shape), offset

    def _read_value(self, value_type: int) -> Any:
        if value_type == _ARRAY_TYPE:
            return self._read_array(*self._unpack_values("IQ"))
        return (
            self._read_string()
            if value_type == _STRING_TYPE
            else self._unpack_values(_get_struct_format(value_type))[0]
        )

    def _read_array(self, value_type: int, item_count: int) -> list[Any] | None:
        """Return the next array, or skip it and return None if it exceeds `MAX_ARRAY_ITEMS`."""
        item_bytes = (
            0 if value_type == _STRING_TYPE else struct.calcsize(_get_struct_format(value_type))
        )
        if item_count <= MAX_ARRAY_ITEMS:
            return [self._read_value(value_type) for _ in range(item_count)]
        if item_bytes:
            self._skip_bytes(item_count * item_bytes)
        else:
            self._skip_strings(item_count)
        return None

    def _skip_strings(self, string_count: int) -> None:
        if string_count > MAX_STRINGS:
            raise InvalidModelError(f"declares a vocabulary of over {MAX_STRINGS} entries")
        for remaining_count in range(string_count, 0, -_STRING_BATCH_SIZE):
            if remaining_count >= _STRING_BATCH_SIZE and (
                batch_match := _SHORT_STRINGS_PATTERN.match(self._data, self._offset)
            ):
                self._skip_bytes(batch_match.end() - self._offset)
            else:
                for _ in range(min(remaining_count, _STRING_BATCH_SIZE)):
                    self._skip_bytes(*self._unpack_values("Q"))

    def _read_string(self) -> str:
        start = self._skip_bytes(*self._unpack_values("Q"))
        return self._data[start : self._offset].decode(errors="replace")

    def _unpack_values(self, struct_format: str) -> tuple[Any, ...]:
        struct_format = "<" + struct_format
        return struct.unpack_from(
            struct_format, self._data, self._skip_bytes(struct.calcsize(struct_format))
        )

    def _skip_bytes(self, byte_count: int) -> int:
        """Advance the offset by `byte_count`, and return the previous offset."""
        start, self._offset = self._offset, self._offset + byte_count
        if self._offset > len(self._data):
            raise InvalidModelError("is truncated; download it again")
        if self._offset > MAX_HEADER_BYTES:
            raise InvalidModelError("has a header of over 256 MiB")
        return start


def _get_struct_format(value_type: int) -> str:
    if value_type not in _STRUCT_FORMATS:
        raise InvalidModelError(f"has a value of type {value_type}, which llama.cpp does not read")
    return _STRUCT_FORMATS[value_type]
