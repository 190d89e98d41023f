"""The writers of Chat and Completions responses, and OpenAI's error format."""

from collections.abc import Sequence
from secrets import token_hex
from time import time

from anvil.dialects.chat.chunks import format_finish_reason
from anvil.dialects.codec import JSON_CONTENT_TYPE, JsonFields, encode_json
from anvil.dialects.response.assembler import ReplyAssembler
from anvil.dialects.response.events import (
    CompletionInfo,
    ResponseEvent,
    TextDelta,
    ThinkingDelta,
    ToolCallDelta,
    ToolCallStart,
)
from anvil.dialects.response.reader import DONE_PAYLOAD
from anvil.errors.api import ApiError
from anvil.wire import sse

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def encode_error_body(error: ApiError) -> bytes:
    default_type = "invalid_request_error" if error.status < 500 else "server_error"
    error_type = _ERROR_TYPES.get(error.status, default_type)
    error_fields = {"message": error.message, "type": error_type, "param": None, "code": error.code}
    return encode_json({"error": error_fields})


class ChatWriter:
    response_object_type, chunk_object_type = "chat.completion", "chat.completion.chunk"
    _chunk_prefix = b""  # Starts every chunk. Built lazily, because a passthrough never uses it.

    def __init__(self, model: str, stream: bool, include_usage: bool) -> None:
        self.content_type = sse.CONTENT_TYPE if stream else JSON_CONTENT_TYPE
        self.model = model
        self.stream = stream
        self.include_usage = include_usage
        self._buffered_events: list[ResponseEvent] = []
        self._tool_call_count = 0

    def write_events(self, events: Sequence[ResponseEvent]) -> bytes:
        if not self.stream:
            self._buffered_events += events
            return b""
        output = [self._start_stream()] if events and not self._chunk_prefix else []
        for event in events:
            if choice := self._encode_choice_delta(event):
                output.append(self._encode_chunk(choice))  # noqa: PERF401
        return b"".join(output)

    def finish_response(self, completion_info: CompletionInfo) -> bytes:
        finish_fields = {"finish_reason": format_finish_reason(completion_info.finish_reason)}
        if not self.stream:
            choice = {
                "index": 0,
                **self._build_full_choice(self._buffered_events),
                "logprobs": None,
                **finish_fields,
            }
            response = self._build_envelope(self.response_object_type) | {"choices": [choice]}
            return encode_json(response | {"usage": _build_usage(completion_info)})
        output = b"" if self._chunk_prefix else self._start_stream()
        output += self._encode_chunk(encode_json(self._build_empty_choice() | finish_fields)[1:-1])
        if self.include_usage:
            usage = encode_json(_build_usage(completion_info))
            output += b'%b],"usage":%b}\n\n' % (self._chunk_prefix, usage)
        return output + sse.encode_events(DONE_PAYLOAD)

    def encode_heartbeat(self) -> bytes:
        return sse.KEEP_ALIVE if self.stream else b""

    def encode_error_event(self, error: ApiError) -> bytes:
        return sse.encode_events(encode_error_body(error)) if self.stream else b""

    def _build_envelope(self, object_type: str) -> JsonFields:
        return {
            "id": f"chatcmpl-{token_hex(12)}",
            "object": object_type,
            "created": int(time()),
            "model": self.model,
        }

    def _start_stream(self) -> bytes:
        envelope = encode_json(self._build_envelope(self.chunk_object_type))
        self._chunk_prefix = b'data: %b,"choices":[' % envelope[:-1]
        return self._encode_first_chunk()

    def _encode_chunk(self, choice: bytes) -> bytes:
        return b'%b{"index":0,%b}]}\n\n' % (self._chunk_prefix, choice)

    def _encode_first_chunk(self) -> bytes:
        return self._encode_chunk(b'"delta":{"role":"assistant"},"finish_reason":null')

    def _build_empty_choice(self) -> JsonFields:
        return {"delta": {}}

    def _encode_choice_delta(self, event: ResponseEvent) -> bytes:
        delta: JsonFields
        if isinstance(event, TextDelta):
            delta = {"content": event.text}
        elif isinstance(event, ThinkingDelta):
            delta = {"reasoning_content": event.text}
        elif isinstance(event, ToolCallDelta):
            function = {"arguments": event.fragment}
            delta = {"tool_calls": [{"index": self._tool_call_count - 1, "function": function}]}
        elif isinstance(event, ToolCallStart):
            tool_call = build_tool_call(event.id, event.name, "")
            delta = {"tool_calls": [{"index": self._tool_call_count, **tool_call}]}
            self._tool_call_count += 1
        else:
            return b""
        return b'"delta":%b,"finish_reason":null' % encode_json(delta)

    def _build_full_choice(self, events: list[ResponseEvent]) -> JsonFields:
        assembler = ReplyAssembler(events)
        text, tool_calls = assembler.join_text(TextDelta), assembler.list_tool_calls()
        message: JsonFields = {
            "role": "assistant",
            "content": text if text or not tool_calls else None,
        }
        if reasoning := assembler.join_text(ThinkingDelta):
            message["reasoning_content"] = reasoning
        if tool_calls:
            message["tool_calls"] = [
                build_tool_call(start.id, start.name, arguments) for start, arguments in tool_calls
            ]
        return {"message": message}


class CompletionWriter(ChatWriter):
    response_object_type = chunk_object_type = "text_completion"

    def _encode_first_chunk(self) -> bytes:
        return b""

    def _build_empty_choice(self) -> JsonFields:
        return {"text": ""}

    def _encode_choice_delta(self, event: ResponseEvent) -> bytes:
        if isinstance(event, TextDelta):
            return b'"text":%b,"finish_reason":null' % encode_json(event.text)
        return b""

    def _build_full_choice(self, events: list[ResponseEvent]) -> JsonFields:
        return {"text": ReplyAssembler(events).join_text(TextDelta)}


def build_tool_call(call_id: str, name: str, arguments: str) -> JsonFields:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _build_usage(completion_info: CompletionInfo) -> JsonFields | None:
    if completion_info.prompt_tokens is None and completion_info.output_tokens is None:
        return None
    prompt_tokens = completion_info.prompt_tokens or 0
    output_tokens = completion_info.output_tokens or 0
    usage: JsonFields = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": prompt_tokens + output_tokens,
    }
    if completion_info.cached_tokens is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": completion_info.cached_tokens}
    if completion_info.reasoning_tokens is not None:
        usage["completion_tokens_details"] = {"reasoning_tokens": completion_info.reasoning_tokens}
    return usage
