"""Validation of JSON text against the caller's schema, within a CPU budget."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import jsonschema_rs
import msgspec

from anvil.dialects.json_depth import MAX_JSON_DEPTH, is_too_deep
from anvil.quality.verification.cpu_budget import CpuBudget, CpuBudgetExceededError

MAX_VALIDATED_CHARS = 2**19
_LINEAR_REGEX_OPTIONS = jsonschema_rs.RegexOptions(size_limit=2**18)
_PATTERN_COST, _REFERENCE_COST = 1000, 25
_IN_PLACE_KEYWORDS = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
_PER_ITEM_KEYWORDS = {"items", "prefixItems", "additionalItems", "contains", "additionalProperties"}
_SCHEMA_MAP_KEYWORDS = {"patternProperties", "dependentSchemas", "dependencies"}
_FULL_SCAN_KEYWORDS = {"uniqueItems", "const", "enum", "minLength", "maxLength"}
_FULL_SCAN_KEYWORDS |= {"contentEncoding", "contentMediaType"}
_UNBOUNDED_COST_KEYWORDS = (b'"$dynamicRef"', b'"$recursiveRef"', b'"unevaluated')


def check_json_schema(text: str, schema: Any, budget: CpuBudget) -> str | None:
    """Return a reason if `text` is not JSON or does not match `schema`, or else None.

    The reason never quotes `text`, because it is included in records and error messages.
    """
    is_large = len(text) > MAX_VALIDATED_CHARS
    try:
        value = msgspec.json.decode(text, type=msgspec.Raw if is_large else Any)
    except ValueError, RecursionError:
        return "is not valid JSON"
    if is_large:
        return None
    if is_too_deep(text):  # The validator recurses in native code, which has no stack check.
        return f"is nested over {MAX_JSON_DEPTH} levels deep"
    if not isinstance(schema, dict):
        return None
    # A schema that is invalid, remote or too expensive does not make the reply fail.
    with suppress(
        CpuBudgetExceededError, ValueError, RecursionError, jsonschema_rs.ReferencingError
    ):
        validator = _compile_validator(schema, budget)
        _charge_validation_cost(schema, value, budget)
        if not validator.is_valid(value):
            return "does not fit the schema"
    return None


def _compile_validator(schema: dict[str, Any], budget: CpuBudget) -> jsonschema_rs.Validator:
    source = msgspec.json.encode(schema)
    has_nested_id = source.count(b'"$id"') > ("$id" in schema)
    if has_nested_id or any(keyword in source for keyword in _UNBOUNDED_COST_KEYWORDS):
        raise CpuBudgetExceededError
    pattern_count = source.count(b'"pattern":"') + source.count(b'"patternProperties"')
    reference_count = source.count(b'"$ref"')
    budget.charge_units(
        len(source) // 8 + pattern_count * _PATTERN_COST + reference_count * _REFERENCE_COST
    )
    return jsonschema_rs.validator_for(
        schema, offline=True, validate_formats=False, pattern_options=_LINEAR_REGEX_OPTIONS
    )


def _charge_validation_cost(root: dict[str, Any], value: Any, budget: CpuBudget) -> None:
    """Charge `budget` for each pair of a subschema and a value that the validator could visit.

    The validator cannot be interrupted, and a few nested `$ref`s can make it run for years.
    """
    pairs = [(root, value)]
    while pairs:
        schema, value = pairs.pop()
        if isinstance(schema, list):
            child_pairs = [(subschema, value) for subschema in schema]
        elif isinstance(schema, dict):
            budget.charge_units(_estimate_keyword_cost(schema, value))
            child_pairs = list(_iter_subschema_pairs(root, schema, value))
        else:
            continue
        budget.charge_units(2 * len(child_pairs))
        pairs += child_pairs


def _estimate_keyword_cost(schema: dict[str, Any], value: Any) -> int:
    """Return the cost, in budget units, of the keywords of `schema` that apply no subschema."""
    cost = len(schema) // 4
    if not _FULL_SCAN_KEYWORDS.isdisjoint(schema):
        cost += len(msgspec.json.encode(value)) // (64 if isinstance(value, str) else 8)
    if "pattern" in schema and isinstance(value, str):
        cost += len(value)
    if "patternProperties" in schema and isinstance(value, dict):
        cost += sum(map(len, value))
    for keyword in ("enum", "required"):
        if isinstance(operand := schema.get(keyword), list):
            cost += len(operand) // 32
    return cost


def _iter_subschema_pairs(
    root: Any, schema: dict[str, Any], value: Any
) -> Iterator[tuple[Any, Any]]:
    """Yield each subschema of `schema` with each value that it applies to.

    A keyword that the schema's draft ignores may have any value, so each operand's type is checked.
    """
    for keyword, operand in schema.items():
        if keyword == "type":
            continue
        if keyword == "properties" and isinstance(value, dict) and isinstance(operand, dict):
            yield from ((operand.get(key), item) for key, item in value.items())
        elif keyword == "$ref" and isinstance(operand, str):
            yield _resolve_reference(root, operand), value
        elif keyword in _IN_PLACE_KEYWORDS:
            yield operand, value
        elif keyword in _PER_ITEM_KEYWORDS and isinstance(operand, dict | list):
            yield from ((operand, item) for item in _get_child_values(value))
        elif keyword in _SCHEMA_MAP_KEYWORDS and isinstance(operand, dict):
            yield from (([*operand.values()], item) for item in (value, *_get_child_values(value)))
        elif keyword == "propertyNames" and isinstance(value, dict):
            yield from ((operand, key) for key in value)


def _get_child_values(value: Any) -> list[Any]:
    return [*value.values()] if isinstance(value, dict) else value if type(value) is list else []


def _resolve_reference(root: Any, reference: str) -> Any:
    anchor, *segments = unquote(reference).split("/")
    if anchor != "#":
        raise CpuBudgetExceededError
    for segment in segments:
        key = segment.replace("~1", "/").replace("~0", "~")
        try:
            root = root[int(key) if isinstance(root, list) else key]
        except LookupError, TypeError:
            raise CpuBudgetExceededError from None
    return root
