"""The interface of tasks, which are graded exactly, without a judge or code execution."""

import json
from typing import Any, Literal, Protocol

from attrs import frozen


@frozen
class TaskGrade:
    """The grade of a reply: `invalid` if it is malformed, `wrong` if well-formed but incorrect."""

    outcome: Literal["correct", "wrong", "invalid"]
    detail: str = ""


CORRECT = TaskGrade("correct")


class EvaluationTask(Protocol):
    @property
    def prompt(self) -> str: ...

    def grade_reply(self, reply: str) -> TaskGrade: ...


def find_last_json_object(reply: str) -> dict[str, Any] | None:
    """Return the last non-empty JSON object in `reply`, ignoring prose and code fences."""
    decoder, last_value, position = json.JSONDecoder(strict=False), None, 0
    # Only the tail is searched, since each unmatched brace may cost a scan to the end.
    reply = reply[-8192:]
    while (start := reply.find("{", position)) >= 0:
        try:
            value, position = decoder.raw_decode(reply, start)
            last_value = value or last_value  # Prose about code often contains `{}`.
        except ValueError, RecursionError:
            position = start + 1
    return last_value
