"""The eval's routed figures agree with what the router does under each preset setting."""

from anvil.evidence.evaluation.evaluator import EvaluationSettings, run_builtin_evaluation
from anvil.testing.llamacpp import Reply
from tests.evidence.base import (
    AUTO_APPROVE,
    EvidenceTestCase,
    make_cloud_tier_toml,
    make_ladder_toml,
    make_routes_toml,
    make_task_solver,
    make_tier_toml,
)

CHAT_PRESET = "[quality.presets.chat]\n"


def make_half_correct_model():
    return make_task_solver(lambda _, task_index: task_index % 2)


class RoutingReplayTests(EvidenceTestCase):
    def start_local_ladder(self, first_engine, settings):
        """Put `first_engine` below a rung that answers every task correctly."""
        tiers = make_tier_toml("a", first_engine) + make_tier_toml(
            "b", self.start_model("b", make_task_solver())
        )
        quality = make_ladder_toml("fast", "heavy", settings=settings)
        self.start_gateway_and_client(tiers + make_routes_toml(fast="a", heavy="b") + quality)

    async def evaluate_routing(self, sample_count=2):
        """Return the results for today's routing and for the measured routing."""
        settings = EvaluationSettings(classes=["chat"], samples=sample_count)
        evaluation = await run_builtin_evaluation(self.client, settings, AUTO_APPROVE)
        return evaluation.policies[-2:]

    async def test_rung_below_min_context_is_skipped(self):
        small_engine = self.start_model("a", make_half_correct_model(), context=6000)
        self.start_local_ladder(small_engine, CHAT_PRESET + "min_context = 8000")
        current, candidate = await self.evaluate_routing()
        assert (current.quality, candidate.quality) == (1, 1)

    async def test_rung_above_price_cap_is_skipped(self):
        settings = f'metered = ["chat"]\n{CHAT_PRESET}max_usd_per_mtok = 10'
        tiers = make_cloud_tier_toml("c", self.start_model("frontier", make_task_solver()))
        self.start_gateway_and_client(
            tiers + make_routes_toml(cloud="c") + make_ladder_toml("cloud", settings=settings)
        )
        current, candidate = await self.evaluate_routing()
        assert (current.unanswered_rate, current.usd_per_1000) == (1, 0)
        assert (candidate.unanswered_rate, candidate.usd_per_1000) == (1, 0)

    async def test_rank_best_tries_the_highest_measured_score_first(self):
        # 39 correct replies of 40 measure as `allow`, so only the ranking skips this rung.
        engine = self.start_model("a", make_task_solver(lambda _, task_index: task_index > 0))
        self.start_local_ladder(engine, CHAT_PRESET + 'rank = "best"')
        current, candidate = await self.evaluate_routing(sample_count=40)
        assert (current.quality, candidate.quality) == (39 / 40, 1)

    async def test_commit_first_output_delivers_a_reply_that_fails_verification(self):
        engine = self.start_model("a", Reply("I'm sorry, but I can't help with that."))
        settings = '[quality.verdicts."llm.fast"]\nchat = "allow-with-verify"\n'
        self.start_local_ladder(engine, f'{settings}{CHAT_PRESET}commit = "first-output"')
        current, _ = await self.evaluate_routing()
        assert (current.quality, current.unanswered_rate) == (0, 0)

    async def test_allowed_rung_escalates_when_a_reply_is_only_repetitive_reasoning(self):
        engine = self.start_model("a", Reply("", reasoning="again " * 2000))
        self.start_local_ladder(engine, "")
        current, _ = await self.evaluate_routing()
        assert current.quality == 1
