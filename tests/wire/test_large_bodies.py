"""Request bodies that the relay's client sends as a separate buffer, over real sockets."""

from anvil.testing.gateway import GatewayTestCase, build_single_tier_config
from anvil.wire.client import MAX_COPIED_BODY_BYTES


class LargeBodyTests(GatewayTestCase):
    async def assert_prompt_arrives_intact(self, prompt_bytes):
        llama = self.start_fake_llama(context=2**23)
        gateway = self.start_gateway(build_single_tier_config(llama))
        prompt = " ".join(f"{index:a>100}" for index in range(prompt_bytes // 100))
        assert (await gateway.send_chat(prompt)).status == 200
        assert llama.requests[-1].json["messages"][0]["content"] == prompt

    async def test_a_body_that_fits_the_socket_buffer_arrives_intact(self):
        await self.assert_prompt_arrives_intact(MAX_COPIED_BODY_BYTES)

    async def test_a_body_that_exceeds_the_socket_buffer_arrives_intact(self):
        await self.assert_prompt_arrives_intact(8 * 2**20)
