"""Encode a scripted reply in llama.cpp's response and stream formats. No I/O."""

import secrets
import time
from collections.abc import Iterator
from typing import Any

from anvil.testing.llamacpp.tokenizer import tokenize_text
from anvil.testing.script import Reply
from anvil.testing.server import encode_json

BUILD_INFO = "b1-fake"
DONE_EVENT = b"data: [DONE]\n\n"

type Json = dict[str, Any]


def encode_event(payload: object) -> bytes:
    return b"data: %b\n\n" % encode_json(payload)


def get_output_limit(body: Json) -> int | None:
    """Return the output limit, using llama.cpp's field precedence. A limit of 0 becomes 1."""
    for name in ("n_predict", "max_completion_tokens", "max_tokens"):
        if isinstance(limit := body.get(name), int):
            return max(limit, 1) if limit >= 0 else None
    return None


class FakeGeneration:
    """The tokens of one reply that fit the request's output limit and `remaining_tokens`."""

    def __init__(
        self,
        reply: Reply,
        body: Json,
        *,
        is_chat: bool,
        model: str,
        prompt_tokens: int,
        remaining_tokens: int,
        reasoning_key: str,
    ) -> None:
        self.reply = reply
        self.is_streaming = bool(body.get("stream"))
        self._is_chat = is_chat
        self._should_include_usage = (body.get("stream_options") or {}).get("include_usage")
        self._prompt_tokens = prompt_tokens
        all_deltas = (
            list(_iter_chat_deltas(reply, reasoning_key)) if is_chat else _build_text_deltas(reply)
        )
        max_tokens = min(get_output_limit(body) or remaining_tokens, remaining_tokens)
        self.deltas = all_deltas[:max_tokens]
        default_finish_reason = "tool_calls" if reply.tool_calls else "stop"
        self._finish_reason = (
            "length"
            if len(self.deltas) < len(all_deltas)
            else reply.finish or default_finish_reason
        )
        self._envelope = {
            "created": int(time.time()),
            "id": f"chatcmpl-{secrets.token_hex(16)}",
            "model": model,
            "system_fingerprint": BUILD_INFO,
        }

    def build_response_body(self) -> Json:
        message = _build_message(self.deltas)
        finish_reason = None if self.reply.ending == "unfinished" else self._finish_reason
        if self._is_chat:
            choice = {"finish_reason": finish_reason, "index": 0, "message": message}
        else:
            choice = self._build_choice(message, finish_reason)
        object_type = "chat.completion" if self._is_chat else "text_completion"
        statistics = self._build_statistics(should_include_usage=True)
        return {"choices": [choice], **self._envelope, "object": object_type, **statistics}

    def encode_opening_event(self) -> bytes:
        if not self._is_chat:
            return b""
        return self.encode_delta_event({"role": "assistant", "content": None})

    def encode_delta_event(self, delta: Json) -> bytes:
        return encode_event(self._build_chunk([self._build_choice(delta, None)]))

    def encode_closing_events(self) -> bytes:
        final_chunk = self._build_chunk([self._build_choice({}, self._finish_reason)])
        if self._is_chat and self._should_include_usage:
            usage_chunk = self._build_chunk([]) | self._build_statistics(should_include_usage=True)
            return encode_event(final_chunk) + encode_event(usage_chunk)
        statistics = self._build_statistics(should_include_usage=not self._is_chat)
        return encode_event(final_chunk | statistics)

    def _build_choice(self, delta: Json, finish_reason: str | None) -> Json:
        if self._is_chat:
            return {"finish_reason": finish_reason, "index": 0, "delta": delta}
        text = delta.get("content", "")
        return {"text": text, "index": 0, "logprobs": None, "finish_reason": finish_reason}

    def _build_chunk(self, choices: list[Json]) -> Json:
        object_type = "chat.completion.chunk" if self._is_chat else "text_completion"
        return {"choices": choices, **self._envelope, "object": object_type}

    def _build_statistics(self, *, should_include_usage: bool) -> Json:
        reply = self.reply
        prompt_tokens = self._prompt_tokens if reply.prompt_tokens is None else reply.prompt_tokens
        completion_tokens = (
            len(self.deltas) if reply.completion_tokens is None else reply.completion_tokens
        )
        usage = {
            "completion_tokens": completion_tokens,
            "prompt_tokens": prompt_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        }
        timings = {
            "cache_n": reply.cached_tokens,
            **_build_timing("prompt", prompt_tokens - reply.cached_tokens, 1.0),
            **_build_timing("predicted", completion_tokens, reply.delay * 1000.0 or 1.0),
        }
        return ({"usage": usage} if should_include_usage else {}) | {"timings": timings}


def _build_timing(phase: str, token_count: int, per_token_ms: float) -> Json:
    return {
        f"{phase}_n": token_count,
        f"{phase}_ms": token_count * per_token_ms,
        f"{phase}_per_token_ms": per_token_ms,
        f"{phase}_per_second": 1000 / per_token_ms,
    }


def _build_text_deltas(reply: Reply) -> list[Json]:
    return [{"content": token} for token in tokenize_text(reply.text)]


def _iter_chat_deltas(reply: Reply, reasoning_key: str) -> Iterator[Json]:
    yield from ({reasoning_key: token} for token in tokenize_text(reply.reasoning))
    yield from _build_text_deltas(reply)
    for index, tool_call in enumerate(reply.tool_calls):
        first_token, *remaining_tokens = tokenize_text(tool_call.arguments) or [""]
        first_fragment = {
            "index": index,
            "id": secrets.token_hex(16) if tool_call.id is None else tool_call.id,
            "type": "function",
            "function": {"name": tool_call.name, "arguments": first_token},
        }
        yield {"tool_calls": [first_fragment]}
        for token in remaining_tokens:
            yield {"tool_calls": [{"index": index, "function": {"arguments": token}}]}


def _build_message(deltas: list[Json]) -> Json:
    texts: dict[str, list[str]] = {"content": []}
    tool_calls: dict[int, list[Json]] = {}
    for delta in deltas:
        [(key, value)] = delta.items()
        if key == "tool_calls":
            tool_calls.setdefault(value[0]["index"], []).append(value[0])
        else:
            texts.setdefault(key, []).append(value)
    message: Json = {"role": "assistant"} | {key: "".join(text) for key, text in texts.items()}
    if tool_calls:
        message["tool_calls"] = [_join_tool_call(fragments) for fragments in tool_calls.values()]
    return message


def _join_tool_call(fragments: list[Json]) -> Json:
    arguments = "".join(fragment["function"]["arguments"] for fragment in fragments)
    function = fragments[0]["function"] | {"arguments": arguments}
    return {"type": "function", "function": function, "id": fragments[0]["id"]}
