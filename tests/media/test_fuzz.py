"""Fuzz tests: every MCP and A2A response is well-formed, and only valid values create a job."""

import json
import tempfile
import time
from functools import cache
from pathlib import Path

import msgspec
from hypothesis import given
from hypothesis import strategies as st
from twisted.internet.defer import Deferred
from twisted.internet.task import Clock

from anvil.config.loader import parse_config
from anvil.errors.api import ApiError
from anvil.media.jobs.model import JobState
from anvil.media.jobs.service import JobService
from anvil.media.jobs.store import SqliteJobStore
from anvil.media.protocols import a2a, mcp, mcp_tools
from anvil.media.protocols.jsonrpc import RpcReply
from anvil.media.protocols.streaming import resolve_byte_range
from tests.media.base import ALICE, build_media_toml, build_rpc_request, create_media_api


class SynchronousReactor(Clock):
    """A reactor whose thread pool calls each function synchronously."""

    def getThreadPool(self):
        return self

    def callInThreadWithCallback(self, on_result, function, *args, **kwargs):
        on_result(True, function(*args, **kwargs))

    def callFromThread(self, function, *args):
        function(*args)


@cache
def get_media_api():
    """Return a shared API and its directory. The service never starts, so jobs stay queued."""
    temporary_directory = tempfile.TemporaryDirectory()
    base_directory = Path(temporary_directory.name)
    media_toml = build_media_toml(base_directory, "http://127.0.0.1:1")
    media_config = parse_config(media_toml, base_directory / "anvil.toml").media
    service = JobService(SynchronousReactor(), time.time, base_directory, media_config)
    return create_media_api(service, ALICE, base_directory), temporary_directory


def resolve_synchronously(awaitable):
    async def await_result():
        return await awaitable

    results = []
    Deferred.fromCoroutine(await_result()).addBoth(results.append)
    [result] = results
    return result.raiseException() if hasattr(result, "raiseException") else result


TEXT = st.text(st.characters(), max_size=12)
SCALAR = st.none() | st.booleans() | st.integers() | st.integers(0, 70) | st.floats() | TEXT
ANY_JSON = SCALAR | st.recursive(
    SCALAR,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
PARAMETERS = {"prompt": "a cat", "width": 16, "color": 1}
STATELESS_META = {
    f"{mcp.META_PREFIX}protocolVersion": mcp.STATELESS_REVISION,
    f"{mcp.META_PREFIX}clientCapabilities": {},
}
ARGUMENTS = {
    "media_workflow_list": {},
    "media_workflow_show": {"workflow_id": "image.blank", "version": "v1"},
    "media_workflow_run": {"workflow_id": "image.blank", "parameters": PARAMETERS},
    "media_job_status": {"job_id": "job_1", "wait_seconds": 1},
    "media_job_cancel": {"job_id": "job_1"},
    "media_artifact_inspect": {"artifact_id": "art_1"},
}
MCP_REQUESTS = [
    build_rpc_request("initialize", {"protocolVersion": "2025-06-18"}),
    build_rpc_request("server/discover", {}),
    build_rpc_request("tools/list", {}),
    *(
        build_rpc_request("tools/call", {"name": name, "arguments": ARGUMENTS[name]})
        for name in mcp_tools.TOOLS
    ),
]
WORKFLOW_REQUEST = {"workflowId": "image.blank", "parameters": PARAMETERS, "idempotencyKey": None}
A2A_REQUESTS = [
    *(
        build_rpc_request(method, {"id": "job_1"})
        for method in ("GetTask", "CancelTask", "SubscribeToTask")
    ),
    *(
        build_rpc_request(
            method,
            {
                "message": {"messageId": "m", "contextId": "c", "taskId": "", "parts": [part]},
                "configuration": {"returnImmediately": True},
            },
        )
        for method in ("SendMessage", "SendStreamingMessage")
        for part in ({"data": WORKFLOW_REQUEST}, {"text": json.dumps(WORKFLOW_REQUEST)})
    ),
]


def iter_locations(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from iter_locations(value[key])


@st.composite
def draw_mutated_body(draw, rpc_request):
    """Draw `rpc_request` as JSON, with up to two values mutated and sometimes corrupted bytes."""
    rpc_request = json.loads(json.dumps(rpc_request))
    for _ in range(draw(st.integers(0, 2))):
        container, key = draw(st.sampled_from(list(iter_locations(rpc_request))))
        mutation = draw(st.sampled_from(["set", "set", "drop", "add"]))
        if mutation == "drop":
            del container[key]
        else:
            value = draw(ANY_JSON)
            is_new_key = mutation == "add" and isinstance(container, dict)
            container[draw(TEXT) if is_new_key else key] = value
    body = json.dumps(rpc_request).encode()
    if draw(st.integers(0, 5)) == 5:
        offset = draw(st.integers(0, len(body)))
        body = (
            body[:offset] + draw(st.binary(max_size=4)) + body[offset + draw(st.integers(0, 4)) :]
        )
    return body


async def read_first_chunk(reply):
    return await anext(reply.chunks)


def check_response(protocol, headers, body):
    media_api, _ = get_media_api()
    reply = resolve_synchronously(protocol.handle_request(media_api, headers, body))
    if not isinstance(reply, RpcReply):
        first_chunk = Deferred.fromCoroutine(read_first_chunk(reply))
        media_api.service.clock.advance(a2a.HEARTBEAT_S)
        assert resolve_synchronously(first_chunk).startswith(
            (b" ", b'{"jsonrpc"', b'data: {"jsonrpc"')
        )
    elif reply.status != 202:
        message = json.loads(msgspec.json.encode(reply.message))
        assert message.keys() - {"jsonrpc", "id"} in ({"result"}, {"error"})
        assert reply.status == 200 or "error" in message
    repository = media_api.service.repository
    for job in list(repository.open_jobs.values()):
        encoded_graph = resolve_synchronously(
            repository.run_query(SqliteJobStore.get_graph, job.id)
        )
        graph = json.loads(encoded_graph)
        assert {type(value) for value in graph["1"]["inputs"].values()} == {int}
        assert graph["1"]["inputs"]["width"] <= 64
        assert len(graph["6"]["inputs"]["text"]) <= 40
        resolve_synchronously(repository.set_job_state(job, JobState.CANCELED))


@given(st.sampled_from(MCP_REQUESTS), st.booleans(), st.data())
def test_mcp_responds_to_any_request(rpc_request, is_stateless, data):
    headers = {}
    if is_stateless:
        rpc_request = rpc_request | {"params": rpc_request["params"] | {"_meta": STATELESS_META}}
        headers = {
            b"mcp-protocol-version": mcp.STATELESS_REVISION.encode(),
            b"mcp-method": rpc_request["method"].encode(),
            b"mcp-name": rpc_request["params"].get("name", "").encode(),
        }
        header_values = st.binary(max_size=8).flatmap(
            lambda raw_value: st.sampled_from([raw_value, b"=?base64?%b?=" % raw_value])
        )
        headers |= data.draw(
            st.dictionaries(st.sampled_from(list(headers)), header_values, max_size=1)
        )
    check_response(mcp, headers, data.draw(draw_mutated_body(rpc_request)))


@given(st.sampled_from(A2A_REQUESTS).flatmap(draw_mutated_body))
def test_a2a_responds_to_any_request(body):
    check_response(a2a, {b"a2a-version": b"1.0"}, body)


@given(st.from_regex(rb"bytes=\d{0,3}-\d{0,3}", fullmatch=True) | st.binary(), st.integers(1, 999))
def test_a_parsed_range_is_within_the_file(header, size):
    try:
        byte_range = resolve_byte_range(header, size)
    except ApiError as error:
        assert error.status == 416
    else:
        assert byte_range is None or 0 <= byte_range.start < byte_range.stop <= size
