"""Client key management, and the permissions and limits of a key."""

from anvil.testing.llamacpp import Reply
from tests.api.base import CHAT_PATH, TwoTierTestCase, build_chat_body
from tests.parametrize import parametrize_method


class ClientKeyApiTests(TwoTierTestCase):
    async def test_a_key_works_immediately_within_its_permissions_until_it_is_revoked(self):
        gateway = self.start_two_tier_gateway()
        gateway.token = await self.create_token(gateway, "ana", models=[" LLM.Quick"])
        assert (await gateway.send_chat(model="llm.quick")).status == 200
        assert (await gateway.send_chat(model="llm.primary")).error_code == "key_access_denied"
        assert (await gateway.post("/v1/admin/keys", {"name": "more"})).status == 403
        assert (await self.revoke_key(gateway, "ana")).json["state"] == "revoked"
        assert (await gateway.send_chat(model="llm.quick")).status == 401

    async def test_keys_and_their_usage_survive_a_restart_and_only_a_hash_is_stored(self):
        gateway = self.start_two_tier_gateway()
        self.single_engine.default = Reply("one two", prompt_tokens=10)
        key = await self.create_token(gateway, "ana")
        await gateway.post(CHAT_PATH, build_chat_body(stream=True), token=key)
        gateway = await self.restart_gateway(gateway)
        await gateway.post(CHAT_PATH, build_chat_body(), token=key)
        await gateway.send_chat()
        [row] = (await gateway.get("/v1/admin/keys", token=gateway.operator_token)).json["data"]
        usage = row["usage"]
        assert (usage["requests"], usage["prompt_tokens"], usage["completion_tokens"]) == (2, 20, 4)
        assert (row["cloud"], row["capture"]) == (False, False)
        assert key not in (gateway.config_path.parent / "state/keys.json").read_text()

    async def test_revoking_the_last_key_does_not_disable_authentication(self):
        gateway = self.start_two_tier_gateway(server="")
        assert (await self.add_key(gateway, "ana")).json["was_keyless"]
        await self.revoke_key(gateway, "ana")
        gateway = await self.restart_gateway(gateway, server="")
        assert (await gateway.send_chat()).status == 401

    async def test_a_key_sees_its_queue_position_and_its_limits_apply(self):
        gateway = self.start_two_tier_gateway()
        self.single_engine.default = Reply("one two", hold_after=1)
        admission_queue = gateway.program.gateway.routing.tiers["solo"].admission_queue
        key = await self.create_token(gateway, "ana", max_concurrency=1)
        for queued_count, token in enumerate((None, None, key)):
            gateway.open_request("POST", CHAT_PATH, build_chat_body(stream=True), token=token)
            await self.wait_until(
                lambda expected_count=queued_count: (
                    admission_queue.active_count and admission_queue.queued_count == expected_count
                )
            )
        key_info = (await gateway.get("/v1/key", token=key)).json
        assert key_info["name"] == "ana"
        assert key_info["queue"] == [{"tier": "solo", "place": 2, "of": 2}]
        error_response = await gateway.post(CHAT_PATH, build_chat_body("llm.heavy"), token=key)
        assert (error_response.status, error_response.headers["retry-after"]) == (429, "1")

    async def test_a_preset_is_granted_under_any_of_its_names_and_covers_its_rungs(self):
        gateway = self.start_two_tier_gateway(
            extra_config='[quality]\nladder = ["llm.quick", "llm.heavy"]'
        )
        created = await self.add_key(
            gateway, "ana", models=["anvil/review", "review", "anvil/auto"]
        )
        assert created.json["models"] == ["auto", "review"]
        key = created.json["key"]
        responses = [
            await gateway.post(CHAT_PATH, build_chat_body(model), token=key)
            for model in ("review", "llm.quick")
        ]
        assert [response.status for response in responses] == [200, 403]
        expected_metric = (
            b'verifications_total{alias="llm.quick",result="accepted",work_class="review"} 1'
        )
        assert expected_metric in (await gateway.get("/metrics")).body

    @parametrize_method(
        unknown_model=("ana", {"models": ["llm.primry"]}, "did you mean llm.primary?"),
        no_models=("ana", {"models": []}, "models"),
        unknown_field=("ana", {"model": "llm.quick"}, "unknown field"),
        expired=("ana", {"expires_at": 1}, "is in the past"),
        zero_concurrency=("ana", {"max_concurrency": 0}, "max_concurrency"),
        newline_in_name=("ana\n", {}, "name"),
        reserved_name=("owner", {}, "choose another"),
    )
    async def test_invalid_permissions_create_no_key(self, name, permissions, expected_message):
        gateway = self.start_two_tier_gateway()
        response = await self.add_key(gateway, name, **permissions)
        assert expected_message in response.json["error"]["message"]
        assert (await self.revoke_key(gateway, "ana")).status == 404

    async def test_a_key_that_cannot_be_saved_changes_nothing(self):
        gateway = self.start_two_tier_gateway(server="")
        (gateway.config_path.parent / "state/keys.json").mkdir()
        assert (await self.add_key(gateway, "ana")).error_code == "state_not_saved"
        assert (await gateway.send_chat()).status == 200
