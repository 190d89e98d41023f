"""Model slots and `/v1/models`, as the real clients use them."""

import json

from anvil.testing.gateway import build_single_tier_config
from tests.real_harnesses.user_environment import TASK_ARGS, UserEnvironmentTestCase

QUALITY = """
[quality]
ladder = ["llm.primary"]
verdicts."llm.primary".planning = "allow"
"""


class TestListings(UserEnvironmentTestCase):
    async def test_claude_code_uses_auto_by_default_and_planning_in_plan_mode(self):
        llama = self.start_scripted_engine()
        await self.start_gateway_with_key(build_single_tier_config(llama) + QUALITY)
        self.assert_task_completed(
            await self.run_cli("launch", "claude", "--presets", "--", *TASK_ARGS["claude"])
        )
        assert set(self.get_route_statuses()) == {("anvil/auto", 200)}

        self.running_gateway.records.clear()
        llama.default = "First this, then that."
        planning = ["-p", "Hello", "--permission-mode", "plan", "--output-format", "json"]
        output = await self.run_cli("launch", "claude", "--presets", "--", *planning)
        assert json.loads(output)["modelUsage"]["anvil/planning"]["contextWindow"] == llama.context
        assert set(self.get_route_statuses()) == {("anvil/planning", 200)}

    async def test_claude_code_uses_the_engine_context_limit(self):
        llama = self.start_fake_llama(context=100_000)
        await self.start_gateway_with_key(build_single_tier_config(llama))
        output = await self.run_cli("launch", "claude", "--", "-p", "Hi", "--output-format", "json")
        assert json.loads(output)["modelUsage"]["llm.primary"]["contextWindow"] == 100_000

    async def test_codex_reads_the_catalog(self):
        llama = self.start_scripted_engine()
        await self.start_gateway_with_key(build_single_tier_config(llama))
        catalog = f'model_providers.anvil.model_catalog_url="{self.running_gateway.url}/v1/models"'
        self.assert_task_completed(
            await self.run_cli("launch", "codex", "--", *TASK_ARGS["codex"], "-c", catalog)
        )
        assert b"You are a coding agent in the user's terminal" in llama.requests[0].body
