"""The reader that converts an engine's Messages response to response events."""

from anvil.dialects.interfaces import EngineTarget
from anvil.dialects.messages.frames import (
    FRAME_DECODER,
    MessagesBlockOrDelta,
    MessagesCompletionTracker,
    MessagesFrame,
)
from anvil.dialects.request.conversation import Conversation
from anvil.dialects.response.events import TextDelta, ThinkingDelta, ThinkingSignature
from anvil.dialects.response.reader import BaseResponseReader


class MessagesReader(BaseResponseReader[MessagesFrame]):
    decoder = FRAME_DECODER

    def __init__(self, conversation: Conversation, target: EngineTarget, is_streamed: bool) -> None:
        super().__init__(conversation, target, is_streamed)
        self._tracker = MessagesCompletionTracker(self.completion_info, target)
        self._tool_block_indexes: set[int] = set()

    def handle_frames(self, payloads: list[bytes], frames: list[MessagesFrame]) -> None:
        for frame_index, frame in enumerate(frames):
            if frame.delta and frame.type == "content_block_delta":
                self._handle_delta(frame.index, frame.delta)
            elif frame.content_block:
                self._handle_block(frame.index, frame.content_block)
            else:
                self._tracker.process_frame(frame, payloads[frame_index])
                self.is_finished = self._tracker.is_finished
                for index, block in enumerate(frame.content or ()):
                    self._handle_block(index, block)

    def _handle_block(self, index: int, block: MessagesBlockOrDelta) -> None:
        if block.type == "tool_use":
            self._tool_block_indexes.add(index)
            arguments = block.get_arguments_text()
            self.sequencer.add_tool_call_fragment(index, block.id, block.name, arguments)
        elif block.type in ("text", "thinking"):
            self._handle_delta(index, block)

    def _handle_delta(self, index: int, delta: MessagesBlockOrDelta) -> None:
        if delta.text:
            self.sequencer.add_text(TextDelta, delta.text)
        elif delta.thinking:
            self.sequencer.add_text(ThinkingDelta, delta.thinking)
        elif delta.partial_json and index in self._tool_block_indexes:
            self.sequencer.add_tool_call_fragment(index, None, None, delta.partial_json)
        if delta.signature and self._target.capabilities.signs_reasoning:
            self.sequencer.add_text(ThinkingSignature, delta.signature)
