"""The decoded types of a Messages request: messages, content blocks and tools."""

import re
from typing import Annotated

from msgspec import Raw, Struct
from msgspec.json import Decoder

from anvil.dialects.codec import NULL, QUOTE, decode_client_json, get_first_byte
from anvil.dialects.messages.writer import PLACEHOLDER_SIGNATURE
from anvil.dialects.request.conversation import MESSAGE_COUNT_LIMIT

# Claude Code starts its system prompt with a line that differs between conversations.
_BILLING_LINE = re.compile(
    rb'"x-anthropic-billing-header:(?: *[\w.-]+=[^;"\\ ]*;?)*+(?: |\\[rn])*+'
)
# Claude Code sends this tool only to keep deferred loading enabled.
PLACEHOLDER_TOOL = "DeferredToolPlaceholder"


class MessagesToolDefinition(Struct, gc=False):
    name: str = ""
    type: str | None = None
    description: Raw = NULL
    input_schema: Raw = NULL
    strict: bool | None = None
    defer_loading: bool | None = None

    def count_checked_bytes(self) -> int:
        """Return the length of the description string, and of the schema if parsing checked it."""
        description_bytes = (
            len(self.description) if get_first_byte(self.description) == QUOTE else 0
        )
        return description_bytes + (len(self.input_schema) if self.type in (None, "custom") else 0)


class MessagesMediaSource(Struct, gc=False):
    type: str = ""
    media_type: str = ""
    data: Raw = NULL
    url: Raw = NULL
    content: Raw = NULL


class MessagesContentBlock(Struct, gc=False):
    type: str
    text: Raw = NULL
    id: str = ""
    name: str = ""
    input: Raw = NULL
    tool_use_id: str = ""
    content: Raw = NULL
    is_error: bool | None = None
    thinking: Raw = NULL
    signature: str | None = None
    source: MessagesMediaSource | str | None = None
    title: str | None = None
    tool_name: str = ""

    def count_checked_bytes(self) -> int:
        """Return the length of the values that parsing verified as strings or checked for depth."""
        match self.type:
            case "tool_result":
                return len(self.content)
            case "text":
                return len(self.text)
            case "tool_use":
                return len(self.input)
            case "thinking":
                return len(self.thinking) + len(self.signature or "")
            case "image" | "document" if isinstance(self.source, MessagesMediaSource):
                return len(self.source.data) if self.source.type in ("base64", "text") else 0
        return 0

    def get_engine_signature(self) -> str:
        return "" if self.signature in (None, PLACEHOLDER_SIGNATURE) else self.signature or ""


class MessagesInputMessage(Struct, gc=False):
    role: str
    content: str | Annotated[list[MessagesContentBlock], MESSAGE_COUNT_LIMIT] | None

    def count_checked_bytes(self) -> int:
        if isinstance(self.content, str):
            return len(self.content)
        byte_count = 0
        for block in self.content or ():
            byte_count += block.count_checked_bytes()
        return byte_count


_BLOCKS_DECODER: Decoder[list[MessagesContentBlock] | None] = Decoder(
    Annotated[list[MessagesContentBlock], MESSAGE_COUNT_LIMIT] | None
)


def decode_blocks(content: Raw) -> list[MessagesContentBlock]:
    return decode_client_json(_BLOCKS_DECODER, content, "A message's content") or []


def strip_billing_line(text: Raw) -> Raw:
    """Return `text` without a leading billing line: the same object if it has none."""
    match = _BILLING_LINE.match(text)
    return Raw(b'"' + memoryview(text)[match.end() :]) if match else text
