import stat

import pytest

from anvil.storage.rotating_jsonl import append_lines


@pytest.fixture
def paths(tmp_path):
    return [tmp_path / name for name in ("log.jsonl", "log.jsonl.1", "log.jsonl.2")]


def read_files(paths):
    return [path.read_bytes() for path in paths if path.exists()]


@pytest.mark.parametrize(
    ("line_count", "expected"),
    [
        (2, [b"0\n1\n"]),
        (3, [b"2\n", b"0\n1\n"]),
        (7, [b"6\n", b"4\n5\n", b"2\n3\n"]),
    ],
)
def test_files_rotate_before_they_exceed_the_limit(paths, line_count, expected):
    for index in range(line_count):
        append_lines(paths, b"%d\n" % index, max_file_bytes=4)
    assert read_files(paths) == expected
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths[0].parent.iterdir()} == {0o600}


def test_a_batch_larger_than_the_limit_is_not_split(paths):
    append_lines(paths, b"1\n2\n3\n", max_file_bytes=4)
    assert read_files(paths) == [b"1\n2\n3\n"]


@pytest.mark.parametrize(
    ("content", "rotate_on_partial_line", "expected"),
    [
        (b'1\n{"a', False, [b'1\n{"a\n2\n']),
        (b'1\n{"a', True, [b"2\n", b'1\n{"a']),
        (b"1\n", True, [b"1\n2\n"]),
        (b"", False, [b"2\n"]),
        (b"", True, [b"2\n"]),
    ],
)
def test_a_partial_last_line_is_terminated_or_rotated(
    paths, content, rotate_on_partial_line, expected
):
    paths[0].write_bytes(content)
    append_lines(paths, b"2\n", 100, rotate_on_partial_line=rotate_on_partial_line)
    assert read_files(paths) == expected


def test_a_file_that_another_program_moved_is_created_again(paths, tmp_path):
    append_lines(paths, b"1\n", 100)
    archive_path = paths[0].rename(tmp_path / "archive")
    append_lines(paths, b"2\n", 100)
    assert read_files([*paths, archive_path]) == [b"2\n", b"1\n"]


def test_a_device_is_not_rotated(paths):
    paths[0].symlink_to("/dev/null")
    append_lines(paths, b"1\n2\n3\n", max_file_bytes=4)
    assert list(paths[0].parent.iterdir()) == [paths[0]]
    assert paths[0].is_symlink()
