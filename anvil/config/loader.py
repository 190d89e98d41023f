"""Loading and validation of a config file. One `ConfigError` reports all of its issues."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import platformdirs
from cattrs import BaseValidationError, Converter

from anvil.config.converter import create_converter, format_key_path, iter_key_errors
from anvil.config.sections.root import Config, ConfigSections
from anvil.config.validation import media, quality, router, server, serves
from anvil.config.validation.unused_keys import find_unused_key_issues
from anvil.config.value_types import KeyPath, UnknownAliasIssue
from anvil.errors.config import ConfigError, ConfigIssue

MAX_CONFIG_BYTES = 2**20


def get_default_config_path() -> Path:
    override = os.environ.get("ANVIL_CONFIG")
    return Path(override) if override else platformdirs.user_config_path("anvil") / "anvil.toml"


def load_config(path: Path | str) -> Config:
    return parse_config(read_config_text(Path(path)), path)


def read_config_text(path: Path) -> str:
    """Return the text at `path` with its line endings unchanged, or raise `ConfigError`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) <= MAX_CONFIG_BYTES:
            return content.decode("utf-8-sig")
        reason = "is larger than 1 MiB, the limit for a config"
    except FileNotFoundError:
        reason = "no such file; `anvil up` or `anvil init` writes one, and -c names another"
    except OSError as error:
        reason = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError:
        reason = "is not UTF-8 text; save it as UTF-8"
    raise ConfigError(path, [ConfigIssue("", reason)])


def parse_config(text: str, path: Path | str) -> Config:
    """Return the config in `text`, or raise `ConfigError`. Relative paths are based on `path`."""
    path = Path(path).absolute()
    try:
        data = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        message = f"is not valid TOML: {error}{_format_syntax_hint(text, str(error))}"
        raise ConfigError(path, [ConfigIssue("", message)]) from None
    converter = create_converter(path.parent)
    try:
        config = _build_config(converter, data, path)
    except BaseValidationError as error:
        key_errors = list(iter_key_errors(error))
        raise ConfigError(path, _find_all_issues(converter, data, path, key_errors)) from None
    if issues := list(_find_cross_key_issues(config, data)):
        raise ConfigError(path, issues)
    return config


def _format_syntax_hint(text: str, error_message: str) -> str:
    """Return a hint, or "", for errors caused by pasted text, which often looks valid on screen."""
    if error_message.startswith("Cannot declare"):
        return "; move these keys to the table of that name that is already in the file"
    if position := re.search(r"line (\d+), column (\d+)", error_message):
        character = text.split("\n")[int(position[1]) - 1][int(position[2]) - 1 :][:1]
        if character == "`":
            return "; remove the Markdown fence"
        if not character.isascii():
            return f"; there is a {unicodedata.name(character, 'control character').lower()} there"
    return ""


def _build_config(converter: Converter, data: dict[str, Any], path: Path) -> Config:
    sections = converter.structure(data, ConfigSections)
    return Config(path=path, **attrs.asdict(sections, recurse=False))


def _find_cross_key_issues(config: Config, data: dict[str, Any]) -> Iterator[ConfigIssue]:
    for section in (server, router, quality, serves, media):
        yield from section.find_issues(config)
    yield from find_unused_key_issues(data)


def _find_all_issues(
    converter: Converter, data: dict[str, Any], path: Path, key_errors: list[tuple[KeyPath, str]]
) -> Iterator[ConfigIssue]:
    """Yield `key_errors`, then the cross-key issues in `data` once those keys are removed."""
    yield from (ConfigIssue(format_key_path(key_path), message) for key_path, message in key_errors)
    removed_paths = [_strip_trailing_indexes(key_path) for key_path, _ in key_errors]
    for key_path in removed_paths:
        _remove_key(data, key_path)
    # An issue about a removed key, or another key in its table, would be misleading.
    affected_tables = {format_key_path(key_path[:-1]) for key_path in removed_paths}
    has_removed_aliases = any(
        key_path[:2] == ("router", "model_routes") for key_path in removed_paths
    )
    with suppress(BaseValidationError):
        for issue in _find_cross_key_issues(_build_config(converter, data, path), data):
            is_spurious = has_removed_aliases and isinstance(issue, UnknownAliasIssue)
            if issue.key.rpartition(".")[0] not in affected_tables and not is_spurious:
                yield issue


def _strip_trailing_indexes(key_path: KeyPath) -> KeyPath:
    """Return the path of the enclosing list: removing one item would renumber the others."""
    return _strip_trailing_indexes(key_path[:-1]) if isinstance(key_path[-1], int) else key_path


def _remove_key(data: Any, key_path: KeyPath) -> None:
    with suppress(LookupError):
        for key in key_path[:-1]:
            data = data[key]
        del data[key_path[-1]]
