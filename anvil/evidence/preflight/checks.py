"""The preflight checks. Each requires content that only a correct answer contains."""

import base64
import json
import re
import struct
import zlib
from collections.abc import Awaitable, Callable, Iterator
from random import Random
from typing import Any, Literal

import msgspec
from attrs import frozen
from msgspec import Struct
from twisted.internet.defer import Deferred, DeferredList

from anvil.errors.api import ApiError
from anvil.evidence.client import (
    EvidenceClient,
    Json,
    ProgressCallbacks,
    TimedReply,
    build_tier_chat_path,
    make_user_messages,
    parse_chat_request,
)
from anvil.evidence.replies import get_visible_text, is_reasoning_exhausted
from anvil.evidence.serving_state import TierServingState
from anvil.evidence.tasks import recall
from anvil.evidence.tasks.base import find_last_json_object
from anvil.quality.verification.verifier import verify_reply

_CITIES = ("Lisbon", "Nairobi", "Osaka", "Quito", "Tallinn", "Hobart", "Calgary", "Tunis")
_COLORS = {"red": b"\xff\0\0", "green": b"\0\xa0\0", "blue": b"\0\0\xff", "yellow": b"\xff\xff\0"}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string"}},
                "required": ["city"],
            },
        },
    }
    for name, description in [
        ("get_time", "The local time in a city."),
        ("get_weather", "The present weather in a city."),
    ]
]


type CheckOutcome = Literal["passed", "failed", "starved", "skipped"]


class PreflightCheckResult(Struct, frozen=True):
    name: str
    outcome: CheckOutcome
    detail: str = ""
    duration_s: float = msgspec.field(name="seconds", default=0)

    @property
    def has_failed(self) -> bool:
        return self.outcome in ("failed", "starved")


class _CheckFailedError(Exception):
    outcome: Literal["failed", "starved"] = "failed"


class _ReasoningExhaustedError(_CheckFailedError):
    outcome = "starved"


# Returns the detail of a passed check, or raises `_CheckFailedError` or `ApiError`.
type CheckFunction = Callable[[PreflightTarget], Awaitable[str]]


@frozen
class PreflightTarget:
    client: EvidenceClient
    tier: TierServingState
    member: str | None
    max_tokens: int
    rng: Random

    async def run_check(
        self, name: str, check_function: CheckFunction, is_supported: bool
    ) -> PreflightCheckResult:
        if not is_supported:
            return PreflightCheckResult(name, "skipped", "the tier does not claim this")
        # Probe again: a probe that timed out during the previous check may mark the tier as down.
        await self.client.fetch_serving_state()
        start_time = self.client.clock.seconds()
        outcome: CheckOutcome
        try:
            outcome, detail = "passed", await check_function(self)
        except _CheckFailedError as error:
            outcome, detail = error.outcome, str(error)
        except ApiError as error:
            outcome, detail = "failed", str(error)
        return PreflightCheckResult(name, outcome, detail, self.client.clock.seconds() - start_time)

    async def send_chat(self, body: Json) -> TimedReply:
        # Many cloud models reject the temperature parameter.
        settings = {"max_tokens": self.max_tokens} | ({} if self.tier.cloud else {"temperature": 0})
        return await self.client.send_chat(
            settings | body, build_tier_chat_path(self.tier, self.member)
        )

    async def fetch_verified_reply(self, messages: list[Json], **body: object) -> TimedReply:
        """Return a well-formed reply that ended before the token limit, or fail the check."""
        request: Json = {"messages": messages, **body}
        response = await self.send_chat(request)
        if is_reasoning_exhausted(response.reply):
            raise _ReasoningExhaustedError(
                "thinking used up the reply; raise --max-tokens, or turn thinking off"
            )
        _require_condition(
            response.reply.ending != "length", "a reply that ends by itself", response
        )
        if error := verify_reply(response.reply, parse_chat_request(request).get_constraints()):
            raise _CheckFailedError(f"{error.check}: {error.reason}")
        return response

    def generate_code(self) -> str:
        return str(self.rng.randint(1000, 9999))


def iter_checks(
    target: PreflightTarget, callbacks: ProgressCallbacks
) -> Iterator[tuple[str, CheckFunction, bool]]:
    """Yield each check's name, function and whether the tier supports it, reporting progress."""
    tier = target.tier
    steps = [
        ("answer", _check_answer, True),
        ("streaming", _check_streaming, True),
        ("json", _check_json, True),
        ("tool call", _check_tool_call, tier.tools),
        ("concurrent tool calls", _check_concurrent_calls, tier.tools),
        ("tool result", _check_tool_result, tier.tools),
        ("recall", _check_recall, tier.context is not None),
        ("image", _check_image, tier.images),
    ]
    for completed_count, step in enumerate(steps):
        callbacks.on_progress(f"{target.member or tier.id}: {step[0]}", completed_count, len(steps))
        yield step


def _require_condition(condition: object, expected: str, response: TimedReply) -> None:
    if not condition:
        tool_calls = " ".join(f"{call.name}({call.arguments})" for call in response.reply.calls)
        actual = tool_calls or get_visible_text(response.reply)
        raise _CheckFailedError(f"expected {expected}, and got {actual[:80]!r}")


async def _check_answer(target: PreflightTarget) -> str:
    response = await target.fetch_verified_reply(
        make_user_messages("What is the capital of France?"), stream=False
    )
    _require_condition("paris" in get_visible_text(response.reply).lower(), "Paris", response)
    return "named the capital"


async def _check_streaming(target: PreflightTarget) -> str:
    response = await target.fetch_verified_reply(
        make_user_messages("Count from 1 to 20 in digits, separated by commas.")
    )
    numbers = " ".join(re.findall(r"\d+", get_visible_text(response.reply)))
    _require_condition(" ".join(map(str, range(1, 21))) in numbers, "1 to 20 in order", response)
    _require_condition(response.event_count > 1, "a reply in several pieces", response)
    return f"counted to 20 in {response.event_count} pieces"


async def _check_json(target: PreflightTarget) -> str:
    city, room_number = target.rng.choice(_CITIES), target.generate_code()
    properties = {"city": {"type": "string"}, "room": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    json_schema = {"name": "meeting", "schema": schema | {"additionalProperties": False}}
    response = await target.fetch_verified_reply(
        make_user_messages(
            f'We meet in {city}, in room {room_number}. Reply with JSON: the "city" and the "room".'
        ),
        response_format={"type": "json_schema", "json_schema": json_schema},
    )
    expected = {"city": city, "room": int(room_number)}
    actual = find_last_json_object(get_visible_text(response.reply))
    _require_condition(actual == expected, json.dumps(expected), response)
    return "filled a schema with the right values"


async def _require_weather_call(
    target: PreflightTarget, city: str, *preceding_messages: Json, stream: bool
) -> None:
    question = make_user_messages(f"What is the weather in {city}? Use a tool.")
    response = await target.fetch_verified_reply(
        [*preceding_messages, *question], tools=_TOOLS, stream=stream
    )
    tool_calls = [
        (call.name, str((find_last_json_object(call.arguments) or {}).get("city")))
        for call in response.reply.calls
    ]
    is_correct = (
        len(tool_calls) == 1
        and tool_calls[0][0] == "get_weather"
        and city.lower() in tool_calls[0][1].lower()
    )
    _require_condition(is_correct, f"one call of get_weather for {city}", response)


async def _check_tool_call(target: PreflightTarget) -> str:
    for stream in (False, True):
        await _require_weather_call(target, target.rng.choice(_CITIES), stream=stream)
    return "the right tool and argument, plain and streamed"


async def _check_concurrent_calls(target: PreflightTarget) -> str:
    """Send concurrent requests with a shared prefix, which batching engines can confuse."""
    line_count = min((target.tier.context or 16_000) // 16, 1000) // recall.TOKENS_PER_LINE
    system_message = {
        "role": "system",
        "content": "\n".join(recall.generate_filler_lines(target.rng, line_count)),
    }
    calls = (_require_weather_call(target, city, system_message, stream=True) for city in _CITIES)
    # Wait for every call, since an engine continues to process abandoned requests.
    deferreds: list[Deferred[Any]] = [Deferred.fromCoroutine(call) for call in calls]
    results = await DeferredList(deferreds, consumeErrors=True)
    if failures := [result for is_success, result in results if not is_success]:
        # Raise a cancellation (Ctrl-C) in preference to a failed call.
        failures.sort(key=lambda failure: bool(failure.check(_CheckFailedError, ApiError)))
        failures[0].raiseException()
    return f"{len(_CITIES)} at once, each with its own argument"


async def _check_tool_result(target: PreflightTarget) -> str:
    station = target.generate_code()
    function = {"name": "get_weather", "arguments": '{"city": "Osaka"}'}
    call = {"id": "call00001", "type": "function", "function": function}
    messages: list[Json] = [
        *make_user_messages("Which station number reports the weather in Osaka?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": f"Rain. Station: {station}."},
    ]
    response = await target.fetch_verified_reply(messages, tools=_TOOLS)
    _require_condition(station in get_visible_text(response.reply), f"station {station}", response)
    return "used the tool's result"


async def _check_recall(target: PreflightTarget) -> str:
    context = target.tier.context or 0
    output_tokens = min(target.max_tokens, max(context // 8, 96))
    line_count = await _estimate_line_count(target, int((context - output_tokens) * 0.97))
    task = recall.generate_recall_task(target.rng, line_count)
    response = await target.fetch_verified_reply(
        make_user_messages(task.prompt), max_tokens=output_tokens
    )
    prompt_tokens = response.usage.prompt_tokens
    min_fraction = 0.4 if target.tier.truncates_prompt else 0.8
    if prompt_tokens is not None and prompt_tokens < (context - output_tokens) * min_fraction:
        raise _CheckFailedError(
            f"the engine read only {prompt_tokens} tokens of a prompt sized for {context}"
        )
    for vault, code in task.codes.items():  # Any format passes: `_check_json` tests JSON.
        match = re.search(rf"{vault}\D{{0,80}}{code}", get_visible_text(response.reply), re.I)
        _require_condition(match, f"{code} for the {vault} vault", response)
    return f"four codes among {prompt_tokens or 'uncounted'} tokens, of {context} claimed"


async def _estimate_line_count(target: PreflightTarget, max_prompt_tokens: int) -> int:
    """Return how many log lines fit in `max_prompt_tokens`.

    Extrapolate from two short prompts, whose tokens are counted as the long prompt's will be.
    """
    sample_lines = max(min(max_prompt_tokens // 50, 100), 1)
    token_counts: list[int | None] = []
    for line_count in (0, sample_lines):
        prompt = recall.generate_recall_task(Random(0), line_count).prompt
        body = {"messages": make_user_messages(prompt), "max_tokens": 16}
        if target.tier.truncates_prompt:
            token_counts.append(parse_chat_request(body).estimate_tokens().upper_bound)
        else:
            token_counts.append((await target.send_chat(body)).usage.prompt_tokens)
    base_tokens, sample_tokens = token_counts
    if not base_tokens or not sample_tokens or sample_tokens <= base_tokens:
        return int(max_prompt_tokens * 0.8) // recall.TOKENS_PER_LINE
    return max((max_prompt_tokens - base_tokens) * sample_lines // (sample_tokens - base_tokens), 0)


async def _check_image(target: PreflightTarget) -> str:
    for color in target.rng.sample(sorted(_COLORS), 3):
        url = "data:image/png;base64," + base64.b64encode(_make_solid_png(_COLORS[color])).decode()
        question = {"type": "text", "text": "What colour is this image? Answer in one word."}
        response = await target.fetch_verified_reply(
            make_user_messages([{"type": "image_url", "image_url": {"url": url}}, question])
        )
        mentioned_colors = [
            name for name in _COLORS if name in get_visible_text(response.reply).lower()
        ]
        _require_condition(mentioned_colors == [color], color, response)
    return "named the colours of three images"


def _make_solid_png(pixel: bytes, side_length: int = 224) -> bytes:
    """Return a square PNG of `side_length` pixels in the RGB colour `pixel`."""
    header = b"IHDR" + struct.pack(">IIBBBBB", side_length, side_length, 8, 2, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress((b"\0" + pixel * side_length) * side_length)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (header, pixels, b"IEND")
    )
