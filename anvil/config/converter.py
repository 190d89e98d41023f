"""Strict conversion of parsed TOML to attrs classes, driven by their type annotations.

Error messages never include a value, because it may be a secret pasted under the wrong key.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import attrs
from cattrs import BaseValidationError, ClassValidationError, Converter, IterableValidationError
from cattrs.cols import homogenous_tuple_structure_factory, mapping_structure_factory
from cattrs.errors import ForbiddenExtraKeysError
from cattrs.gen import make_dict_structure_fn

from anvil.config.sections.router import RouterConfig, TierConfig
from anvil.config.sections.server import ServerConfig
from anvil.config.validation.unused_keys import UNUSED_KEYS
from anvil.config.value_types import (
    DottedKeys,
    FieldOverrides,
    KeyPath,
    ValueNormalizer,
    ValueRule,
    format_suggestion,
)

StructureHook = Callable[[Any, Any], Any]

TYPE_DESCRIPTIONS = {
    str: "a quoted string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}
# For hints about misplaced keys: a TOML key belongs to the last header above it, a common mistake.
SECTION_CLASSES: dict[str, type] = {
    "[server]": ServerConfig,
    "[router]": RouterConfig,
    "[[router.tiers]]": TierConfig,
}


class InvalidConfigValueError(ValueError):
    """A value is invalid for its key. The message describes a valid one, to follow "must be"."""


def create_converter(base_directory: Path) -> Converter:
    """Return a config converter that resolves relative paths against `base_directory`."""
    converter = Converter(forbid_extra_keys=True)
    for scalar in (str, int, bool):
        converter.register_structure_hook(scalar, _require_exact_type)
    converter.register_structure_hook(float, _parse_number)
    converter.register_structure_hook(Path, lambda value, _: _parse_path(value, base_directory))
    converter.register_structure_hook_func(lambda value_type: value_type is Any, _parse_json_value)
    converter.register_structure_hook_func(_make_origin_predicate(Literal), _parse_literal)
    converter.register_structure_hook_factory(
        _make_origin_predicate(Annotated), _make_annotated_hook
    )
    converter.register_structure_hook_factory(
        _make_origin_predicate(Union, UnionType), _make_union_hook
    )
    make_mapping_hook = partial(mapping_structure_factory, structure_to=frozendict)
    for predicate, container_type, factory in (
        (attrs.has, dict, _make_section_hook),
        (_make_origin_predicate(Mapping), dict, make_mapping_hook),
        (_make_origin_predicate(tuple), list, homogenous_tuple_structure_factory),
    ):
        converter.register_structure_hook_factory(
            predicate, _make_container_hook_factory(container_type, factory)
        )
    return converter


def iter_key_errors(error: Exception, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    """Yield the key path and message of each leaf in the cattrs exception tree `error`."""
    if isinstance(error, ClassValidationError):
        field_errors, class_errors = error.group_exceptions()
        for inner_error, field in field_errors:
            yield from iter_key_errors(inner_error, (*key_path, field.name))
        for inner_error in class_errors:
            yield from iter_key_errors(inner_error, key_path)
    elif isinstance(error, IterableValidationError):
        for inner_error, item in error.group_exceptions()[0]:
            yield from iter_key_errors(inner_error, (*key_path, item.index))
    elif isinstance(error, ForbiddenExtraKeysError):
        for key in sorted(error.extra_fields):
            yield (*key_path, key), _describe_unknown_key(key, set(attrs.fields_dict(error.cl)))
    elif isinstance(error, KeyError):
        yield key_path, "is required"
    elif isinstance(error, InvalidConfigValueError):
        yield key_path, f"must be {error}"
    else:
        yield key_path, str(error)


def format_key_path(key_path: KeyPath) -> str:
    """Format a path such as `("router", "tiers", 0)` as `router.tiers[0]`."""
    segments = (
        f"[{segment}]" if isinstance(segment, int) else f".{_format_key(segment)}"
        for segment in key_path
    )
    return "".join(segments).removeprefix(".")


def _format_key(key: str) -> str:
    return key if re.fullmatch(r"[\w.-]+", key) else repr(key)


def _describe_unknown_key(key: str, known_keys: set[str]) -> str:
    if key == "memory_routes":
        return "memory routes are not supported; remove them"
    if "auth_env" in known_keys and re.search(r"(key|token|secret|password)$", key.lower()):
        return "unknown key; put the secret in an environment variable and name that in auth_env"
    matching_tables = [
        table
        for table, section_class in SECTION_CLASSES.items()
        if key in attrs.fields_dict(section_class)
    ]
    if matching_tables and not get_close_matches(key, known_keys, cutoff=0.8):
        return f"unknown key here; it belongs under {' or '.join(matching_tables)}"
    return f"unknown key; {format_suggestion(key, known_keys)}"


def _make_origin_predicate(*origins: object) -> Callable[[Any], bool]:
    return lambda value_type: get_origin(value_type) in origins


def _require_exact_type(value: Any, value_type: Any) -> Any:
    if type(value) is not value_type:
        raise InvalidConfigValueError(TYPE_DESCRIPTIONS[value_type])
    return value


def _parse_number(value: Any, _: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 2**63:
        raise InvalidConfigValueError(TYPE_DESCRIPTIONS[float])
    return float(value)


def _parse_path(value: Any, base_directory: Path) -> Path:
    if not _require_exact_type(value, str) or "\0" in value:
        raise InvalidConfigValueError("a path")
    return base_directory / Path(value).expanduser()


def _parse_json_value(value: Any, _: Any = Any) -> Any:
    if isinstance(value, dict):
        return {key: _parse_json_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse_json_value(item) for item in value]
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise InvalidConfigValueError("a JSON value: no dates, nan or inf")


def _parse_literal(value: Any, value_type: Any) -> Any:
    choices = get_args(value_type)
    if isinstance(value, str) and value.strip().lower() in choices:
        return value.strip().lower()
    raise InvalidConfigValueError(" or ".join(f'"{choice}"' for choice in choices))


def _make_container_hook_factory(
    container_type: type, factory: Callable[..., StructureHook]
) -> Callable[[Any, Converter], StructureHook]:
    """Wrap `factory` to require `container_type`, because cattrs accepts a string as a list."""

    def make_hook(value_type: Any, converter: Converter) -> StructureHook:
        hook = factory(value_type, converter)
        is_table_array = container_type is list and attrs.has(get_args(value_type)[0])

        def parse_container(value: Any, _: Any) -> Any:
            if is_table_array and isinstance(value, dict):
                raise InvalidConfigValueError(
                    "a list of tables, with headers in double brackets: [[like.this]]"
                )
            return hook(_require_exact_type(value, container_type), value_type)

        return parse_container

    return make_hook


def _make_section_hook(section_class: type, converter: Converter) -> StructureHook:
    """Return the hook for `section_class`, which validates its `UNUSED_KEYS` and discards them."""
    if section_class not in UNUSED_KEYS:
        return make_dict_structure_fn(section_class, converter)
    unused_fields = {
        key: attrs.field(type=value_type, default=None)
        for key, value_type in UNUSED_KEYS[section_class].items()
    }
    extended_class = attrs.make_class(
        section_class.__name__, unused_fields, bases=(section_class,), frozen=True, kw_only=True
    )
    parse_extended: StructureHook = make_dict_structure_fn(extended_class, converter)

    def parse_section(table: dict[str, Any], _: type) -> object:
        parsed = parse_extended(table, extended_class)
        names = attrs.fields_dict(section_class)
        return section_class(**{name: getattr(parsed, name) for name in names})

    return parse_section


def _make_union_hook(value_type: Any, converter: Converter) -> StructureHook:
    options = [option for option in get_args(value_type) if option is not NoneType]

    def parse_union(value: Any, _: Any) -> Any:
        errors: list[Exception] = []
        for option in options:
            try:
                return converter.structure(value, option)
            except (InvalidConfigValueError, BaseValidationError) as error:
                errors.append(error)
        # A nested error comes from the option whose container type matched, so is more specific.
        nested_errors = (
            error for error in errors if not isinstance(error, InvalidConfigValueError)
        )
        raise next(nested_errors, InvalidConfigValueError(", or ".join(map(str, errors))))

    return parse_union


def _make_annotated_hook(value_type: Any, converter: Converter) -> StructureHook:
    base_type, *markers = get_args(value_type)
    dotted_keys = next((marker for marker in markers if isinstance(marker, DottedKeys)), None)

    def parse_annotated(value: Any, _: Any) -> Any:
        if dotted_keys:
            value = _normalize_dotted_keys(
                _require_exact_type(value, dict), dotted_keys, get_args(base_type)[1]
            )
        value = converter.structure(value, base_type)
        for marker in markers:
            if isinstance(marker, ValueNormalizer):
                value = marker.normalize(value)
            elif isinstance(marker, FieldOverrides):
                parsed: object = converter.structure(dict(value), marker.value_class)
                value = frozendict({name: getattr(parsed, name) for name in value})
            elif isinstance(marker, ValueRule) and not marker.predicate(value):
                raise InvalidConfigValueError(marker.expected)
        return value

    return parse_annotated


def _normalize_dotted_keys(
    table: dict[str, Any], dotted_keys: DottedKeys, entry_type: Any
) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for raw_name, value in _flatten_table(table, entry_type):
        name = dotted_keys.normalize_key(raw_name)
        if name in entries:
            raise ValueError(f"has {_format_key(name)} twice; letter case and quotes are ignored")
        entries[name] = value
    return entries


def _flatten_table(table: dict[str, Any], entry_type: Any) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and value of each entry in `table`.

    TOML parses `llm.fast` as nested tables. The mapping fields of `entry_type` are tables too, but
    are kept as values.
    """
    fields = attrs.fields(entry_type) if attrs.has(entry_type) else ()
    mapping_fields = {field.name for field in fields if get_origin(field.type) is Mapping}
    for key, value in table.items():
        if not isinstance(value, dict):
            yield key, value
            continue
        if entry_type is not str:
            entry_fields = {
                name: item
                for name, item in value.items()
                if name in mapping_fields or not isinstance(item, dict)
            }
            if entry_fields or not value:
                yield key, entry_fields
            value = {name: item for name, item in value.items() if name not in entry_fields}
        for subkey, inner_value in _flatten_table(value, entry_type):
            yield f"{key}.{subkey}", inner_value
