"""The dialect-neutral request model. Each `Raw` is a JSON string, unless it is a schema."""

from itertools import takewhile
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct

from anvil.dialects.codec import (
    EMPTY_STRING,
    NULL,
    QUOTE,
    JsonFields,
    classify_arguments,
    encode_json,
    encode_string,
    join_paragraphs,
    join_strings,
    unpack_first_byte,
)
from anvil.dialects.json_depth import MAX_SHALLOW_BYTES, check_depth
from anvil.errors.api import make_bad_request_error

MAX_MESSAGES = 20_000
MAX_TOOLS = 2_048
MESSAGE_COUNT_LIMIT = Meta(max_length=MAX_MESSAGES)
TOOL_COUNT_LIMIT = Meta(max_length=MAX_TOOLS)
ModelName = Annotated[str, Meta(min_length=1, max_length=512)]
EMPTY_PARAMETERS_SCHEMA = Raw(b'{"type":"object","properties":{}}')
_SYSTEM_OPEN_TAG = encode_string("<system-message>\n")
_SYSTEM_CLOSE_TAG = encode_string("\n</system-message>")
NO_HOSTED_TOOLS_NOTICE = encode_string(
    "Web search and other hosted tools are not available here. "
    "If the task needs one, say so, and do not make up its results."
)

Role = Literal["system", "user", "assistant", "tool"]
ToolChoice = Literal["auto", "none", "required"]


class MediaContent(Struct, gc=False):
    """An image or a file, given by `url`, or as base64 `data` of `media_type`."""

    part_type: Literal["image", "file"]
    url: Raw | None = None
    media_type: str = ""
    data: Raw = EMPTY_STRING
    detail: str | None = None
    filename: str | None = None


class ReasoningBlock(Struct, gc=False):
    text: Raw
    signature: str = ""  # Empty unless an engine generated it.


class ConversationToolCall(Struct, gc=False):
    id: str
    name: str
    arguments: str  # A JSON object.


ContentPart = Raw | MediaContent


class ConversationTurn(Struct, gc=False):
    role: Role
    parts: list[ContentPart]
    tool_calls: list[ConversationToolCall] | None = None
    reasoning_blocks: list[ReasoningBlock] | None = None
    tool_call_id: str = ""  # For role "tool": the call that this turn is the result of.
    is_error: bool = False

    def add_tool_call(self, tool_call: ConversationToolCall) -> None:
        if self.tool_calls is None:
            self.tool_calls = []
        self.tool_calls.append(tool_call)

    def add_reasoning_block(self, reasoning_block: ReasoningBlock) -> None:
        if self.reasoning_blocks is None:
            self.reasoning_blocks = []
        self.reasoning_blocks.append(reasoning_block)

    def get_texts(self) -> list[Raw]:
        return [part for part in self.parts if isinstance(part, Raw)]


class ToolDefinition(Struct, gc=False):
    name: str
    description: Raw | None
    schema: Raw
    strict: bool | None = None

    @classmethod
    def from_fields(
        cls, name: str, description: Raw, schema: Raw, strict: bool | None
    ) -> ToolDefinition:
        """Create a definition from request fields that may be null, and check the schema depth."""
        if len(schema) > MAX_SHALLOW_BYTES:
            check_depth(schema)
        has_description = unpack_first_byte(description)[0] == QUOTE
        schema = EMPTY_PARAMETERS_SCHEMA if schema == NULL else schema
        return cls(name, description if has_description else None, schema, strict)


class JsonResponseFormat(Struct, gc=False):
    schema: Raw | None = None
    name: str = "reply"
    strict: bool | None = None


class Conversation(Struct, gc=False):
    turns: list[ConversationTurn] = []
    tools: list[ToolDefinition] = []
    tool_choice: ToolChoice | None = None
    forced_tool: str | None = None
    parallel_tool_calls: bool | None = None
    json_format: JsonResponseFormat | None = None
    stop_sequences: list[str] | None = None
    thinking: bool | None = None
    is_thinking_adaptive: bool = False  # The model decides, so the alias's setting applies first.
    reasoning_effort: str | None = None
    sampling: JsonFields = {}
    dropped_features: list[str] = []  # Features that translation omits.
    prefill: Raw | None = None  # The start of the reply, which the engine must continue.
    has_dropped_tools: bool = False
    unsupported_feature: str | None = None  # A feature that makes translation fail.

    def collect_tool_call_ids(self) -> set[str]:
        return {
            tool_call.id for turn in self.turns if turn.tool_calls for tool_call in turn.tool_calls
        }

    def split_system_prompt(self) -> tuple[list[Raw], list[ConversationTurn]]:
        """Return the texts of the leading system turns, and the remaining turns."""
        system_turns = list(takewhile(lambda turn: turn.role == "system", self.turns))
        texts = [text for turn in system_turns for text in turn.get_texts()]
        if self.has_dropped_tools and not self.tools:  # Otherwise the model invents search results.
            texts.append(NO_HOSTED_TOOLS_NOTICE)
        return texts, self.turns[len(system_turns) :]

    def record_dropped_feature(self, feature: str) -> None:
        feature = feature[:64]
        if len(self.dropped_features) < 32 and feature not in self.dropped_features:
            self.dropped_features.append(feature)

    def record_dropped_tool(self, tool_type: str) -> None:
        """Record a hosted tool, which the API provider's servers would have run."""
        self.has_dropped_tools = True
        self.record_dropped_feature(f"tool:{tool_type}")

    def record_unsupported_feature(self, feature: str) -> None:
        self.unsupported_feature = self.unsupported_feature or feature[:100]

    def check_translatable(self) -> None:
        if feature := self.unsupported_feature:
            message = f"{feature} cannot be translated for this model's engine. Leave it out."
            raise make_bad_request_error(message, "unsupported")
        self.check_tool_choice()

    def check_tool_choice(self) -> None:
        if self.forced_tool and all(tool.name != self.forced_tool for tool in self.tools):
            name = self.forced_tool[:100]
            raise make_bad_request_error(
                f"tool_choice names {name!r}, which is not a function in tools."
            )
        if self.tool_choice == "required" and not self.tools:
            raise make_bad_request_error(
                "tool_choice requires a tool call, but tools has no function."
            )


def count_part_bytes(parts: list[ContentPart]) -> int:
    """Return the total length of the JSON strings in `parts`."""
    return sum([len(part if isinstance(part, Raw) else part.url or part.data) for part in parts])


def convert_system_turn(turn: ConversationTurn) -> list[ContentPart]:
    """Return a non-leading system `turn` as user content.

    Moving it into the system prompt would invalidate the engine's prompt cache.
    """
    return [
        wrap_system_text(turn.get_texts()),
        *(part for part in turn.parts if isinstance(part, MediaContent)),
    ]


def wrap_system_text(texts: list[Raw]) -> Raw:
    return join_strings([_SYSTEM_OPEN_TAG, join_paragraphs(texts), _SYSTEM_CLOSE_TAG])


def normalize_arguments(arguments: str | dict[str, Any] | None) -> str:
    """Return the `arguments` of a tool call in the history as the text of a JSON object.

    Engines reject every request whose history has any other value. Raise a 400 if they are nested
    too deeply.
    """
    if not isinstance(arguments, str):
        encoded = encode_json(arguments or {})
        check_depth(encoded)
        return encoded.decode()
    arguments_state = classify_arguments(arguments)
    if arguments_state == "complete":
        return arguments
    if arguments_state == "malformed":
        check_depth(arguments)
    if arguments_state == "empty":
        return "{}"
    return encode_json({"invalid_arguments": arguments}).decode()
