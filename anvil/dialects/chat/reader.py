"""The reader that converts an engine's Chat or Completions response to response events."""

from anvil.dialects.chat.chunks import (
    CHUNK_DECODER,
    ChatChoice,
    ChatChunk,
    ChatDelta,
    parse_finish_reason,
    process_chunk_metadata,
)
from anvil.dialects.response.events import TextDelta, ThinkingDelta
from anvil.dialects.response.reader import BaseResponseReader


class ChatReader(BaseResponseReader[ChatChunk]):
    decoder = CHUNK_DECODER

    def handle_frames(self, payloads: list[bytes], frames: list[ChatChunk]) -> None:
        add_text = self.sequencer.add_text
        for index, chunk in enumerate(frames):
            if chunk.usage or chunk.error or chunk.message:
                process_chunk_metadata(chunk, payloads[index], self.completion_info, self._target)
            for choice in chunk.choices or ():
                if choice.index:
                    continue
                if delta := choice.delta or choice.message:
                    if reasoning := delta.reasoning_content or delta.reasoning:
                        add_text(ThinkingDelta, reasoning)
                    if text := delta.content or delta.refusal:
                        add_text(TextDelta, text if type(text) is str else _join_text_parts(delta))
                    if delta.tool_calls:
                        self._handle_tool_calls(delta, has_indexes=choice.delta is not None)
                elif choice.text:
                    add_text(TextDelta, choice.text)
                if choice.finish_reason or choice.message:
                    self._record_finish_reason(choice)

    def _handle_tool_calls(self, delta: ChatDelta, has_indexes: bool) -> None:
        for position, tool_call in enumerate(delta.tool_calls or ()):
            index = tool_call.index if has_indexes else position
            if function := tool_call.function:
                self.sequencer.add_tool_call_fragment(
                    index, tool_call.id, function.name, function.get_arguments_text()
                )
            elif tool_call.id:
                self.sequencer.add_tool_call_fragment(index, tool_call.id, None, "")

    def _record_finish_reason(self, choice: ChatChoice) -> None:
        self.is_finished = True
        completion_info = self.completion_info
        completion_info.finish_reason, completion_info.stop_sequence = parse_finish_reason(choice)


def _join_text_parts(delta: ChatDelta) -> str:
    parts = delta.content if isinstance(delta.content, list) else []
    return "".join(str(part.get("text", "")) for part in parts)
