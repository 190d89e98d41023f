"""Command-line options and JSON output that several benchmarks share."""

import json
import os
import platform
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import click

from anvil import __version__
from benchmarks.gateways import REQUIREMENTS

OUTPUT_PATH = click.Path(dir_okay=False, writable=True, path_type=Path)


def make_multi_choice_option(flag: str, choices: Collection[str]) -> Callable[[Any], Any]:
    """Return a click option that takes a comma-separated subset of `choices`, by default all."""

    def parse_choices(context: click.Context, option: click.Parameter, text: str) -> list[str]:
        choice = click.Choice(list(choices))
        return [choice.convert(name.strip(), option, context) for name in text.split(",")]

    all_choices = ", ".join(choices)
    return click.option(
        flag,
        default=all_choices,
        callback=parse_choices,
        metavar="A,B",
        help=f"Any of: {all_choices}.",
    )


def write_json(path: Path, **results: object) -> None:
    """Write `results` to `path`, with the hardware and the software versions."""
    processors = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    environment = {
        "processor": next(iter(processors), platform.machine()),
        "cores": os.cpu_count(),
        "system": platform.platform(),
        "python": platform.python_version(),
        "anvil": __version__,
        "peers": REQUIREMENTS,
    }
    path.write_text(json.dumps({"version": 1, "setting": environment, **results}, indent=2) + "\n")
