"""Draining and readmitting tiers and members through `/v1/admin/transition`."""

from anvil.testing.llamacpp import Reply, Response
from tests.api.base import CHAT_PATH, TRANSITION_PATH, TwoTierTestCase, build_chat_body
from tests.parametrize import parametrize_method


class TransitionTests(TwoTierTestCase):
    async def test_a_drain_rejects_new_and_queued_requests_and_lets_active_ones_finish(self):
        gateway = self.start_two_tier_gateway()
        self.single_engine.script(Reply("one two", hold_after=1))
        stream = await gateway.open_request(
            "POST", CHAT_PATH, build_chat_body(stream=True)
        ).wait_for_body(b"one")
        queued = gateway.send_chat()
        await self.wait_until(
            lambda: gateway.program.gateway.routing.tiers["solo"].admission_queue.queued_count
        )
        row = await self.apply_transition(gateway, "quiesce", "solo", reason="new fan")
        assert (row["state"], row["reason"], row["active_requests"]) == ("quiesced", "new fan", 1)
        assert (await queued).error_code == (await gateway.send_chat()).error_code == "tier_drained"
        assert (await self.apply_transition(gateway, "drain", "solo", timeout=0.05))["timed_out"]
        waiting = self.post_transition(gateway, "drain", "solo", timeout=30)
        self.single_engine.release()
        assert (await waiting).json["result"]["drained"]
        assert (await stream.wait_until_closed()).text == "one two"

    async def test_a_members_drain_survives_a_restart_and_its_tiers_readmission(self):
        gateway = self.start_two_tier_gateway()
        await self.post_transition(gateway, "quiesce", "pair", member_id="a")
        await self.post_transition(gateway, "quiesce", "pair", reason="promotion")
        gateway = await self.restart_gateway(gateway)
        assert (await gateway.send_chat(model="llm.heavy")).error_code == "tier_drained"
        await self.post_transition(gateway, "readmit", "pair")
        for _ in range(3):
            assert (await gateway.send_chat(model="llm.heavy")).headers["x-anvil-member"] == "b"
        assert (await self.get_tier_states(gateway))["pair"]["state"] == "degraded"
        await self.post_transition(gateway, "readmit", "pair/a")
        assert (await self.get_tier_states(gateway))["pair"]["state"] == "up"

    async def test_readmission_requires_a_fresh_probe(self):
        gateway = self.start_two_tier_gateway()
        await self.post_transition(gateway, "quiesce", "pair/a")
        self.replica_a.model = "another"
        assert not (await self.apply_transition(gateway, "readmit", "pair/a"))["readmitted"]
        assert gateway.program.limit_store.drains
        self.replica_a.model = "fake"
        assert (await self.apply_transition(gateway, "readmit", "pair/a"))["readmitted"]
        assert not gateway.program.limit_store.drains

    @parametrize_method(local=("local",), cloud=("cloud",))
    async def test_readmission_without_a_health_check_requires_a_model_listing(self, privacy):
        engine = self.start_fake_llama(overrides={"/v1/models": Response(503)})
        gateway = self.start_gateway(f"""
            [[router.tiers]]
            id = "plain"
            base_url = "{engine.base_url}"
            model = "fake"
            context_limit = 4096
            privacy = "{privacy}"
        """)
        await self.post_transition(gateway, "quiesce", "plain")
        result = await self.apply_transition(gateway, "readmit", "plain")
        assert (result["readmitted"], result["reason"]) == (False, "identity_http_503")
        engine.overrides.clear()
        assert (await self.apply_transition(gateway, "readmit", "plain"))["readmitted"]

    @parametrize_method(unconfirmed=({"confirm": False},), dry_run=({"dry_run": True},))
    async def test_only_the_operators_confirmed_transition_is_applied(self, fields):
        gateway = self.start_two_tier_gateway()
        body = {"action": "quiesce", "tier_id": "solo", "confirm": True, "dry_run": False}
        assert (await gateway.post(TRANSITION_PATH, body)).status == 403
        response = await self.post_transition(gateway, "quiesce", "solo", **fields)
        assert not response.json["applied"]
        rows = await gateway.get(f"{TRANSITION_PATH}?tier_id=solo", token=gateway.operator_token)
        assert [row["state"] for row in rows.json["tiers"]] == ["admitting"]

    @parametrize_method(
        misspelled_tier=("quiesce", "sollo", {}, "did you mean solo?"),
        alias=("quiesce", "llm.heavy", {}, "its tier is pair"),
        empty_member=("quiesce", "pair", {"member_id": ""}, "no tier or member"),
        no_tier=("quiesce", None, {}, "no tier or member"),
        unknown_field=("quiesce", "pair", {"member": "a"}, "unknown field"),
        multiline_reason=("quiesce", "solo", {"reason": "two\nlines"}, "reason"),
        not_quiesced=("drain", "solo", {"timeout": 1}, "Quiesce it"),
        no_timeout=("drain", "solo", {}, "needs a timeout"),
        unknown_action=("stop", "solo", {}, "action"),
    )
    async def test_an_invalid_transition_reports_the_cause(
        self, action, target, fields, expected_message
    ):
        gateway = self.start_two_tier_gateway()
        response = await self.post_transition(gateway, action, target, **fields)
        assert (response.status, response.json["error"]["code"]) == (400, "invalid_transition")
        assert expected_message in response.json["error"]["message"]
        assert not gateway.program.limit_store.drains

    async def test_a_drain_that_cannot_be_saved_is_applied_and_reports_an_error(self):
        gateway = self.start_two_tier_gateway()
        (gateway.config_path.parent / "state/drains.json").mkdir()
        response = await self.post_transition(gateway, "quiesce", "solo")
        assert response.error_code == "state_not_saved"
        assert (await gateway.send_chat()).error_code == "tier_drained"
