"""The read endpoints: access, redaction and content."""

from prometheus_client.parser import text_string_to_metric_families
from twisted.logger import formatEvent, globalLogPublisher

from anvil.testing.llamacpp import Reply, error
from tests.api.base import CHAT_PATH, ENGINE_KEY, OWNER_TOKEN, TwoTierTestCase, build_chat_body
from tests.parametrize import parametrize_method

READ_PATHS = (
    *("/v1/models/capabilities", "/v1/models/capacity", "/v1/models/fingerprints"),
    *("/v1/health/tiers", "/v1/router/status", "/v1/decisions", "/v1/stats", "/metrics"),
)
BROWSER_HEADERS = {"Origin": "https://page.invalid", "Content-Type": "text/plain"}
DECISION_LOG_SETTINGS = 'auth_env = "TEST_OWNER"\ndecision_log_path = "decisions.jsonl"'


class MonitoringReportTests(TwoTierTestCase):
    @parametrize_method(
        request=("/v1/requests/{request_id}",),
        **{path.rpartition("/")[2]: (path,) for path in READ_PATHS},
    )
    async def test_only_the_owner_and_the_operator_may_read(self, path_template):
        gateway = self.start_two_tier_gateway()
        request_id = (await gateway.send_chat()).headers["x-anvil-request-id"]
        path = path_template.format(request_id=request_id)
        client_key = await self.create_token(gateway, "ana")
        tokens = ("wrong", client_key, OWNER_TOKEN, gateway.operator_token)
        statuses = [(await gateway.get(path, token=token)).status for token in tokens]
        assert statuses == [401, 403, 200, 200]

    async def test_no_report_or_log_contains_a_prompt_reply_address_or_secret(self):
        gateway, events = self.start_two_tier_gateway(server=DECISION_LOG_SETTINGS), []
        globalLogPublisher.addObserver(events.append)
        self.addCleanup(globalLogPublisher.removeObserver, events.append)
        key = await self.create_token(gateway, "ana")
        self.single_engine.script("canary-reply", error(400, f"bad key {ENGINE_KEY} canary-prompt"))
        await self.replica_b.stop()
        gateway.token = key
        for model in ("llm.primary", "llm.primary", "canary-model", "llm.heavy", "llm.heavy"):
            await gateway.send_chat("canary-prompt", model=model, **{"canary-field": 1})
        await gateway.post(CHAT_PATH, build_chat_body(), token="canary-wrong")
        gateway.token = gateway.operator_token
        paths = (*READ_PATHS, "/v1/admin/keys", "/v1/admin/transition")
        output = b"".join([(await gateway.get(path)).body for path in paths]).decode()
        await gateway.stop_gateway()
        output += "".join(map(formatEvent, events))
        output += (gateway.config_path.parent / "decisions.jsonl").read_text()
        for secret in ("canary", key, gateway.operator_token, "127.0.0.1", "TEST_"):
            assert secret not in output

    async def test_the_model_reports_combine_configured_and_observed_values(self):
        gateway = self.start_two_tier_gateway()

        async def get_report_row(name):
            [row] = (await gateway.get(f"/v1/models/{name}?model=LLM.Quick")).json["data"]
            assert (row["id"], row["aliases"]) == ("solo", ["llm.primary", "llm.quick"])
            return row

        capabilities = await get_report_row("capabilities")
        assert capabilities["context_limit_tokens"] == 131072
        assert capabilities["limits"]["max_output_tokens"] == 512
        assert (await get_report_row("capacity"))["gpu"]["name"] == "RTX 5090"
        await gateway.send_chat()
        fingerprint = (await get_report_row("fingerprints"))["fingerprint"]
        assert fingerprint["digest"] == gateway.records[0].attempts[0].fingerprint
        assert fingerprint["source"] == "observed"

    async def test_a_replica_tier_lists_its_members_and_a_record_names_the_serving_member(self):
        gateway = self.start_two_tier_gateway()
        headers = (await gateway.send_chat(model="llm.heavy")).headers
        record = (await gateway.get(f"/v1/requests/{headers['x-anvil-request-id']}")).json["record"]
        [attempt] = record["attempts"]
        assert attempt["member_id"] == headers["x-anvil-member"]
        assert attempt["finish_reason"] == "stop"
        [row] = (await gateway.get("/v1/models/capacity?model=llm.heavy")).json["data"]
        assert row["admission"]["member_active_requests"] == {"a": 0, "b": 0}
        for member in row["members"]:
            assert member["ready"]
            assert member["served_identity"] == {"expected": "fake", "observed": "fake"}

    async def test_load_and_the_reason_for_an_outage_are_live(self):
        await self.replica_b.stop()
        gateway = self.start_two_tier_gateway()
        self.single_engine.default = Reply("one two", hold_after=1)
        for _ in range(3):
            gateway.open_request("POST", CHAT_PATH, build_chat_body(stream=True))
        await self.wait_until(
            lambda: gateway.program.gateway.routing.tiers["solo"].admission_queue.queued_count == 2
        )
        solo, pair = (await self.get_tier_states(gateway)).values()
        assert (solo["active_requests"], solo["queued_requests"]) == (1, 2)
        assert [member["state"] for member in pair["members"]] == ["up", "down"]
        health = (await gateway.get("/v1/health/tiers")).json["tiers"][1]
        assert (health["status"], health["reason"]) == ("degraded", "replicas_partial")
        assert health["message"].startswith("b: /v1/models")

    async def test_records_stats_and_metrics_agree(self):
        gateway = self.start_two_tier_gateway()
        self.single_engine.default = Reply("one two three", prompt_tokens=50, cached_tokens=20)
        await gateway.send_chat(stream=True)
        await gateway.post(
            CHAT_PATH, build_chat_body("llm.quick"), headers={"X-Request-Id": "mine-1"}
        )
        await gateway.send_chat(model="nonesuch")
        stats = (await gateway.get("/v1/stats")).json
        assert stats["requests"] == {"total": 3, "succeeded": 2, "failed": 1}
        assert stats["tokens"] == {"prompt": 100, "cached": 40, "completion": 6, "total": 106}
        assert set(stats["routes"]) == {"llm.primary", "llm.quick"}
        assert stats["first_token_ms"]["samples"] == 1
        decisions = (await gateway.get("/v1/decisions?limit=2")).json
        served_record, rejected_record = decisions["records"]
        [attempt] = served_record["attempts"]
        assert served_record["outcome"] == "served"
        assert (attempt["tier_id"], attempt["prompt_tokens"]) == ("solo", 50)
        assert (rejected_record["attempts"], rejected_record["outcome"]) == ([], "model_not_found")
        assert (await gateway.get("/v1/requests/mine-1")).json["record"] == served_record
        decisions = (await gateway.get("/v1/decisions?model=llm.quick")).json
        assert decisions == {"records": [served_record]}
        families = text_string_to_metric_families((await gateway.get("/metrics")).body.decode())
        samples = {
            (sample.name, *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }
        assert samples["anvil_cached_tokens_total", "solo"] == 40
        assert samples["anvil_first_token_seconds_count", "solo"] == 1
        assert samples["anvil_requests_total", "chat", "model_not_found", ""] == 1
        assert samples["anvil_tier_max_concurrency", "pair"] == 4

    async def test_a_record_is_found_in_the_log_after_a_restart(self):
        gateway = self.start_two_tier_gateway(server=DECISION_LOG_SETTINGS)
        path = "/v1/requests/" + (await gateway.send_chat()).headers["x-anvil-request-id"]
        expected = (await gateway.get(path)).json
        gateway = await self.restart_gateway(gateway, server=DECISION_LOG_SETTINGS)
        assert (await gateway.get(path)).json == expected

    @parametrize_method(
        limit_too_high=("/v1/decisions?limit=501", 400),
        negative_limit=("/v1/decisions?limit=-1", 400),
        superscript_limit=("/v1/stats?limit=%C2%B2", 400),
        overlong_limit=("/v1/stats?limit=" + "9" * 5000, 400),
        misspelled_parameter=("/v1/stats?modle=x", 400),
        unexpected_parameter=("/v1/router/status?x", 400),
        unknown_route=("/v1/stats?model=nonesuch", 404),
        unknown_alias=("/v1/models/capacity?model=nonesuch", 404),
        invalid_request_id=("/v1/requests/%FF%22", 404),
    )
    async def test_a_bad_query_is_rejected(self, path, expected_status):
        assert (await self.start_two_tier_gateway().get(path)).status == expected_status

    @parametrize_method(
        preflight=("OPTIONS", CHAT_PATH, BROWSER_HEADERS),
        chat=("POST", CHAT_PATH, BROWSER_HEADERS),
        add_key=("POST", "/v1/admin/keys", BROWSER_HEADERS),
        foreign_host=("GET", "/v1/decisions", {"Host": "other.invalid"}),
        localhost_prefix=("POST", CHAT_PATH, {"Host": "localhost.other.invalid"}),
    )
    async def test_a_web_page_cannot_reach_a_keyless_gateway(self, method, path, headers):
        gateway = self.start_two_tier_gateway(server="")
        response = gateway.open_request(method, path, build_chat_body(), headers=headers)
        await response.wait_until_closed()
        assert response.status == 403
        assert "access-control-allow-origin" not in response.headers
        assert not self.single_engine.requests
        assert (await gateway.send_chat()).status == 200
