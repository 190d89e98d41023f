"""The table style that all commands share."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from anvil.cli.output import sanitize_text

PIPED_WIDTH = 240  # Keeps each row on one line, for grep.
_STATE_COLORS = {
    **dict.fromkeys(("up", "passed", "allow"), "green"),
    **dict.fromkeys(("degraded", "allow-with-verify"), "yellow"),
    **dict.fromkeys(("down", "failed", "starved", "deny"), "red"),
    "drained": "cyan",
}


def build_table(titles: Sequence[str], rows: Iterable[Sequence[object]] = ()) -> Table:
    table = Table(*(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(_format_cell, row))
    return table


def print_renderable(renderable: RenderableType) -> None:
    width = None if sys.stdout.isatty() else PIPED_WIDTH
    Console(width=width, markup=False, emoji=False, highlight=False).print(renderable)


def echo_table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print_renderable(build_table(titles, rows))


def _format_cell(value: object) -> Text:
    """Return `value` as plain text, since an engine or a model may have written it."""
    text = "" if value is None else sanitize_text(str(value))
    return Text(text, _STATE_COLORS.get(text, ""))
