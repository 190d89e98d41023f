"""Recorded exchanges with llama.cpp, and the properties that a response must share with them.

`NAME.req` and `NAME.http` contain the bytes on the socket. Both the fake and the real server are
compared with them, so that the fake cannot diverge and a change in llama.cpp is detected.
"""

from itertools import groupby
from pathlib import Path

from anvil.testing.llamacpp import Reply, ToolCall
from tests.testing.response_parser import parse_response

RECORDINGS_DIRECTORY = Path(__file__).with_name("recordings")
API_KEY = "right"

# Recording names, by the configuration of the server that produced them.
RECORDINGS_BY_SERVER = {
    "plain": [
        *("health_ready", "v1_health", "models", "props_np1", "not_found"),
        *("chat", "chat_stream", "chat_stream_usage", "completions", "completions_stream"),
        *("chat_max_tokens_0", "chat_both_token_limits", "chat_n_predict_override"),
        *("overflow", "overflow_stream", "bad_json", "missing_messages", "image_unsupported"),
        *("apply_template", "tokenize", "unknown_model"),
    ],
    "tools": [
        *("tool_call", "tool_call_stream", "tool_call_parallel", "tool_call_parallel_stream"),
        *("tool_call_truncated", "tool_history_bad_arguments"),
    ],
    "keyed": ["bad_key"],
    "embed": ["embeddings", "embeddings_base64"],
    "rerank": ["rerank", "rerank_top_n"],
}
# States that cannot be triggered on demand on the real server.
FAKE_ONLY_RECORDINGS = [
    *("health_loading", "models_loading", "props_loading", "chat_loading"),
    *("kv_exhausted_plain", "kv_exhausted_stream_1", "sigkill_mid_stream"),
    *("reasoning_then_content", "reasoning_then_content_stream"),
]
# For these recordings, the fake returns only the fields that a gateway reads.
PARTIAL_RECORDINGS = ("models", "props_np1")

_COMPARED_HEADERS = ("server", "content-type", "transfer-encoding", "keep-alive", "connection")
_LITERAL_KEYS = {
    *("finish_reason", "role", "object", "type", "code", "status", "owned_by"),
    *("n_ctx", "total_slots", "encoding_format"),
}
_WEATHER_CALLS = [ToolCall("get_weather", {"city": city}) for city in ("Paris", "Tokyo")]


def build_scripted_reply(name):
    """Return a `Reply` that reproduces the model's behavior in recording `name`."""
    if name.startswith("tool_call"):
        if "truncated" in name:
            return Reply(tool_calls=[ToolCall("get_weather", {"city": "Paris " * 50})])
        return Reply(tool_calls=_WEATHER_CALLS if "parallel" in name else _WEATHER_CALLS[:1])
    if name.startswith(("kv_exhausted", "sigkill")):
        return Reply("one two", ending="cut" if name.startswith("sigkill") else "error")
    return Reply("word " * 100, reasoning="Let me see." if name.startswith("reasoning") else "")


def load_request(name):
    return (RECORDINGS_DIRECTORY / f"{name}.req").read_bytes()


def load_recorded_summary(name):
    return summarize_response(
        name, parse_response((RECORDINGS_DIRECTORY / f"{name}.http").read_bytes())
    )


def summarize_response(name, response):
    """Return the comparable properties of `response`, omitting text, ids, counts and times."""
    summary = {"status": response.status, "complete": response.is_complete}
    summary |= {header: response.headers.get(header) for header in _COMPARED_HEADERS}
    summary["body"] = _extract_shape(response.events if response.is_streamed else response.json)
    if response.status >= 400:
        summary["cause"] = response.json["error"]["message"].split()[0]
    elif name.startswith("chat") and not response.is_streamed:
        summary["tokens"] = response.json["usage"]["completion_tokens"]
    return summary


def _extract_shape(value, key=None):
    if isinstance(value, dict):
        return {key: _extract_shape(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [shape for shape, _ in groupby(map(_extract_shape, value))]
    if key in _LITERAL_KEYS or value in ("[DONE]", None):
        return value
    return "number" if type(value) in (int, float) else type(value).__name__


def select_fields(fields, source):
    """Return `source`, recursively limited to the keys and items that `fields` has."""
    if isinstance(fields, dict):
        return {key: select_fields(fields[key], source[key]) for key in fields if key in source}
    if isinstance(fields, list):
        return list(map(select_fields, fields, source, strict=False))
    return source
