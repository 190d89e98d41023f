"""The rules of `[media]` that involve more than one key."""

import re
from collections.abc import Iterator, Mapping

from anvil.config.comfyui_graph import Graph, InvalidGraphError
from anvil.config.sections.media import WorkflowConfig, WorkflowParameterConfig
from anvil.config.sections.root import Config
from anvil.config.value_types import find_duplicates, format_suggestion
from anvil.errors.config import ConfigIssue

PARAMETER_NAME_PATTERN = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
MODEL_FILE_PATTERN = re.compile(r"\.(safetensors|sft|ckpt|gguf|pth?|bin|onnx)$", re.IGNORECASE)
INPUT_FILE_PATTERN = re.compile(
    r"\.(png|jpe?g|webp|gif|mp4|webm|mov|wav|mp3|flac)( \[\w+])?$", re.IGNORECASE
)


# ComfyUI exports 8.0 as 8, so the type of a number in a graph does not determine the input's type.
_PARAMETER_KINDS_BY_TYPE: Mapping[type, tuple[str, ...]] = frozendict(
    {str: ("string",), bool: ("boolean",), int: ("integer", "number"), float: ("integer", "number")}
)


def find_issues(config: Config) -> Iterator[ConfigIssue]:
    if (media := config.media) is None:
        return
    services = [service.id for service in media.services]
    owners = {service.resource_owner for service in media.services}
    yield from find_duplicates(
        (f"media.services[{index}].id", name) for index, name in enumerate(services)
    )
    for owner in sorted(media.max_running.keys() - owners):
        hint = format_suggestion(owner, owners)
        yield ConfigIssue(f"media.max_running.{owner}", f"unknown resource owner; {hint}")
    workflows = {
        f"media.workflows[{index}]": workflow for index, workflow in enumerate(media.workflows)
    }
    yield from find_duplicates(
        (f"{key}.version", (entry.id, entry.version)) for key, entry in workflows.items()
    )
    for key, workflow in workflows.items():
        if workflow.id in config.router.model_routes:
            message = "is also an alias, so a client key that allows one would allow both"
            yield ConfigIssue(f"{key}.id", message)
        if workflow.service not in services:
            hint = format_suggestion(workflow.service, services)
            yield ConfigIssue(f"{key}.service", f"unknown service; {hint}")
        for name, parameter in workflow.parameters.items():
            yield from _find_parameter_issues(f"{key}.parameters.{name}", name, parameter)
        yield from _find_graph_issues(key, workflow)


def _find_parameter_issues(
    key: str, name: str, parameter: WorkflowParameterConfig
) -> Iterator[ConfigIssue]:
    if not PARAMETER_NAME_PATTERN.fullmatch(name):
        yield ConfigIssue(key, "must be named with a letter, then letters, digits, _ or -")
    minimum, maximum = parameter.minimum, parameter.maximum
    if parameter.kind in ("string", "boolean") and (minimum, maximum) != (None, None):
        yield ConfigIssue(key, "has a minimum or maximum, which only numbers take")
    if minimum is not None and maximum is not None and minimum > maximum:
        yield ConfigIssue(f"{key}.minimum", "is above the maximum")
    samples = {f"enum[{index}]": choice for index, choice in enumerate(parameter.enum)}
    if parameter.default is not None:
        samples["default"] = parameter.default
    for subkey, value in samples.items():
        try:
            parameter.validate_value(value)
        except ValueError as error:
            yield ConfigIssue(f"{key}.{subkey}", f"must be {error}")


def _find_graph_issues(key: str, workflow: WorkflowConfig) -> Iterator[ConfigIssue]:
    try:
        nodes = workflow.nodes
    except InvalidGraphError as error:
        yield ConfigIssue(f"{key}.graph", f"{workflow.graph} {error}")
        return
    outputs = [
        (f"{key}.output_nodes[{output_index}]", node)
        for output_index, node in enumerate(workflow.output_nodes)
    ]
    yield from find_duplicates(outputs)
    yield from (
        ConfigIssue(issue_key, _format_missing_node(node, nodes))
        for issue_key, node in outputs
        if node not in nodes
    )
    bindings = []
    for name, parameter in workflow.parameters.items():
        for index, target in enumerate(parameter.targets):
            issue_key = f"{key}.parameters.{name}.bind[{index}]"
            bindings.append((issue_key, target))
            if message := _check_binding(parameter, nodes, *target):
                yield ConfigIssue(issue_key, message)
    yield from find_duplicates(bindings)


def _check_binding(
    parameter: WorkflowParameterConfig, nodes: Graph, node_id: str, input_name: str
) -> str | None:
    """Return the reason that `parameter` cannot be bound to this input, or None if it can."""
    if node_id not in nodes:
        return _format_missing_node(node_id, nodes)
    inputs = nodes[node_id]["inputs"]
    if input_name not in inputs:
        return f"node {node_id} has no input {input_name}; {format_suggestion(input_name, inputs)}"
    input_value = inputs[input_name]
    binding = f"{node_id}.{input_name}"
    if isinstance(input_value, list):
        return f"{binding} is wired to another node; bind an input of that node instead"
    text_value = input_value if isinstance(input_value, str) else ""
    if input_name == "filename_prefix" or MODEL_FILE_PATTERN.search(text_value):
        return f"{binding} names a model or a file, which callers are not allowed to choose"
    # A loader node also accepts "NAME [output]", which would expose other callers' outputs.
    if INPUT_FILE_PATTERN.search(text_value) and not parameter.enum:
        return f"{binding} names a file in ComfyUI; list those that callers may use in enum"
    allowed_kinds = _PARAMETER_KINDS_BY_TYPE.get(type(input_value), (parameter.kind,))
    if parameter.kind not in allowed_kinds:
        return f"{binding} takes a parameter of kind {' or '.join(allowed_kinds)}"
    return None


def _format_missing_node(node_id: str, nodes: Graph) -> str:
    node_list = ", ".join(f"{name} ({nodes[name]['class_type']})" for name in list(nodes)[:40])
    return f"the graph has no node {node_id}; it has {node_list}"
