"""`[media]`: ComfyUI services and the workflows that callers can run."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from attrs import frozen

from anvil.config.comfyui_graph import Graph, read_graph
from anvil.config.value_types import (
    EnvName,
    Id,
    Name,
    PositiveInt,
    Seconds,
    Url,
    ValueNormalizer,
    ValueRule,
    make_pattern_rule,
    make_range_rule,
)

# A2A encodes every number as a double, so a larger integer may have been rounded in transit.
MAX_SAFE_INTEGER = 2**53 - 1

ParameterValue = str | int | float | bool
Label = Annotated[
    str, make_pattern_rule(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", "letters, digits, . _ or -")
]
Binding = Annotated[
    str, make_pattern_rule(r"[^.]+\..+", 'a node and one of its inputs, such as "6.text"')
]
NOT_EMPTY = ValueRule(bool, "a list of at least one item")


@frozen(kw_only=True)
class MediaServiceConfig:
    id: Id
    base_url: Annotated[Url, ValueNormalizer(lambda url: url.rstrip("/"))]
    resource_owner: Id
    auth_env: EnvName | None = None
    poll_interval_s: Seconds = 0.5
    patience_s: Seconds = 30


@frozen(kw_only=True)
class WorkflowParameterConfig:
    kind: Literal["string", "integer", "number", "boolean"]
    bind: Annotated[tuple[Binding, ...], NOT_EMPTY]
    description: str = ""
    default: Any = None  # None makes the parameter required.
    enum: tuple[Any, ...] = ()
    minimum: float | None = None
    maximum: float | None = None
    max_length: Annotated[int, make_range_rule(1, 65536)] = 4096

    @property
    def targets(self) -> list[tuple[str, str]]:
        """The node id and input name of each binding. Only an input name can contain a dot."""
        return [binding.partition(".")[::2] for binding in self.bind]

    def validate_value(self, value: object) -> ParameterValue:
        """Return `value` normalized, or raise ValueError with a message to follow "must be"."""
        normalized = self._coerce_value(value)
        if self.enum and normalized not in self.enum:
            raise ValueError(f"one of {', '.join(map(repr, self.enum))}")
        return normalized

    def _coerce_value(self, value: object) -> ParameterValue:
        match self.kind, value:
            case "string", str(text) if len(text) <= self.max_length:
                return text
            case "string", _:
                raise ValueError(f"a string of at most {self.max_length} characters")
            case "boolean", bool(boolean):
                return boolean
            case "boolean", _:
                raise ValueError("true or false")
        is_integer = self.kind == "integer"
        limit = MAX_SAFE_INTEGER
        minimum = -limit if self.minimum is None else max(-limit, self.minimum)
        maximum = limit if self.maximum is None else min(limit, self.maximum)
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not minimum <= value <= maximum
            or (is_integer and value % 1)
        ):
            type_description = "an integer" if is_integer else "a number"
            raise ValueError(f"{type_description} from {minimum:.16g} to {maximum:.16g}")
        return int(value) if is_integer else float(value)


@frozen(kw_only=True)
class WorkflowConfig:
    id: Annotated[Label, ValueNormalizer(str.lower)]
    version: Label
    service: Id
    graph: Path
    output_nodes: Annotated[tuple[Name, ...], NOT_EMPTY]
    description: str = ""
    parameters: Mapping[str, WorkflowParameterConfig] = frozendict()
    timeout_s: Seconds = 3600
    max_artifact_bytes: PositiveInt = 512 * 2**20

    @cached_property
    def nodes(self) -> Graph:
        """The parsed graph. It is cached during validation, so jobs run the validated graph."""
        return read_graph(self.graph)


@frozen(kw_only=True)
class MediaConfig:
    services: tuple[MediaServiceConfig, ...] = ()
    workflows: tuple[WorkflowConfig, ...] = ()
    max_running: Mapping[str, PositiveInt] = frozendict()  # By resource owner. The default is 1.
    max_queue: Annotated[int, make_range_rule(1, 4096)] = 64
    max_queue_per_caller: PositiveInt = 16
    queue_timeout_s: Seconds = 4 * 3600
    retention_s: Annotated[float, make_range_rule(1, 10 * 365 * 86400)] = 7 * 86400
    max_stored_bytes: PositiveInt = 20 * 2**30
