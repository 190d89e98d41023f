"""Messages-to-Messages converters. They forward the engine's JSON, patching only API violations."""

from collections import deque

from msgspec import Struct

from anvil.dialects.codec import (
    ARRAY_DECODER,
    JSON_CONTENT_TYPE,
    NULL,
    OBJECT_DECODER,
    JsonFields,
    decode_engine_json,
    encode_json,
)
from anvil.dialects.interfaces import EngineTarget
from anvil.dialects.messages.frames import (
    FRAME_DECODER,
    MessagesBlockOrDelta,
    MessagesCompletionTracker,
    MessagesFrame,
)
from anvil.dialects.messages.writer import (
    PLACEHOLDER_SIGNATURE,
    STOP_REASONS,
    MessagesWriter,
    encode_event,
)
from anvil.dialects.request.conversation import Conversation
from anvil.dialects.response.block_writer import OutputBlock
from anvil.dialects.response.events import CompletionInfo, TextDelta, ThinkingDelta, ToolCallStart
from anvil.dialects.response.reader import (
    EVENT_TERMINATOR,
    BodyBuffer,
    FrameStreamDecoder,
    check_prompt_truncation,
    make_truncation_error,
)
from anvil.dialects.response.tool_calls import PartialToolCall, ToolCallAssembler
from anvil.wire import sse

_EVENT_TYPE_BY_BLOCK: dict[str, type] = {
    "text": TextDelta,
    "thinking": ThinkingDelta,
    "tool_use": ToolCallStart,
}


class _MessagesPassthrough:
    def __init__(self, conversation: Conversation, target: EngineTarget, model: str) -> None:
        self.completion_info = CompletionInfo()
        self._conversation = conversation
        self._target = target
        self._model = model
        self._tracker = MessagesCompletionTracker(self.completion_info, target)
        self._assembler = ToolCallAssembler(conversation)

    def _get_signature(self, content_part: MessagesBlockOrDelta) -> str:
        """Return the signature in `content_part`, or "" if the engine's are not genuine."""
        return (content_part.signature or "") if self._target.capabilities.signs_reasoning else ""

    def _finalize_stop_reason(self, stop_fields: JsonFields) -> None:
        """Set `stop_fields["stop_reason"]` if the engine's value is wrong or missing.

        Raise `ApiError` if the response or the prompt was truncated.
        """
        if not self._tracker.is_finished:
            raise make_truncation_error()
        completion_info = self.completion_info
        check_prompt_truncation(completion_info, self._conversation, self._target)
        reported_reason = completion_info.finish_reason
        completion_info.finish_reason, _ = self._assembler.finalize_calls(reported_reason)
        is_missing = stop_fields.get("stop_reason", NULL) == NULL
        if (
            completion_info.finish_reason != reported_reason
            or reported_reason == "stop_sequence"
            or is_missing
        ):
            stop_fields["stop_reason"] = STOP_REASONS[completion_info.finish_reason]


class MessagesJsonPassthrough(_MessagesPassthrough):
    """Buffers a non-streamed response, and returns it patched from `feed_eof`."""

    content_type = JSON_CONTENT_TYPE

    def __init__(self, conversation: Conversation, target: EngineTarget, model: str) -> None:
        super().__init__(conversation, target, model)
        self._body = BodyBuffer()

    def feed_data(self, data: bytes) -> bytes:
        return self._body.feed_data(data)

    def feed_eof(self) -> bytes:
        body = self._body.pop_body()
        response = decode_engine_json(FRAME_DECODER, body)
        fields = decode_engine_json(OBJECT_DECODER, body)
        self._tracker.process_frame(response, body)
        if response.content:
            fields["content"] = blocks = ARRAY_DECODER.decode(fields["content"])
            for index, block in enumerate(response.content):
                if patches := self._get_block_patches(index, block):
                    blocks[index] = decode_engine_json(OBJECT_DECODER, blocks[index]) | patches
        self._finalize_stop_reason(fields)
        fields["model"] = self._model
        return encode_json(fields)

    def _get_block_patches(self, index: int, block: MessagesBlockOrDelta) -> JsonFields:
        if block.type == "thinking" and not self._get_signature(block):
            return {"signature": PLACEHOLDER_SIGNATURE}
        if block.type != "tool_use":
            return {}
        tool_call = self._assembler.add_fragment(
            index, block.id, block.name, block.get_arguments_text()
        )
        patches: JsonFields = {} if tool_call.id == block.id else {"id": tool_call.id}
        return patches | {"input": {}} if block.input == NULL else patches


class _QueuedMessagesBlock(Struct):
    """A content block from the engine, and its unsent events."""

    block: OutputBlock
    start_event: JsonFields
    tool_call: PartialToolCall | None = None
    deltas: list[tuple[int, bytes]] = []
    is_stopped: bool = False


class MessagesStreamPassthrough(_MessagesPassthrough):
    """Forwards a stream, sharing block state with `writer` so that a heartbeat is always valid.

    llama.cpp starts a block before it stops the previous one, so blocks are queued and sent one at
    a time.
    """

    content_type = sse.CONTENT_TYPE

    def __init__(
        self, conversation: Conversation, target: EngineTarget, writer: MessagesWriter
    ) -> None:
        super().__init__(conversation, target, writer.model)
        self._writer = writer
        self._stream = FrameStreamDecoder(FRAME_DECODER, target)
        self._start_event: bytes | None = None
        self._blocks: dict[int, _QueuedMessagesBlock] = {}
        self._queue: deque[_QueuedMessagesBlock] = deque()
        self._final_delta: JsonFields = {}
        self._stop_event = encode_event("message_stop")

    def feed_data(self, data: bytes) -> bytes:
        output: list[bytes] = []
        for payload, frame in zip(*self._stream.feed_data(data), strict=True):
            if frame.delta and frame.type == "content_block_delta":
                self._handle_block_delta(frame.index, frame.delta, payload)
            elif frame.content_block:
                self._handle_block_start(frame.index, frame.content_block, payload)
            elif frame.type == "content_block_stop":
                if queued_block := self._blocks.get(frame.index):
                    queued_block.is_stopped = True
            else:
                output += self._drain_blocks(), self._handle_message_frame(frame, payload)
        output.append(self._drain_blocks())
        return b"".join(output)

    def feed_eof(self) -> bytes:
        output = self.feed_data(EVENT_TERMINATOR)
        delta = decode_engine_json(OBJECT_DECODER, self._final_delta.get("delta", b"{}"))
        self._finalize_stop_reason(delta)
        output += self._drain_blocks(is_final=True) + self._start_stream()
        final_delta = self._final_delta | {"delta": delta}
        # Unless the engine's message_start was forwarded, the caller has only estimated usage.
        if self._start_event is not None or "usage" not in final_delta:
            usage = self._writer.build_usage(self.completion_info)
            if (reported_usage := final_delta.get("usage", NULL)) != NULL:
                reported_counts = decode_engine_json(OBJECT_DECODER, reported_usage)
                usage |= reported_counts
            final_delta["usage"] = usage
        output += self._writer.start_stream() + self._writer.close_block()
        output += sse.encode_named_event(b"message_delta", encode_json(final_delta))
        return output + self._stop_event

    def _handle_block_start(
        self, index: int, content_part: MessagesBlockOrDelta, payload: bytes
    ) -> None:
        start_event = decode_engine_json(OBJECT_DECODER, payload)
        content = decode_engine_json(OBJECT_DECODER, start_event["content_block"])
        start_event["content_block"] = content
        event_type = _EVENT_TYPE_BY_BLOCK.get(content_part.type, object)
        queued_block = _QueuedMessagesBlock(OutputBlock(event_type), start_event)
        if content_part.type == "tool_use":
            queued_block.tool_call = self._assembler.add_fragment(
                index, content_part.id, content_part.name, content_part.get_arguments_text()
            )
            content["id"] = queued_block.tool_call.id
            content.setdefault("input", {})
        else:
            self._assembler.pause_active_call()
        if content_part.type == "thinking":
            content.setdefault("signature", "")
            queued_block.block.signature = self._get_signature(content_part)
        self._blocks[index] = queued_block
        self._queue.append(queued_block)

    def _handle_block_delta(self, index: int, delta: MessagesBlockOrDelta, payload: bytes) -> None:
        if (queued_block := self._blocks.get(index)) is None:
            if delta.text is None and delta.thinking is None:
                return
            block_type = "thinking" if delta.text is None else "text"
            content = {"type": block_type, block_type: ""}
            start_payload = encode_json({"type": "content_block_start", "content_block": content})
            self._handle_block_start(index, MessagesBlockOrDelta(block_type), start_payload)
            queued_block = self._blocks[index]
        if delta.signature is not None:  # The writer sends it when it closes the block.
            queued_block.block.signature += self._get_signature(delta)
            return
        if queued_block.tool_call:
            tool_call = self._assembler.add_fragment(index, None, None, delta.partial_json or "")
            if tool_call.is_finalized:
                return
        elif queued_block is not self._queue[-1]:
            del self._blocks[index]  # A later block has started, so this delta starts a new one.
            self._handle_block_delta(index, delta, payload)
            return
        queued_block.deltas.append((index, payload))

    def _handle_message_frame(self, frame: MessagesFrame, payload: bytes) -> bytes:
        self._tracker.process_frame(frame, payload)
        if frame.message:
            start_event = decode_engine_json(OBJECT_DECODER, payload)
            message = decode_engine_json(OBJECT_DECODER, start_event["message"])
            start_event["message"] = message | {"model": self._model}
            self._start_event = sse.encode_named_event(b"message_start", encode_json(start_event))
        elif frame.delta:
            self._final_delta = decode_engine_json(OBJECT_DECODER, payload)
        elif frame.type == "message_stop":
            self._stop_event = sse.encode_named_event(b"message_stop", payload)
        elif frame.type.isidentifier() and self._writer.blocks:
            return sse.encode_named_event(frame.type.encode(), payload)
        return b""

    def _start_stream(self) -> bytes:
        if self._start_event is None or self._writer.has_started:
            return b""
        start_event, self._start_event, self._writer.has_started = self._start_event, None, True
        return start_event

    def _drain_blocks(self, is_final: bool = False) -> bytes:
        """Return the queued events that can be sent, or all of them if `is_final`.

        The last block stays open, so that a heartbeat does not need to open another.
        """
        output: list[bytes] = []
        queue, writer = self._queue, self._writer
        while queue:
            queued_block = queue[0]
            if writer.open_block is not queued_block.block:
                output += self._start_stream(), writer.advance_to_block(queued_block.block)
                queued_block.start_event["index"] = len(writer.blocks) - 1
                start_payload = encode_json(queued_block.start_event)
                output.append(sse.encode_named_event(b"content_block_start", start_payload))
            output_index = len(writer.blocks) - 1
            for index, payload in queued_block.deltas:
                if index != output_index:
                    fields = decode_engine_json(OBJECT_DECODER, payload)
                    payload = encode_json(fields | {"index": output_index})
                output.append(sse.encode_named_event(b"content_block_delta", payload))
            queued_block.deltas.clear()
            tool_call = queued_block.tool_call
            is_incomplete = tool_call and not (queued_block.is_stopped or tool_call.is_finalized)
            if not is_final and (len(queue) == 1 or is_incomplete):
                break
            queue.popleft()
        return b"".join(output)
