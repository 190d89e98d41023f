"""A2A 1.0 over JSON-RPC. Each A2A task is a job, and has the job's id."""

import hashlib
from collections.abc import AsyncIterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from anvil import __version__
from anvil.config.sections.media import WorkflowConfig
from anvil.dialects.json_depth import DEPTH_ERROR_MESSAGE, is_too_deep
from anvil.errors.api import ApiError
from anvil.media import workflows
from anvil.media.caller_api import CallerMediaApi, Identifier
from anvil.media.formats import FORMATS
from anvil.media.jobs.model import Artifact, Job, JobState, format_timestamp
from anvil.media.protocols import jsonrpc
from anvil.media.protocols.jsonrpc import Json, RpcError, RpcReply, RpcRequest, StreamedRpcReply
from anvil.wire.headers import Headers

PROTOCOL_VERSION = "1.0"
HEARTBEAT_S = 2  # The official client times out after 5 s without data.

TASK_NOT_FOUND = -32001
TASK_NOT_CANCELABLE = -32002
PUSH_NOT_SUPPORTED = -32003
UNSUPPORTED_OPERATION = -32004
CONTENT_TYPE_NOT_SUPPORTED = -32005
VERSION_NOT_SUPPORTED = -32009

ERROR_CODES = {"job_not_found": TASK_NOT_FOUND, "job_not_cancelable": TASK_NOT_CANCELABLE}
TASK_STATES = {
    JobState.QUEUED: "TASK_STATE_SUBMITTED",
    JobState.SUBMITTING: "TASK_STATE_WORKING",
    JobState.RUNNING: "TASK_STATE_WORKING",
    JobState.COLLECTING: "TASK_STATE_WORKING",
    JobState.COMPLETED: "TASK_STATE_COMPLETED",
    JobState.FAILED: "TASK_STATE_FAILED",
    JobState.CANCELED: "TASK_STATE_CANCELED",
}
PUSH_METHODS = (
    "CreateTaskPushNotificationConfig",
    "GetTaskPushNotificationConfig",
    "ListTaskPushNotificationConfigs",
    "DeleteTaskPushNotificationConfig",
)
USAGE_HINT = 'Send one data part, such as {"workflowId": "...", "parameters": {...}}.'

OptionalId = Annotated[str, Meta(max_length=128)]  # In protobuf, an empty string means unset.


class _A2aWorkflowRequest(Struct, rename="camel", forbid_unknown_fields=True):
    workflow_id: Identifier
    version: Identifier | None = None
    parameters: Json = {}
    idempotency_key: Identifier | None = None


class _A2aPart(Struct):
    data: Any = None
    text: str | None = None


class _A2aMessage(Struct, rename="camel"):
    message_id: Identifier
    parts: list[_A2aPart]
    context_id: OptionalId | None = None
    task_id: OptionalId | None = None


class _A2aSendConfiguration(Struct, rename="camel"):
    return_immediately: bool = False
    task_push_notification_config: Json | None = None


class _A2aSendParams(Struct):
    message: _A2aMessage
    configuration: _A2aSendConfiguration | None = None


class _A2aTaskIdParams(Struct):
    id: Identifier


def build_agent_card(media_api: CallerMediaApi, *, is_token_required: bool) -> Json:
    security = {
        "securitySchemes": {"bearer": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}},
        "securityRequirements": [{"schemes": {"bearer": {"list": []}}}],
    }
    return {
        "name": "anvil",
        "description": f"Makes images and videos from named workflows. {USAGE_HINT}",
        "version": __version__,
        "supportedInterfaces": [
            {
                "url": f"{media_api.base_url}/a2a",
                "protocolBinding": "JSONRPC",
                "protocolVersion": PROTOCOL_VERSION,
            }
        ],
        "capabilities": {"streaming": True, "pushNotifications": False},
        "defaultInputModes": ["application/json"],
        "defaultOutputModes": list(FORMATS),
        "skills": [_build_skill(workflow) for workflow in media_api.workflows],
        **(security if is_token_required else {}),
    }


def _build_skill(workflow: WorkflowConfig) -> Json:
    schema = workflows.describe_workflow(workflow)["parameters"]
    example = {
        "workflowId": workflow.id,
        "version": workflow.version,
        "parameters": {name: f"<{workflow.parameters[name].kind}>" for name in schema["required"]},
    }
    description = workflow.description or f"Runs the workflow {workflow.id}."
    return {
        "id": f"{workflow.id}@{workflow.version}",
        "name": workflow.id,
        "description": f"{description} Its parameters: {msgspec.json.encode(schema).decode()}",
        "tags": ["media"],
        "examples": [msgspec.json.encode(example).decode()],
    }


async def handle_request(
    media_api: CallerMediaApi, headers: Headers, body: bytes
) -> RpcReply | StreamedRpcReply:
    rpc_request = None
    try:
        rpc_request = jsonrpc.parse_request(body)
        if rpc_request.is_notification:
            raise RpcError(jsonrpc.INVALID_REQUEST, "Every A2A request needs an id.")
        major_and_minor = headers.get(b"a2a-version", b"").split(b".")[:2]
        if b".".join(major_and_minor) != PROTOCOL_VERSION.encode():
            message = f"Only A2A {PROTOCOL_VERSION} is served; send A2A-Version: 1.0."
            raise RpcError(VERSION_NOT_SUPPORTED, message)
        return await _dispatch_method(media_api, rpc_request)
    except RpcError as error:
        return RpcReply(200, jsonrpc.build_error_message(rpc_request, error))
    except ApiError as api_error:
        return RpcReply(200, jsonrpc.build_error_message(rpc_request, _to_rpc_error(api_error)))


async def _dispatch_method(
    media_api: CallerMediaApi, rpc_request: RpcRequest
) -> RpcReply | StreamedRpcReply:
    match rpc_request.method:
        case "SendMessage":
            params = jsonrpc.convert_params(rpc_request.params, _A2aSendParams)
            job = await _start_job(media_api, params)
            if not (params.configuration and params.configuration.return_immediately):
                chunks = _stream_final_result(media_api, rpc_request, job)
                return StreamedRpcReply(b"application/json", chunks)
            result = {"task": _build_task(media_api, job)}
        case "SendStreamingMessage":
            params = jsonrpc.convert_params(rpc_request.params, _A2aSendParams)
            return _build_event_stream(media_api, rpc_request, await _start_job(media_api, params))
        case "SubscribeToTask":
            job = await media_api.get_job(_parse_task_id(rpc_request))
            if job.has_ended:
                message = "The task has ended; use GetTask for its result."
                raise RpcError(UNSUPPORTED_OPERATION, message)
            return _build_event_stream(media_api, rpc_request, job)
        case "GetTask":
            result = _build_task(media_api, await media_api.get_job(_parse_task_id(rpc_request)))
        case "CancelTask":
            result = _build_task(media_api, await media_api.cancel_job(_parse_task_id(rpc_request)))
        case "ListTasks" | "GetExtendedAgentCard":
            raise RpcError(UNSUPPORTED_OPERATION, f"{rpc_request.method} is not supported.")
        case method if method in PUSH_METHODS:
            raise _make_push_unsupported_error()
        case _:
            raise RpcError(jsonrpc.METHOD_NOT_FOUND, "Method not found.")
    return RpcReply(200, jsonrpc.build_result_message(rpc_request, result))


def _parse_task_id(rpc_request: RpcRequest) -> str:
    return jsonrpc.convert_params(rpc_request.params, _A2aTaskIdParams).id


def _build_event_stream(
    media_api: CallerMediaApi, rpc_request: RpcRequest, job: Job
) -> StreamedRpcReply:
    return StreamedRpcReply(b"text/event-stream", _stream_task_events(media_api, rpc_request, job))


async def _start_job(media_api: CallerMediaApi, params: _A2aSendParams) -> Job:
    message = params.message
    if params.configuration and params.configuration.task_push_notification_config:
        raise _make_push_unsupported_error()
    if message.task_id:
        await media_api.get_job(message.task_id)
        raise RpcError(UNSUPPORTED_OPERATION, "A task accepts no further messages; omit taskId.")
    workflow_request = _parse_workflow_request(message.parts)
    # The default idempotency key makes a repeated message return the same job.
    message_identity = msgspec.json.encode(
        [message.message_id, message.context_id, workflow_request], order="sorted"
    )
    idempotency_key = (
        workflow_request.idempotency_key or hashlib.sha256(message_identity).hexdigest()
    )
    return await media_api.run_workflow(
        workflow_request.workflow_id,
        workflow_request.version,
        workflow_request.parameters,
        idempotency_key,
        message.context_id,
    )


def _parse_workflow_request(parts: list[_A2aPart]) -> _A2aWorkflowRequest:
    match parts:
        case [_A2aPart(data=dict(data))]:
            return jsonrpc.convert_params(data, _A2aWorkflowRequest)
        case [_A2aPart(text=str(text))]:
            if is_too_deep(text):
                raise RpcError(jsonrpc.INVALID_PARAMS, DEPTH_ERROR_MESSAGE)
            try:
                return jsonrpc.convert_params(msgspec.json.decode(text), _A2aWorkflowRequest)
            except msgspec.DecodeError:
                pass
    raise RpcError(CONTENT_TYPE_NOT_SUPPORTED, USAGE_HINT)


async def _stream_final_result(
    media_api: CallerMediaApi, rpc_request: RpcRequest, job: Job
) -> AsyncIterator[bytes]:
    try:
        while not (job := await media_api.wait_for_job(job, HEARTBEAT_S)).has_ended:
            yield b" "  # JSON may start with any amount of whitespace.
        message = jsonrpc.build_result_message(rpc_request, {"task": _build_task(media_api, job)})
    except ApiError as error:
        message = jsonrpc.build_error_message(rpc_request, _to_rpc_error(error))
    yield msgspec.json.encode(message)


async def _stream_task_events(
    media_api: CallerMediaApi, rpc_request: RpcRequest, job: Job
) -> AsyncIterator[bytes]:
    def encode_result(result: Json) -> bytes:
        return _encode_event(jsonrpc.build_result_message(rpc_request, result))

    ids = {"taskId": job.id, "contextId": job.context_id}
    yield encode_result({"task": _build_task(media_api, job)})
    while not job.has_ended:
        previous_state = job.state
        try:
            job = await media_api.service.repository.wait_for_change(job, HEARTBEAT_S)
        except ApiError as error:
            yield _encode_event(jsonrpc.build_error_message(rpc_request, _to_rpc_error(error)))
            return
        for artifact in job.artifacts:
            update = {"artifact": _build_artifact(media_api, job, artifact), "lastChunk": True}
            yield encode_result({"artifactUpdate": ids | update})
        if TASK_STATES[job.state] == TASK_STATES[previous_state]:
            yield b":\n\n"
        else:
            yield encode_result({"statusUpdate": ids | {"status": _build_task_status(job)}})


def _encode_event(message: Json) -> bytes:
    # Some clients also end a line at these characters, which JSON may leave unescaped.
    data = msgspec.json.encode(message)
    for separator in "\x85\u2028\u2029":
        data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"data: %b\n\n" % data


def _build_task(media_api: CallerMediaApi, job: Job) -> Json:
    return {
        "id": job.id,
        "contextId": job.context_id,
        "status": _build_task_status(job),
        "artifacts": [_build_artifact(media_api, job, artifact) for artifact in job.artifacts],
        "metadata": {"workflowId": job.workflow_id, "version": job.version},
    }


def _build_task_status(job: Job) -> Json:
    status: Json = {"state": TASK_STATES[job.state], "timestamp": format_timestamp(job.updated_at)}
    if job.error:
        status["message"] = {
            "messageId": f"{job.id}-error",
            "taskId": job.id,
            "contextId": job.context_id,
            "role": "ROLE_AGENT",
            "parts": [{"text": job.error["message"]}],
            "metadata": {"code": job.error["code"]},
        }
    return status


def _build_artifact(media_api: CallerMediaApi, job: Job, artifact: Artifact) -> Json:
    part = {
        "url": media_api.get_artifact_url(artifact),
        "filename": artifact.filename,
        "mediaType": artifact.media_type,
    }
    metadata = {
        "size": artifact.size,
        "sha256": artifact.sha256,
        "expiresAt": format_timestamp(job.expires_at),
    }
    return {"artifactId": artifact.id, "parts": [part], "metadata": metadata}


def _make_push_unsupported_error() -> RpcError:
    return RpcError(
        PUSH_NOT_SUPPORTED, "Push notifications are not supported; subscribe to the task."
    )


def _to_rpc_error(error: ApiError) -> RpcError:
    default_code = jsonrpc.INTERNAL_ERROR if error.status >= 429 else jsonrpc.INVALID_PARAMS
    detail = {
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": error.code.upper(),
        "domain": "anvil",
    }
    return RpcError(ERROR_CODES.get(error.code, default_code), error.message, [detail])
