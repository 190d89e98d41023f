"""The structs that decode an engine's Messages response or stream event, and usage tracking."""

from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from anvil.dialects.codec import NULL
from anvil.dialects.interfaces import EngineTarget
from anvil.dialects.response.engine_errors import parse_engine_error
from anvil.dialects.response.events import CompletionInfo, FinishReason
from anvil.errors.api import make_upstream_error

_FINISH_REASONS: dict[str, FinishReason] = {
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}


class MessagesBlockOrDelta(Struct, gc=False):
    """A content block, or a delta of any type."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    id: str | None = None
    name: str | None = None
    input: Raw = NULL
    stop_reason: str | None = None
    stop_sequence: str | None = None

    def get_arguments_text(self) -> str:
        """Return `input` as JSON text, or "" for null and for the `{}` that precedes deltas."""
        text = str(self.input, "utf-8", "replace")
        return text if text.strip("{} \t\r\n") and text != "null" else ""


class _MessagesOutputDetails(Struct, gc=False):
    thinking_tokens: int | None = None


class MessagesUsage(Struct, gc=False):
    input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens: int | None = None
    output_tokens_details: _MessagesOutputDetails | None = None


class _MessagesStart(Struct, gc=False):
    usage: MessagesUsage | None = None


class MessagesFrame(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: MessagesBlockOrDelta | None = None
    content_block: MessagesBlockOrDelta | None = None
    message: _MessagesStart | str | None = None
    usage: MessagesUsage | None = None
    error: Any = None
    content: list[MessagesBlockOrDelta] | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None


FRAME_DECODER = Decoder(MessagesFrame)


class MessagesCompletionTracker:
    """Accumulates usage and the finish reason, which span several events, in `completion_info`."""

    def __init__(self, completion_info: CompletionInfo, target: EngineTarget) -> None:
        self.is_finished = False
        self._completion_info = completion_info
        self._target = target
        self._uncached_tokens = self._cache_write_tokens = 0

    def process_frame(self, frame: MessagesFrame, payload: bytes) -> None:
        """Record the usage and stop reason in `frame`. Raise `ApiError` if it reports an error."""
        if frame.error or isinstance(frame.message, str):
            raise parse_engine_error(None, {}, payload, self._target)
        if usage := frame.message.usage if frame.message else frame.usage:
            self._record_usage(usage)
        stop_info = frame.delta or frame
        if stop_info.stop_reason == "schema_enforcement_failed":  # Its calls must not be run.
            raise make_upstream_error("The model's reply does not fit its schema. Try again.")
        if stop_info.stop_reason or frame.content is not None:
            self.is_finished = True
            completion_info = self._completion_info
            completion_info.finish_reason = _FINISH_REASONS.get(stop_info.stop_reason or "", "stop")
            # llama.cpp reports end_turn even when a stop sequence matched.
            if stop_info.stop_sequence and completion_info.finish_reason == "stop":
                completion_info.finish_reason = "stop_sequence"
                completion_info.stop_sequence = stop_info.stop_sequence

    def _record_usage(self, usage: MessagesUsage) -> None:
        completion_info = self._completion_info
        if usage.input_tokens is not None and (usage.input_tokens or usage.cache_read_input_tokens):
            self._uncached_tokens = usage.input_tokens
        if usage.cache_read_input_tokens or completion_info.cached_tokens is None:
            completion_info.cached_tokens = usage.cache_read_input_tokens
        self._cache_write_tokens = usage.cache_creation_input_tokens or self._cache_write_tokens
        completion_info.prompt_tokens = (
            self._uncached_tokens + self._cache_write_tokens + (completion_info.cached_tokens or 0)
            or None
        )
        if usage.output_tokens is not None:
            completion_info.output_tokens = usage.output_tokens
        if usage.output_tokens_details:
            completion_info.reasoning_tokens = usage.output_tokens_details.thinking_tokens
