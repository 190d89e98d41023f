"""The adapter that `anvil connect openclaw` installs, in the real OpenClaw."""

import json

from anvil.harnesses.base import merge_settings
from anvil.testing.gateway import build_single_tier_config
from tests.real_harnesses.user_environment import TASK_ARGS, UserEnvironmentTestCase

QUALITY = '[quality]\nladder = ["llm.primary"]'
USER_PROVIDER_RESPONSE = "Their own provider answered."
UNGUARDED_ADAPTER = """export default {id: "anvil-router", register: (api) =>
  api.on("before_model_resolve", () => ({providerOverride: "anvil", modelOverride: "chat"}))}"""


class TestOpenClawAdapter(UserEnvironmentTestCase):
    async def install_adapter(self):
        self.local_engine = self.start_scripted_engine()
        self.user_provider = self.start_fake_llama(default=USER_PROVIDER_RESPONSE)
        await self.start_gateway_with_key(build_single_tier_config(self.local_engine) + QUALITY)
        provider = {
            "baseUrl": self.user_provider.base_url,
            "api": "openai-completions",
            "apiKey": "k",
        }
        provider["models"] = [{"id": name, "name": name} for name in ("big", "spare")]
        model = {"primary": "theirs/big", "fallbacks": ["theirs/spare"]}
        user_settings = {
            "models": {"providers": {"theirs": provider}},
            "agents": {"defaults": {"model": model}},
        }
        snippet = json.loads(await self.run_cli("connect", "openclaw", "--json"))[0]
        self.write_files(
            {snippet["path"]: merge_settings(user_settings, json.loads(snippet["text"]))}
        )
        # By default, OpenClaw retries a 503 for 90 s before it tries the fallback model.
        retries = {"retry": {"provider": {"maxRetries": 0}}}
        self.write_files({".openclaw/agents/main/agent/settings.json": retries})

    def send_message(self, message, *options):
        return self.run_command(
            "openclaw", "openclaw", *TASK_ARGS["openclaw"][:-1], message, *options
        )

    def get_user_provider_models(self):
        return [request.json["model"] for request in self.user_provider.requests]

    async def test_a_turn_with_a_trusted_rung_uses_anvil(self):
        await self.install_adapter()
        self.assert_task_completed(await self.send_message(TASK_ARGS["openclaw"][-1]))
        assert {record.work_class for record in self.running_gateway.records} == {"quick-edit"}
        assert self.get_user_provider_models() == []

    async def test_a_deferred_turn_uses_the_user_provider(self):
        await self.install_adapter()
        assert USER_PROVIDER_RESPONSE in await self.send_message(
            "Write a plan for the architecture of a new service."
        )
        assert (self.get_user_provider_models(), self.local_engine.requests) == (["big"], [])

    async def test_a_turn_uses_the_user_provider_if_anvil_is_unreachable(self):
        await self.install_adapter()
        await self.running_gateway.stop_gateway()
        assert USER_PROVIDER_RESPONSE in await self.send_message("Hello")
        assert self.get_user_provider_models() == ["big"]

    async def test_a_user_selected_model_is_not_overridden(self):
        await self.install_adapter()
        assert USER_PROVIDER_RESPONSE in await self.send_message("Hello", "--model", "theirs/spare")
        assert (self.get_user_provider_models(), self.local_engine.requests) == (["spare"], [])

    async def test_503_triggers_the_fallback_model(self):
        await self.install_adapter()
        self.local_engine.default = ""  # An empty reply fails verification on the only rung.
        assert USER_PROVIDER_RESPONSE in await self.send_message("Hello")
        assert {status for _, status in self.get_route_statuses()} == {503}
        assert self.get_user_provider_models() == ["spare"]

    async def test_unguarded_hook_prevents_the_fallback(self):
        await self.install_adapter()
        self.write_files({".openclaw/extensions/anvil-router/index.js": UNGUARDED_ADAPTER})
        self.local_engine.default = ""
        with self.assertRaises(AssertionError):
            await self.send_message("Hello")
        assert {status for _, status in self.get_route_statuses()} == {503}
        assert self.get_user_provider_models() == []
