"""Preflight checks against scripted engines, and the storage of their results."""

import json

from twisted.internet.defer import CancelledError, Deferred

from anvil.config.loader import load_config
from anvil.evidence.client import ProgressCallbacks
from anvil.evidence.preflight import runner
from anvil.evidence.preflight.qualification import find_unqualified_members
from anvil.evidence.serving_state import EvidenceError
from anvil.testing.llamacpp import Hold, Reply, ToolCall, error
from tests.evidence.base import (
    AUTO_APPROVE,
    NO_APPROVAL,
    EvidenceTestCase,
    answer_preflight,
    make_cloud_tier_toml,
    make_tier_toml,
)


def make_flawed_model(marker, reply):
    """Return a model that is correct, except that it sends `reply` to requests with `marker`."""
    return lambda request: (
        reply if marker in json.dumps(request.json) else answer_preflight(request)
    )


class PreflightTests(EvidenceTestCase):
    async def start_and_run_preflight(self, llama, settings=""):
        self.start_gateway_and_client(make_tier_toml("new", llama, settings))
        [run] = await runner.run_preflight(
            self.client, await self.fetch_tier_state("new"), NO_APPROVAL
        )
        return run

    async def test_a_correct_tier_with_no_alias_passes_every_check(self):
        llama = self.start_model("m", modalities=["vision"])
        run = await self.start_and_run_preflight(llama)
        assert [check.outcome for check in run.checks] == ["passed"] * 8
        tier_state = await self.fetch_tier_state("new")
        assert await runner.find_latest_preflights(self.client, tier_state) == {None: run}

    async def test_an_irrelevant_reply_fails_every_check(self):
        run = await self.start_and_run_preflight(
            self.start_model("m", "Sure, here you go.", modalities=["vision"])
        )
        assert [check.outcome for check in run.checks] == ["failed"] * 8

    async def test_checks_of_unsupported_features_are_skipped(self):
        run = await self.start_and_run_preflight(self.start_model("m"), "tool_support = false")
        skipped = [check.name for check in run.checks if check.outcome == "skipped"]
        assert skipped == ["tool call", "concurrent tool calls", "tool result", "image"]
        assert not run.failed_check_names

    async def find_failed_checks(self, marker, reply):
        llama = self.start_model("m", make_flawed_model(marker, reply), context=2048)
        return (await self.start_and_run_preflight(llama)).failed_check_names

    async def test_a_truncated_reply_fails_only_the_answer_check(self):
        reply = Reply("Paris", finish="length")
        assert await self.find_failed_checks("capital", reply) == ["answer"]

    async def test_a_reply_in_one_event_fails_only_the_streaming_check(self):
        reply = Reply([", ".join(map(str, range(1, 21)))])
        assert await self.find_failed_checks("Count", reply) == ["streaming"]

    async def test_an_aborted_stream_fails_only_the_streaming_check(self):
        reply = Reply("1, 2, 3", ending="cut")
        assert await self.find_failed_checks("Count", reply) == ["streaming"]

    async def test_wrong_values_fail_only_the_json_check(self):
        assert await self.find_failed_checks("We meet", '{"city": "Oslo", "room": 1}') == ["json"]

    async def test_identical_arguments_fail_only_the_concurrent_calls_check(self):
        reply = Reply(tool_calls=[ToolCall("get_weather", {"city": "Lisbon"})])
        assert await self.find_failed_checks('"system"', reply) == ["concurrent tool calls"]

    async def test_an_ignored_tool_result_fails_only_the_tool_result_check(self):
        assert await self.find_failed_checks("Station", "It is raining.") == ["tool result"]

    async def test_an_error_on_a_long_prompt_fails_only_the_recall_check(self):
        assert await self.find_failed_checks("vault", error(500, "out of memory")) == ["recall"]

    async def test_a_probe_missed_during_one_check_does_not_fail_the_next(self):
        llama = self.start_model("m")
        self.start_gateway_and_client(make_tier_toml("new", llama))

        def on_progress(label, completed, total):
            if label == "new: tool result":
                tier = self.running_gateway.program.gateway.routing.tiers["new"]
                tier.members[0].monitor.record_connection_refused("busy")

        [run] = await runner.run_preflight(
            self.client, await self.fetch_tier_state("new"), ProgressCallbacks(on_progress)
        )
        assert not run.failed_check_names

    async def test_recall_fills_the_context_that_is_claimed(self):
        run = await self.start_and_run_preflight(self.start_model("m", context=16384))
        assert max(attempt.prompt_tokens or 0 for attempt in self.list_attempts()) > 0.8 * 16384
        assert not run.failed_check_names

    async def test_reasoning_that_exhausts_the_token_limit_is_reported_as_starved(self):
        reasoning_model = make_flawed_model(
            "capital", Reply(reasoning="Let me see.", finish="length")
        )
        run = await self.start_and_run_preflight(self.start_model("m", reasoning_model))
        assert (run.checks[0].outcome, run.failed_check_names) == ("starved", ["answer"])

    async def test_a_model_change_invalidates_a_passed_preflight(self):
        llama = self.start_model("m")
        await self.start_and_run_preflight(llama)
        llama.size += 1
        tier_state = await self.fetch_tier_state("new")
        assert await runner.find_latest_preflights(self.client, tier_state) == {None: None}

    async def test_evidence_for_a_model_swapped_meanwhile_is_refused(self):
        llama = self.start_model("m")
        self.start_gateway_and_client(make_tier_toml("new", llama))
        stale_state = await self.fetch_tier_state("new")
        llama.size += 1
        await self.client.fetch_serving_state()
        with self.assertRaisesRegex(EvidenceError, "changed during"):
            await runner.run_preflight(self.client, stale_state, NO_APPROVAL)

    async def test_an_unavailable_tier_is_reported(self):
        llama = self.start_model("m")
        await llama.stop()
        with self.assertRaisesRegex(EvidenceError, "Tier new is unavailable"):
            await self.start_and_run_preflight(llama)

    async def test_a_drained_tier_can_be_checked_before_it_is_readmitted(self):
        self.start_gateway_and_client(make_tier_toml("new", self.start_model("m")))
        transition = {"action": "quiesce", "tier_id": "new", "confirm": True, "dry_run": False}
        await self.client.send_admin_request("POST", "/v1/admin/transition", transition)
        tier_state = await self.fetch_tier_state("new")
        [run] = await runner.run_preflight(self.client, tier_state, NO_APPROVAL)
        assert not run.failed_check_names
        with self.assertRaisesRegex(EvidenceError, "anvil readmit new"):
            tier_state.require_in_service()

    async def test_cancellation_takes_precedence_over_a_failed_call(self):
        def answer_request(request):
            if request.json["messages"][0]["role"] != "system":
                return answer_preflight(request)
            return Hold() if b"Tunis" in request.body else "Sunny."

        llama = self.start_model("m", answer_request)
        preflight_run = Deferred.fromCoroutine(self.start_and_run_preflight(llama))
        await self.wait_until(
            lambda: len(self.running_gateway.records) == 5 + 7 and len(llama.requests) == 5 + 8
        )
        preflight_run.cancel()
        with self.assertRaises(CancelledError):
            await preflight_run

    async def test_a_cloud_tier_receives_no_request_until_the_cost_is_accepted(self):
        cloud = self.start_model("frontier")
        self.start_gateway_and_client(make_cloud_tier_toml("cloud", cloud))
        with self.assertRaisesRegex(EvidenceError, r"may cost up to \$"):
            await runner.run_preflight(
                self.client, await self.fetch_tier_state("cloud"), NO_APPROVAL
            )
        assert cloud.requests == []
        [run] = await runner.run_preflight(
            self.client, await self.fetch_tier_state("cloud"), AUTO_APPROVE
        )
        assert not run.failed_check_names

    async def test_each_replica_is_checked_and_warned_of_until_it_passes(self):
        correct_engine, incorrect_engine = self.start_model("m"), self.start_model("m", "Hmm.")
        self.start_gateway_and_client(f"""
            [[router.tiers]]
            id = "pair"
            model = "m"
            context_limit = 2048
            health_path = "/health"
            replicas = [
                {{id = "a", base_url = "{correct_engine.base_url}"}},
                {{id = "b", base_url = "{incorrect_engine.base_url}"}},
            ]
        """)
        config = load_config(self.running_gateway.config_path)
        assert [issue.message[0] for issue in find_unqualified_members(config)] == ["a", "b"]
        runs = await runner.run_preflight(
            self.client, await self.fetch_tier_state("pair"), NO_APPROVAL
        )
        assert [(run.member, bool(run.failed_check_names)) for run in runs] == [
            ("a", False),
            ("b", True),
        ]
        assert [issue.message[0] for issue in find_unqualified_members(config)] == ["b"]
