"""Tests of the `code` check with Python 3.12 to 3.15 syntax, and with deep or large code."""

from time import thread_time

import pytest

from anvil.quality.verification.code_blocks import check_code_syntax
from anvil.quality.verification.cpu_budget import CpuBudget


def check_python(code):
    return check_code_syntax("python", code, "", CpuBudget(), is_closed=True)


def wrap_long_line(code):
    """Split `code` at spaces into continuation lines that are short enough to be parsed."""
    words = code.split(" ")
    return " \\\n".join(" ".join(words[index : index + 200]) for index in range(0, len(words), 200))


@pytest.mark.parametrize(
    "code",
    [
        "type Pair[T] = tuple[T, T]",
        "def first[T: (int, str), *Ts, **P](items: list[T]) -> T:\n    return items[0]",
        "async def load[T](key: T) -> T:\n    return key",
        "class Box[T = int]:\n    item: T",
        """print(f"{row["name"]} {"\\n".join(lines)}")""",
        'text = f"{\n    total  # A comment.\n}"',
        'query = t"SELECT {name!r:>{width}}"',
        "try:\n    run()\nexcept OSError, ValueError:\n    pass",
        "lazy import json\nlazy from pathlib import Path",
        "flat = [*row for row in rows]\nmerged = {**table for table in tables}",
        # Fragments.
        "def first[T](items: list[T]) -> T:",
        "def first[T](items: list[T]) -> T",
        "class Box[T]:",
        'name=f"{row["name"]}",\nquery=t"{name}",',
        '"name": f"{name}",\n"size": 2,',
        "    lazy import json",
        "except OSError, ValueError:\n    pass",
    ],
)
def test_recent_syntax_passes(code):
    assert check_python(code) is None


@pytest.mark.parametrize(
    "code",
    [
        'x = = f"{y}"',
        'x = = t"{y}"',
        'print(f"{name")',
        'print(f"{}")',
        'print(f"{name!z}")',
        'text = f"{name}',
        "type Pair[T] = = tuple[T, T]",
        "def first[T](items: list[T] -> T:\n    return items[0]",
        "class Box[T:\n    item = 1",
        "lazy import",
    ],
)
def test_an_error_in_recent_syntax_fails(code):
    assert check_python(code) == "a block of Python does not parse"


@pytest.mark.parametrize(
    ("code", "is_valid"),
    [
        ("elif ready:\n    run()", True),
        ("run()\nelse:\n    stop()", True),
        ("if ready:\n    run()\nelse:", True),
        ("if ready:\n    # Unchanged.\nelif failed:\n    stop()", True),
        ("if ready:\n    run()\nelif x = = 1:\n    stop()", False),
        ("if ready:\n    run()\nelse if failed:\n    stop()", False),
        ("try:\n    run()\nexcept OSError, ValueError as error:\n    stop()", False),
    ],
)
def test_a_clause_may_lack_its_statement_but_not_have_an_error(code, is_valid):
    assert (check_python(code) is None) == is_valid


LARGE_CODE = {
    "parentheses": wrap_long_line("( " * 10_000 + ") " * 10_000),
    "unary_operators": wrap_long_line("- " * 20_000 + "1"),
    "left_associative": wrap_long_line("1 + " * 10_000 + "1"),
    "right_associative": wrap_long_line("2 ** " * 9_000 + "2"),
    "calls": wrap_long_line("a " + "() " * 15_000),
    "lambdas": wrap_long_line("lambda: " * 5_000 + "1"),
    "elif_chain": "if a: b\n" + "elif a: b\n" * 4_000,
    "indentation": "".join(" " * level + "if a:\n" for level in range(250)),
    "nested_f_strings": 'f"{' * 140 + "1 1" + '}"' * 140,
    "nested_t_strings": 't"{' * 200 + "1" + '}"' * 200,
    "long_f_string": 'f"""' + ("{a=}" * 400 + "\n") * 28 + '"""',
    "backtracking": "f(a=" * 190 + "=",
    "misspelled_keyword": "x = 1\n" * 8_000 + "improt x",
    "over_budget": "x = 1\n" * 20_000,
}


@pytest.mark.parametrize("name", LARGE_CODE)
def test_deep_or_large_code_is_checked_in_bounded_time(name):
    started_at = thread_time()
    check_python(LARGE_CODE[name])
    assert thread_time() - started_at < 1  # Each takes under 0.1 s.
