import base64

from mcp_types.methods import validate_server_result

from anvil.media.protocols.mcp import HANDSHAKE_REVISIONS, META_PREFIX, STATELESS_REVISION
from tests.media.base import MediaGatewayTestCase, build_rpc_request, call_tool

RUN_PARAMS = {"name": "media_workflow_run", "arguments": {"workflow_id": "image.blank"}}


def build_meta_params(version=STATELESS_REVISION):
    return {
        "_meta": {f"{META_PREFIX}protocolVersion": version, f"{META_PREFIX}clientCapabilities": {}}
    }


class McpTestCase(MediaGatewayTestCase):
    def setUp(self):
        super().setUp()
        self.start_media_gateway()

    def send_rpc(self, revision, method, params=None, **headers):
        params, default_headers = params or {}, {"MCP-Protocol-Version": revision}
        if revision >= STATELESS_REVISION:
            params = build_meta_params(revision) | params
            default_headers |= {"Mcp-Method": method, "Mcp-Name": params.get("name", "")}
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return self.anvil.post(
            "/mcp", build_rpc_request(method, params), headers=default_headers | headers
        )


class McpSchemaTests(McpTestCase):
    async def assert_results_match_schema(self, revision):
        """Run a session that calls every tool, and validate each result against `revision`."""
        job = await self.run_job_to_completion()
        arguments_by_tool = {
            "media_workflow_list": {},
            "media_workflow_show": {"workflow_id": "image.blank", "version": "v1"},
            "media_workflow_run": {"workflow_id": "absent"},
            "media_job_status": {"job_id": job["job_id"]},
            "media_job_cancel": {"job_id": job["job_id"]},
            "media_artifact_inspect": {"artifact_id": job["artifacts"][0]["artifact_id"]},
        }
        first_method = "server/discover" if revision == STATELESS_REVISION else "initialize"
        calls = [(first_method, {"protocolVersion": revision}), ("tools/list", {})]
        calls += [
            ("tools/call", {"name": name, "arguments": arguments})
            for name, arguments in arguments_by_tool.items()
        ]
        for method, params in calls:
            result = (await self.send_rpc(revision, method, params)).json["result"]
            validate_server_result(method, revision, result)
            assert result.get("protocolVersion", revision) == revision
        block_types = [block["type"] for block in result["content"]]
        assert ("resource_link" in block_types) == (revision >= "2025-06-18")

    def test_every_supported_revision_has_a_test(self):
        revisions = (STATELESS_REVISION, *HANDSHAKE_REVISIONS)
        expected = {f"test_revision_{revision.replace('-', '_')}" for revision in revisions}
        assert expected <= set(dir(self))

    async def test_revision_2026_07_28(self):
        await self.assert_results_match_schema("2026-07-28")

    async def test_revision_2025_11_25(self):
        await self.assert_results_match_schema("2025-11-25")

    async def test_revision_2025_06_18(self):
        await self.assert_results_match_schema("2025-06-18")

    async def test_revision_2025_03_26(self):
        await self.assert_results_match_schema("2025-03-26")

    async def test_revision_2024_11_05(self):
        await self.assert_results_match_schema("2024-11-05")


class McpErrorTests(McpTestCase):
    def send_run_call(self, revision=STATELESS_REVISION, params=RUN_PARAMS, **headers):
        return self.send_rpc(revision, "tools/call", params, **headers)

    async def assert_rpc_error(self, pending_response, expected_status, expected_code):
        """Assert that the response is the expected error, and that no job was created."""
        response = await pending_response
        assert (response.status, response.json["error"]["code"]) == (expected_status, expected_code)
        assert (await self.anvil.get("/v1/media/jobs")).json["data"] == []

    async def test_invalid_json(self):
        await self.assert_rpc_error(self.anvil.post("/mcp", b"{"), 400, -32700)

    async def test_deeply_nested_json(self):
        await self.assert_rpc_error(self.anvil.post("/mcp", b"[" * 200_000), 400, -32700)

    async def test_a_batch(self):
        batch = [build_rpc_request("tools/call", RUN_PARAMS)]
        await self.assert_rpc_error(self.anvil.post("/mcp", batch), 400, -32600)

    async def test_empty_meta(self):
        params = RUN_PARAMS | {"_meta": {}}
        await self.assert_rpc_error(self.send_run_call(params=params), 400, -32602)

    async def test_a_mismatched_name_header(self):
        await self.assert_rpc_error(self.send_run_call(Mcp_Name="media_job_status"), 400, -32020)

    async def test_a_mismatched_method_header(self):
        await self.assert_rpc_error(self.send_run_call(Mcp_Method="tools/list"), 400, -32020)

    async def test_an_unsupported_newer_revision(self):
        await self.assert_rpc_error(self.send_run_call("2030-01-01"), 400, -32022)

    async def test_an_unsupported_older_revision(self):
        await self.assert_rpc_error(self.send_run_call("2020-01-01"), 400, -32022)

    async def test_an_unknown_method_in_the_stateless_revision(self):
        await self.assert_rpc_error(self.send_rpc(STATELESS_REVISION, "ping"), 404, -32601)

    async def test_an_unknown_method_in_a_handshake_revision(self):
        await self.assert_rpc_error(self.send_rpc("2025-11-25", "prompts/list"), 200, -32601)

    async def test_an_unknown_tool(self):
        params = {"name": "media_run"}
        await self.assert_rpc_error(self.send_run_call("2025-11-25", params), 200, -32602)


class McpTests(McpTestCase):
    async def test_handshake_revisions_have_pings_and_notifications_but_no_stream(self):
        response = await self.anvil.post(
            "/mcp", build_rpc_request("initialize", {"protocolVersion": "1999"})
        )
        assert response.json["result"]["protocolVersion"] == "2025-11-25"
        notification_response = await self.anvil.post(
            "/mcp", {"jsonrpc": "2.0", "method": "notifications/x"}
        )
        assert (notification_response.status, notification_response.body) == (202, b"")
        assert (await self.send_rpc("2025-11-25", "ping")).json["result"] == {}
        assert (await self.anvil.get("/mcp")).status == 405

    async def test_the_name_header_may_be_base64_encoded(self):
        encoded_name = f"=?base64?{base64.b64encode(b'media_workflow_run').decode()}?="
        response = await self.send_rpc(
            STATELESS_REVISION, "tools/call", RUN_PARAMS, Mcp_Name=encoded_name
        )
        assert response.json["result"]["isError"] is False

    async def test_a_caller_cannot_send_a_graph(self):
        arguments = {"workflow_id": "image.blank", "graph": {}}
        response = await self.send_rpc(
            STATELESS_REVISION, "tools/call", RUN_PARAMS | {"arguments": arguments}
        )
        assert response.json["result"]["isError"] is True
        assert "unknown field `graph`" in response.json["result"]["content"][0]["text"]

    async def test_a_workflow_description_excludes_its_graph_and_service(self):
        description = await call_tool(self.anvil, "workflow_show", workflow_id="image.blank")
        assert description["parameters"]["properties"]["width"]["maximum"] == 64
        assert not any(
            word in str(description) for word in ("EmptyImage", "1.width", "127.0", "comfy")
        )

    async def test_a_wait_returns_the_current_state_on_timeout(self):
        self.comfy.should_hold = True
        job = await call_tool(self.anvil, "workflow_run", workflow_id="image.blank")
        job_status = await call_tool(
            self.anvil, "job_status", job_id=job["job_id"], wait_seconds=0.01
        )
        assert job_status["expires_at"] is None
        canceled_job = await call_tool(self.anvil, "job_cancel", job_id=job["job_id"])
        assert canceled_job["state"] == "canceled"
