"""Request and response factories, and an in-memory relay, for the dialect tests."""

import http.client
import io
import json
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest

from anvil.config.capabilities import get_engine_profile
from anvil.dialects.interfaces import EngineTarget
from anvil.dialects.registry import COUNT_TOKENS_DIALECT, DIALECTS

CHAT, MESSAGES, RESPONSES = CLIENT_PATHS = "/v1/chat/completions", "/v1/messages", "/v1/responses"
SSE, JSON = b"text/event-stream", b"application/json"
ALIAS = "llm.primary"
RECORDINGS = Path(__file__).parent / "recordings"
MAX_ENVELOPE_DEPTH = 8  # Levels around a value that is checked from its first level.
SCHEMA = {"type": "object", "properties": {"f": {"type": "string"}}}


def make_target(dialect="openai", engine=None, **settings):
    settings.setdefault("capabilities", get_engine_profile(engine).capabilities)
    return EngineTarget(dialect, "served", **settings)


OPENAI, ANTHROPIC = ENGINE_TARGETS = make_target(), make_target("anthropic")
LLAMA = make_target(engine="llamacpp")
CLOUD = make_target("anthropic", local=False)

for_each_client_path = pytest.mark.parametrize("path", CLIENT_PATHS)
for_each_engine = pytest.mark.parametrize("target", ENGINE_TARGETS, ids=["openai", "anthropic"])
NAMED_TOOL_CHOICES = {
    CHAT: {"type": "function", "function": {"name": "read"}},
    MESSAGES: {"type": "tool", "name": "read"},
    RESPONSES: {"type": "function", "name": "read"},
}


def make_user_message(content):
    return {"role": "user", "content": content}


def make_assistant_message(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def make_text_part(text):
    return {"type": "text", "text": text}


def make_tool(path, name="stat", schema=SCHEMA):
    return {
        CHAT: {"type": "function", "function": {"name": name, "parameters": schema}},
        MESSAGES: {"name": name, "input_schema": schema},
        RESPONSES: {"type": "function", "name": name, "parameters": schema},
    }[path]


def make_tool_exchange(path, call_id="k1", arguments='{"f":"oak.c"}', result="4 KB", name="stat"):
    """Return the history entries for a tool call and its result."""
    if path == CHAT:
        function = {"name": name, "arguments": arguments}
        tool_calls = [{"id": call_id, "type": "function", "function": function}]
        tool_result = {"role": "tool", "tool_call_id": call_id, "content": result}
        return [make_assistant_message(None, tool_calls=tool_calls), tool_result]
    if path == MESSAGES:
        tool_use = {"type": "tool_use", "id": call_id, "name": name, "input": json.loads(arguments)}
        tool_result = {"type": "tool_result", "tool_use_id": call_id, "content": result}
        return [make_assistant_message([tool_use]), make_user_message([tool_result])]
    return [
        {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments},
        {"type": "function_call_output", "call_id": call_id, "output": result},
    ]


def make_request(path, history=None, **fields):
    body = {
        "model": ALIAS,
        "input" if path == RESPONSES else "messages": history or [make_user_message("Hi")],
    }
    return body | ({"max_tokens": 2000} if path == MESSAGES else {}) | fields


def parse_request(path, body, headers=None):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return DIALECTS.get(path, COUNT_TOKENS_DIALECT).parse_request(data, headers or {})


def build_outbound(path, body, target=OPENAI):
    inbound = parse_request(path, body)
    return inbound.build_outbound(target, stream=inbound.stream)


def build_engine_body(path, body, target=OPENAI):
    return json.loads(build_outbound(path, body, target).body)


class InMemoryRelay:
    """Converts an engine's response to one request, without sockets."""

    def __init__(self, path, body, target=OPENAI, content_type=None):
        inbound = parse_request(path, body)
        self.writer = inbound.create_writer()
        engine_request = inbound.build_outbound(target, stream=inbound.stream)
        content_type = content_type or self.writer.content_type
        self.converter = engine_request.create_converter(self.writer, content_type)

    def convert_chunks(self, *chunks):
        return b"".join([*map(self.converter.feed_data, chunks), self.converter.feed_eof()])


def split_at_offsets(data, *offsets):
    offsets = [0, *sorted(offset % (len(data) + 1) for offset in offsets), len(data)]
    return [data[start:end] for start, end in pairwise(offsets)]


def split_into_bytes(data):
    return [data[offset : offset + 1] for offset in range(len(data))]


def iter_paths(value, path=()):
    yield path
    if isinstance(value, (dict, list)) and path[-1:] not in (("parameters",), ("input_schema",)):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from iter_paths(value[key], (*path, key))


def get_at_path(value, path):
    for key in path:
        value = value[key]
    return value


def encode_json(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def encode_sse(*payloads):
    return b"".join(
        b"data: %b\n\n" % (payload if isinstance(payload, bytes) else encode_json(payload))
        for payload in payloads
    )


def parse_events(stream):
    return [json.loads(line[6:]) for line in stream.split(b"\n") if line.startswith(b"data: {")]


def make_chunk(delta=None, finish_reason=None, **fields):
    choice = {"index": 0, "delta": delta or {}, "finish_reason": finish_reason, **fields}
    envelope = {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "served"}
    return envelope | {"choices": [choice]}


def make_usage_chunk(prompt=10, output=5, cached=0):
    counts = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    counts["prompt_tokens_details"] = {"cached_tokens": cached}
    return make_chunk() | {"choices": [], "usage": counts}


def make_tool_call_delta(arguments, name=None, call_id=None, index=0):
    """Return a Chat delta with a fragment of a tool call."""
    function = {"name": name, "arguments": arguments} if name else {"arguments": arguments}
    tool_call = {"function": function} | ({"id": call_id, "type": "function"} if call_id else {})
    return {"tool_calls": [tool_call if index is None else {"index": index, **tool_call}]}


def make_chat_stream(*deltas, finish_reason="stop", usage=None, **finish_fields):
    deltas = [{"content": delta} if isinstance(delta, str) else delta for delta in deltas]
    chunks = map(make_chunk, [{"role": "assistant", "content": None}, *deltas])
    return encode_sse(
        *chunks,
        make_chunk(None, finish_reason, **finish_fields),
        usage or make_usage_chunk(),
        b"[DONE]",
    )


def make_chat_response(message, finish_reason="stop", usage=None, **finish_fields):
    choice = {
        "index": 0,
        "message": {"role": "assistant", **message},
        "finish_reason": finish_reason,
    }
    response = usage or make_usage_chunk()
    return encode_json(
        response | {"object": "chat.completion", "choices": [choice | finish_fields]}
    )


def encode_named_event(event_type, **fields):
    return b"event: %b\n%b" % (event_type.encode(), encode_sse({"type": event_type, **fields}))


def make_messages_response(content, stop_reason=None, stop_sequence=None, output_tokens=0):
    usage = {"input_tokens": 7, "cache_read_input_tokens": 3, "output_tokens": output_tokens}
    envelope = {"id": "m1", "type": "message", "role": "assistant", "model": "served"}
    return envelope | {
        "content": content,
        "stop_reason": stop_reason,
        "stop_sequence": stop_sequence,
        "usage": usage,
    }


def make_messages_stream(*blocks, stop="end_turn", stop_sequence=None):
    """Return a Messages stream. Each of `blocks` is a list of its start and its deltas."""
    events = [encode_named_event("message_start", message=make_messages_response([]))]
    for index, (start, *deltas) in enumerate(blocks):
        events.append(encode_named_event("content_block_start", index=index, content_block=start))
        events += [
            encode_named_event("content_block_delta", index=index, delta=delta) for delta in deltas
        ]
        events.append(encode_named_event("content_block_stop", index=index))
    finish_fields = {"stop_reason": stop, "stop_sequence": stop_sequence}
    events += (
        encode_named_event("message_delta", delta=finish_fields, usage={"output_tokens": 5}),
        encode_named_event("message_stop"),
    )
    return b"".join(events)


def make_text_block(*fragments):
    return [
        make_text_part(""),
        *({"type": "text_delta", "text": fragment} for fragment in fragments),
    ]


def make_thinking_block(*fragments, signature="sealed"):
    deltas = [{"type": "thinking_delta", "thinking": fragment} for fragment in fragments]
    start = {"type": "thinking", "thinking": "", "signature": ""}
    return [start, *deltas, {"type": "signature_delta", "signature": signature}]


def make_tool_use_block(call_id, name, *fragments):
    start = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
    return [
        start,
        *({"type": "input_json_delta", "partial_json": fragment} for fragment in fragments),
    ]


def load_recorded_response(name):
    """Return the status, content type and body of a recorded response.

    `name` is a llama.cpp recording, unless it includes a directory.
    """
    file = RECORDINGS / "engines" / f"{name if '/' in name else f'llama.cpp/{name}'}.http"
    if not file.exists():
        file = RECORDINGS.parents[1] / "testing" / "recordings" / f"{name}.http"
    socket = SimpleNamespace(makefile=lambda _: io.BytesIO(file.read_bytes()))
    response = http.client.HTTPResponse(socket)
    response.begin()
    return response.status, response.headers["content-type"].encode(), response.read()


def load_recorded_requests():
    """Return the path and body of each recorded request, by a name such as `codex/turn1`."""
    return {
        f"{file.stem}/{recording['name']}": (recording["path"], recording["body"])
        for file in sorted((RECORDINGS / "harnesses").glob("*.jsonl"))
        for recording in map(json.loads, file.read_bytes().splitlines())
    }
