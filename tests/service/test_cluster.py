"""Several gateways that share one real Valkey server."""

import signal

from twisted.internet.defer import Deferred, gatherResults
from twisted.internet.task import deferLater
from twisted.internet.threads import deferToThread

from anvil.testing.client import LoopbackClient
from anvil.testing.llamacpp import Reply
from anvil.testing.processes import start_anvil
from tests.api.base import CHAT_PATH, TwoTierTestCase, build_chat_body, build_two_tier_config
from tests.api.test_inference import open_stream
from tests.limits.support import ValkeyServer, skip_recovery_period


class GatewayClusterTests(TwoTierTestCase):
    def setUp(self):
        super().setUp()
        skip_recovery_period(self)
        self.valkey = ValkeyServer(self.make_directory())
        self.addCleanup(self.valkey.stop_server)
        self.cluster_config = f'[cluster]\nvalkey_url = "{self.valkey.url}"\nlease_s = 2'

    def start_two_gateways(self):
        return [self.start_two_tier_gateway(extra_config=self.cluster_config) for _ in range(2)]

    async def test_two_gateways_fill_each_member_and_never_exceed_its_limit(self):
        for engine in (self.single_engine, self.replica_a, self.replica_b):
            engine.default = Reply("one two three four", delay=0.02)
        requests = [
            gateway.send_chat(model=model, stream=True)
            for gateway in self.start_two_gateways()
            for model in ["llm.primary"] * 4 + ["llm.heavy"] * 12
        ]
        responses = await gatherResults(requests)
        assert {response.text for response in responses} == {"one two three four"}
        assert (self.single_engine.peak, self.replica_a.peak, self.replica_b.peak) == (1, 2, 2)

    async def test_a_killed_gateways_slot_is_released(self):
        config = build_two_tier_config(
            self.single_engine, self.replica_a, self.replica_b, "", self.cluster_config
        ).replace("[server]", "")
        gateway_process = await deferToThread(start_anvil, self.make_directory(), config)
        self.addCleanup(gateway_process.stop_process)
        client = LoopbackClient(self.reactor, gateway_process.url)
        other_gateway = self.start_two_tier_gateway(extra_config=self.cluster_config)
        self.addCleanup(lambda: Deferred.fromCoroutine(client.close_connections()))
        self.single_engine.script(Reply("one two", hold_after=1))
        await open_stream(client, b"one")
        waiting = other_gateway.send_chat()
        await deferLater(self.reactor, 2.5)
        assert len(self.single_engine.requests) == 1, "a running gateway's lease is renewed"
        gateway_process.stop_process(signal.SIGKILL)
        assert (await waiting).status == 200

    async def test_a_drain_applies_to_every_gateway_and_waits_for_their_requests(self):
        gateway_a, gateway_b = self.start_two_gateways()
        self.single_engine.script(Reply("one two", hold_after=1))
        await open_stream(gateway_b, b"one")
        await self.post_transition(gateway_a, "quiesce", "solo")
        result = await self.apply_transition(gateway_a, "drain", "solo", timeout=0.1)
        assert (result["drained"], result["snapshot"]["active_requests"]) == (False, 1)
        assert (await gateway_b.send_chat()).error_code == "tier_drained"
        self.single_engine.release()
        assert (await self.apply_transition(gateway_a, "drain", "solo", timeout=30))["drained"]

    async def test_a_key_and_its_limits_apply_on_every_gateway(self):
        gateway_a, gateway_b = self.start_two_gateways()
        key = await self.create_token(gateway_a, "ana", requests_per_minute=2)
        await self.wait_until(
            lambda: gateway_b.program.authenticator.key_store.find_caller(key.encode())
        )
        statuses = [
            (await gateway.post(CHAT_PATH, build_chat_body(), token=key)).status
            for gateway in (gateway_a, gateway_b, gateway_a)
        ]
        assert statuses == [200, 200, 429]
        await gateway_b.stop_gateway()
        await self.wait_until(
            lambda: gateway_a.program.usage_tracker.get_totals()["ana"].requests == 3
        )

    async def test_without_valkey_open_streams_continue_and_limited_requests_are_rejected(self):
        gateway = self.start_two_tier_gateway(extra_config=self.cluster_config)
        self.replica_a.default = self.replica_b.default = Reply("one two", hold_after=1)
        stream = await gateway.open_request(
            "POST", CHAT_PATH, build_chat_body("llm.heavy", stream=True)
        ).wait_for_body(b"one")
        self.valkey.stop_server()
        error_response = await gateway.send_chat()
        assert (error_response.status, error_response.error_code) == (503, "cluster_unavailable")
        assert (await gateway.get("/v1/router/status")).json["cluster"] == {"reachable": False}
        self.replica_a.release()
        self.replica_b.release()
        assert (await stream.wait_until_closed()).text == "one two"
        self.valkey.start_server()
        await self.wait_until(lambda: gateway.program.limit_store.is_reachable)
        assert (await gateway.send_chat()).status == 200
