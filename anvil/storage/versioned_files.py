"""Files that record their format version, so that one from another release is never misread."""

import msgspec


class VersionedFile(msgspec.Struct):
    version: int


class FormatVersionError(Exception):
    """A file has an unsupported format version. The message is meant to follow the file's name."""


def check_format_version(actual_version: int, expected_version: int) -> None:
    if actual_version != expected_version:
        raise FormatVersionError(
            f"has format {actual_version}, and this anvil reads format {expected_version}"
        )


def decode_versioned_file[V: VersionedFile](
    content: bytes | str, file_type: type[V], expected_version: int
) -> V:
    """Decode the JSON `content` as `file_type`, or raise `FormatVersionError`.

    The version is decoded first, because another format may not match `file_type`.
    """
    check_format_version(msgspec.json.decode(content, type=VersionedFile).version, expected_version)
    return msgspec.json.decode(content, type=file_type)
