"""The structs that decode an engine's Chat response or stream chunk, and their interpretation."""

from typing import Any

from msgspec import Struct
from msgspec.json import Decoder

from anvil.dialects.codec import encode_json
from anvil.dialects.interfaces import EngineTarget
from anvil.dialects.response.engine_errors import parse_engine_error
from anvil.dialects.response.events import CompletionInfo, FinishReason
from anvil.errors.api import make_upstream_error

_FINISH_REASONS: dict[str | None, FinishReason] = {
    "length": "length",
    "model_length": "length",
    "tool_calls": "tool_calls",
    "content_filter": "content_filter",
}


class ChatFunctionDelta(Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None

    def get_arguments_text(self) -> str:
        arguments = self.arguments
        return encode_json(arguments).decode() if isinstance(arguments, dict) else arguments or ""


class ChatToolCallDelta(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    type: str | None = None
    function: ChatFunctionDelta | None = None


class ChatDelta(Struct, gc=False):
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[ChatToolCallDelta] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None


class ChatChoice(Struct, gc=False):
    finish_reason: str | None = None
    index: int = 0
    delta: ChatDelta | None = None
    message: ChatDelta | None = None
    text: str | None = None
    stop_reason: Any = None  # vLLM's name for the stop string that matched.
    matched_stop: Any = None  # SGLang's name for the same.


class ChatTokenDetails(Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class ChatUsage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: ChatTokenDetails | None = None
    completion_tokens_details: ChatTokenDetails | None = None
    reasoning_tokens: int | None = None


class ChatChunk(Struct, gc=False):
    choices: list[ChatChoice] | None = None
    id: Any = None
    model: Any = None
    usage: ChatUsage | None = None
    error: Any = None
    message: Any = None  # SGLang sends an error's fields at the top level.


CHUNK_DECODER = Decoder(ChatChunk)


def process_chunk_metadata(
    chunk: ChatChunk, payload: bytes, completion_info: CompletionInfo, target: EngineTarget
) -> None:
    """Copy the usage in `chunk` to `completion_info`. Raise `ApiError` if `chunk` is an error."""
    if chunk.error or (chunk.message and not chunk.choices):
        raise parse_engine_error(None, {}, payload, target)
    if (usage := chunk.usage) is not None:
        completion_info.prompt_tokens = usage.prompt_tokens
        completion_info.output_tokens = usage.completion_tokens
        completion_info.reasoning_tokens = usage.reasoning_tokens
        if usage.prompt_tokens_details:
            completion_info.cached_tokens = usage.prompt_tokens_details.cached_tokens
        if usage.completion_tokens_details:
            completion_info.reasoning_tokens = usage.completion_tokens_details.reasoning_tokens


def parse_finish_reason(choice: ChatChoice) -> tuple[FinishReason, str | None]:
    """Return the reported finish reason, and the matched stop sequence or None.

    Raise `ApiError` if the engine reports that generation failed.
    """
    reason = choice.finish_reason
    if reason in ("abort", "error"):
        raise make_upstream_error(f"The engine aborted the reply (finish_reason: {reason}).")
    matched_stop = choice.stop_reason or choice.matched_stop
    if reason == "stop" and isinstance(matched_stop, str):
        return "stop_sequence", matched_stop
    return _FINISH_REASONS.get(reason, "stop"), None


def format_finish_reason(reason: FinishReason) -> str:
    return "stop" if reason == "stop_sequence" else reason
