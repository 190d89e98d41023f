"""Base test cases that run a job service, or a complete gateway, against a fake ComfyUI."""

import json
import time
from pathlib import Path

from twisted.internet import reactor
from twisted.internet.defer import Deferred

from anvil.auth.caller import Caller, CallerRole
from anvil.config.loader import parse_config
from anvil.config.sections.server import ServerConfig
from anvil.errors.api import ApiError
from anvil.limits.local_store import LocalLimitStore
from anvil.media.caller_api import CallerMediaApi
from anvil.media.jobs.service import JobService
from anvil.testing.comfyui import FakeComfyUI
from anvil.testing.gateway import GatewayTestCase

WORKFLOWS_DIRECTORY = Path(__file__).parents[2] / "etc/workflows"
GRAPH = json.loads((WORKFLOWS_DIRECTORY / "blank.json").read_text()) | {
    "6": {"class_type": "CLIPTextEncode", "inputs": {"text": "a cat"}}
}
ALICE, BOB = Caller("alice", CallerRole.CLIENT), Caller("bob", CallerRole.CLIENT)


def build_media_toml(directory, url, *, media="", workflow="", retry_timeout_s=0.2):
    (directory / "graph.json").write_text(json.dumps(GRAPH))
    return f"""
[media]
{media}

[[media.services]]
id = "comfy"
base_url = "{url}/"
resource_owner = "gpu1"
poll_interval_s = 0.01
patience_s = {retry_timeout_s}

[[media.workflows]]
id = "image.blank"
version = "v1"
service = "comfy"
graph = "{directory}/graph.json"
output_nodes = ["2"]
parameters.prompt = {{ kind = "string", max_length = 40, default = "", bind = ["6.text"] }}
parameters.width = {{ kind = "integer", maximum = 64, default = 8, bind = ["1.width"] }}
parameters.height = {{ kind = "integer", default = 8, bind = ["1.height"] }}
parameters.count = {{ kind = "integer", default = 1, bind = ["1.batch_size"] }}
parameters.color = {{ kind = "integer", default = 0, bind = ["1.color"] }}
{workflow}
"""


def create_media_api(service, caller, base_directory):
    limit_store = LocalLimitStore(
        ServerConfig(state_dir=base_directory), service.clock, service.wall_clock
    )
    return CallerMediaApi(service, limit_store, caller, "http://anvil.test")


class ComfyTestCase(GatewayTestCase):
    def setUp(self):
        self.base_directory = self.make_directory()
        self.comfy = FakeComfyUI(reactor).start_server()
        self.addCleanup(self.comfy.stop_server)

    def hold_requests(self, path):
        """Block requests to `path` until each is released. Return the list that collects them."""
        held_requests = []

        async def hold_request(request):
            held_requests.append(request)
            await request.released.wait_until_fired()

        self.comfy.hooks[path] = hold_request
        return held_requests


class JobServiceTestCase(ComfyTestCase):
    service = None
    wall_clock_offset_s = 0

    def get_unix_time(self):
        return time.time() + self.wall_clock_offset_s

    def load_media_config(self, url=None, **settings):
        text = build_media_toml(self.base_directory, url or self.comfy.url, **settings)
        return parse_config(text, self.base_directory / "anvil.toml").media

    def start_service(self, **settings):
        self.service = JobService(
            reactor,
            self.get_unix_time,
            self.base_directory / "media",
            self.load_media_config(**settings),
        )
        self.service.start_service()
        self.media_api = self.create_api_for_caller(ALICE)

    def create_api_for_caller(self, caller):
        return create_media_api(self.service, caller, self.base_directory)

    async def stop_service(self):
        if service := self.service:
            self.service = None
            await service.stop_service()

    def tearDown(self):
        return Deferred.fromCoroutine(self.stop_service())

    async def submit_job(self, idempotency_key=None, media_api=None, **parameters):
        return await (media_api or self.media_api).run_workflow(
            "image.blank", "v1", parameters, idempotency_key
        )

    async def start_running_job(self):
        return await self.wait_for_state(await self.submit_job(), "running")

    async def run_job_to_completion(self, **parameters):
        return await self.media_api.wait_for_job(await self.submit_job(**parameters), 30)

    async def wait_for_state(self, job, state):
        while job.state != state:
            assert not job.has_ended, job
            job = await self.service.repository.wait_for_change(job, 1)
        return job

    async def wait_for_outcome(self, job):
        job = await self.media_api.wait_for_job(job, 30)
        return job.error["code"] if job.error else job.state

    async def expect_api_error(self, awaitable):
        try:
            await awaitable
        except ApiError as error:
            return error
        raise AssertionError("Expected an ApiError, but none was raised.")


def build_rpc_request(method, params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


async def call_tool(client, name, token=None, **arguments):
    """Call the MCP tool `media_{name}`, and return its structured result or error."""
    rpc_request = build_rpc_request("tools/call", {"name": f"media_{name}", "arguments": arguments})
    return (await client.post("/mcp", rpc_request, token=token)).json["result"]["structuredContent"]


class MediaGatewayTestCase(ComfyTestCase):
    def start_media_gateway(self, server="", **settings):
        self.set_environment({"MEDIA_TEST_TOKEN": "the-owners-token"})
        media_toml = build_media_toml(self.base_directory, self.comfy.url, **settings)
        self.anvil = self.start_gateway(
            f'[server]\nauth_env = "MEDIA_TEST_TOKEN"\n{server}\n{media_toml}'
        )
        self.anvil.token = "the-owners-token"

    async def run_job_to_completion(self, token=None, **parameters):
        job = await call_tool(
            self.anvil, "workflow_run", token, workflow_id="image.blank", parameters=parameters
        )
        return await call_tool(
            self.anvil, "job_status", token, job_id=job["job_id"], wait_seconds=30
        )
