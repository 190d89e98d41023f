import hashlib
import os
from urllib.parse import urlsplit

from twisted.internet.threads import deferToThread

from anvil.auth.client_keys import KeyPermissions
from anvil.testing.comfyui import encode_png, encode_png_chunk
from anvil.testing.gateway import build_single_tier_config
from tests.media import official_clients
from tests.media.base import MediaGatewayTestCase, build_media_toml, build_rpc_request, call_tool

IMAGE = encode_png(8, 8, 0)
IMAGE_SIZE = len(IMAGE)


class MediaRouteTestCase(MediaGatewayTestCase):
    timeout = 120

    def add_key(self, name, **permissions):
        return self.anvil.program.authenticator.key_store.add_key(
            KeyPermissions(name, **permissions)
        )

    async def create_artifact(self, token=None):
        [artifact] = (await self.run_job_to_completion(token))["artifacts"]
        return urlsplit(artifact["url"]).path, artifact


class MediaAuthenticationTests(MediaRouteTestCase):
    def setUp(self):
        super().setUp()
        self.start_media_gateway()

    async def assert_route_is_protected(self, method, path):
        """Assert that the route rejects an invalid token and a foreign origin."""
        response = self.anvil.open_request(method, path, token="wrong")
        assert (await response.wait_until_closed()).status == 401
        origin_headers = {"Origin": "https://elsewhere.example"}
        response = self.anvil.open_request(method, path, headers=origin_headers)
        assert (await response.wait_until_closed()).status == 403

    async def test_mcp(self):
        await self.assert_route_is_protected("POST", "/mcp")

    async def test_a2a(self):
        await self.assert_route_is_protected("POST", "/a2a")

    async def test_agent_card(self):
        await self.assert_route_is_protected("GET", "/.well-known/agent-card.json")

    async def test_artifact_download(self):
        path, _ = await self.create_artifact()
        await self.assert_route_is_protected("GET", path)

    async def test_job_list(self):
        await self.assert_route_is_protected("GET", "/v1/media/jobs")


class ArtifactRangeTests(MediaRouteTestCase):
    def setUp(self):
        super().setUp()
        self.start_media_gateway()

    async def download_range(self, range_header):
        path, _ = await self.create_artifact()
        return await self.anvil.get(path, headers={"Range": range_header})

    async def assert_partial_content(self, range_header, first_byte, last_byte):
        response = await self.download_range(range_header)
        assert (response.status, response.body) == (206, IMAGE[first_byte : last_byte + 1])
        assert response.headers["content-range"] == f"bytes {first_byte}-{last_byte}/{IMAGE_SIZE}"

    async def assert_unsatisfiable(self, range_header):
        response = await self.download_range(range_header)
        assert (response.status, response.error_code) == (416, "bad_range")
        assert response.headers["content-range"] == f"bytes */{IMAGE_SIZE}"

    async def assert_ignored(self, range_header):
        response = await self.download_range(range_header)
        assert (response.status, response.body) == (200, IMAGE)
        assert "content-range" not in response.headers

    async def test_a_closed_range(self):
        await self.assert_partial_content("bytes=0-7", 0, 7)

    async def test_an_open_ended_range(self):
        await self.assert_partial_content("bytes=8-", 8, IMAGE_SIZE - 1)

    async def test_a_suffix_range(self):
        await self.assert_partial_content("bytes=-4", IMAGE_SIZE - 4, IMAGE_SIZE - 1)

    async def test_a_range_that_ends_after_the_file(self):
        await self.assert_partial_content("bytes=0-99999", 0, IMAGE_SIZE - 1)

    async def test_a_range_that_starts_after_the_file(self):
        await self.assert_unsatisfiable(f"bytes={IMAGE_SIZE}-")

    async def test_an_empty_suffix(self):
        await self.assert_unsatisfiable("bytes=-0")

    async def test_a_reversed_range(self):
        await self.assert_ignored("bytes=5-1")

    async def test_multiple_ranges(self):
        await self.assert_ignored("bytes=0-1,3-4")

    async def test_a_range_without_offsets(self):
        await self.assert_ignored("bytes=-")

    async def test_a_matching_if_range_applies_the_range(self):
        path, artifact = await self.create_artifact()
        headers = {"Range": "bytes=0-7", "If-Range": f'"{artifact["sha256"]}"'}
        assert (await self.anvil.get(path, headers=headers)).status == 206

    async def test_a_stale_if_range_ignores_the_range(self):
        path, _ = await self.create_artifact()
        headers = {"Range": "bytes=0-7", "If-Range": '"another"'}
        assert (await self.anvil.get(path, headers=headers)).status == 200

    async def test_head_returns_the_size_and_no_body(self):
        path, _ = await self.create_artifact()
        response = self.anvil.open_request("HEAD", path, headers={"Connection": "close"})
        await response.wait_until_closed()
        assert (response.headers["content-length"], response.body) == (str(IMAGE_SIZE), b"")


class MediaRouteTests(MediaRouteTestCase):
    async def test_the_official_clients_run_a_workflow_and_download_the_image(self):
        self.start_media_gateway()
        images = await deferToThread(
            official_clients.run_clients, self.anvil.url, self.add_key("agent"), self.base_directory
        )
        assert images == dict.fromkeys(
            official_clients.CLIENT_NAMES, encode_png(**official_clients.IMAGE_PARAMETERS)
        )
        assert len(self.comfy.submitted_prompts) == 4

    async def test_an_oversized_body_is_rejected(self):
        self.start_media_gateway()
        assert (await self.anvil.post("/mcp", b" " * 300_000)).status == 413

    async def test_a_key_accesses_only_its_permitted_workflows_and_its_artifacts(self):
        self.start_media_gateway()
        image_key = self.add_key("painter", models=("image.blank",))
        chat_key = self.add_key("coder", models=("llm.primary",))
        path, _ = await self.create_artifact(image_key)
        tokens = (image_key, chat_key, self.anvil.token, self.anvil.operator_token)
        statuses = [(await self.anvil.get(path, token=token)).status for token in tokens]
        assert statuses == [200, 404, 404, 404]
        agent_card = await self.anvil.get("/.well-known/agent-card.json", token=chat_key)
        assert agent_card.json["skills"] == []
        assert (await self.anvil.get("/v1/media/jobs", token=image_key)).status == 403

    async def test_the_rate_limit_counts_job_submissions_but_not_status_calls(self):
        self.start_media_gateway()
        image_key = self.add_key("painter", requests_per_minute=2)
        for _ in range(2):
            assert (await self.run_job_to_completion(image_key))["state"] == "completed"
        result = await call_tool(self.anvil, "workflow_run", image_key, workflow_id="image.blank")
        assert result["error"]["code"] == "client_rate_exhausted"
        assert len(self.comfy.submitted_prompts) == 2

    async def test_the_owner_lists_recent_jobs_without_parameters_or_artifact_ids(self):
        self.start_media_gateway()
        await self.run_job_to_completion(self.add_key("painter"), prompt="a confidential prompt")
        await self.run_job_to_completion(width=0)
        response = await self.anvil.get("/v1/media/jobs")
        assert [(job["owner"], job["state"]) for job in response.json["data"]] == [
            ("owner", "failed"),
            ("painter", "completed"),
        ]
        assert b"confidential" not in response.body
        assert b"art_" not in response.body

    async def test_jobs_are_counted_in_the_metrics(self):
        self.start_media_gateway()
        await self.run_job_to_completion()
        await self.run_job_to_completion(width=0)
        self.comfy.should_hold = True
        for _ in range(3):
            await call_tool(self.anvil, "workflow_run", workflow_id="image.blank")
        await self.wait_until(lambda: self.comfy.queue)
        lines = (await self.anvil.get("/metrics")).body.decode().splitlines()
        assert {
            'anvil_media_jobs_total{outcome="completed",workflow="image.blank"} 1.0',
            'anvil_media_jobs_total{outcome="graph_refused",workflow="image.blank"} 1.0',
            'anvil_media_jobs_active{resource_owner="gpu1",state="queued"} 2.0',
            'anvil_media_job_duration_seconds_count{workflow="image.blank"} 1.0',
        } <= set(lines)

    async def test_a_download_waits_for_a_slow_reader(self):
        self.comfy.content = encode_png(8, 8, 0, encode_png_chunk(b"IDAT", os.urandom(12 * 2**20)))
        self.start_media_gateway()
        path, artifact = await self.create_artifact()
        slow_response, aborted_response = [self.anvil.open_request("GET", path) for _ in range(2)]
        for response in (slow_response, aborted_response):
            await response.wait_for_body()
            response.transport.pauseProducing()
        connections = self.anvil.program.server.connections
        await self.wait_until(
            lambda: [connection.is_paused for connection in connections] == [True, True]
        )
        aborted_response.abort_connection()
        slow_response.transport.resumeProducing()
        await slow_response.wait_until_closed()
        assert hashlib.sha256(slow_response.body).hexdigest() == artifact["sha256"]
        description = await call_tool(
            self.anvil, "artifact_inspect", artifact_id=artifact["artifact_id"]
        )
        assert description == artifact

    async def test_an_artifact_whose_file_was_removed_is_not_found(self):
        self.start_media_gateway()
        path, artifact = await self.create_artifact()
        next(self.anvil.config_path.parent.rglob(artifact["artifact_id"])).unlink()
        assert (await self.anvil.get(path)).error_code == "artifact_not_found"

    async def test_a_reload_adds_and_removes_workflows_which_are_never_chat_models(self):
        base_toml = build_single_tier_config(self.start_fake_llama())
        self.anvil = self.start_gateway(base_toml)
        response = await self.anvil.post("/mcp", build_rpc_request("ping", {}))
        assert response.error_code == "media_not_configured"
        assert (await self.anvil.get("/v1/media/jobs")).json["data"] == []
        assert not (self.anvil.config_path.parent / "state/media").exists()
        self.anvil.reload_config(base_toml + build_media_toml(self.base_directory, self.comfy.url))
        path, _ = await self.create_artifact()
        assert (await self.anvil.send_chat(model="image.blank")).error_code == "model_not_found"
        self.anvil.reload_config(base_toml)
        assert await call_tool(self.anvil, "workflow_list") == {"workflows": []}
        assert (await self.anvil.get(path)).status == 200

    async def test_a_reload_with_an_invalid_graph_keeps_the_old_one(self):
        self.start_media_gateway()
        (self.base_directory / "graph.json").write_text('{"nodes": []}')
        response = await self.anvil.post("/v1/admin/reload", token=self.anvil.operator_token)
        assert "Export (API)" in response.json["error"]["message"]
        assert (await self.run_job_to_completion())["state"] == "completed"
