"""Promotions during which the gateway's process is killed, at each step of the transaction."""

import signal

from twisted.internet.threads import deferToThread

from anvil.cli.clients import create_operator_client
from anvil.config.loader import load_config
from anvil.evidence.client import EvidenceClient, ProgressCallbacks
from anvil.evidence.evaluation.evaluator import EvaluationSettings, run_builtin_evaluation
from anvil.evidence.promotion import proposals
from anvil.evidence.promotion.transaction import apply_proposal
from anvil.evidence.serving_state import EvidenceError
from anvil.testing.llamacpp import error
from anvil.testing.processes import ServerProcess, start_anvil
from tests.evidence.base import (
    NO_APPROVAL,
    EvidenceTestCase,
    make_ladder_toml,
    make_routes_toml,
    make_tier_toml,
)


class GatewayKilledTests(EvidenceTestCase):
    async def start_gateway_process(self):
        self.new_engine = self.start_model("new", context=2048)
        self.config_path = self.make_directory() / "anvil.toml"
        tiers = make_tier_toml("old", self.start_model("old")) + make_tier_toml(
            "new", self.new_engine
        )
        toml = tiers + make_routes_toml(primary="old") + make_ladder_toml("primary")
        self.process = await deferToThread(start_anvil, self.config_path.parent, toml)
        self.addCleanup(lambda: self.process.stop_process(signal.SIGKILL))
        self.client = EvidenceClient(
            create_operator_client(self.reactor, load_config(self.config_path))
        )

    def run_promotion(self, proposal, callbacks=NO_APPROVAL):
        return apply_proposal(
            self.client, self.config_path, proposal, operator="me", callbacks=callbacks
        )

    async def kill_gateway_at_step(self, step, proposal):
        """Return the promotion's error message, and the revision's state after a restart."""
        killing_callbacks = ProgressCallbacks(
            lambda label, *_: label == step and self.process.stop_process(signal.SIGKILL)
        )
        with self.assertRaises(EvidenceError) as raised:
            await self.run_promotion(proposal, killing_callbacks)
        self.process = ServerProcess(
            self.process.process.args, self.process.port, self.config_path.parent
        )
        await deferToThread(self.process.wait_until_ready, "/healthz")
        return str(raised.exception), (await proposals.fetch_history(self.client))[-1].state

    async def fetch_primary_alias(self):
        alias = (await self.client.fetch_serving_state()).get_alias("llm.primary")
        assert alias.tier.id == load_config(self.config_path).router.model_routes["llm.primary"]
        return alias

    async def kill_during_alias_change(self, step, *, should_fail_check=False):
        """Return the error message, the revision's state and the alias's tier id."""
        await self.start_gateway_process()
        proposal = await proposals.propose_alias_change(
            self.client, NO_APPROVAL, "new", alias="llm.primary"
        )
        if should_fail_check:
            self.new_engine.script(error(500, "boom"))
        message, state = await self.kill_gateway_at_step(step, proposal)
        return message, state, (await self.fetch_primary_alias()).tier.id

    async def assert_alias_change_is_abandoned(self, step, *, should_fail_check=False):
        message, state, tier_id = await self.kill_during_alias_change(
            step, should_fail_check=should_fail_check
        )
        assert "The file was restored" in message
        assert (state, tier_id) == ("abandoned", "old")

    async def test_alias_change_is_abandoned_if_killed_while_writing(self):
        await self.assert_alias_change_is_abandoned("writing")
        proposal = await proposals.propose_alias_change(
            self.client, NO_APPROVAL, "new", alias="llm.primary"
        )
        assert await self.run_promotion(proposal) == 2

    async def test_alias_change_is_abandoned_if_killed_while_reloading(self):
        await self.assert_alias_change_is_abandoned("reloading")

    async def test_alias_change_is_abandoned_if_killed_while_checking(self):
        await self.assert_alias_change_is_abandoned("checking")

    async def test_alias_change_is_abandoned_if_killed_while_writing_back(self):
        await self.assert_alias_change_is_abandoned("writing back", should_fail_check=True)

    async def test_alias_change_is_abandoned_if_killed_while_reloading_again(self):
        await self.assert_alias_change_is_abandoned("reloading again", should_fail_check=True)

    async def test_alias_change_is_unchecked_if_killed_while_recording(self):
        message, state, tier_id = await self.kill_during_alias_change("recording")
        assert "is in effect" in message
        assert (state, tier_id) == ("unchecked", "new")
        await self.run_promotion(await proposals.propose_rollback(self.client))
        assert (await self.fetch_primary_alias()).tier.id == "old"

    async def kill_during_verdict_change(self, step):
        """Return the error message, the revision's state and the source of the chat verdict."""
        await self.start_gateway_process()
        settings = EvaluationSettings(classes=["chat"], samples=10)
        await run_builtin_evaluation(self.client, settings, NO_APPROVAL)
        proposal = await proposals.propose_verdict_change(self.client, NO_APPROVAL, None)
        message, state = await self.kill_gateway_at_step(step, proposal)
        return message, state, (await self.fetch_primary_alias()).verdicts["chat"].source

    async def assert_verdict_change_is_unchecked(self, step):
        message, state, source = await self.kill_during_verdict_change(step)
        assert "is in effect" in message
        assert (state, source) == ("unchecked", "measured")
        await self.run_promotion(await proposals.propose_rollback(self.client))
        assert (await self.fetch_primary_alias()).verdicts["chat"].source == "seeded"

    async def test_verdict_change_is_abandoned_if_killed_while_writing(self):
        message, state, source = await self.kill_during_verdict_change("writing")
        assert "is in effect" not in message
        assert (state, source) == ("abandoned", "seeded")

    async def test_verdict_change_is_unchecked_if_killed_while_reloading(self):
        await self.assert_verdict_change_is_unchecked("reloading")

    async def test_verdict_change_is_unchecked_if_killed_while_checking(self):
        await self.assert_verdict_change_is_unchecked("checking")

    async def test_verdict_change_is_unchecked_if_killed_while_recording(self):
        await self.assert_verdict_change_is_unchecked("recording")
