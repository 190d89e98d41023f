"""Ordering of a reply's interleaved fragments, so that each tool call's events are contiguous."""

from collections import deque

from anvil.dialects.request.conversation import Conversation
from anvil.dialects.response.events import (
    ResponseEvent,
    TextDelta,
    ThinkingDelta,
    ThinkingSignature,
    ToolCallDelta,
    ToolCallStart,
)
from anvil.dialects.response.tool_calls import PartialToolCall, ToolCallAssembler

TextEventType = type[TextDelta] | type[ThinkingDelta] | type[ThinkingSignature]


class EventSequencer:
    """Queues output behind an unfinished tool call, and merges adjacent fragments of one type."""

    def __init__(self, conversation: Conversation) -> None:
        self.assembler = ToolCallAssembler(conversation)
        self._queue: deque[PartialToolCall | tuple[TextEventType, list[str]]] = deque()
        self._queued_call_count = 0
        self._current_type: TextEventType | None = None
        self._current_fragments: list[str] = []

    def add_text(self, event_type: TextEventType, text: str) -> None:
        if event_type is self._current_type:
            self._current_fragments.append(text)
            return
        if self._queued_call_count:
            self.assembler.pause_active_call()
        self._current_type, self._current_fragments = event_type, [text]
        self._queue.append((event_type, self._current_fragments))
        if event_type is ThinkingSignature:  # Not merged: each signs a separate block.
            self._current_type = None

    def add_tool_call_fragment(
        self, index: int | None, engine_id: str | None, name: str | None, fragment: str
    ) -> None:
        self._current_type = None
        tool_call = self.assembler.add_fragment(index, engine_id, name, fragment)
        if tool_call.index == self._queued_call_count:
            self._queued_call_count += 1
            self._queue.append(tool_call)

    def drain_events(self, is_final: bool = False) -> list[ResponseEvent]:
        """Remove and return events up to the first unfinished call, or all if `is_final`."""
        events: list[ResponseEvent] = []
        queue = self._queue
        self._current_type = None
        while queue:
            head = queue[0]
            if isinstance(head, tuple):
                events.append(head[0]("".join(head[1])))
            else:
                _append_pending_events(head, events)
                if not (is_final or head.is_finalized):
                    break
            queue.popleft()
        return events


def _append_pending_events(tool_call: PartialToolCall, events: list[ResponseEvent]) -> None:
    """Append the unsent part of `tool_call` to `events`.

    `ToolCallStart` is sent with the first fragment, so a call truncated before that is omitted.
    """
    if tool_call.name and tool_call.emitted_fragment_count < len(tool_call.fragments):
        if not tool_call.emitted_fragment_count:
            events.append(ToolCallStart(tool_call.id, tool_call.name))
        unsent_fragments = tool_call.fragments[tool_call.emitted_fragment_count :]
        events.append(ToolCallDelta("".join(unsent_fragments)))
        tool_call.emitted_fragment_count = len(tool_call.fragments)
