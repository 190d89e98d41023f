"""Errors in a config file, the environment or the state directory."""

from collections.abc import Iterable
from pathlib import Path

from attrs import frozen


@frozen
class ConfigIssue:
    """One validation failure, at a config `key` such as `router.tiers[0].base_url`."""

    key: str
    message: str

    def __str__(self) -> str:
        return f"{self.key}: {self.message}" if self.key else self.message


class ConfigError(Exception):
    """The config at `path` is invalid. `str()` returns the complete message, one issue per line."""

    exit_status = 78  # EX_CONFIG

    def __init__(self, path: Path, issues: Iterable[ConfigIssue]) -> None:
        self.path = path
        self.issues = tuple(issues)

    def __str__(self) -> str:
        return "\n".join(f"{self.path}: {issue}" for issue in self.issues)


class SetupError(ConfigError):
    """An error in the environment or the state directory, so its message names no config file."""

    def __init__(self, subject: object, message: str) -> None:
        super().__init__(Path(), [ConfigIssue(str(subject), message)])

    def __str__(self) -> str:
        return str(self.issues[0])
