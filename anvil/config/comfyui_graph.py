"""Loading of ComfyUI graphs in the format that its "Export (API)" command writes."""

import json
import math
from pathlib import Path
from typing import Any

MAX_GRAPH_BYTES = 2 * 2**20
EXPORT_HINT = "open it in ComfyUI and save it with Export (API), in the File or Workflow menu"

Graph = dict[str, dict[str, Any]]  # Each node's `class_type` and `inputs`, by node id.


class InvalidGraphError(Exception):
    """A graph file cannot be used. Callers prefix the message with the file's path."""


def read_graph(path: Path) -> Graph:
    """Return the API-format graph at `path`, or raise `InvalidGraphError`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_GRAPH_BYTES + 1)
    except OSError as error:
        raise InvalidGraphError(f"cannot be read: {error.strerror}") from None
    if len(content) > MAX_GRAPH_BYTES:
        raise InvalidGraphError("is larger than 2 MiB, the limit for a graph")
    try:
        graph = json.loads(
            content, parse_float=_parse_finite_float, parse_constant=_parse_finite_float
        )
    except (ValueError, RecursionError) as error:
        raise InvalidGraphError(f"is not valid JSON ({error}); {EXPORT_HINT}") from None
    return _validate_api_format(graph)


def _parse_finite_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _validate_api_format(graph: Any) -> Graph:
    if not graph or not isinstance(graph, dict):
        raise InvalidGraphError(f"holds no nodes; {EXPORT_HINT}")
    if isinstance(graph.get("nodes"), list):
        raise InvalidGraphError(
            f"is in the editor's format, which ComfyUI cannot run; {EXPORT_HINT}"
        )
    for node_id, node in graph.items():
        match node:
            case {"class_type": str(), "inputs": dict()}:
                pass
            case {"inputs": dict()}:
                raise InvalidGraphError(
                    f"has no class_type in node {node_id!r}: "
                    "install the missing custom node in ComfyUI, and export it again"
                )
            case _:
                raise InvalidGraphError(
                    f"is not in API format, as {node_id!r} is not a node; {EXPORT_HINT}"
                )
    return graph
