"""Non-leading system messages in passthrough requests. Chat and Messages share their format."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Raw

from anvil.dialects.codec import (
    NULL,
    QUOTE,
    JsonFields,
    get_first_byte,
    join_paragraphs,
    split_objects,
)
from anvil.dialects.request.conversation import Role, wrap_system_text


def inline_system_messages(messages: Iterable[tuple[Role, JsonFields]]) -> Iterator[JsonFields]:
    """Yield `messages` with each system message converted to tagged user text.

    Strict chat templates reject a non-leading system message, and engines that move it to the start
    invalidate their prompt cache. The text goes after the results of any pending tool calls.
    """
    pending_messages: list[tuple[Role, JsonFields]] = []
    for role, message in messages:
        if role in ("system", "user"):
            pending_messages.append((role, message))
            continue
        if role == "assistant" or any(entry[0] == "user" for entry in pending_messages):
            yield from _merge_messages(pending_messages)
            pending_messages = []
        yield message
    yield from _merge_messages(pending_messages)


def decode_parts(content: Raw) -> list[JsonFields]:
    if get_first_byte(content) == QUOTE:
        return [{"type": "text", "text": content}]
    return [] if content == NULL else split_objects(content)


def _merge_messages(pending_messages: list[tuple[Role, JsonFields]]) -> list[JsonFields]:
    """Merge the messages if one is a system message: strict templates need alternating roles."""
    if all(role == "user" for role, _ in pending_messages):
        return [message for _, message in pending_messages]
    parts: list[JsonFields] = []
    for role, message in pending_messages:
        message_parts = decode_parts(message.get("content", NULL))
        if role == "system":
            text = wrap_system_text([part["text"] for part in message_parts if _is_text_part(part)])
            message_parts = [
                {"type": "text", "text": text},
                *(part for part in message_parts if not _is_text_part(part)),
            ]
        parts += message_parts
    content: Any = parts
    if all(map(_is_text_part, parts)):
        content = join_paragraphs([part["text"] for part in parts])
    return [{"role": "user", "content": content}]


def _is_text_part(part: JsonFields) -> bool:
    return get_first_byte(part.get("text", NULL)) == QUOTE
