"""Access to secrets. A config contains only the names of their environment variables."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from anvil.config.value_types import KeyPath
from anvil.errors.config import SetupError


def read_secret(name: str | None, environ: Mapping[str, str] = os.environ) -> str | None:
    """Return the variable `name`, or None if `name` is None or the variable is unset or blank.

    Whitespace is stripped, because an environment file saved with CRLF adds a carriage return.
    """
    return (environ.get(name, "").strip() or None) if name else None


def iter_secret_references(
    value: Any, key_path: KeyPath = ()
) -> Iterator[tuple[KeyPath, object, str]]:
    """Yield the key path, enclosing section and variable name of each `*auth_env` in `value`."""
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from iter_secret_references(item, (*key_path, index))
    elif attrs.has(type(value)):
        for key, item in attrs.asdict(value, recurse=False).items():
            if key.endswith("auth_env") and item:
                yield (*key_path, key), value, item
            yield from iter_secret_references(item, (*key_path, key))


def read_required_secret(config_key: str, variable_name: str) -> str:
    """Return the variable's value. Raise `SetupError` for `config_key` if it is unset or blank."""
    secret = read_secret(variable_name)
    if secret is None:
        raise SetupError(
            config_key, f"names {variable_name}, which is not set; set it, or remove the key"
        )
    return secret
