from anvil.testing.gateway import GatewayTestCase
from anvil.testing.llamacpp import Hold, Reply, error


def build_replica_config(engines, settings="", member_settings="", router=""):
    members = "".join(
        f'{{ id = "m{index}", base_url = "{engine.base_url}"{member_settings} }},'
        for index, engine in enumerate(engines)
    )
    return f"""
        [router]
        {router}
        [[router.tiers]]
        id = "pool"
        model = "fake"
        context_limit = 8000
        replicas = [{members}]
        {settings}
        [router.model_routes]
        llm.primary = "pool"
    """


class ReplicaTests(GatewayTestCase):
    def setUp(self):
        self.engines = [self.start_fake_llama(), self.start_fake_llama()]

    async def collect_member_ids(self, gateway, request_count):
        return [(await gateway.send_chat()).headers["x-anvil-member"] for _ in range(request_count)]

    async def test_round_robin_skips_a_member_with_another_model(self):
        mismatched_engine = self.start_fake_llama(model="other")
        gateway = self.start_gateway(build_replica_config([*self.engines, mismatched_engine]))
        assert await self.collect_member_ids(gateway, 4) == ["m0", "m1", "m0", "m1"]
        assert mismatched_engine.requests == []

    async def test_a_slot_is_held_across_probes_until_the_body_ends(self):
        router = "availability_probe_interval = 0.02"
        gateway = self.start_gateway(
            build_replica_config(
                self.engines, member_settings=", max_concurrency = 1", router=router
            )
        )
        self.engines[0].script(Reply("one two", hold_after=1))
        running = gateway.send_chat(stream=True)
        await self.engines[0].wait_for_request()
        for _ in range(3):
            await self.engines[0].wait_for_probe("/props")
        assert await self.collect_member_ids(gateway, 2) == ["m1", "m1"]
        self.engines[0].release()
        assert (await running).is_complete

    async def test_concurrent_requests_never_exceed_a_limit_and_release_every_slot(self):
        for engine in self.engines:
            engine.default = Reply("a b", delay=0.001)
            engine.script(error(500, "boom"), Reply("a b", ending="reset"))
        gateway = self.start_gateway(
            build_replica_config(self.engines, member_settings=", max_concurrency = 2")
        )
        requests = [gateway.send_chat(stream=index % 2 == 0) for index in range(60)]
        responses = [await pending for pending in requests]
        assert sum(response.status == 200 and response.is_complete for response in responses) == 56
        assert sum(len(engine.requests) for engine in self.engines) == 60
        assert [engine.peak for engine in self.engines] == [2, 2]
        assert gateway.program.gateway.routing.tiers["pool"].admission_queue.active_count == 0

    async def test_a_full_queue_and_a_queue_timeout_have_distinct_codes(self):
        toml = build_replica_config(self.engines, "max_concurrency = 1\nmax_queue = 1")
        gateway = self.start_gateway("[server]\nadmission_timeout_s = 0.2\n" + toml)
        self.engines[0].script(Hold())
        gateway.send_chat()
        await self.engines[0].wait_for_request()
        waiting = [gateway.send_chat(), gateway.send_chat()]
        assert {(await pending).error_code for pending in waiting} == {
            "queue_full",
            "admission_timeout",
        }

    async def test_no_connection_is_reused_after_a_stream_from_llama_cpp(self):
        gateway = self.start_gateway(build_replica_config(self.engines))
        for stream in (False, False, True, True, True, True):
            assert (await gateway.send_chat(stream=stream)).status == 200
        first, second, third = (request.connection for request in self.engines[0].requests)
        assert first is second is not third

    async def test_the_operator_can_call_a_drained_member(self):
        gateway = self.start_gateway(build_replica_config(self.engines))
        await gateway.program.gateway.limit_store.set_drain(("pool", "m1"), "repair")
        assert await self.collect_member_ids(gateway, 2) == ["m0", "m0"]
        body = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
        path = "/v1/admin/tiers/pool/%s/chat/completions"
        response = await gateway.post(path % "m1", body, token=gateway.operator_token)
        assert response.headers["x-anvil-member"] == "m1"
        assert (await gateway.post(path % "m9", body, token=gateway.operator_token)).status == 404
        assert (await gateway.post(path % "m1", body)).status == 403

    async def test_affinity_uses_the_session_id_or_else_the_prompt_prefix(self):
        gateway = self.start_gateway(
            build_replica_config(self.engines, 'replica_strategy = "affinity"')
        )

        async def get_member_id(*turns, **headers):
            roles = ["system", *["user", "assistant"] * len(turns)]
            texts = ["The same long system prompt.", *turns]
            messages = [
                {"role": role, "content": text} for role, text in zip(roles, texts, strict=False)
            ]
            body = {"model": "llm.primary", "messages": messages}
            response = await gateway.post("/v1/chat/completions", body, headers=headers)
            return response.headers["x-anvil-member"]

        assert [await get_member_id("oak"), await get_member_id("elm")] == ["m0", "m1"]
        assert await get_member_id("elm", "ok", "more") == "m1"
        assert await get_member_id("oak", "ok", "on") == "m0"
        session = {"x-claude-code-session-id": "s"}
        subagent = {**session, "x-claude-code-agent-id": "a"}
        assert await get_member_id("x", **session) == "m0"
        assert await get_member_id("x", **subagent) == "m1"
        assert await get_member_id("compacted", **subagent) == "m1"
