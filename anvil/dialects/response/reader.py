"""Response reading that all dialects share: size limits, framing and truncation checks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from msgspec.json import Decoder

from anvil.dialects.codec import JSON_DECODE_ERRORS, STRING_DECODER, decode_engine_json
from anvil.dialects.interfaces import EngineTarget, ResponseReader, ResponseWriter
from anvil.dialects.request import analysis
from anvil.dialects.request.conversation import Conversation
from anvil.dialects.response.engine_errors import parse_engine_error
from anvil.dialects.response.events import CompletionInfo, ResponseEvent, TextDelta
from anvil.dialects.response.sequencer import EventSequencer
from anvil.errors.api import ApiError, make_overflow_error, make_upstream_error
from anvil.wire import sse

MAX_PLAIN_BYTES = 32 * 2**20
MAX_STREAM_BYTES = 256 * 2**20
DONE_PAYLOAD = b"[DONE]"
EVENT_TERMINATOR = b"\n\n"  # Fed at EOF to flush an unterminated event.


def is_event_stream(content_type: bytes) -> bool:
    return content_type[:17].lower() == sse.CONTENT_TYPE


def make_too_large_error(max_bytes: int, subject: str = "reply") -> ApiError:
    message = f"The engine's {subject} is over {max_bytes} bytes."
    return make_upstream_error(message, "upstream_too_large")


def make_truncation_error() -> ApiError:
    message = "The engine's reply ended before it was finished."
    return make_upstream_error(message, "upstream_truncated")


def check_prompt_truncation(
    completion_info: CompletionInfo, conversation: Conversation, target: EngineTarget
) -> None:
    """Raise a context overflow error if the reported `prompt_tokens` is below the lower bound.

    Ollama truncates a prompt that exceeds its context, and responds without an error.
    """
    if target.capabilities.truncates_prompt and (prompt_tokens := completion_info.prompt_tokens):
        # Ollama's templates may omit the tools.
        estimate = analysis.estimate_tokens(conversation, include_tools=False)
        if prompt_tokens < estimate.lower_bound:
            # If the estimate fits `target.context`, that limit is wrong: report `prompt_tokens`.
            context_limit = target.context or 0
            raise make_overflow_error(
                estimate.expected,
                context_limit if 0 < context_limit < estimate.expected else prompt_tokens,
            )


class BodyBuffer:
    """Buffers a non-streamed response body of at most `MAX_PLAIN_BYTES`."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._remaining_bytes = MAX_PLAIN_BYTES

    def feed_data(self, data: bytes) -> bytes:
        self._remaining_bytes -= len(data)
        if self._remaining_bytes < 0:
            raise make_too_large_error(MAX_PLAIN_BYTES)
        self._chunks.append(data)
        return b""

    def pop_body(self) -> bytes:
        body = b"".join(self._chunks)
        self._chunks.clear()
        return body


class FrameStreamDecoder[Frame]:
    """Decodes an SSE response of at most `MAX_STREAM_BYTES` into frames."""

    def __init__(self, decoder: Decoder[Frame], target: EngineTarget) -> None:
        self._parser = sse.SseParser()
        self._decoder = decoder
        self._decode = decoder.decode
        self._target = target
        self._remaining_bytes = MAX_STREAM_BYTES

    def feed_data(self, data: bytes) -> tuple[list[bytes], list[Frame]]:
        """Return the payloads of the events that `data` completes, and their decoded frames."""
        self._remaining_bytes -= len(data)
        if self._remaining_bytes < 0:
            raise make_too_large_error(MAX_STREAM_BYTES, "stream")
        try:
            payloads = self._parser.feed_data(data)
        except sse.SseStreamError as event:
            raise parse_engine_error(None, {}, event.data, self._target) from None
        except sse.SseEventTooLargeError:
            limits = f"{sse.MAX_EVENT_BYTES} bytes or {sse.MAX_EVENT_LINES} lines"
            message = f"The engine's event is over {limits}."
            raise make_upstream_error(message, "upstream_too_large") from None
        if DONE_PAYLOAD in payloads:  # Not a sign of success: engines also send it after errors.
            payloads = [payload for payload in payloads if payload != DONE_PAYLOAD]
        try:
            return payloads, [*map(self._decode, payloads)]
        except JSON_DECODE_ERRORS:
            return payloads, [decode_engine_json(self._decoder, payload) for payload in payloads]


class BaseResponseReader[Frame](ABC):
    """The base of each dialect's reader. A frame is one stream event, or a non-streamed body."""

    decoder: Decoder[Frame]

    def __init__(self, conversation: Conversation, target: EngineTarget, is_streamed: bool) -> None:
        self.completion_info = CompletionInfo()
        self.is_finished = False  # The engine has reported a finish reason.
        self.sequencer = EventSequencer(conversation)
        self._conversation = conversation
        self._target = target
        self._stream = FrameStreamDecoder(self.decoder, target) if is_streamed else None
        self._body = BodyBuffer()
        # The part of the prefill still to be stripped: llama.cpp repeats it before continuing.
        self._echoed_prefill = ""
        if conversation.prefill and target.capabilities.echoes_prefill:
            self._echoed_prefill = STRING_DECODER.decode(conversation.prefill)

    @abstractmethod
    def handle_frames(self, payloads: list[bytes], frames: list[Frame]) -> None: ...

    def feed_data(self, data: bytes) -> Sequence[ResponseEvent]:
        if self._stream is None:
            self._body.feed_data(data)
            return ()
        self.handle_frames(*self._stream.feed_data(data))
        events = self.sequencer.drain_events()
        return self._strip_echoed_prefill(events) if self._echoed_prefill else events

    def feed_eof(self) -> Sequence[ResponseEvent]:
        if self._stream is None:
            body = self._body.pop_body()
            self.handle_frames([body], [decode_engine_json(self.decoder, body)])
        else:
            self.handle_frames(*self._stream.feed_data(EVENT_TERMINATOR))
        return self._finalize_response()

    def _finalize_response(self) -> Sequence[ResponseEvent]:
        if not self.is_finished:
            raise make_truncation_error()
        completion_info = self.completion_info
        check_prompt_truncation(completion_info, self._conversation, self._target)
        assembler = self.sequencer.assembler
        completion_info.finish_reason, _ = assembler.finalize_calls(completion_info.finish_reason)
        if completion_info.finish_reason != "stop_sequence":
            completion_info.stop_sequence = None
        return self._strip_echoed_prefill(self.sequencer.drain_events(is_final=True))

    def _strip_echoed_prefill(self, events: list[ResponseEvent]) -> list[ResponseEvent]:
        for event in events:
            if self._echoed_prefill and isinstance(event, TextDelta):
                overlap_length = min(len(self._echoed_prefill), len(event.text))
                if self._echoed_prefill[:overlap_length] == event.text[:overlap_length]:
                    self._echoed_prefill = self._echoed_prefill[overlap_length:]
                    event.text = event.text[overlap_length:]
                else:
                    self._echoed_prefill = ""
        return [event for event in events if event != TextDelta("")]


class TranslatingConverter:
    """Converts a response to another dialect by passing events from `reader` to `writer`."""

    def __init__(self, reader: ResponseReader, writer: ResponseWriter) -> None:
        self.content_type = writer.content_type
        self.completion_info = reader.completion_info
        self._reader = reader
        self._writer = writer

    def feed_data(self, data: bytes) -> bytes:
        events = self._reader.feed_data(data)
        return self._writer.write_events(events) if events else b""

    def feed_eof(self) -> bytes:
        output = self._writer.write_events(self._reader.feed_eof())
        return output + self._writer.finish_response(self.completion_info)
