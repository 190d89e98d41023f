"""The nesting limit for a request that is forwarded without parsing, as by the multiplexer."""

import json
import re
from codecs import BOM_UTF8
from contextlib import suppress

from msgspec import Raw, Struct, field
from msgspec.json import Decoder

from anvil.dialects.codec import JSON_DECODE_ERRORS, NULL, check_value_depth
from anvil.dialects.json_depth import MAX_SHALLOW_BYTES, check_depth, has_many_opening_brackets

# Engines parse JSON whatever the Content-Type says, so the body's first bytes decide.
_JSON_CONTAINER_START = re.compile(rb"\s*+[\[{]")
_ASCII_ESCAPE_PREFIX = rb"\u00"  # In `arguments`, such an escape may be a bracket.
# JSON allows any letter of a key to be escaped.
_ARGUMENTS_KEY = b"".join(rb"(?:%c|\\u00(?i:%x))" % (byte, byte) for byte in b"arguments")
_ARGUMENTS_STRING = re.compile(rb'"%b"\s*+:\s*+("(?:[^"\\]++|\\.)*+")' % _ARGUMENTS_KEY)


class _UnparsedFunction(Struct, gc=False):
    arguments: object = None


class _UnparsedToolCall(Struct, gc=False):
    function: _UnparsedFunction | None = None


class _UnparsedMessage(_UnparsedFunction, gc=False):
    """A Chat message, or a Responses item, which has `arguments` at its top level."""

    content: Raw = NULL
    output: Raw = NULL
    tool_calls: list[_UnparsedToolCall] | None = None


class _UnparsedChatRequest(Struct, gc=False):
    history: list[Raw] = field(name="messages")
    system: Raw = NULL
    tools: list[Raw] | None = None


class _UnparsedResponsesRequest(Struct, gc=False):
    history: list[Raw] = field(name="input")
    system: Raw = field(name="instructions", default=NULL)
    tools: list[Raw] | None = None


_CHAT_DECODER = Decoder(_UnparsedChatRequest)
_RESPONSES_DECODER = Decoder(_UnparsedResponsesRequest)
_MESSAGE_DECODER = Decoder(_UnparsedMessage)


def check_unparsed_depth(path: str, body: bytes) -> None:
    """Raise a 400 `ApiError` if JSON `body` or its tool-call arguments are nested too deeply."""
    body = body.removeprefix(BOM_UTF8)
    if len(body) <= MAX_SHALLOW_BYTES or not _JSON_CONTAINER_START.match(body):
        return
    decoder = _RESPONSES_DECODER if "responses" in path else _CHAT_DECODER
    try:
        request = decoder.decode(body)
    except JSON_DECODE_ERRORS:  # It has no history, or one that only the engine may accept.
        _check_undecodable_depth(body)
        return
    for message in request.history:
        if len(message) > MAX_SHALLOW_BYTES:
            _check_message_depth(bytes(message))
    other_values = [request.system, *(request.tools or ())]
    for value in other_values:
        check_value_depth(value)
    # The remainder has the unknown fields, and the earlier values of duplicate keys.
    comma_count = len(request.history) - 1
    check_depth(body, sum(map(len, request.history + other_values)) + comma_count)


def _check_message_depth(data: bytes) -> None:
    if not _can_exceed_depth(data):
        return
    try:
        message = _MESSAGE_DECODER.decode(data)
    except JSON_DECODE_ERRORS:
        _check_undecodable_depth(data)
        return
    check_value_depth(message.content)
    check_value_depth(message.output)
    check_depth(data, len(message.content) + len(message.output))
    for function in (message, *(call.function for call in message.tool_calls or ())):
        if function and isinstance(function.arguments, str):
            check_depth(function.arguments)


def _check_undecodable_depth(data: bytes) -> None:
    """Check the depth of `data`, and of every `arguments` string in it, without a typed decode.

    Engines accept input that the decoders reject: a duplicate key whose first value has another
    type, a trailing NUL, NaN or a lone surrogate.
    """
    if not _can_exceed_depth(data):
        return
    check_depth(data)
    for match in _ARGUMENTS_STRING.finditer(data):
        if len(arguments := match[1]) > MAX_SHALLOW_BYTES:
            with suppress(ValueError):  # No engine can parse this string either.
                check_depth(json.loads(arguments))


def _can_exceed_depth(data: bytes) -> bool:
    return has_many_opening_brackets(data) or _ASCII_ESCAPE_PREFIX in data
