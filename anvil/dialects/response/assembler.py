"""Accumulation of a reply's events into its complete text, reasoning and tool calls."""

from collections.abc import Iterable, Iterator
from io import StringIO

from anvil.dialects.response.events import (
    ResponseEvent,
    TextDelta,
    ThinkingDelta,
    ToolCallDelta,
    ToolCallStart,
)

ENTRY_OVERHEAD_BYTES = 256  # The memory that one entry needs in addition to its text.

type DeltaType = type[TextDelta] | type[ThinkingDelta] | type[ToolCallDelta]


class ReplyAssembler:
    """Stores events in order, and merges consecutive deltas of one type into one buffer.

    `size_bytes` estimates the memory in use, which does not depend on how the engine split
    the text into deltas.
    """

    def __init__(self, events: Iterable[ResponseEvent] = ()) -> None:
        self.size_bytes = 0
        self._entries: list[ResponseEvent | tuple[DeltaType, StringIO]] = []
        self.add_events(events)

    def add_events(self, events: Iterable[ResponseEvent]) -> None:
        for event in events:
            if type(event) is TextDelta or type(event) is ThinkingDelta:
                self._append_delta(type(event), event.text)
            elif type(event) is ToolCallDelta:
                self._append_delta(ToolCallDelta, event.fragment)
            else:
                self._entries.append(event)
                self.size_bytes += ENTRY_OVERHEAD_BYTES + len(repr(event))

    def join_text(self, delta_type: type[TextDelta] | type[ThinkingDelta]) -> str:
        """Return the concatenated text of all deltas of `delta_type`."""
        buffers = [entry for entry in self._entries if isinstance(entry, tuple)]
        return "".join([buffer.getvalue() for key, buffer in buffers if key is delta_type])

    def list_tool_calls(self) -> list[tuple[ToolCallStart, str]]:
        """Return each tool call with its complete arguments."""
        tool_calls: list[tuple[ToolCallStart, str]] = []
        for entry in self._entries:
            if isinstance(entry, ToolCallStart):
                tool_calls.append((entry, ""))
            elif isinstance(entry, tuple) and entry[0] is ToolCallDelta:
                call_start, arguments = tool_calls[-1]
                tool_calls[-1] = call_start, arguments + entry[1].getvalue()
        return tool_calls

    def iter_events(self, max_delta_chars: int) -> Iterator[ResponseEvent]:
        """Yield the reply in order, as deltas of at most `max_delta_chars` characters."""
        for entry in self._entries:
            if not isinstance(entry, tuple):
                yield entry
                continue
            delta_type, text = entry[0], entry[1].getvalue()
            for start in range(0, len(text), max_delta_chars):
                yield delta_type(text[start : start + max_delta_chars])

    def _append_delta(self, delta_type: DeltaType, text: str) -> None:
        entry = self._entries[-1] if self._entries else None
        if not (isinstance(entry, tuple) and entry[0] is delta_type):
            self._entries.append(entry := (delta_type, StringIO(newline="")))
            self.size_bytes += ENTRY_OVERHEAD_BYTES
        entry[1].write(text)
        self.size_bytes += len(text) if text.isascii() else len(text.encode(errors="replace"))
