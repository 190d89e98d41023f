"""Chat-to-Chat converters. They forward the engine's bytes, and patch only API violations."""

import re
from typing import Any

from anvil.dialects.chat.chunks import (
    CHUNK_DECODER,
    ChatChoice,
    ChatChunk,
    ChatDelta,
    ChatToolCallDelta,
    format_finish_reason,
    parse_finish_reason,
    process_chunk_metadata,
)
from anvil.dialects.codec import (
    ANY_DECODER,
    JSON_CONTENT_TYPE,
    OBJECT_DECODER,
    JsonFields,
    decode_engine_json,
    encode_json,
)
from anvil.dialects.interfaces import EngineTarget
from anvil.dialects.request.conversation import Conversation
from anvil.dialects.response.events import CompletionInfo
from anvil.dialects.response.reader import (
    DONE_PAYLOAD,
    EVENT_TERMINATOR,
    BodyBuffer,
    FrameStreamDecoder,
    check_prompt_truncation,
    make_truncation_error,
)
from anvil.dialects.response.tool_calls import PartialToolCall, ToolCallAssembler
from anvil.errors.api import make_upstream_error
from anvil.wire import sse

MAX_CHOICES = 128
_MODEL_FIELD = re.compile(rb'"model"\s*:\s*"(?:[^"\\]|\\.)*+"')

_UNSET_MODEL = object()  # Unequal to any chunk's `model`, so the first chunk skips the fast path.

# The path of a field in a response or chunk, and its new value.
FieldPatch = tuple[tuple[str | int, ...], Any]


class _ChatPassthrough:
    def __init__(self, conversation: Conversation, target: EngineTarget, model: str) -> None:
        self.completion_info = CompletionInfo()
        self._conversation = conversation
        self._target = target
        self._model = model
        self._assemblers: dict[int, ToolCallAssembler] = {}  # By choice index.
        self._named_calls: set[PartialToolCall] = set()

    def _track_tool_calls(
        self, choice_position: int, choice: ChatChoice, delta: ChatDelta
    ) -> list[FieldPatch]:
        """Add the tool calls in `delta` to the choice's assembler, and return their patches."""
        if (assembler := self._assemblers.get(choice.index)) is None:
            if len(self._assemblers) == MAX_CHOICES:
                raise make_upstream_error(f"The engine sent over {MAX_CHOICES} choices.")
            assembler = self._assemblers[choice.index] = ToolCallAssembler(self._conversation)
        is_streamed = delta is choice.delta
        patches: list[FieldPatch] = []
        for call_position, call_delta in enumerate(delta.tool_calls or ()):
            if (function := call_delta.function) is None:
                continue
            known_count, fragment = len(assembler.tool_calls), function.get_arguments_text()
            index = call_delta.index if is_streamed else call_position
            tool_call = assembler.add_fragment(index, call_delta.id, function.name, fragment)
            corrections = self._find_identity_corrections(
                call_delta, tool_call, is_first_delta=tool_call.index == known_count
            )
            if is_streamed and call_delta.index != tool_call.index:
                corrections["index",] = tool_call.index
            if not is_streamed and not fragment.strip() and choice.finish_reason != "length":
                fragment = "{}"
            if fragment != function.arguments:
                corrections["function", "arguments"] = fragment
            if corrections:
                delta_field = "delta" if is_streamed else "message"
                call_path = ("choices", choice_position, delta_field, "tool_calls", call_position)
                patches += [((*call_path, *key), value) for key, value in corrections.items()]
        return patches

    def _find_identity_corrections(
        self, call_delta: ChatToolCallDelta, tool_call: PartialToolCall, is_first_delta: bool
    ) -> dict[tuple[str, ...], Any]:
        """Return corrections that send a call's id and name once: clients concatenate repeats."""
        corrections: dict[tuple[str, ...], Any] = {}
        if is_first_delta and not call_delta.type:
            corrections["type",] = "function"
        if call_delta.id != tool_call.id if is_first_delta else call_delta.id:
            corrections["id",] = tool_call.id if is_first_delta else None
        if call_delta.function and call_delta.function.name:
            if tool_call in self._named_calls:
                corrections["function", "name"] = None
            self._named_calls.add(tool_call)
        return corrections

    def _finalize_choice(
        self, choice_position: int, choice: ChatChoice
    ) -> tuple[list[FieldPatch], list[int]]:
        """Return any patch to `finish_reason`, and the indexes of the calls without arguments."""
        reported_reason, stop_sequence = parse_finish_reason(choice)
        reason, empty_call_indexes = reported_reason, []
        if assembler := self._assemblers.get(choice.index):
            reason, empty_calls = assembler.finalize_calls(reported_reason)
            empty_call_indexes = [tool_call.index for tool_call in empty_calls]
        if not choice.index:
            self.completion_info.finish_reason = reason
            self.completion_info.stop_sequence = (
                stop_sequence if reason == reported_reason else None
            )
        if reason == reported_reason and choice.finish_reason:
            return [], empty_call_indexes
        patch = (("choices", choice_position, "finish_reason"), format_finish_reason(reason))
        return [patch], empty_call_indexes


class ChatJsonPassthrough(_ChatPassthrough):
    """Buffers a non-streamed response, and returns it patched from `feed_eof`."""

    content_type = JSON_CONTENT_TYPE

    def __init__(self, conversation: Conversation, target: EngineTarget, model: str) -> None:
        super().__init__(conversation, target, model)
        self._body = BodyBuffer()

    def feed_data(self, data: bytes) -> bytes:
        return self._body.feed_data(data)

    def feed_eof(self) -> bytes:
        body = self._body.pop_body()
        response = decode_engine_json(CHUNK_DECODER, body)
        process_chunk_metadata(response, body, self.completion_info, self._target)
        if not response.choices:
            raise make_truncation_error()
        check_prompt_truncation(self.completion_info, self._conversation, self._target)
        patches = []
        for choice_position, choice in enumerate(response.choices):
            if choice.message and choice.message.tool_calls:
                patches += self._track_tool_calls(choice_position, choice, choice.message)
            patches += self._finalize_choice(choice_position, choice)[0]
        fields = _apply_patches(body, patches)
        fields["model"] = self._model
        return encode_json(fields)


class ChatStreamPassthrough(_ChatPassthrough):
    """Buffers leading chunks until the first output, and trailing ones until validation at EOF."""

    content_type = sse.CONTENT_TYPE

    def __init__(
        self, conversation: Conversation, target: EngineTarget, model: str, include_usage: bool
    ) -> None:
        super().__init__(conversation, target, model)
        self._include_usage = include_usage
        self._stream = FrameStreamDecoder(CHUNK_DECODER, target)
        self._leading_payloads: list[bytes] | None = []  # None once output has begun.
        self._trailing_chunks: list[tuple[bytes, ChatChunk, list[FieldPatch]]] = []
        self._finished_choices: dict[int, ChatChoice] = {}
        self._response_id: Any = None
        self._engine_model: Any = _UNSET_MODEL
        self._engine_model_field = self._client_model_field = b'"model":%b' % encode_json(model)

    def feed_data(self, data: bytes) -> bytes:
        payloads, chunks = self._stream.feed_data(data)
        model, response_id = self._engine_model, self._response_id
        index = -1
        for chunk in chunks:
            index += 1
            choices = chunk.choices
            if choices and len(choices) == 1 and chunk.model == model and chunk.id == response_id:
                choice = choices[0]
                delta = choice.delta
                if not (
                    choice.finish_reason or chunk.usage or chunk.error or self._trailing_chunks
                ) and (delta is None or not delta.tool_calls):
                    continue
            payloads[index] = self._process_chunk(payloads[index], chunk)
            model, response_id = self._engine_model, self._response_id
        if self._leading_payloads is not None:
            self._leading_payloads += payloads
            if not any(map(_has_output, chunks)) or not any(payloads):
                return b""
            payloads, self._leading_payloads = self._leading_payloads, None
        return sse.encode_events(*filter(None, payloads)).replace(
            self._engine_model_field, self._client_model_field
        )

    def feed_eof(self) -> bytes:
        remaining_output = self.feed_data(EVENT_TERMINATOR)
        if not self._finished_choices:
            raise make_truncation_error()
        check_prompt_truncation(self.completion_info, self._conversation, self._target)
        final_chunks: list[JsonFields] = []
        for payload, chunk, patches in self._trailing_chunks:
            final_chunks += self._build_final_chunks(payload, chunk, patches, final_chunks)
        leading_payloads = filter(None, self._leading_payloads or ())
        output = sse.encode_events(*leading_payloads, *map(encode_json, final_chunks), DONE_PAYLOAD)
        return remaining_output + output.replace(self._engine_model_field, self._client_model_field)

    def _process_chunk(self, payload: bytes, chunk: ChatChunk) -> bytes:
        """Return the payload to send now, or b"" if the chunk is buffered until EOF."""
        process_chunk_metadata(chunk, payload, self.completion_info, self._target)
        if not self._response_id and chunk.choices:
            self._response_id, self._engine_model = chunk.id, chunk.model
            if match := _MODEL_FIELD.search(payload):
                self._engine_model_field = match[0]
        patches: list[FieldPatch] = []
        if self._response_id and chunk.id != self._response_id:
            patches.append((("id",), self._response_id))
        is_trailing = not chunk.choices and chunk.usage is not None
        for choice_position, choice in enumerate(chunk.choices or ()):
            if choice.delta and choice.delta.tool_calls:
                patches += self._track_tool_calls(choice_position, choice, choice.delta)
            if choice.finish_reason:
                self._finished_choices[choice.index] = choice
            is_trailing = is_trailing or choice.index in self._finished_choices
        if is_trailing:
            self._trailing_chunks.append((payload, chunk, patches))
            return b""
        if (
            patches
            or chunk.model != self._engine_model
            or (chunk.usage and not self._include_usage)
        ):
            return encode_json(self._rewrite_chunk(payload, patches))
        return payload

    def _build_final_chunks(
        self,
        payload: bytes,
        chunk: ChatChunk,
        patches: list[FieldPatch],
        previous_chunks: list[JsonFields],
    ) -> list[JsonFields]:
        """Return the chunks that replace a buffered trailing `chunk`.

        If `include_usage` is false, a usage chunk is merged into the last of `previous_chunks`.
        """
        argument_choices = []
        for choice_position, choice in enumerate(chunk.choices or ()):
            if choice is self._finished_choices.get(choice.index):
                choice_patches, empty_call_indexes = self._finalize_choice(choice_position, choice)
                patches += choice_patches
                argument_choices += [
                    _build_empty_arguments_choice(choice.index, call_index)
                    for call_index in empty_call_indexes
                ]
            elif choice.finish_reason:  # Superseded: the caller would stop reading too early.
                patches.append((("choices", choice_position, "finish_reason"), None))
        fields = self._rewrite_chunk(payload, patches)
        if previous_chunks and not chunk.choices and not self._include_usage:
            # Keep the other fields: llama.cpp sends its timings in the last chunk.
            previous_chunks[-1] |= fields | previous_chunks[-1]
            return []
        if not argument_choices:
            return [fields]
        # This chunk may also start the call, so send its delta, then `{}`, then `finish_reason`.
        response = decode_engine_json(ANY_DECODER, encode_json(fields))
        choices = response["choices"]
        finish_choices = [entry | {"delta": {}} for entry in choices]
        envelope = {name: value for name, value in response.items() if name != "usage"}
        return [
            envelope | {"choices": [entry | {"finish_reason": None} for entry in choices]},
            *(envelope | {"choices": [entry]} for entry in argument_choices),
            response | {"choices": finish_choices},
        ]

    def _rewrite_chunk(self, payload: bytes, patches: list[FieldPatch]) -> JsonFields:
        fields = _apply_patches(payload, patches)
        fields["model"] = self._model
        if not self._include_usage:
            fields.pop("usage", None)
        return fields


def _has_output(chunk: ChatChunk) -> bool:
    for choice in chunk.choices or ():
        delta = choice.delta or ChatDelta()
        output = choice.text or delta.content or delta.refusal or delta.tool_calls
        if (output or delta.reasoning_content or delta.reasoning) and not choice.finish_reason:
            return True
    return False


def _build_empty_arguments_choice(choice_index: int, call_index: int) -> JsonFields:
    delta = {"tool_calls": [{"index": call_index, "function": {"arguments": "{}"}}]}
    return {"index": choice_index, "delta": delta, "finish_reason": None}


def _apply_patches(payload: bytes, patches: list[FieldPatch]) -> JsonFields:
    fields: JsonFields = decode_engine_json(ANY_DECODER if patches else OBJECT_DECODER, payload)
    for (*path, last_key), value in patches:
        node: Any = fields
        for key in path:
            node = node[key]
        node[last_key] = value
    return fields
