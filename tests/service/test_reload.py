"""Reloading the gateway's config while it serves requests."""

import pytest
from twisted.internet.task import deferLater

from anvil.errors.config import ConfigError
from anvil.testing.gateway import GatewayTestCase, build_single_tier_config
from anvil.testing.llamacpp import Hold
from tests.parametrize import parametrize_method
from tests.quality.base import LadderTestCase


class GatewayReloadTests(GatewayTestCase):
    async def test_a_request_finishes_on_the_config_that_it_began_with(self):
        old_engine = self.start_fake_llama(default=Hold("old"))
        new_engine = self.start_fake_llama(default="new")
        gateway = self.start_gateway(build_single_tier_config(old_engine, "max_concurrency = 1"))
        admission_queue = gateway.program.gateway.routing.tiers["local"].admission_queue
        requests = [gateway.send_chat(), gateway.send_chat()]
        await self.wait_until(lambda: admission_queue.queued_count and old_engine.requests)
        gateway.reload_config(build_single_tier_config(new_engine).replace('"local"', '"other"'))
        assert (await gateway.send_chat()).text == "new"
        old_engine.default = "old"
        old_engine.release()
        assert [(await pending).text for pending in requests] == ["old", "old"]

    async def test_slot_counts_are_preserved(self):
        engine = self.start_fake_llama(default=Hold())
        gateway = self.start_gateway(build_single_tier_config(engine, "max_concurrency = 2"))
        admission_queue = gateway.program.gateway.routing.tiers["local"].admission_queue
        responses = [gateway.send_chat(), gateway.send_chat()]
        await engine.wait_until_in_flight(2)
        gateway.reload_config(build_single_tier_config(engine, "max_concurrency = 3"))
        responses += [gateway.send_chat(), gateway.send_chat()]
        await self.wait_until(lambda: (engine.in_flight, admission_queue.queued_count) == (3, 1))
        gateway.reload_config(build_single_tier_config(engine, "max_concurrency = 1"))
        engine.default = "ok"
        engine.release()
        assert [(await pending).status for pending in responses] == [200] * 4
        assert (engine.peak, admission_queue.active_count) == (3, 0)

    @parametrize_method(
        unknown_key=("max_concurency = 2", "", "http:", "max_concurrency"),
        listen_address=("", 'listen = "127.0.0.1:1"', "http:", "restart"),
        unset_variable=("", 'auth_env = "UNSET_TOKEN"', "http:", "UNSET_TOKEN"),
        missing_ca_file=('ca_file = "absent.pem"', "", "https:", "ca_file"),
    )
    async def test_an_invalid_file_changes_nothing_and_reports_the_cause(
        self, tier_settings, server, scheme, expected_message
    ):
        engine = self.start_fake_llama()
        gateway = self.start_gateway(build_single_tier_config(engine))
        config_text = build_single_tier_config(engine, tier_settings, server=server)
        gateway.write_config(
            config_text.replace("http:", scheme).replace("llm.primary", "llm.renamed")
        )
        response = await gateway.post("/v1/admin/reload", token=gateway.operator_token)
        assert response.status == 422 and expected_message in response.json["error"]["message"]
        assert (await gateway.send_chat()).status == 200

    async def test_a_queued_request_names_the_model_that_is_loaded_when_it_is_sent(self):
        engine = self.start_fake_llama(model="first")
        engine.script(Hold())
        config_text = build_single_tier_config(
            engine, "max_concurrency = 1", router="availability_probe_interval = 0.05"
        )
        gateway = self.start_gateway(config_text)
        tier = gateway.program.gateway.routing.tiers["local"]
        responses = [gateway.send_chat(), gateway.send_chat()]
        await self.wait_until(lambda: tier.admission_queue.queued_count and engine.requests)
        engine.model = "second"
        await self.wait_until(lambda: tier.served_model.model == "second")
        engine.release()
        assert [(await pending).status for pending in responses] == [200, 200]
        assert [request.json["model"] for request in engine.requests] == ["first", "second"]


class BrokenProfileReloadTests(LadderTestCase):
    """A reload that edits a tier and then fails on `profile.json`."""

    def setUp(self):
        super().setUp()
        self.settings = {
            "preamble": "[router]\navailability_probe_interval = 0.05",
            "ladder": '[quality]\nladder = ["llm.fast"]\n',
        }
        self.start_ladder(**self.settings)
        self.profile_path = self.anvil.config_path.parent / "state/profile.json"

    def reload_with_edited_tier(self):
        self.anvil.reload_config(self.build_config(fast="max_concurrency = 3", **self.settings))

    def fail_reload(self):
        self.profile_path.write_text("{")
        with pytest.raises(ConfigError, match="not a quality profile"):
            self.reload_with_edited_tier()

    async def wait_until_tier_status(self, expected):
        while (await self.anvil.get("/v1/health/tiers")).json["tiers"][0]["status"] != expected:
            await deferLater(self.reactor, 0.01)

    async def test_presets_recover_when_the_engine_restarts(self):
        await self.wait_until_tier_status("up")
        self.fail_reload()
        await self.fast.stop()
        assert (await self.send_chat()).status == 503
        await self.wait_until_tier_status("down")
        self.fast.start()
        await self.wait_until_tier_status("up")
        assert (await self.send_chat("llm.fast")).status == 200
        assert (await self.send_chat()).status == 200

    async def test_no_object_in_service_is_replaced_until_a_reload_succeeds(self):
        program = self.anvil.program
        routing, router = program.gateway.routing, program.quality_router
        self.fail_reload()
        assert program.gateway.routing is routing
        assert program.quality_router is router
        assert routing.tiers["fast"].admission_queue.max_concurrency != 3
        self.profile_path.unlink()
        self.reload_with_edited_tier()
        assert program.quality_router.routing is program.gateway.routing
        assert program.gateway.routing.tiers["fast"].admission_queue.max_concurrency == 3
