"""Request bodies in each dialect, and the extraction of text from each dialect's stream."""

import json
import random
from collections.abc import Callable
from functools import cache
from itertools import cycle, islice
from typing import Any

import msgspec
from attrs import evolve, frozen

from benchmarks.gateways import ALIAS

# The suffix of each text in a request. The engine counts these markers to detect lost text.
END_MARKER = "ENDOFTEXT"
TOOL_COUNT = 24
TOOL_RESULT_COUNT = 60

Json = dict[str, Any]

_NAMES = ["request", "buffer", "index", "config", "result", "path", "stream", "token", "cache"]
_CODE = [
    "def read_{a}(self, {b}: str, {c}: int = 0) -> dict[str, int]:",
    '    """Return the {a} for each {b} — or None if the {c} is empty."""',
    '    if not self._{a}.get("{b}") or {c} is None:',
    '        raise ValueError(f"bad {a}: {{{b}!r}}\\n")',
    "    {a} = [item.{b} for item in {c} if item.ready]  # keep the order",
    "    return {a}_to_{b}({c}, strict=True)",
    "",
]
_PROSE = ["Check the {a} before you change the {b}, and leave the {c} as you found it."]


@frozen
class AgentStep:
    """A call that the agent made earlier in the conversation, and its result."""

    id: str
    assistant_text: str
    tool: str
    arguments: Json
    result: str


@frozen
class BenchmarkConversation:
    question: str
    system: str = ""
    tools: tuple[tuple[str, str, Json], ...] = ()  # Name, description and schema.
    steps: tuple[AgentStep, ...] = ()


GREETING = BenchmarkConversation(f"Say hello. {END_MARKER}")


@cache
def build_agent_turn() -> BenchmarkConversation:
    """Return a conversation of 250 KB as JSON: mostly source code, with its typical escapes."""
    rng = random.Random(0)

    def generate_text(lines: list[str], size: int) -> str:
        generated = ""
        while len(generated) < size:
            names = dict(zip("abc", rng.sample(_NAMES, 3), strict=True))
            generated += rng.choice(lines).format(**names) + "\n"
        return generated + END_MARKER

    def make_tool(index: int) -> tuple[str, str, Json]:
        fields = {
            name: {"type": "string", "description": generate_text(_PROSE, 1)} for name in _NAMES[:6]
        }
        schema = {"type": "object", "properties": fields, "required": ["path"]}
        return f"tool_{index}", generate_text(_PROSE, 800), schema

    def make_step(index: int) -> AgentStep:
        name, arguments = f"tool_{index % TOOL_COUNT}", {"path": f"src/module_{index}.py"}
        result = generate_text(_CODE, rng.randint(300, 4900))
        return AgentStep(f"call_{index:024}", generate_text(_PROSE, 100), name, arguments, result)

    tools = tuple(map(make_tool, range(TOOL_COUNT)))
    steps = tuple(map(make_step, range(TOOL_RESULT_COUNT)))
    return BenchmarkConversation(
        generate_text(_PROSE, 400), generate_text(_PROSE, 12_000), tools, steps
    )


def build_long_conversation(step_count: int) -> BenchmarkConversation:
    """Return the agent turn with its steps repeated up to `step_count`. A step is two messages."""
    conversation = build_agent_turn()
    return evolve(conversation, steps=tuple(islice(cycle(conversation.steps), step_count)))


def _build_chat_body(conversation: BenchmarkConversation) -> Json:
    messages: list[Json] = (
        [{"role": "system", "content": conversation.system}] if conversation.system else []
    )
    messages.append({"role": "user", "content": conversation.question})
    for step in conversation.steps:
        function = {"name": step.tool, "arguments": json.dumps(step.arguments)}
        call = {"id": step.id, "type": "function", "function": function}
        messages.append({"role": "assistant", "content": step.assistant_text, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": step.id, "content": step.result})
    tools = [
        {
            "type": "function",
            "function": {"name": name, "description": description, "parameters": schema},
        }
        for name, description, schema in conversation.tools
    ]
    return {"max_tokens": 4096, "messages": messages, "tools": tools}


def _build_messages_body(conversation: BenchmarkConversation) -> Json:
    messages: list[Json] = [{"role": "user", "content": conversation.question}]
    for step in conversation.steps:
        tool_use = {"type": "tool_use", "id": step.id, "name": step.tool, "input": step.arguments}
        result = {"type": "tool_result", "tool_use_id": step.id, "content": step.result}
        text_block = {"type": "text", "text": step.assistant_text}
        messages.append({"role": "assistant", "content": [text_block, tool_use]})
        messages.append({"role": "user", "content": [result]})
    tools = [
        {"name": name, "description": description, "input_schema": schema}
        for name, description, schema in conversation.tools
    ]
    return {"max_tokens": 4096, "system": conversation.system, "messages": messages, "tools": tools}


def _build_responses_body(conversation: BenchmarkConversation) -> Json:
    def make_message(role: str, content_type: str, text: str) -> Json:
        return {"type": "message", "role": role, "content": [{"type": content_type, "text": text}]}

    items = [make_message("user", "input_text", conversation.question)]
    for step in conversation.steps:
        call = {"call_id": step.id, "name": step.tool, "arguments": json.dumps(step.arguments)}
        items.append(make_message("assistant", "output_text", step.assistant_text))
        items.append({"type": "function_call", **call})
        items.append({"type": "function_call_output", "call_id": step.id, "output": step.result})
    tools = [
        {"type": "function", "name": name, "description": description, "parameters": schema}
        for name, description, schema in conversation.tools
    ]
    return {
        "max_output_tokens": 4096,
        "instructions": conversation.system,
        "input": items,
        "tools": tools,
    }


@frozen
class BenchmarkDialect:
    path: str
    build_body: Callable[[BenchmarkConversation], Json]
    extract_text: Callable[[Json], str | None]  # Returns the text of one stream event.
    terminator: bytes  # Occurs only in a complete stream.

    def encode_request(self, conversation: BenchmarkConversation, *, stream: bool) -> bytes:
        body = {"model": ALIAS, **self.build_body(conversation), "stream": stream}
        return msgspec.json.encode({key: value for key, value in body.items() if value})

    def parse_tokens(self, events: bytes) -> list[str]:
        """Return the text deltas in `events`, which must contain only complete SSE events."""
        data = (line[5:] for line in events.splitlines() if line.startswith(b"data: {"))
        return list(filter(None, (self.extract_text(msgspec.json.decode(item)) for item in data)))


CHAT = BenchmarkDialect(
    "/v1/chat/completions",
    _build_chat_body,
    lambda event: "".join(choice["delta"].get("content") or "" for choice in event["choices"]),
    b"data: [DONE]",
)
MESSAGES = BenchmarkDialect(
    "/v1/messages",
    _build_messages_body,
    lambda event: event.get("delta", {}).get("text"),
    b"message_stop",
)
RESPONSES = BenchmarkDialect(
    "/v1/responses",
    _build_responses_body,
    lambda event: event["delta"] if event["type"] == "response.output_text.delta" else None,
    b"response.completed",
)
