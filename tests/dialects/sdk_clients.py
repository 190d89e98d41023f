"""Parses responses with the official SDKs, into one result type for all three dialects."""

import json

import anthropic
import httpx2
import openai
from attrs import define

from tests.dialects.support import (
    ALIAS,
    CHAT,
    MESSAGES,
    OPENAI,
    InMemoryRelay,
    make_request,
    make_user_message,
    parse_events,
)

_FINISH_REASONS = {
    "end_turn": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "max_output_tokens": "length",
    "refusal": "content_filter",
}
_queued_responses = []


def create_sdk_client(client_class, url="http://127.0.0.1", transport=None):
    """Return an SDK client that reads no proxy or key from the environment."""
    http_client = httpx2.Client(transport=transport, trust_env=False)
    return client_class(base_url=url, api_key="none", http_client=http_client, max_retries=0)


_MOCK_TRANSPORT = httpx2.MockTransport(lambda _: _queued_responses.pop())
OPENAI_CLIENT = create_sdk_client(openai.OpenAI, transport=_MOCK_TRANSPORT)
ANTHROPIC_CLIENT = create_sdk_client(anthropic.Anthropic, transport=_MOCK_TRANSPORT)


@define
class SdkResult:
    text: str
    thinking: str
    tool_calls: list  # Tuples of id, name and arguments.
    finish_reason: str
    usage: tuple | None  # Prompt, cached and output tokens.
    model: str


def relay_and_parse(path, engine_data, target=OPENAI, stream=True, **fields):
    options = {"stream_options": {"include_usage": True}} if stream and path == CHAT else {}
    relay = InMemoryRelay(path, make_request(path, stream=stream, **options, **fields), target)
    chunks = [engine_data] if isinstance(engine_data, bytes) else engine_data
    return parse_with_sdk(path, relay.convert_chunks(*chunks), stream)


def parse_with_sdk(path, body, stream=True):
    content_type = "text/event-stream" if stream else "application/json"
    _queued_responses[:] = [
        httpx2.Response(200, content=body, headers={"content-type": content_type})
    ]
    if path == CHAT:
        return _read_chat_response(stream)
    if stream:
        (_assert_block_order if path == MESSAGES else _assert_item_order)(parse_events(body))
    return _read_messages_response(stream) if path == MESSAGES else _read_responses_response(stream)


def _parse_arguments(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def _read_chat_response(stream):
    arguments = {"model": ALIAS, "messages": [make_user_message("Hi")]}
    if stream:
        with OPENAI_CLIENT.chat.completions.stream(**arguments) as event_stream:
            response = event_stream.until_done().current_completion_snapshot
    else:
        response = OPENAI_CLIENT.chat.completions.create(**arguments)
    message, usage = response.choices[0].message, response.usage
    tool_calls = [
        (call.id, call.function.name, _parse_arguments(call.function.arguments))
        for call in message.tool_calls or ()
    ]
    thinking = (
        getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None) or ""
    )
    if usage:
        cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
        usage = usage.prompt_tokens, cached or 0, usage.completion_tokens
    finish_reason = response.choices[0].finish_reason
    return SdkResult(
        message.content or "", thinking, tool_calls, finish_reason, usage, response.model
    )


def _read_messages_response(stream):
    arguments = {"model": ALIAS, "messages": [make_user_message("Hi")], "max_tokens": 9}
    if stream:
        with ANTHROPIC_CLIENT.messages.stream(**arguments) as event_stream:
            response = event_stream.get_final_message()
    else:
        response = ANTHROPIC_CLIENT.messages.create(**arguments)
    blocks, usage = response.content, response.usage
    cached = usage.cache_read_input_tokens or 0
    return SdkResult(
        "".join(block.text for block in blocks if block.type == "text"),
        "".join(block.thinking for block in blocks if block.type == "thinking"),
        [(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"],
        _FINISH_REASONS.get(response.stop_reason, response.stop_reason),
        (usage.input_tokens + cached, cached, usage.output_tokens),
        response.model,
    )


def _read_responses_response(stream):
    if stream:
        with OPENAI_CLIENT.responses.stream(model=ALIAS, input="Hi") as event_stream:
            *_, last_event = event_stream
        response = last_event.response
    else:
        response = OPENAI_CLIENT.responses.create(model=ALIAS, input="Hi")
    items, usage = response.output, response.usage
    tool_calls = [
        (item.call_id, item.name, _parse_arguments(item.arguments))
        for item in items
        if item.type == "function_call"
    ]
    finish_reason = "tool_calls" if tool_calls else "stop"
    if response.status != "completed":
        reason = (
            response.incomplete_details.reason if response.incomplete_details else response.status
        )
        finish_reason = _FINISH_REASONS.get(reason, reason)
    thinking = "".join(
        part.text for item in items if item.type == "reasoning" for part in item.summary
    )
    if usage:
        usage = usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens
    return SdkResult(
        response.output_text, thinking, tool_calls, finish_reason, usage, response.model
    )


def _assert_block_order(stream):
    """Assert the order of block events: harnesses are stricter about it than the SDK."""
    delta_types = {
        "text": {"text_delta", "citations_delta"},
        "thinking": {"thinking_delta", "signature_delta"},
    }
    assert [event["type"] for event in stream].count("message_start") == 1
    assert stream[0]["type"] == "message_start"
    index, block_type = -1, None
    for event in stream[1:]:
        if event["type"] == "content_block_start":
            assert block_type is None
            index, block_type = index + 1, event["content_block"]["type"]
        elif event["type"] == "content_block_delta":
            assert block_type
            assert event["delta"]["type"] in delta_types.get(block_type, {"input_json_delta"})
        elif event["type"] in ("content_block_stop", "message_delta"):
            assert bool(block_type) == (event["type"] == "content_block_stop")
            block_type = None
        assert event.get("index", index) == index


def _assert_item_order(stream):
    assert [event["sequence_number"] for event in stream] == list(range(len(stream)))
    finished_items, item, text = [], None, ""
    for event in stream:
        if event["type"] == "response.output_item.added":
            assert item is None
            item, text = event["item"], ""
        assert event.get("output_index", len(finished_items)) == len(finished_items)
        if "item_id" in event:
            assert event["item_id"] == item["id"]
        text += event.get("delta", "")
        if event["type"] == "response.output_item.done":
            finished_item = event["item"]
            parts = finished_item.get("content") or finished_item.get("summary")
            assert text == (
                parts[0]["text"]
                if parts
                else finished_item.get("arguments", finished_item.get("input"))
            )
            finished_items.append(finished_item)
            item = None
    assert stream[-1]["response"]["output"] == finished_items
