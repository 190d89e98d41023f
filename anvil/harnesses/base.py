"""The `Harness` protocol that each harness module implements, and their shared helpers."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from attrs import field, frozen

from anvil.harnesses.target import HarnessSetupError, HarnessTarget

HarnessSettings = dict[str, Any]


@frozen(kw_only=True)
class HarnessInvocation:
    """The user's arguments after `--`, and the environment of the launch."""

    args: Sequence[str]
    environ: Mapping[str, str] = field(repr=False)
    temporary_directory: Path  # Private, and removed when the harness exits.


@frozen(kw_only=True)
class HarnessLaunch:
    """The arguments, extra environment variables and temporary files of a harness process."""

    args: Sequence[str]
    env: Mapping[str, str] = field(factory=dict, repr=False)
    files: Mapping[Path, str] = field(factory=dict, repr=False)


@frozen
class ConfigSnippet:
    """Text to add to the harness's config file at `path`. It never contains the client key."""

    path: str
    text: str
    note: str = ""


class Harness(Protocol):
    PROGRAM: str
    INSTALL_COMMAND: str

    def prepare_launch(
        self, target: HarnessTarget, invocation: HarnessInvocation
    ) -> HarnessLaunch: ...

    def build_snippets(self, target: HarnessTarget) -> list[ConfigSnippet]: ...


def format_json(settings: HarnessSettings) -> str:
    return json.dumps(settings, indent=2)


def parse_user_settings(text: str, source: str) -> HarnessSettings:
    """Return the JSON object in `text`, or raise a `HarnessSetupError` that names `source`."""
    try:
        settings = json.loads(text)
    except ValueError as error:
        raise HarnessSetupError(f"{source} is not plain JSON: {error}") from None
    if not isinstance(settings, dict):
        raise HarnessSetupError(f"{source} must be a JSON object.")
    return settings


def merge_settings(base: Any, overrides: Any) -> Any:
    """Merge dicts recursively and concatenate lists. For other types, return `overrides`."""
    if isinstance(base, dict) and isinstance(overrides, dict):
        return base | {
            name: merge_settings(base.get(name), value) for name, value in overrides.items()
        }
    return base + overrides if isinstance(base, list) and isinstance(overrides, list) else overrides


def extract_option(args: Sequence[str], *names: str) -> tuple[list[str], list[str]]:
    """Return the values of the options `names` in `args`, and the remaining arguments."""
    values, remaining_args, arguments = [], [], iter(args)
    for argument in arguments:
        name, separator, value = argument.partition("=")
        if argument == "--":
            remaining_args += [argument, *arguments]
        elif name not in names:
            remaining_args.append(argument)
        elif separator or (value := next(arguments, "")):
            values.append(value)
        else:
            raise HarnessSetupError(f"{name} needs a value.")
    return values, remaining_args
