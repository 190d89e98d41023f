"""Dialect-independent response events, which readers produce and writers consume."""

from typing import Literal

import msgspec
from msgspec import Struct

FinishReason = Literal["stop", "stop_sequence", "tool_calls", "length", "content_filter"]


class CompletionInfo(Struct, gc=False):
    """A reply's finish reason and token usage. A count that the engine did not report is None."""

    finish_reason: FinishReason = msgspec.field(name="ending", default="stop")
    stop_sequence: str | None = None
    prompt_tokens: int | None = None  # Cached tokens included.
    cached_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None


class TextDelta(Struct, gc=False):
    text: str


class ThinkingDelta(Struct, gc=False):
    text: str


class ThinkingSignature(Struct, gc=False):
    """The engine's signature of the preceding thinking block."""

    value: str


class ToolCallStart(Struct, frozen=True, gc=False):
    """The start of a tool call. All its `ToolCallDelta` events follow, before any other event."""

    id: str
    name: str


class ToolCallDelta(Struct, gc=False):
    fragment: str


ResponseEvent = TextDelta | ThinkingDelta | ThinkingSignature | ToolCallStart | ToolCallDelta
