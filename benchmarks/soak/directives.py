"""The directive in each request, which selects the engine's behavior and the expected reply."""

import re
from typing import Self

from attrs import frozen

NORMAL_BEHAVIORS = ("prompt", "paced")
FAILING_BEHAVIORS = ("cut", "reset", "unfinished", "error", "error_event", "not_http", "not_json")
STALLING_BEHAVIORS = ("silent", "stalled")

_DIRECTIVE_PATTERN = re.compile(rb"directive:(\d+):(\w+):(\w+):end")


@frozen
class EngineDirective:
    """Requests `behavior` from the engines that match. Any other replies normally, at once."""

    request_id: int
    behavior: str
    engine_prefix: str  # Only engines whose names have this prefix apply `behavior`.

    def __str__(self) -> str:
        return f"directive:{self.request_id}:{self.behavior}:{self.engine_prefix}:end"

    @classmethod
    def find_in_body(cls, body: bytes) -> Self | None:
        match = _DIRECTIVE_PATTERN.search(body)
        return match and cls(int(match[1]), match[2].decode(), match[3].decode())

    def make_tokens(self, engine: str) -> list[str]:
        """Return the reply. Tokens contain `request_id`, so even one misdelivery is detected."""
        words = ("größe", "森", "🦊", '"quoted"', "two\nlines", "back\\slash")
        return [engine, *(f" {word}{self.request_id}" for word in words[: 1 + self.request_id % 6])]
