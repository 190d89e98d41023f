"""A tier's `capabilities` table, over real sockets."""

from anvil.testing.gateway import GatewayTestCase, build_single_tier_config
from anvil.testing.llamacpp import Reply


class CapabilityOverrideTests(GatewayTestCase):
    async def test_an_override_changes_the_request_that_the_engine_receives(self):
        engine = self.start_fake_llama()
        anvil = self.start_gateway(
            build_single_tier_config(engine, "capabilities.reads_thinking_option = true")
        )
        assert (await anvil.send_chat(enable_thinking=False)).status == 200
        expected = {"thinking": False, "enable_thinking": False}
        assert engine.requests[-1].json["chat_template_kwargs"] == expected

    async def test_an_override_changes_how_the_reply_is_checked(self):
        engine = self.start_fake_llama()
        anvil = self.start_gateway(
            build_single_tier_config(engine, "capabilities.truncates_prompt = true")
        )
        engine.script(Reply("truncated", prompt_tokens=5))
        assert (await anvil.send_chat("word " * 300)).error_code == "context_length_exceeded"
