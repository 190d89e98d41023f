"""Evaluation on the built-in tasks: verdicts, resumption, cost approval and the report."""

from html.parser import HTMLParser

import pytest
from twisted.internet.defer import CancelledError, Deferred

from anvil.config.sections.quality import WORK_CLASSES
from anvil.evidence.client import EvidenceClient, ProgressCallbacks
from anvil.evidence.evaluation import report
from anvil.evidence.evaluation.evaluator import EvaluationSettings, run_builtin_evaluation
from anvil.evidence.serving_state import EvidenceError
from anvil.service_client.client import ServiceClient
from anvil.testing.llamacpp import Hold, Reply, error
from tests.evidence.base import (
    LONG_TOKENS,
    NO_APPROVAL,
    EvidenceTestCase,
    make_cloud_tier_toml,
    make_ladder_toml,
    make_routes_toml,
    make_task_solver,
    make_tier_toml,
)


def make_settings(*classes, samples=16, **overrides):
    return EvaluationSettings(
        classes=classes or WORK_CLASSES, samples=samples, long_tokens=LONG_TOKENS, **overrides
    )


class EvaluationTests(EvidenceTestCase):
    def start_single_model(self, default, name="m"):
        llama = self.start_model(name, default)
        self.start_gateway_and_client(
            make_tier_toml("t", llama) + make_routes_toml(fast="t") + make_ladder_toml("fast")
        )
        return llama

    async def evaluate_class(self, work_class, callbacks=NO_APPROVAL, **settings):
        return await run_builtin_evaluation(
            self.client, make_settings(work_class, **settings), callbacks
        )

    async def test_every_class_allows_a_correct_model_and_denies_an_incorrect_one(self):
        correct_model = self.start_model("a", make_task_solver())
        incorrect_model = self.start_model("b", make_task_solver(lambda *_: False))
        tiers = make_tier_toml("a", correct_model) + make_tier_toml("b", incorrect_model)
        self.start_gateway_and_client(
            tiers + make_routes_toml(fast="a", heavy="b") + make_ladder_toml("fast", "heavy")
        )
        result = await run_builtin_evaluation(self.client, make_settings(), NO_APPROVAL)
        verdicts = {(row.alias, row.work_class): row.verdict for row in result.to_measurements()}
        assert verdicts == {
            (alias, work_class): verdict
            for alias, verdict in [("llm.fast", "allow"), ("llm.heavy", "deny")]
            for work_class in WORK_CLASSES
        }
        assert {row.validity for row in result.rows} == {1}
        assert {policy.name: round(policy.quality, 2) for policy in result.policies} == {
            "always local: llm.fast": 1,
            "always local: llm.heavy": 0,
            "routed today": 0.5,
            "routed as measured": 1,
        }

    async def test_too_few_samples_keep_the_seeded_verdict(self):
        self.start_single_model(make_task_solver())
        result = await self.evaluate_class("planning", samples=9)
        assert (result.to_measurements(), result.rows[0].current.source) == ([], "seeded")
        assert "too little evidence" in report.render_report(result)

    async def test_a_reply_exhausted_by_reasoning_is_not_graded_wrong(self):
        llama = self.start_single_model(Reply("<think>Let me see, first", finish="length"))
        llama.script(*[Reply("-", reasoning="Let me see.", finish="length")] * 8)
        [row] = (await self.evaluate_class("chat")).rows
        assert (row.counts, row.verdict) == ({"starved": 16}, None)

    async def test_an_alias_is_measured_with_its_production_settings(self):
        llama = self.start_model("m", make_task_solver())
        options = '[router.alias_options."llm.fast"]\nthinking = false\n'
        self.start_gateway_and_client(
            make_tier_toml("t", llama, "extra_body = {top_k = 7}")
            + make_routes_toml(fast="t")
            + options
        )
        await self.evaluate_class("chat", samples=1)
        sent_body = llama.requests[0].json
        assert (sent_body["top_k"], sent_body["chat_template_kwargs"]) == (
            7,
            {"enable_thinking": False},
        )
        assert "temperature" not in sent_body

    async def interrupt_after_five_replies(self, llama):
        llama.script(*[llama.default] * 5, Hold())
        evaluation_run = Deferred.fromCoroutine(self.evaluate_class("review"))
        await self.wait_until(lambda: len(llama.requests) == 6)
        evaluation_run.cancel()
        with self.assertRaises(CancelledError):
            await evaluation_run
        llama.requests.clear()

    async def test_a_run_resumes_even_after_the_gateway_restarts(self):
        llama = self.start_single_model(make_task_solver())
        await self.interrupt_after_five_replies(llama)
        await self.running_gateway.stop_gateway()
        self.start_gateway_and_client(
            self.running_gateway.config_path.read_text(),
            directory=self.running_gateway.config_path.parent,
        )
        [row] = (await self.evaluate_class("review")).rows
        assert (len(llama.requests), row.counts) == (11, {"correct": 16})
        await self.evaluate_class("review")
        assert len(llama.requests) == 11 + 16

    async def test_cached_replies_are_not_reused_for_another_model(self):
        llama = self.start_single_model(make_task_solver())
        await self.interrupt_after_five_replies(llama)
        llama.size += 1
        await self.evaluate_class("review")
        assert len(llama.requests) == 16

    async def test_an_outage_does_not_lower_a_verdict(self):
        llama = self.start_single_model(error(500, "boom"))
        llama.script(*[make_task_solver()] * 3)
        result = await self.evaluate_class("chat")
        assert (result.error_count, result.to_measurements(), len(llama.requests)) == (
            13,
            [],
            3 + 5,
        )
        llama.default = make_task_solver()
        assert (await self.evaluate_class("chat")).rows[0].verdict == "allow"
        assert len(llama.requests) == 8 + 13

    async def test_cloud_is_measured_only_once_its_cost_is_accepted(self):
        local = self.start_model("small", make_task_solver(lambda _, task_index: task_index % 2))
        cloud = self.start_model("frontier", make_task_solver())
        quality = make_ladder_toml("fast", "cloud", settings='metered = ["chat"]')
        self.start_gateway_and_client(
            make_tier_toml("t", local)
            + make_cloud_tier_toml("c", cloud)
            + make_routes_toml(fast="t", cloud="c")
            + quality
        )
        assert list((await self.evaluate_class("chat")).aliases) == ["llm.fast"]
        with self.assertRaisesRegex(EvidenceError, "--yes"):
            await self.evaluate_class("chat", aliases=["LLM.Cloud"])
        cost_estimates = []
        callbacks = ProgressCallbacks(
            approve_cost=lambda _, usd: not cost_estimates.append((usd, len(cloud.requests)))
        )
        result = await self.evaluate_class("chat", callbacks, samples=20)
        spent_usd = sum(attempt.cost_usd for attempt in self.list_attempts())
        [(max_cost_usd, requests_before_approval)] = cost_estimates
        assert requests_before_approval == 0 < spent_usd <= max_cost_usd
        policies = {policy.name: policy for policy in result.policies}
        assert policies["always cloud: llm.cloud"].usd_per_1000 == pytest.approx(
            spent_usd * 1000 / 20
        )
        assert (policies["routed today"].quality, policies["routed today"].usd_per_1000) == (0.5, 0)
        assert policies["routed as measured"].quality == 1

    async def test_the_report_needs_no_network_and_keeps_names_as_text(self):
        name = '<img src="x"><script>1</script>'
        self.start_single_model(make_task_solver(), name)
        tags, texts, parser = [], [], HTMLParser()
        parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
        parser.handle_data = texts.append
        parser.feed(report.render_report(await self.evaluate_class("chat", samples=1)))
        assert "svg" in tags
        assert not {"script", "img", "link", "src", "href"} & set(tags)
        assert any(name in text for text in texts)

    async def test_an_evaluation_is_dated_by_the_wall_clock(self):
        self.start_single_model(make_task_solver())
        service_client = ServiceClient(
            self.reactor, self.running_gateway.url, self.running_gateway.operator_token
        )
        client = EvidenceClient(service_client, wall_clock=lambda: 1_800_000_000)
        evaluation = await run_builtin_evaluation(
            client, make_settings("chat", samples=1), NO_APPROVAL
        )
        assert evaluation.measured_at == "2027-01-15T08:00:00+00:00"
