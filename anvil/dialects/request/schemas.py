"""JSON Schema limits, and removal of the keywords that llama.cpp cannot compile to a grammar."""

import re
from typing import Any

from msgspec import Raw

from anvil.dialects.codec import ANY_DECODER, decode_client_json, encode_json
from anvil.dialects.interfaces import EngineTarget
from anvil.dialects.request.conversation import Conversation
from anvil.errors.api import make_bad_request_error

DROPPED_KEYWORDS_LABEL = "schema keywords"
MAX_SCHEMA_DEPTH = 128
MAX_REPEATS = 1_000  # A bound is unrolled into grammar rules, and llama.cpp allows 2,000.
MAX_SCHEMA_BYTES = 2**19  # For all schemas of a request together.

_CONTAINER_TYPES = (dict, list)
_BOUND_KEYWORDS = {"minLength", "maxLength", "minItems", "maxItems"}
_MAPPING_KEYWORDS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_LITERAL_KEYWORDS = {"const", "default", "enum", "examples"}
_UNSUPPORTED_KEYWORD_PATTERN = re.compile(
    rb'"(?:pattern"|m(?:in|ax)(?:Length|Items)"\s*:\s*\d{4}|properties":\s*\[)'
)
# Escapes, lookarounds, lazy quantifiers, and counted repetitions that are long or may nest.
_UNSUPPORTED_REGEX_SYNTAX = re.compile(r"\\|\(\?|[*+?}]\?|\d{4},?\}|\)\{")


def check_total_size(conversation: Conversation) -> None:
    json_format = conversation.json_format
    format_bytes = len(json_format.schema) if json_format and json_format.schema else 0
    if format_bytes + sum([len(tool.schema) for tool in conversation.tools]) > MAX_SCHEMA_BYTES:
        raise make_bad_request_error(
            f"The request's JSON schemas are over {MAX_SCHEMA_BYTES} bytes in total."
        )


def decode_schema(schema: Raw) -> Any:
    """Decode `schema`, or raise a 400 if it is deeper than `MAX_SCHEMA_DEPTH`."""
    decoded = decode_client_json(ANY_DECODER, schema, "A JSON schema")
    level: list[Any] = [[decoded]]
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        level = [
            child
            for node in level
            for child in (node.values() if type(node) is dict else node)
            if type(child) in _CONTAINER_TYPES
        ]
        if not level:
            return decoded
    raise make_bad_request_error(f"A JSON schema is nested over {MAX_SCHEMA_DEPTH} levels deep.")


def adapt_schema(schema: Raw, target: EngineTarget, dropped_features: list[str]) -> Raw:
    """Return `schema` without the keywords that `target` rejects: the same object if unchanged."""
    if not target.capabilities.requires_simple_schemas:
        return schema
    if not _UNSUPPORTED_KEYWORD_PATTERN.search(schema):
        return schema
    original = decode_schema(schema)
    simplified = _remove_unsupported_keywords(original)
    if simplified == original:
        return schema
    if DROPPED_KEYWORDS_LABEL not in dropped_features:
        dropped_features.append(DROPPED_KEYWORDS_LABEL)
    return Raw(encode_json(simplified))


def _remove_unsupported_keywords(node: Any) -> Any:
    if isinstance(node, list):
        return [
            _remove_unsupported_keywords(child) if type(child) in _CONTAINER_TYPES else child
            for child in node
        ]
    if not isinstance(node, dict):
        return node
    simplified: dict[str, Any] = {}
    for keyword, value in node.items():
        if keyword in _MAPPING_KEYWORDS and isinstance(value, dict):
            simplified[keyword] = {
                name: _remove_unsupported_keywords(child) for name, child in value.items()
            }
        elif keyword == "properties" and value == []:  # PHP and Lua encode `{}` as `[]`.
            simplified[keyword] = {}
        elif _is_supported_keyword(keyword, value):
            simplified[keyword] = (
                value if keyword in _LITERAL_KEYWORDS else _remove_unsupported_keywords(value)
            )
    return simplified


def _is_supported_keyword(keyword: str, value: Any) -> bool:
    if keyword == "pattern" and isinstance(value, str):
        return (
            value[:1] == "^" and value[-1:] == "$" and not _UNSUPPORTED_REGEX_SYNTAX.search(value)
        )
    return not (
        keyword in _BOUND_KEYWORDS and isinstance(value, (int, float)) and value > MAX_REPEATS
    )
