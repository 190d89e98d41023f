"""The writer of Messages responses, and Anthropic's error format."""

from secrets import token_hex

from msgspec import Raw

from anvil.dialects.codec import JsonFields, classify_arguments, encode_json
from anvil.dialects.response.block_writer import BlockWriter, OutputBlock
from anvil.dialects.response.events import (
    CompletionInfo,
    FinishReason,
    TextDelta,
    ThinkingDelta,
    ToolCallStart,
)
from anvil.errors.api import ApiError, ErrorSource
from anvil.wire import sse

# Marks unsigned thinking, which is never sent to an engine that verifies signatures.
PLACEHOLDER_SIGNATURE = "anvil-unsigned-v1"

STOP_REASONS: dict[FinishReason, str] = {
    "stop": "end_turn",
    "stop_sequence": "stop_sequence",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "content_filter": "refusal",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_DELTA_PREFIX = (
    b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":'
)
_DELTA_TEMPLATES: dict[type, bytes] = {
    TextDelta: _DELTA_PREFIX + b'{"type":"text_delta","text":%b}}\n\n',
    ThinkingDelta: _DELTA_PREFIX + b'{"type":"thinking_delta","thinking":%b}}\n\n',
    ToolCallStart: _DELTA_PREFIX + b'{"type":"input_json_delta","partial_json":%b}}\n\n',
}
_SIGNATURE_TEMPLATE = _DELTA_PREFIX + b'{"type":"signature_delta","signature":%b}}\n\n'


def encode_error_body(error: ApiError) -> bytes:
    default_type = "invalid_request_error" if error.status < 500 else "api_error"
    error_type = _ERROR_TYPES.get(error.status, default_type)
    error_fields = {"type": error_type, "code": error.code, "message": error.message}
    return encode_json({"type": "error", "error": error_fields})


def encode_event(name: str, **fields: object) -> bytes:
    return sse.encode_named_event(name.encode(), encode_json({"type": name, **fields}))


class MessagesWriter(BlockWriter):
    def __init__(self, model: str, stream: bool, estimated_prompt_tokens: int) -> None:
        super().__init__(model, stream)
        self._estimated_prompt_tokens = estimated_prompt_tokens

    def encode_heartbeat(self) -> bytes:
        """Return an empty delta, because a ping does not reset an Anthropic client's timeout."""
        if not self.stream:
            return b""
        if self.open_block is None:
            return self.write_events([TextDelta("")])
        if self.open_block.event_type in _DELTA_TEMPLATES:
            return self._encode_delta(self.open_block, "")
        return encode_event("ping")

    def encode_error_event(self, error: ApiError) -> bytes:
        return sse.encode_named_event(b"error", encode_error_body(error)) if self.stream else b""

    def _encode_stream_start(self) -> bytes:
        return encode_event("message_start", message=self._build_message([], None))

    def _encode_block_start(self, block: OutputBlock) -> bytes:
        empty_block = block if block.event_type is ToolCallStart else OutputBlock(block.event_type)
        index, content = len(self.blocks) - 1, _build_content_block(empty_block)
        return encode_event("content_block_start", index=index, content_block=content)

    def _encode_delta(self, block: OutputBlock, fragment: str) -> bytes:
        return _DELTA_TEMPLATES[block.event_type] % (len(self.blocks) - 1, encode_json(fragment))

    def _encode_block_stop(self, block: OutputBlock) -> bytes:
        index = len(self.blocks) - 1
        stop_event = encode_event("content_block_stop", index=index)
        if block.event_type is ThinkingDelta:
            signature = encode_json(block.signature or PLACEHOLDER_SIGNATURE)
            return _SIGNATURE_TEMPLATE % (index, signature) + stop_event
        return stop_event

    def _encode_stream_end(self, completion_info: CompletionInfo) -> bytes:
        final_delta = encode_event(
            "message_delta",
            delta=_build_stop_fields(completion_info),
            usage=self.build_usage(completion_info),
        )
        return final_delta + encode_event("message_stop")

    def _encode_full_response(self, completion_info: CompletionInfo) -> bytes:
        content = []
        for block in self.blocks:
            fields = _build_content_block(block)
            if block.event_type is ThinkingDelta:
                fields["signature"] = block.signature or PLACEHOLDER_SIGNATURE
            elif block.event_type is ToolCallStart:
                if (arguments := _get_complete_arguments(block)) is None:
                    continue
                fields["input"] = arguments
            content.append(fields)
        return encode_json(self._build_message(content, completion_info))

    def _build_message(
        self, content: list[JsonFields], completion_info: CompletionInfo | None
    ) -> JsonFields:
        return {
            "id": f"msg_{token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            **(
                _build_stop_fields(completion_info)
                if completion_info
                else {"stop_reason": None, "stop_sequence": None}
            ),
            "usage": self.build_usage(completion_info or CompletionInfo()),
        }

    def build_usage(self, completion_info: CompletionInfo) -> JsonFields:
        """Return `usage`, with an estimated prompt size if the engine has not reported one.

        A harness that receives a count of zero never compacts its conversation.
        """
        prompt_tokens = completion_info.prompt_tokens or self._estimated_prompt_tokens
        cached_tokens = min(completion_info.cached_tokens or 0, prompt_tokens)
        return {
            "input_tokens": prompt_tokens - cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached_tokens,
            "output_tokens": completion_info.output_tokens or 0,
        }


def _build_stop_fields(completion_info: CompletionInfo) -> JsonFields:
    return {
        "stop_reason": STOP_REASONS[completion_info.finish_reason],
        "stop_sequence": completion_info.stop_sequence,
    }


def _build_content_block(block: OutputBlock) -> JsonFields:
    if block.event_type is TextDelta:
        return {"type": "text", "text": block.text}
    if block.event_type is ThinkingDelta:
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "tool_use", "id": block.tool_call.id, "name": block.tool_call.name, "input": {}}


def _get_complete_arguments(block: OutputBlock) -> Raw | None:
    """Return the call's arguments, or None for a truncated call, which must not appear runnable.

    Raise `ApiError` if the arguments are malformed.
    """
    state = classify_arguments(text := block.text)
    if state == "malformed":
        tool_name = block.tool_call.name[:100]
        message = f"The model's call to {tool_name!r} is not a JSON object. Try again."
        raise ApiError(502, "invalid_tool_call", message, error_source=ErrorSource.GATEWAY)
    return Raw(text) if state == "complete" else None
