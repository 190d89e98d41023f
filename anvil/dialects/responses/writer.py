"""The writer of Responses API responses."""

from secrets import token_hex
from time import time

from msgspec import Raw

from anvil.dialects.codec import JsonFields, classify_arguments, encode_json
from anvil.dialects.response.block_writer import BlockWriter, OutputBlock
from anvil.dialects.response.events import CompletionInfo, TextDelta, ThinkingDelta, ToolCallStart
from anvil.dialects.responses.tools import (
    CustomInputDecoder,
    ResponsesToolMapper,
    extract_custom_input,
)
from anvil.errors.api import ApiError
from anvil.wire import sse

# The start of `encrypted_content`, followed by the engine's signature if there is one. Some callers
# replay reasoning only if that field is present.
SIGNATURE_PREFIX = "anvil-v1:"

_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ERROR_CODES = {"invalid_request": "invalid_prompt"}  # Codex retries any other code.
_ID_PREFIXES: dict[type, str] = {TextDelta: "msg", ThinkingDelta: "rs", ToolCallStart: "fc"}
# By item type: the name prefix of its delta and done events, and the done event's text field.
_DELTA_EVENTS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_summary_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
# By item type: the name prefix of its part's events, the part's index field, and the list field.
_PART_EVENTS = {
    "message": ("content_part", "content_index", "content"),
    "reasoning": ("reasoning_summary_part", "summary_index", "summary"),
}


class ResponsesApiWriter(BlockWriter):
    def __init__(
        self, model: str, stream: bool, tool_mapper: ResponsesToolMapper, echoed_fields: JsonFields
    ) -> None:
        super().__init__(model, stream)
        self._tool_mapper = tool_mapper
        self._echoed_fields = echoed_fields
        self._id_suffix = token_hex(12)
        self._created_at = int(time())
        self._sequence_number = -1
        self._finished_items: list[JsonFields] = []
        self._location_fields: JsonFields = {}  # The id and indexes in the open item's events.
        self._delta_prefix = b""
        self._custom_input_decoder: CustomInputDecoder | None = None

    def encode_heartbeat(self) -> bytes:
        """Return a status event, because SSE comments do not reset Codex's idle timeout."""
        if not self.stream:
            return b""
        return self.start_stream() or self._encode_status_event("in_progress")

    def encode_error_event(self, error: ApiError) -> bytes:
        if not self.stream:
            return b""
        error_fields = {"code": _ERROR_CODES.get(error.code, error.code), "message": error.message}
        start_events = self.start_stream()
        response = self._build_response("failed", self._finished_items) | {"error": error_fields}
        return start_events + self._encode_event("failed", response=response)

    def _encode_stream_start(self) -> bytes:
        return self._encode_status_event("created") + self._encode_status_event("in_progress")

    def _encode_block_start(self, block: OutputBlock) -> bytes:
        index = len(self.blocks) - 1
        item = self._build_item(index, block, is_in_progress=True)
        item_type, part_event = item["type"], b""
        self._location_fields = {"item_id": item["id"], "output_index": index}
        self._custom_input_decoder = (
            CustomInputDecoder() if item_type == "custom_tool_call" else None
        )
        if item_type in _PART_EVENTS:
            event_prefix, index_name, parts_field = _PART_EVENTS[item_type]
            self._location_fields[index_name] = 0
            item_event = self._encode_event(
                "output_item.added", output_index=index, item=item | {parts_field: []}
            )
            part_event = self._encode_event(
                f"{event_prefix}.added", **self._location_fields, part=item[parts_field][0]
            )
        else:
            item_event = self._encode_event("output_item.added", output_index=index, item=item)
        self._delta_prefix = b""
        if item_type in _DELTA_EVENTS:
            name = f"response.{_DELTA_EVENTS[item_type][0]}.delta"
            fields = encode_json(
                {"type": name, **self._location_fields, **_build_logprobs_field(item_type)}
            )
            self._delta_prefix = b"event: %b\ndata: %b" % (name.encode(), fields[:-1])
        return item_event + part_event

    def _encode_delta(self, block: OutputBlock, fragment: str) -> bytes:
        if self._custom_input_decoder:
            fragment = self._custom_input_decoder.feed_fragment(fragment)
        return self._encode_text_delta(fragment)

    def _encode_text_delta(self, text: str) -> bytes:
        if not (text and self._delta_prefix):
            return b""
        self._sequence_number += 1
        template = b'%b,"delta":%b,"sequence_number":%d}\n\n'
        return template % (self._delta_prefix, encode_json(text), self._sequence_number)

    def _encode_block_stop(self, block: OutputBlock) -> bytes:
        index = len(self.blocks) - 1
        self._finished_items.append(item := self._build_item(index, block))
        item_type, output = item["type"], b""
        if self._custom_input_decoder:
            remainder = self._custom_input_decoder.get_remainder(item["input"])
            output += self._encode_text_delta(remainder)
        if item_type in _DELTA_EVENTS:
            event_prefix, field = _DELTA_EVENTS[item_type]
            done_fields = {field: item.get(field, block.text), **_build_logprobs_field(item_type)}
            output += self._encode_event(
                f"{event_prefix}.done", **self._location_fields, **done_fields
            )
        if item_type in _PART_EVENTS:
            event_prefix, _, parts_field = _PART_EVENTS[item_type]
            output += self._encode_event(
                f"{event_prefix}.done", **self._location_fields, part=item[parts_field][0]
            )
        if item.get("status") == "incomplete" and item_type == "custom_tool_call":
            return output  # No done event: Codex would run the truncated input, a valid string.
        return output + self._encode_event("output_item.done", output_index=index, item=item)

    def _encode_stream_end(self, completion_info: CompletionInfo) -> bytes:
        response = self._build_final_response(self._finished_items, completion_info)
        return self._encode_event(response["status"], response=response)

    def _encode_full_response(self, completion_info: CompletionInfo) -> bytes:
        items = [self._build_item(index, block) for index, block in enumerate(self.blocks)]
        return encode_json(self._build_final_response(items, completion_info))

    def _build_item(
        self, index: int, block: OutputBlock, is_in_progress: bool = False
    ) -> JsonFields:
        item: JsonFields = {"id": f"{_ID_PREFIXES[block.event_type]}_{self._id_suffix}{index}"}
        text, status = block.text, "in_progress" if is_in_progress else "completed"
        if block.event_type is TextDelta:
            content = [{"type": "output_text", "text": text, "annotations": [], "logprobs": []}]
            message = {"type": "message", "status": status, "role": "assistant"}
            return item | message | {"content": content}
        if block.event_type is ThinkingDelta:
            item |= {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}
            return item | {"encrypted_content": SIGNATURE_PREFIX + block.signature}
        origin, state = self._tool_mapper.get_origin(block.tool_call.name), classify_arguments(text)
        item |= {"type": origin.item_type, "call_id": block.tool_call.id}
        item["status"] = "incomplete" if state == "truncated" else status
        if origin.item_type == "tool_search_call":
            arguments = (
                Raw(text.replace("\n", " ").replace("\r", " ")) if state == "complete" else {}
            )
            return item | {"execution": "client", "arguments": arguments}
        item["name"] = origin.name
        if origin.namespace:
            item["namespace"] = origin.namespace
        if origin.item_type == "custom_tool_call":
            return item | {"input": extract_custom_input(text)}
        return item | {"arguments": text}

    def _encode_event(self, name: str, **fields: object) -> bytes:
        self._sequence_number += 1
        name = f"response.{name}"
        payload = encode_json({"type": name, **fields, "sequence_number": self._sequence_number})
        return sse.encode_named_event(name.encode(), payload)

    def _encode_status_event(self, name: str) -> bytes:
        return self._encode_event(name, response=self._build_response("in_progress", []))

    def _build_response(self, status: str, output: list[JsonFields]) -> JsonFields:
        return {
            "id": f"resp_{self._id_suffix}",
            "object": "response",
            "created_at": self._created_at,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "model": self.model,
            "output": output,
            **self._echoed_fields,
            "usage": None,
        }

    def _build_final_response(
        self, output: list[JsonFields], completion_info: CompletionInfo
    ) -> JsonFields:
        reason = _INCOMPLETE_REASONS.get(completion_info.finish_reason)
        response = self._build_response("incomplete" if reason else "completed", output)
        if reason:
            response["incomplete_details"] = {"reason": reason}
        if completion_info.prompt_tokens is not None or completion_info.output_tokens is not None:
            response["usage"] = _build_usage(completion_info)
        return response


def _build_logprobs_field(item_type: str) -> JsonFields:
    return {"logprobs": []} if item_type == "message" else {}


def _build_usage(completion_info: CompletionInfo) -> JsonFields:
    prompt_tokens = completion_info.prompt_tokens or 0
    output_tokens = completion_info.output_tokens or 0
    input_details = {"cached_tokens": completion_info.cached_tokens or 0, "cache_write_tokens": 0}
    return {
        "input_tokens": prompt_tokens,
        "input_tokens_details": input_details,
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": completion_info.reasoning_tokens or 0},
        "total_tokens": prompt_tokens + output_tokens,
    }
