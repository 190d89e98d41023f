"""All writes to a config file. The new text is validated before it replaces the file."""

import codecs
import fcntl
import os
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomlkit

from anvil.config.loader import parse_config, read_config_text
from anvil.config.sections.root import Config
from anvil.config.sections.router import normalize_name
from anvil.errors.config import ConfigError, ConfigIssue
from anvil.storage.atomic_files import write_file_atomically

TomlTable = MutableMapping[str, Any]


def create_config(path: Path, text: str, *, overwrite: bool = False) -> Config:
    """Validate `text`, write it to `path` and return the config, or raise `ConfigError`.

    The file is world-readable, because a config contains no secrets.
    """
    config = parse_config(text, path)
    if not overwrite:
        require_file_absent(path)
    _write_config(path, text, mode=0o644)
    return config


def require_file_absent(path: Path) -> None:
    if path.exists():
        raise ConfigError(path, [ConfigIssue("", "already exists; pass --force to replace it")])


@contextmanager
def edit_config(path: Path) -> Iterator[tomlkit.TOMLDocument]:
    """Yield the file as a TOML document. Validate and save it unless the block raises.

    Comments, layout, line endings and a byte-order mark are preserved. A lock serializes concurrent
    edits.
    """
    read_config_text(path)  # Raises ConfigError if the file or the directory to lock is missing.
    with _lock_directory(path.resolve().parent):
        old_text = read_config_text(path)
        parse_config(old_text, path)
        document = tomlkit.parse(old_text.replace("\r\n", "\n"))
        yield document
        new_text = document.as_string().replace("\n", "\r\n" if "\r\n" in old_text else "\n")
        if new_text != old_text:
            parse_config(new_text, path)
            has_bom = path.read_bytes().startswith(codecs.BOM_UTF8)
            _write_config(path, "\ufeff" * has_bom + new_text)


def set_alias(document: TomlTable, alias: str, tier_id: str | None) -> None:
    """Map `alias` to `tier_id` under its existing key, if any. Remove it if `tier_id` is None."""
    # Look up each table again: setdefault may return a different object from the one it stores.
    document.setdefault("router", tomlkit.table(is_super_table=True))
    document["router"].setdefault("model_routes", tomlkit.table())
    routes = document["router"]["model_routes"]
    alias = normalize_name(alias)
    table, key = _find_alias_key(routes, alias) or (routes, alias)
    if tier_id is None:
        table.pop(key, None)
    else:
        table[key] = tier_id


def _find_alias_key(table: TomlTable, alias: str, prefix: str = "") -> tuple[TomlTable, str] | None:
    for key, value in table.items():
        if isinstance(value, MutableMapping):
            if location := _find_alias_key(value, alias, f"{prefix}{key}."):
                return location
        elif normalize_name(prefix + key) == alias:
            return table, key
    return None


def _write_config(path: Path, text: str, mode: int = 0o600) -> None:
    try:
        write_file_atomically(path, text, mode=mode)
    except OSError as error:
        raise ConfigError(path, [ConfigIssue("", f"cannot be written: {error.strerror}")]) from None


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` exclusively. The file cannot be locked, because a write replaces it."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
