"""The names of the checks, and the error that a failed check raises."""

from typing import Literal

type CheckName = Literal[
    "empty",
    "starved",
    "truncated",
    "too_large",
    "tool_call",
    "tool_leak",
    "code",
    "edits",
    "format",
    "refusal",
    "repetition",
]


class VerificationError(Exception):
    """A reply failed `check`. `reason` never quotes the reply, which must not reach the caller."""

    def __init__(self, check: CheckName, reason: str) -> None:
        super().__init__(f"{check}: {reason}")
        self.check = check
        self.reason = reason


def raise_if_failed(check: CheckName, reason: str | None) -> None:
    if reason:
        raise VerificationError(check, reason)
