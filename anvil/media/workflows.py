"""Workflow lookup, parameter validation, and rendering of the graph that ComfyUI runs."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from anvil.config.sections.media import ParameterValue, WorkflowConfig, WorkflowParameterConfig
from anvil.config.value_types import format_suggestion
from anvil.errors.api import ApiError, make_bad_request_error


def find_workflow(
    workflows: Sequence[WorkflowConfig], workflow_id: str, version: str | None
) -> WorkflowConfig:
    """Return the workflow, or raise a 404 `ApiError`. `version` may be None if only one exists."""
    workflow_id = workflow_id.strip().lower()
    versions = {workflow.version: workflow for workflow in workflows if workflow.id == workflow_id}
    if not versions:
        hint = format_suggestion(workflow_id, {workflow.id for workflow in workflows})
        raise ApiError(404, "workflow_not_found", f"There is no workflow {workflow_id!r}; {hint}")
    if version is None and len(versions) == 1:
        [version] = versions
    if version not in versions:
        message = f"The version of {workflow_id} must be one of: {', '.join(versions)}."
        raise ApiError(404, "workflow_not_found", message)
    return versions[version]


def resolve_parameters(
    workflow: WorkflowConfig, arguments: Mapping[str, object]
) -> dict[str, ParameterValue]:
    """Return every parameter's normalized value, or raise one `ApiError` that lists the issues."""
    unknown_names = [name[:64] for name in arguments if name not in workflow.parameters]
    issues = [
        f"{name!r} is unknown ({format_suggestion(name, workflow.parameters)})"
        for name in unknown_names[:8]
    ]
    values = {}
    for name, parameter in workflow.parameters.items():
        value = arguments.get(name, parameter.default)
        try:
            values[name] = parameter.validate_value(value)
        except ValueError as error:
            issues.append(f"{name} {'must be' if name in arguments else 'is required:'} {error}")
    if issues:
        message = f"Invalid parameters for {workflow.id}: {'; '.join(issues)}."
        raise make_bad_request_error(message, "invalid_parameters")
    return values


def render_graph(
    workflow: WorkflowConfig, values: Mapping[str, ParameterValue], job_id: str
) -> bytes:
    """Return the workflow's graph as JSON, with `values` bound to its node inputs."""
    graph = {name: node | {"inputs": dict(node["inputs"])} for name, node in workflow.nodes.items()}
    for name, parameter in workflow.parameters.items():
        for node, input_name in parameter.targets:
            graph[node]["inputs"][input_name] = values[name]
    for node in workflow.output_nodes:
        inputs = graph[node]["inputs"]
        # ComfyUI skips a node whose inputs it has seen before, and would save no new file.
        if isinstance(inputs.get("filename_prefix"), str):
            inputs["filename_prefix"] += f"_{job_id}"
    return msgspec.json.encode(graph)


def describe_workflow(workflow: WorkflowConfig) -> dict[str, Any]:
    """Return the public description of `workflow`, which excludes its graph and service."""
    parameters = workflow.parameters
    return {
        "workflow_id": workflow.id,
        "version": workflow.version,
        "description": workflow.description,
        "timeout_s": workflow.timeout_s,
        "parameters": {
            "type": "object",
            "properties": {
                name: _build_parameter_schema(parameter) for name, parameter in parameters.items()
            },
            "required": [name for name in parameters if parameters[name].default is None],
            "additionalProperties": False,
        },
    }


def _build_parameter_schema(parameter: WorkflowParameterConfig) -> dict[str, Any]:
    schema = {
        "type": parameter.kind,
        "description": parameter.description or None,
        "default": parameter.default,
        "enum": list(parameter.enum) or None,
        "minimum": parameter.minimum,
        "maximum": parameter.maximum,
        "maxLength": parameter.max_length if parameter.kind == "string" else None,
    }
    return {keyword: value for keyword, value in schema.items() if value is not None}
