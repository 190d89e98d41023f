"""The base of the Messages and Responses writers, whose output is a sequence of content blocks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from msgspec import Struct

from anvil.dialects.codec import JSON_CONTENT_TYPE
from anvil.dialects.response.events import (
    CompletionInfo,
    ResponseEvent,
    ThinkingDelta,
    ThinkingSignature,
    ToolCallDelta,
    ToolCallStart,
)
from anvil.errors.api import make_upstream_error
from anvil.wire import sse

# About two million tokens. All text is retained, and a Responses stream ends with four copies.
MAX_CHARACTERS = 8 * 2**20
_NO_CALL = ToolCallStart("", "")


class OutputBlock(Struct, gc=False):
    event_type: type  # TextDelta, ThinkingDelta or ToolCallStart.
    tool_call: ToolCallStart = _NO_CALL
    fragments: list[str] = []
    signature: str = ""

    @property
    def text(self) -> str:
        return "".join(self.fragments)


class BlockWriter(ABC):
    """Groups events into blocks. A subclass encodes each block's start, deltas and stop."""

    def __init__(self, model: str, stream: bool) -> None:
        self.content_type = sse.CONTENT_TYPE if stream else JSON_CONTENT_TYPE
        self.model = model
        self.stream = stream
        self.has_started = False
        self.blocks: list[OutputBlock] = []
        self.open_block: OutputBlock | None = None  # The last block, while it is open.
        self._remaining_characters = MAX_CHARACTERS

    def write_events(self, events: Sequence[ResponseEvent]) -> bytes:
        output = []
        for event in events:
            block = self.open_block
            if isinstance(event, ToolCallStart):
                output.append(self._start_block(OutputBlock(ToolCallStart, event)))
                continue
            event_type = _BLOCK_TYPE_BY_EVENT.get(type(event), type(event))
            if block is None or block.event_type is not event_type:
                output.append(self._start_block(block := OutputBlock(event_type)))
            if isinstance(event, ThinkingSignature):
                block.signature = event.value
                output.append(self.close_block())
                continue
            fragment = event.fragment if isinstance(event, ToolCallDelta) else event.text
            self._remaining_characters -= len(fragment)
            if self._remaining_characters < 0:
                message = f"The engine's reply is over {MAX_CHARACTERS} characters."
                raise make_upstream_error(message, "upstream_too_large")
            block.fragments.append(fragment)
            if self.stream:
                output.append(self._encode_delta(block, fragment))
        return b"".join(output)

    def finish_response(self, completion_info: CompletionInfo) -> bytes:
        if not self.stream:
            return self._encode_full_response(completion_info)
        return self.start_stream() + self.close_block() + self._encode_stream_end(completion_info)

    def start_stream(self) -> bytes:
        if self.has_started or not self.stream:
            return b""
        self.has_started = True
        return self._encode_stream_start()

    def close_block(self) -> bytes:
        block, self.open_block = self.open_block, None
        return self._encode_block_stop(block) if block is not None and self.stream else b""

    def advance_to_block(self, block: OutputBlock) -> bytes:
        """Make `block` the open block. Return the bytes that must precede its start event."""
        output = self.start_stream() + self.close_block()
        self.blocks.append(block)
        self.open_block = block
        return output

    def _start_block(self, block: OutputBlock) -> bytes:
        output = self.advance_to_block(block)
        return output + self._encode_block_start(block) if self.stream else b""

    @abstractmethod
    def _encode_stream_start(self) -> bytes: ...

    @abstractmethod
    def _encode_block_start(self, block: OutputBlock) -> bytes: ...

    @abstractmethod
    def _encode_delta(self, block: OutputBlock, fragment: str) -> bytes: ...

    @abstractmethod
    def _encode_block_stop(self, block: OutputBlock) -> bytes: ...

    @abstractmethod
    def _encode_stream_end(self, completion_info: CompletionInfo) -> bytes: ...

    @abstractmethod
    def _encode_full_response(self, completion_info: CompletionInfo) -> bytes: ...


_BLOCK_TYPE_BY_EVENT: dict[type, type] = {
    ToolCallDelta: ToolCallStart,
    ThinkingSignature: ThinkingDelta,
}
