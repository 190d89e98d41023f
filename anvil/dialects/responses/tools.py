"""Maps namespaced, custom and search tools to flat functions, the only type engines support."""

import re
from hashlib import sha256
from typing import Annotated, Literal

from msgspec import Raw, Struct

from anvil.dialects.codec import (
    ANY_DECODER,
    JSON_DECODE_ERRORS,
    NULL,
    QUOTE,
    STRING_DECODER,
    classify_arguments,
    encode_string,
    get_first_byte,
    join_paragraphs,
)
from anvil.dialects.request.conversation import (
    MAX_TOOLS,
    TOOL_COUNT_LIMIT,
    Conversation,
    ToolDefinition,
)
from anvil.errors.api import make_bad_request_error

MAX_NAME_LENGTH = 64
TOOL_SEARCH = "tool_search"

_STRING_INPUT_SCHEMA = Raw(
    b'{"type":"object","properties":{"input":{"type":"string",'
    b'"description":"The whole input to the tool, as plain text."}},"required":["input"]}'
)
_INPUT_PREFIX = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_COMPLETE_CHARACTERS = re.compile(
    r'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})*+"
)


class _CustomToolGrammar(Struct, gc=False):
    syntax: str = ""
    definition: Raw = NULL


class ResponsesToolDefinition(Struct, gc=False):
    type: str = "function"
    name: str = ""
    description: Raw = NULL
    parameters: Raw = NULL
    strict: bool | None = None
    format: _CustomToolGrammar | None = None
    execution: str | None = None
    tools: Annotated[list[ResponsesToolDefinition], TOOL_COUNT_LIMIT] | None = None


class ToolOrigin(Struct, frozen=True, gc=False):
    """A tool's name, namespace and call type in the client's request."""

    name: str
    namespace: str | None = None
    item_type: Literal["function_call", "custom_tool_call", "tool_search_call"] = "function_call"


class ResponsesToolMapper:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._flat_names: dict[tuple[str | None, str], str] = {}
        self._used_names: set[str] = set()
        self._origins: dict[str, ToolOrigin] = {}

    def add_tools(
        self, tools: list[ResponsesToolDefinition] | None, namespace: str | None = None
    ) -> None:
        for tool in tools or ():
            if tool.type == "function":
                function = ToolDefinition.from_fields(
                    tool.name, tool.description, tool.parameters, tool.strict
                )
                self._register_function(function, ToolOrigin(tool.name, namespace))
            elif tool.type == "custom":
                function = ToolDefinition(
                    tool.name, _describe_with_grammar(tool), _STRING_INPUT_SCHEMA
                )
                self._register_function(
                    function, ToolOrigin(tool.name, namespace, "custom_tool_call")
                )
            elif tool.type == "namespace" and namespace is None:
                self.add_tools(tool.tools, tool.name)
            elif tool.type == TOOL_SEARCH and tool.execution == "client":
                function = ToolDefinition.from_fields(
                    TOOL_SEARCH, tool.description, tool.parameters, None
                )
                self._register_function(function, ToolOrigin(TOOL_SEARCH, None, "tool_search_call"))
            else:
                self._conversation.record_dropped_tool(tool.type)

    def flatten_name(self, name: str, namespace: str | None = None) -> str:
        if (flat_name := self._flat_names.get((namespace, name))) is None:
            flat_name = f"{namespace}__{name}" if namespace else name
            if flat_name in self._used_names or (namespace and len(flat_name) > MAX_NAME_LENGTH):
                digest = sha256(repr((namespace, name)).encode()).hexdigest()[:8]
                flat_name = f"{flat_name[9 - MAX_NAME_LENGTH :]}_{digest}"
            self._flat_names[namespace, name] = flat_name
            self._used_names.add(flat_name)
        return flat_name

    def get_origin(self, flat_name: str) -> ToolOrigin:
        return self._origins.get(flat_name) or ToolOrigin(flat_name)

    def _register_function(self, function: ToolDefinition, origin: ToolOrigin) -> None:
        if not origin.name:
            raise make_bad_request_error("Each function in tools needs a name.")
        function.name = self.flatten_name(origin.name, origin.namespace)
        if function.name not in self._origins:
            if len(self._origins) == MAX_TOOLS:
                raise make_bad_request_error(f"A request may offer at most {MAX_TOOLS} tools.")
            self._origins[function.name] = origin
            self._conversation.tools.append(function)


def _describe_with_grammar(tool: ResponsesToolDefinition) -> Raw:
    """Return the description and grammar of `tool`: engines cannot enforce one inside a string."""
    texts = [tool.description] if get_first_byte(tool.description) == QUOTE else []
    if tool.format and get_first_byte(tool.format.definition) == QUOTE:
        texts += (
            encode_string(f"The input must fit this {tool.format.syntax} grammar:"),
            tool.format.definition,
        )
    return join_paragraphs(texts)


def extract_custom_input(arguments: str) -> str:
    """Return a custom tool's input text from the `arguments` of the function that replaced it."""
    try:
        decoded = ANY_DECODER.decode(arguments)
    except JSON_DECODE_ERRORS:
        is_truncated = classify_arguments(arguments) == "truncated"
        return CustomInputDecoder().feed_fragment(arguments) if is_truncated else arguments
    text = decoded.get("input") if isinstance(decoded, dict) else None
    return text if isinstance(text, str) else arguments


class CustomInputDecoder:
    """Decodes a custom tool's input text incrementally, from fragments of the call's arguments."""

    def __init__(self) -> None:
        self._emitted_fragments: list[str] = []
        self._pending: str | None = ""  # None once no further text can be decoded.
        self._is_in_string = False

    def feed_fragment(self, fragment: str) -> str:
        if self._pending is None:
            return ""
        pending = self._pending + fragment
        if not self._is_in_string and (prefix_match := _INPUT_PREFIX.match(pending)):
            self._is_in_string, pending = True, pending[prefix_match.end() :]
        text = ""
        if self._is_in_string and (text_match := _COMPLETE_CHARACTERS.match(pending)):
            text, pending = STRING_DECODER.decode(f'"{text_match[0]}"'), pending[text_match.end() :]
        self._pending = pending if len(pending) < MAX_NAME_LENGTH else None
        self._emitted_fragments.append(text)
        return text

    def get_remainder(self, full_text: str) -> str:
        """Return the part of `full_text` not yet emitted, or "" if it contradicts what was."""
        emitted = "".join(self._emitted_fragments)
        return full_text[len(emitted) :] if full_text.startswith(emitted) else ""
