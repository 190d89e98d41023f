"""The fake's tokenizer (one token per word or punctuation mark) and ChatML template."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)

_TOKEN_PATTERN = re.compile(r"<\|\w+\|>|\s?\w{1,8}|\s?[^\w\s]|\s{1,8}")


def tokenize_text(text: str | Sequence[str]) -> list[str]:
    return _TOKEN_PATTERN.findall(text) if isinstance(text, str) else list(text)


def get_content_parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def apply_template(body: dict[str, Any]) -> str:
    turns = [("system", json.dumps(body["tools"]))] if body.get("tools") else []
    turns += [
        (message["role"], "".join(_iter_message_text(message))) for message in body["messages"]
    ]
    history = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
    return history + "<|im_start|>assistant\n"


def _iter_message_text(message: dict[str, Any]) -> Iterator[str]:
    for part in get_content_parts(message):
        yield part.get("text", "<|media|>")
    for tool_call in message.get("tool_calls") or ():
        yield json.dumps(tool_call["function"])
