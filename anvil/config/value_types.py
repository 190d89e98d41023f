"""Annotated types for config values, the markers that the converter applies, and issue helpers."""

import re
from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from typing import Annotated, Any
from urllib.parse import urlsplit

from attrs import frozen

from anvil.errors.config import ConfigIssue

KeyPath = tuple[str | int, ...]  # The keys and indexes that lead to a value.


@frozen
class ValueRule:
    """A constraint on a config value, which is valid if `predicate` returns a true value."""

    predicate: Callable[[Any], object]
    expected: str  # Follows "must be" in the error message.


@frozen
class ValueNormalizer:
    """Rewrites a value before the rules that follow it are applied."""

    normalize: Callable[[Any], Any]


@frozen
class DottedKeys:
    """Marks a table whose keys are dotted names, quoted or not."""

    normalize_key: Callable[[str], str] = str


@frozen
class FieldOverrides:
    """Marks a table that sets some fields of `value_class`. Only the keys that are set are kept."""

    value_class: type


@frozen
class UnknownAliasIssue(ConfigIssue):
    """A reference to an alias that is not in `router.model_routes`."""


def make_unknown_alias_issue(key: str, alias: str, aliases: Iterable[str]) -> UnknownAliasIssue:
    return UnknownAliasIssue(key, f"unknown alias; {format_suggestion(alias, aliases)}")


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return a hint with the closest of `known_names` to `name`, or all if none is close."""
    names = sorted(known_names)
    by_lowercase = {candidate.lower(): candidate for candidate in names}
    if matches := get_close_matches(name.lower(), by_lowercase, n=1):
        return f"did you mean {by_lowercase[matches[0]]}?"
    return f"choose from {', '.join(names)}" if names else "there are none"


def find_duplicates(entries: Iterable[tuple[str, object]]) -> Iterator[ConfigIssue]:
    """Yield an issue for each (key, value) in `entries` that repeats an earlier key's value."""
    first_keys: dict[object, str] = {}
    for key, value in entries:
        if first_keys.setdefault(value, key) != key:
            yield ConfigIssue(key, f"is the same as {first_keys[value]}")


def make_range_rule(minimum: float, maximum: float) -> ValueRule:
    return ValueRule(lambda value: minimum <= value <= maximum, f"between {minimum} and {maximum}")


def make_pattern_rule(pattern: str, expected: str) -> ValueRule:
    return ValueRule(re.compile(pattern).fullmatch, expected)


def is_http_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        has_valid_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_valid_address and re.fullmatch(r"https?://[!\"$->A-~]+", text) is not None


PositiveInt = Annotated[int, ValueRule(lambda value: value > 0, "above 0")]
NonNegativeInt = Annotated[int, ValueRule(lambda value: value >= 0, "0 or more")]
Usd = Annotated[float, make_range_rule(0, 1_000_000)]
Seconds = Annotated[float, ValueRule(lambda value: 0 < value <= 86400, "above 0 and at most 86400")]
Name = Annotated[
    str, make_pattern_rule(r"[^\x00-\x1f\x7f]{1,4096}", "1 to 4096 printable characters")
]
Id = Annotated[
    str, make_pattern_rule(r"[A-Za-z][A-Za-z0-9_-]{0,63}", "a letter, then letters, digits, _ or -")
]
EnvName = Annotated[
    str,
    make_pattern_rule(
        r"(?!A[KS]IA[A-Z0-9]{16}$)[A-Z][A-Z0-9_]*",
        "the name of an environment variable, such as ANVIL_TOKEN, and never the secret itself",
    ),
]
Url = Annotated[
    str,
    ValueNormalizer(
        lambda text: re.sub(r"^[^/]*//[^/]*", lambda origin: origin[0].lower(), text.strip())
    ),
    ValueRule(
        is_http_url,
        "an http(s) URL such as http://127.0.0.1:8080/v1, without credentials or a query",
    ),
]
UrlPath = Annotated[str, make_pattern_rule(r"/(?!/)[!-\"$->@-~]*", "a path that starts with one /")]
