"""Formatting of command output: JSON, untrusted text and error messages."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import click


def echo_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=str))


def sanitize_text(text: str) -> str:
    """Replace unprintable characters in untrusted `text`, which a terminal could interpret."""
    return "".join(character if character.isprintable() else " " for character in text)


@contextmanager
def convert_to_click_error(*error_types: type[Exception]) -> Iterator[None]:
    """Convert `error_types`, whose messages need no further context, to `ClickException`."""
    try:
        yield
    except error_types as error:
        raise click.ClickException(str(error)) from None
