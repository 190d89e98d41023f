"""The MCP tools. A class's fields are the tool's arguments, and its docstring is sent to models."""

import base64
import inspect
from abc import abstractmethod
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct

from anvil.errors.api import ApiError, make_bad_request_error
from anvil.media import workflows
from anvil.media.caller_api import CallerMediaApi, Identifier
from anvil.media.jobs.model import Artifact, Job
from anvil.media.protocols.jsonrpc import Json, format_validation_error

MAX_INLINE_BYTES = 3 * 2**20  # In base64, this is under the 5 MB limit of model APIs.
MAX_WAIT_S = 50  # Clients commonly time out a tool call after 60 s.

WorkflowVersion = Annotated[
    Identifier | None, Meta(description="Needed only if the workflow has several.")
]
READ_ONLY_HINTS = {"readOnlyHint": True, "openWorldHint": False}


class McpTool(Struct, forbid_unknown_fields=True):
    hints: ClassVar[dict[str, bool]] = READ_ONLY_HINTS

    @abstractmethod
    async def run_tool(self, media_api: CallerMediaApi) -> Json: ...


class WorkflowListTool(McpTool):
    """List the image and video workflows that you may run, each with its parameters."""

    async def run_tool(self, media_api: CallerMediaApi) -> Json:
        descriptions = [workflows.describe_workflow(workflow) for workflow in media_api.workflows]
        return _build_tool_result({"workflows": descriptions})


class WorkflowShowTool(McpTool):
    """Show one workflow, with the JSON Schema of its parameters."""

    workflow_id: Identifier
    version: WorkflowVersion = None

    async def run_tool(self, media_api: CallerMediaApi) -> Json:
        workflow = workflows.find_workflow(media_api.workflows, self.workflow_id, self.version)
        return _build_tool_result(workflows.describe_workflow(workflow))


class WorkflowRunTool(McpTool):
    """Start a job that makes an image or a video. Returns at once: follow it with
    media_job_status.
    """

    hints = {"readOnlyHint": False, "destructiveHint": False, "openWorldHint": False}

    workflow_id: Identifier
    version: WorkflowVersion = None
    parameters: Annotated[dict[str, Any], Meta(description="As media_workflow_show lists.")] = {}
    idempotency_key: Annotated[
        Identifier | None,
        Meta(description="Any text. Repeating it returns the same job, not a new one."),
    ] = None

    async def run_tool(self, media_api: CallerMediaApi) -> Json:
        job = await media_api.run_workflow(
            self.workflow_id, self.version, self.parameters, self.idempotency_key
        )
        return _build_job_result(media_api, job)


class JobStatusTool(McpTool):
    """Show a job's state, and its artifacts once it has completed. It ends as completed, failed
    or canceled.
    """

    job_id: Identifier
    wait_seconds: Annotated[
        float, Meta(ge=0, le=MAX_WAIT_S, description="Wait up to this long for the job to end.")
    ] = 0

    async def run_tool(self, media_api: CallerMediaApi) -> Json:
        job = await media_api.get_job(self.job_id)
        return _build_job_result(media_api, await media_api.wait_for_job(job, self.wait_seconds))


class JobCancelTool(McpTool):
    """Cancel a job that has not ended."""

    hints = {"readOnlyHint": False, "idempotentHint": True, "openWorldHint": False}

    job_id: Identifier

    async def run_tool(self, media_api: CallerMediaApi) -> Json:
        return _build_job_result(media_api, await media_api.cancel_job(self.job_id))


class ArtifactInspectTool(McpTool):
    """Show an artifact's type, size, hash and URL, and a small image itself. Download the URL with
    the token that you use for this server.
    """

    artifact_id: Identifier

    async def run_tool(self, media_api: CallerMediaApi) -> Json:
        job, artifact = await media_api.get_artifact(self.artifact_id)
        blocks = [_build_resource_link(media_api, artifact)]
        if artifact.media_type.startswith("image/") and artifact.size <= MAX_INLINE_BYTES:
            chunks = media_api.service.artifact_store.read_artifact(
                job, artifact, range(artifact.size)
            )
            data = base64.b64encode(b"".join([chunk async for chunk in chunks])).decode()
            blocks.append({"type": "image", "data": data, "mimeType": artifact.media_type})
        return _build_tool_result(media_api.describe_artifact(job, artifact), *blocks)


TOOLS: dict[str, type[McpTool]] = {
    "media_workflow_list": WorkflowListTool,
    "media_workflow_show": WorkflowShowTool,
    "media_workflow_run": WorkflowRunTool,
    "media_job_status": JobStatusTool,
    "media_job_cancel": JobCancelTool,
    "media_artifact_inspect": ArtifactInspectTool,
}


def list_tools() -> list[Json]:
    _, schemas = msgspec.json.schema_components(list(TOOLS.values()))
    return [
        {
            "name": name,
            "description": inspect.cleandoc(tool.__doc__ or "").replace("\n", " "),
            "inputSchema": {
                keyword: value
                for keyword, value in schemas[tool.__name__].items()
                if keyword not in ("title", "description")
            },
            "annotations": tool.hints,
        }
        for name, tool in TOOLS.items()
    ]


async def call_tool(media_api: CallerMediaApi, tool: type[McpTool], arguments: Json) -> Json:
    """Run `tool`. Return an error as a tool result, so that the model can read it and retry."""
    try:
        return await msgspec.convert(arguments, tool).run_tool(media_api)
    except msgspec.ValidationError as error:
        tool_error = make_bad_request_error(format_validation_error(error), "invalid_arguments")
    except ApiError as api_error:
        tool_error = api_error
    return _build_tool_result(
        {"error": {"code": tool_error.code, "message": tool_error.message}}, is_error=True
    )


def _build_job_result(media_api: CallerMediaApi, job: Job) -> Json:
    artifact_descriptions = [
        media_api.describe_artifact(job, artifact) for artifact in job.artifacts
    ]
    links = (_build_resource_link(media_api, artifact) for artifact in job.artifacts)
    return _build_tool_result(job.build_summary() | {"artifacts": artifact_descriptions}, *links)


def _build_resource_link(media_api: CallerMediaApi, artifact: Artifact) -> Json:
    return {
        "type": "resource_link",
        "uri": media_api.get_artifact_url(artifact),
        "name": artifact.filename,
        "mimeType": artifact.media_type,
        "size": artifact.size,
    }


def _build_tool_result(data: Json, *blocks: Json, is_error: bool = False) -> Json:
    text_block = {"type": "text", "text": msgspec.json.encode(data).decode()}
    return {"content": [text_block, *blocks], "structuredContent": data, "isError": is_error}
