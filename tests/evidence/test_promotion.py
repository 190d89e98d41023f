"""Promotions and rollbacks of aliases and profiles, through the API and the commands."""

import json
import os
import subprocess
import sys

from twisted.internet.defer import Deferred
from twisted.internet.threads import deferToThread

from anvil.auth.client_keys import KeyPermissions
from anvil.config.loader import load_config
from anvil.evidence.evaluation.evaluator import EvaluationSettings, run_builtin_evaluation
from anvil.evidence.promotion import proposals
from anvil.evidence.promotion.transaction import apply_proposal
from anvil.evidence.revisions import PromotionChange
from anvil.evidence.serving_state import EvidenceError
from anvil.testing.llamacpp import Hold, Reply, error
from anvil.testing.processes import find_free_port
from tests.evidence.base import (
    AUTO_APPROVE,
    NO_APPROVAL,
    EvidenceTestCase,
    answer_preflight,
    make_cloud_tier_toml,
    make_ladder_toml,
    make_task_solver,
    make_tier_toml,
)

ROUTES = """
[router.model_routes]
# The one that the editors use.
llm.primary = "old"  # since spring
"llm.quick" = "old"
"""
# Runs the command, and sends itself SIGKILL when it prints the step named by argv[1].
KILL_AT_STEP_SCRIPT = """
import os, signal, sys, click
from anvil.cli.main import main
echo = click.echo
def echo_or_kill(message=None, **options):
    if message == sys.argv[1]:
        os.kill(os.getpid(), signal.SIGKILL)
    echo(message, **options)
click.echo = echo_or_kill
main(sys.argv[2:])
"""


class PromotionTestCase(EvidenceTestCase):
    def setUp(self):
        self.old_engine = self.start_model("old", context=2048)
        self.new_engine = self.start_model("new", context=4096)
        listen = f'[server]\nlisten = "127.0.0.1:{find_free_port()}"\n'
        self.toml = (
            listen
            + make_tier_toml("old", self.old_engine)
            + make_tier_toml("new", self.new_engine)
            + ROUTES
        )
        self.start_gateway_and_client(self.toml + make_ladder_toml("primary"))
        self.original_config = self.running_gateway.config_path.read_text()

    async def run_promotion(self, pending_proposal, callbacks=NO_APPROVAL, **options):
        proposal, path = await pending_proposal, self.running_gateway.config_path
        return await apply_proposal(
            self.client, path, proposal, operator="me", callbacks=callbacks, **options
        )

    def propose_move(self, target_id="new", **options):
        return proposals.propose_alias_change(
            self.client, NO_APPROVAL, target_id, **options or {"alias": "LLM.Primary"}
        )

    async def fetch_serving_tier(self):
        """Return the tier that serves llm.primary, asserting that the config file agrees."""
        tier_id = (await self.running_gateway.send_chat()).headers["x-anvil-tier"]
        routes = load_config(self.running_gateway.config_path).router.model_routes
        assert tier_id == routes["llm.primary"]
        return tier_id

    def read_config_text(self):
        return self.running_gateway.config_path.read_text()

    async def fetch_revision_states(self):
        return [revision.state for revision in await proposals.fetch_history(self.client)]

    async def run_python(self, *arguments):
        directory = str(self.running_gateway.config_path.parent)
        command = [sys.executable, *arguments, "-c", self.running_gateway.config_path]
        env = {"HOME": directory} | {
            name: value for name, value in os.environ.items() if name.startswith("COVERAGE")
        }
        process = await deferToThread(
            subprocess.run,
            command,
            env=env,
            cwd=directory,
            capture_output=True,
            text=True,
            input="",
        )
        return process.returncode, process.stdout + process.stderr


class AliasPromotionTests(PromotionTestCase):
    async def test_a_proposal_shows_the_difference_and_changes_nothing(self):
        proposal = await self.propose_move()
        assert proposal.differences == [
            "llm.primary: old -> new",
            "  model: old -> new",
            "  context: 2048 -> 4096",
        ]
        assert proposal.evidence[0].startswith("preflight of new")
        request_count = len(self.new_engine.requests)
        await self.propose_move()
        assert (len(self.new_engine.requests), await self.fetch_serving_tier()) == (
            request_count,
            "old",
        )

    async def test_only_the_alias_changes_in_the_file(self):
        await self.run_promotion(self.propose_move())
        assert self.read_config_text() == self.original_config.replace('"old"  #', '"new"  #')
        assert await self.fetch_serving_tier() == "new"

    async def test_all_of_a_tiers_aliases_move_together(self):
        await self.run_promotion(self.propose_move(source="old"))
        assert set(self.running_gateway.program.config.router.model_routes.values()) == {"new"}

    async def test_a_failed_preflight_blocks_a_promotion_unless_forced_with_a_reason(self):
        self.new_engine.default = "Hmm."
        with self.assertRaisesRegex(EvidenceError, "failed its preflight"):
            await self.run_promotion(self.propose_move(), reason="a reason alone is not force")
        assert (await self.fetch_serving_tier(), len(self.new_engine.requests)) == ("old", 1)
        await self.run_promotion(
            self.propose_move(), is_forced=True, reason="the old one is on fire"
        )
        [revision] = await proposals.fetch_history(self.client)
        assert (revision.reason, revision.user) == ("the old one is on fire", "me")
        assert "failed its preflight" in revision.overridden_objections[0]

    async def assert_probe_response_undoes_the_promotion(self, response):
        await self.propose_move()
        self.new_engine.script(response)
        with self.assertRaisesRegex(EvidenceError, "The change was undone"):
            await self.run_promotion(self.propose_move())
        assert self.read_config_text() == self.original_config
        assert await self.fetch_serving_tier() == "old"
        assert await self.fetch_revision_states() == ["undone"]
        await self.run_promotion(self.propose_move())
        assert await self.fetch_revision_states() == ["undone", "applied"]

    async def test_a_failed_probe_undoes_the_promotion(self):
        await self.assert_probe_response_undoes_the_promotion(error(500, "out of memory"))

    async def test_an_empty_probe_reply_undoes_the_promotion(self):
        await self.assert_probe_response_undoes_the_promotion(Reply(""))

    async def test_a_model_swap_after_the_preflight_undoes_the_promotion(self):
        pending_proposal = Deferred.fromCoroutine(self.propose_move())
        await self.wait_until(lambda: pending_proposal.called)
        self.new_engine.size += 1
        with self.assertRaisesRegex(EvidenceError, "no longer serves"):
            await self.run_promotion(pending_proposal)
        assert await self.fetch_serving_tier() == "old"

    async def start_promotion_blocked_at_check(self):
        await self.propose_move()
        self.new_engine.script(Hold())
        promotion_run = Deferred.fromCoroutine(self.run_promotion(self.propose_move()))
        await self.wait_until(
            lambda: self.running_gateway.program.config.router.model_routes["llm.primary"] == "new"
        )
        await self.new_engine.wait_until_in_flight(1)
        return promotion_run

    async def test_promotions_do_not_overlap(self):
        promotion_run = await self.start_promotion_blocked_at_check()
        with self.assertRaisesRegex(EvidenceError, "Another promotion"):
            await self.run_promotion(self.propose_move(alias="llm.quick"))
        self.new_engine.release()
        assert await promotion_run == 1

    async def test_cancellation_undoes_the_promotion(self):
        promotion_run = await self.start_promotion_blocked_at_check()
        promotion_run.cancel()
        with self.assertRaisesRegex(EvidenceError, "Interrupted. The change was undone"):
            await promotion_run
        assert await self.fetch_serving_tier() == "old"

    async def test_unapplied_config_edits_block_a_promotion(self):
        self.running_gateway.config_path.write_text(
            self.original_config.replace('id = "new"', 'id = "new"\nmax_queue = 1')
        )
        with self.assertRaisesRegex(EvidenceError, "anvil reload"):
            await self.run_promotion(self.propose_move())

    async def test_an_alias_is_not_moved_to_a_cloud_tier_without_direct(self):
        self.running_gateway.reload_config(
            self.toml + make_cloud_tier_toml("cloud", self.start_model("frontier"))
        )
        with self.assertRaisesRegex(EvidenceError, "direct"):
            await self.run_promotion(
                proposals.propose_alias_change(
                    self.client, AUTO_APPROVE, "cloud", alias="llm.quick"
                )
            )

    async def test_a_move_between_cloud_tiers_requires_cost_approval(self):
        second = self.start_model("second")
        clouds = make_cloud_tier_toml("a", self.start_model("first")) + make_cloud_tier_toml(
            "b", second
        )
        self.running_gateway.reload_config(self.toml + 'llm.cloud = "a"\n' + clouds)
        await proposals.propose_alias_change(self.client, AUTO_APPROVE, "b", alias="llm.cloud")
        second.requests.clear()
        with self.assertRaisesRegex(EvidenceError, "may cost"):
            await self.run_promotion(self.propose_move("b", alias="llm.cloud"))
        assert (second.requests, await self.fetch_revision_states()) == ([], [])
        await self.run_promotion(self.propose_move("b", alias="llm.cloud"), AUTO_APPROVE)
        with self.assertRaisesRegex(EvidenceError, "may cost"):
            await self.run_promotion(proposals.propose_rollback(self.client))

    async def test_callers_are_never_sent_to_a_tier_that_went_down_after_its_preflight(self):
        await self.propose_move()
        await self.new_engine.stop()
        with self.assertRaisesRegex(EvidenceError, "unavailable"):
            await self.run_promotion(self.propose_move())
        assert (await self.fetch_revision_states(), await self.fetch_serving_tier()) == ([], "old")

    async def test_successive_rollbacks_undo_earlier_promotions_and_keep_the_history(self):
        await self.run_promotion(self.propose_move())
        await self.run_promotion(self.propose_move(alias="llm.extra"))
        await self.run_promotion(proposals.propose_rollback(self.client))
        assert (await self.running_gateway.send_chat(model="llm.extra")).status == 404
        await self.run_promotion(proposals.propose_rollback(self.client))
        assert self.read_config_text() == self.original_config
        assert await self.fetch_serving_tier() == "old"
        assert await self.fetch_revision_states() == ["applied"] * 4
        with self.assertRaisesRegex(EvidenceError, "no promotion to roll back"):
            await proposals.propose_rollback(self.client)

    async def test_under_steady_load_no_request_is_dropped(self):
        slow_reply = Reply("one two three four", delay=0.003)
        self.old_engine.default = self.new_engine.default = lambda request: (
            slow_reply if b"steady" in request.body else answer_preflight(request)
        )
        responses, keep_running = [], [True]

        async def send_requests(stream):
            while keep_running:
                responses.append(await self.running_gateway.send_chat("steady", stream=stream))

        async def wait_for_more_responses():
            initial_count = len(responses)
            await self.wait_until(lambda: len(responses) > initial_count + 16)

        callers = [Deferred.fromCoroutine(send_requests(number % 2 == 0)) for number in range(8)]
        for _ in range(3):
            await self.run_promotion(self.propose_move())
            await wait_for_more_responses()
            await self.run_promotion(proposals.propose_rollback(self.client))
            await wait_for_more_responses()
        keep_running.clear()
        for caller_run in callers:
            await caller_run
        assert {
            (response.status, response.is_complete, response.text) for response in responses
        } == {(200, True, "one two three four")}
        assert {response.headers["x-anvil-tier"] for response in responses} == {"old", "new"}

    async def test_history_cannot_be_deleted_nor_the_profile_changed_outside_a_promotion(self):
        with self.assertRaisesRegex(EvidenceError, "kinds of evidence"):
            await self.client.delete_documents("revision", "")
        with self.assertRaisesRegex(EvidenceError, "within a promotion"):
            await self.client.send_admin_request("PATCH", "/v1/admin/profile", PromotionChange())


class EvidenceAuthorizationTests(PromotionTestCase):
    async def fetch_caller_status(self, method, path):
        request = self.running_gateway.open_request(method, f"/v1/admin/{path}")
        return (await request.wait_until_closed()).status

    async def test_reading_the_serving_state_requires_the_operator(self):
        assert await self.fetch_caller_status("GET", "survey") == 403

    async def test_reading_the_capture_requires_the_operator(self):
        assert await self.fetch_caller_status("GET", "capture") == 403

    async def test_reading_evidence_requires_the_operator(self):
        assert await self.fetch_caller_status("GET", "evidence/eval") == 403

    async def test_storing_evidence_requires_the_operator(self):
        assert await self.fetch_caller_status("POST", "evidence/preflight") == 403

    async def test_deleting_evidence_requires_the_operator(self):
        assert await self.fetch_caller_status("DELETE", "evidence/answer") == 403

    async def test_opening_a_revision_requires_the_operator(self):
        assert await self.fetch_caller_status("POST", "revisions") == 403

    async def test_closing_a_revision_requires_the_operator(self):
        assert await self.fetch_caller_status("PATCH", "revisions/1") == 403

    async def test_changing_the_profile_requires_the_operator(self):
        assert await self.fetch_caller_status("PATCH", "profile") == 403


class ProfilePromotionTests(PromotionTestCase):
    async def run_evaluation(self, work_class, is_correct):
        self.old_engine.default = make_task_solver(lambda *_: is_correct, sample_count=16)
        await run_builtin_evaluation(
            self.client, EvaluationSettings(classes=[work_class], samples=16), NO_APPROVAL
        )
        self.old_engine.requests.clear()

    def promote_profile(self):
        return self.run_promotion(proposals.propose_verdict_change(self.client, NO_APPROVAL, None))

    async def fetch_route_verdict(self, work_class):
        body = {"model": work_class, "messages": [{"role": "user", "content": "Hi"}]}
        [candidate] = (await self.running_gateway.post("/v1/route", body)).json["candidates"]
        return candidate["verdict"], candidate["source"]

    async def test_raising_needs_a_preflight_and_lowering_does_not(self):
        await self.run_evaluation("chat", is_correct=False)
        await self.promote_profile()
        assert self.old_engine.requests == []
        await self.run_evaluation("planning", is_correct=True)
        self.old_engine.script("Lyon")
        with self.assertRaisesRegex(EvidenceError, "failed its preflight"):
            await self.promote_profile()
        assert await self.fetch_route_verdict("planning") == ("deny", "seeded")

    async def test_a_profile_is_merged_over_the_old_and_rolled_back(self):
        await self.run_evaluation("chat", is_correct=False)
        await self.promote_profile()
        await self.run_evaluation("planning", is_correct=True)
        assert await self.fetch_route_verdict("planning") == ("deny", "seeded")
        await self.promote_profile()
        assert await self.fetch_route_verdict("chat") == ("deny", "measured")
        assert await self.fetch_route_verdict("planning") == ("allow", "measured")
        assert await self.fetch_route_verdict("review") == ("allow", "seeded")
        await self.run_promotion(proposals.propose_rollback(self.client))
        assert await self.fetch_route_verdict("planning") == ("deny", "seeded")
        assert await self.fetch_route_verdict("chat") == ("deny", "measured")

    async def test_evidence_that_lowered_one_verdict_does_not_raise_another(self):
        self.old_engine.default = make_task_solver(lambda _, index: index < 10, sample_count=16)
        weak_evaluation = await run_builtin_evaluation(
            self.client, EvaluationSettings(classes=["chat"], samples=16), NO_APPROVAL
        )
        assert weak_evaluation.rows[0].verdict == "allow-with-verify"
        await self.run_evaluation("chat", is_correct=False)
        await self.promote_profile()
        proposal = await proposals.propose_verdict_change(
            self.client, NO_APPROVAL, weak_evaluation.id
        )
        assert proposal.differences == []

    async def test_an_eval_of_another_model_is_not_applied(self):
        await self.run_evaluation("planning", is_correct=True)
        self.old_engine.size += 1
        with self.assertRaisesRegex(EvidenceError, "no longer serves"):
            await self.promote_profile()


class PromotionKilledTests(PromotionTestCase):
    async def kill_command_at_step(self, step, *arguments):
        initial_count = len(await self.fetch_revision_states())
        status, output = await self.run_python(
            "-c", KILL_AT_STEP_SCRIPT, step, "promote", *arguments, "--confirm"
        )
        assert status == -9, output
        while (states := await self.fetch_revision_states())[initial_count:] in ([], ["pending"]):
            pass
        return states[-1]

    async def assert_state_after_kill(self, step, expected, *, should_fail_check=False):
        """Kill an alias change at `step`. `expected` is the revision's state and the tier id."""
        await self.propose_move()
        if should_fail_check:
            self.new_engine.script(error(500, "boom"))
        state = await self.kill_command_at_step(step, "--from", "old", "--to", "new")
        tier_id = await self.fetch_serving_tier()
        assert (state, tier_id) == expected
        assert set(self.running_gateway.program.config.router.model_routes.values()) == {tier_id}
        if state == "unchecked":
            await self.run_promotion(proposals.propose_rollback(self.client))
        assert self.read_config_text() == self.original_config

    async def test_an_alias_change_is_abandoned_if_killed_while_writing(self):
        await self.assert_state_after_kill("writing", ("abandoned", "old"))

    async def test_an_alias_change_is_in_effect_if_killed_while_reloading(self):
        await self.assert_state_after_kill("reloading", ("unchecked", "new"))

    async def test_an_alias_change_is_in_effect_if_killed_while_checking(self):
        await self.assert_state_after_kill("checking", ("unchecked", "new"))

    async def test_an_alias_change_is_in_effect_if_killed_while_recording(self):
        await self.assert_state_after_kill("recording", ("unchecked", "new"))

    async def test_an_alias_change_is_in_effect_if_killed_while_writing_back(self):
        expected = ("unchecked", "new")
        await self.assert_state_after_kill("writing back", expected, should_fail_check=True)

    async def test_an_alias_change_is_abandoned_if_killed_while_reloading_again(self):
        expected = ("abandoned", "old")
        await self.assert_state_after_kill("reloading again", expected, should_fail_check=True)

    async def test_a_verdict_change_is_in_effect_if_killed_while_reloading(self):
        await run_builtin_evaluation(
            self.client, EvaluationSettings(classes=["chat"], samples=10), NO_APPROVAL
        )
        assert await self.kill_command_at_step("reloading", "--profile") == "unchecked"
        alias = (await self.client.fetch_serving_state()).get_alias("llm.primary")
        assert alias.verdicts["chat"].source == "measured"


class PromotionCommandTests(PromotionTestCase):
    def run_anvil(self, *arguments):
        return self.run_python("-m", "anvil", *arguments)

    async def test_benchmark_promote_eval_and_rollback_commands(self):
        status, output = await self.run_anvil("benchmark", "new", "--up-to", "2", "--turns", "1")
        assert (status, "max_concurrency = " in output) == (0, True)
        status, output = await self.run_anvil("promote", "llm.primary", "--to", "new")
        assert (status, "Add --confirm" in output, "benchmark of new" in output) == (0, True, True)
        assert await self.fetch_serving_tier() == "old"
        await self.run_anvil("promote", "llm.primary", "--to", "new", "--confirm")
        assert await self.fetch_serving_tier() == "new"
        status, output = await self.run_anvil("eval", "--class", "chat", "--samples", "10")
        assert (status, "deny" in output) == (0, True)
        assert len(list(self.running_gateway.config_path.parent.glob("anvil-eval-*.html"))) == 1
        await self.run_anvil("rollback", "--confirm")
        assert await self.fetch_serving_tier() == "old"
        assert "undoes 1" in (await self.run_anvil("rollback", "--history"))[1]

    async def test_the_error_for_a_rejected_token_names_its_source(self):
        self.running_gateway.program.authenticator.key_store.add_key(KeyPermissions("colleague"))
        state_dir = self.running_gateway.program.config.server.state_dir
        (state_dir / "operator.token").write_text("another")
        status, output = await self.run_anvil("rollback")
        assert (status, f"refused the operator's token in {state_dir}" in output) == (1, True)

    async def test_failures_exit_1_with_one_message(self):
        self.new_engine.default = "Hmm."
        status, output = await self.run_anvil("preflight", "new", "--json")
        assert (status, json.JSONDecoder().raw_decode(output)[0]["passed"]) == (1, False)
        assert await self.run_anvil("preflight", "nwe") == (
            1,
            "Error: There is no tier nwe; did you mean new?\n",
        )
