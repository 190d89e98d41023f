"""A script that runs `image.blank` with each official client, and saves the downloaded images.

    python official_clients.py URL TOKEN

The images are written to the working directory. The clients require asyncio, so they run in a
separate process.
"""

import asyncio
import base64
import subprocess
import sys
from pathlib import Path

lazy import httpx
lazy import httpx2
lazy import pytest
lazy from a2a import types
lazy from a2a.client import ClientConfig, create_client
lazy from a2a.utils.errors import TaskNotCancelableError
lazy from google.protobuf.json_format import ParseDict
lazy from mcp import Client
lazy from mcp.client.streamable_http import streamable_http_client

CLIENT_NAMES = ("mcp-auto", "mcp-legacy", "a2a-streaming", "a2a-plain")
IMAGE_PARAMETERS = {"width": 24, "height": 16, "color": 0xFF8000}


def run_clients(url, token, output_directory):
    """Run this script in a subprocess, and return the downloaded content by client name."""
    command = [sys.executable, __file__, url, token]
    result = subprocess.run(
        command,
        cwd=output_directory,
        env={"HOME": str(output_directory)},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert result.returncode == 0, result.stderr
    return {name: (output_directory / name).read_bytes() for name in CLIENT_NAMES}


async def run_mcp_client(url, headers, mode):
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60) as http,
        Client(streamable_http_client(f"{url}/mcp", http_client=http), mode=mode) as client,
    ):
        assert client.protocol_version == ("2026-07-28" if mode == "auto" else "2025-11-25")
        assert len((await client.list_tools()).tools) == 6
        [workflow] = (await client.call_tool("media_workflow_list")).structured_content["workflows"]
        arguments = {"workflow_id": workflow["workflow_id"], "version": workflow["version"]}
        error_result = await client.call_tool(
            "media_workflow_run", arguments | {"parameters": {"x": 1}}
        )
        assert error_result.is_error
        arguments |= {"parameters": IMAGE_PARAMETERS, "idempotency_key": mode}
        job = (await client.call_tool("media_workflow_run", arguments)).structured_content
        status = await client.call_tool(
            "media_job_status", {"job_id": job["job_id"], "wait_seconds": 50}
        )
        assert status.structured_content["state"] == "completed", status
        [artifact] = status.structured_content["artifacts"]
        inspection = await client.call_tool(
            "media_artifact_inspect", {"artifact_id": artifact["artifact_id"]}
        )
        content = (await http.get(str(status.content[1].uri))).raise_for_status().content
        assert base64.b64decode(inspection.content[2].data) == content
        return content


async def run_a2a_client(url, headers, is_streaming):
    async with httpx.AsyncClient(headers=headers) as http:
        client = await create_client(url, ClientConfig(httpx_client=http, streaming=is_streaming))
        part = {"data": {"workflowId": "image.blank", "parameters": IMAGE_PARAMETERS}}
        message = {"messageId": f"m-{is_streaming}", "role": "ROLE_USER", "parts": [part]}
        request = ParseDict({"message": message}, types.SendMessageRequest())
        events = [event async for event in client.send_message(request)]
        last_update = events[-1].status_update if is_streaming else events[-1].task
        assert last_update.status.state == types.TaskState.TASK_STATE_COMPLETED, events
        task = await client.get_task(types.GetTaskRequest(id=events[0].task.id))
        with pytest.raises(TaskNotCancelableError):
            await client.cancel_task(types.CancelTaskRequest(id=task.id))
        return (await http.get(task.artifacts[0].parts[0].url)).raise_for_status().content


async def main(url, token):
    headers = {"Authorization": f"Bearer {token}"}
    return [
        *[await run_mcp_client(url, headers, mode) for mode in ("auto", "legacy")],
        *[await run_a2a_client(url, headers, streaming) for streaming in (True, False)],
    ]


if __name__ == "__main__":
    for name, content in zip(CLIENT_NAMES, asyncio.run(main(*sys.argv[1:])), strict=True):
        Path(name).write_bytes(content)
