"""Workload files, judged evaluations, and the capture and redaction of requests."""

import json
import stat
from itertools import cycle

import pytest

from anvil.auth.client_keys import KeyPermissions
from anvil.evidence.client import ProgressCallbacks
from anvil.evidence.evaluation import judge, workload
from anvil.evidence.evaluation.comparison import run_judged_evaluation
from anvil.evidence.evaluation.evaluator import EvaluationSettings
from anvil.evidence.server.redaction import redact_secrets
from anvil.evidence.serving_state import EvidenceError
from anvil.testing.llamacpp import error
from tests.evidence.base import (
    AUTO_APPROVE,
    NO_APPROVAL,
    EvidenceTestCase,
    make_cloud_tier_toml,
    make_ladder_toml,
    make_routes_toml,
    make_tier_toml,
)

REQUESTS = workload.parse_workload(
    "\n".join(
        json.dumps({"prompt": f"Plan {index}", "work_class": "planning"}) for index in range(16)
    ).encode(),
    "",
)


def test_bom_mixed_line_endings_and_logged_replies_are_accepted():
    logged_line = (
        '{"model": "x", "messages": [{"role": "user", "content": "Review this diff for bugs"}'
    )
    logged_line += ', {"role": "assistant", "content": "Done"}]}'
    text = (
        f'\ufeff{{"prompt": "Hi\u2028", "work_class": "chat"}}\r\n\r\n{logged_line}\r{logged_line}'
    )
    assert workload.parse_workload(text.encode(), "") == {
        "chat": [{"messages": [{"role": "user", "content": "Hi\u2028"}]}],
        "review": [{"messages": [{"role": "user", "content": "Review this diff for bugs"}]}],
    }


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "no requests"),
        (b'{"prompt": "a"}\n[', "line 2"),
        (b"{}", '"messages" or a "prompt"'),
        (b'{"prompt": "a", "work_class": "poetry"}', "poetry"),
        (b'{"prompt": "a", "version": 2}', "version"),
        (b'{"messages": [{"role": 5}]}', "line 1"),
        (b'{"messages": [{"role": "User", "content": "a"}]}', "role must be one of"),
        (b'{"tool_choice": ' + b"[" * 100_000, "line 1"),
        ('{"prompt": "a"}'.encode("utf-16"), "save it as UTF-8"),
    ],
    ids=range(9),
)
def test_an_invalid_file_is_rejected_with_its_cause(content, expected_message):
    with pytest.raises(EvidenceError, match=expected_message):
        workload.parse_workload(content, "w.jsonl")


def test_a_system_prompt_beside_the_messages_is_kept():
    [body] = workload.parse_workload(b'{"system": "Be brief", "prompt": "Hi"}', "")["chat"]
    assert [message["content"] for message in body["messages"]] == ["Be brief", "Hi"]


def test_the_turns_of_one_conversation_are_one_sample():
    def make_conversation(*texts):
        roles = cycle(["user", "assistant"])
        return {"messages": [{"role": next(roles), "content": text} for text in texts]}

    example = ["An example", "Its answer"]
    long_conversation = [
        make_conversation(*example, "First", *["Done", "Go on"] * count) for count in range(20)
    ]
    other_conversation = make_conversation(*example, "Second")
    requests = {"chat": [*long_conversation, other_conversation]}
    sampled = workload.sample_workload(requests, ["chat"], 40, 0)["chat"]
    assert (len(sampled), other_conversation in sampled) == (2, True)


def make_judge(score_reply):
    """Return a judge that gives `score_reply(text, position)` for every rubric criterion."""

    def answer_request(request):
        comparison = json.loads(request.json["messages"][-1]["content"])
        scores = {side: score_reply(comparison[side]["text"], side) for side in "AB"}
        return json.dumps({side: dict.fromkeys(judge.RUBRIC, scores[side]) for side in "AB"})

    return answer_request


def score_without_bias(text, position):
    return 5 if "sound" in text else 2


class JudgedEvaluationTests(EvidenceTestCase):
    def start_models(self, candidate_reply, score_reply):
        self.local = self.start_model("tiny-7b", candidate_reply)
        self.cloud = self.start_model("frontier-1", "A sound plan")
        self.judge = self.start_model("umpire", make_judge(score_reply))
        tiers = (
            make_tier_toml("t", self.local)
            + make_cloud_tier_toml("c", self.cloud)
            + make_cloud_tier_toml("j", self.judge)
        )
        self.start_gateway_and_client(
            tiers
            + make_routes_toml(fast="t", cloud="c", judge="j")
            + make_ladder_toml("fast", "cloud")
        )

    async def evaluate_candidate(self, callbacks=AUTO_APPROVE, judge_name="llm.judge", **settings):
        result = await run_judged_evaluation(
            self.client,
            REQUESTS,
            "llm.cloud",
            judge_name,
            EvaluationSettings(**settings),
            callbacks,
        )
        [row] = result.rows
        return row

    async def test_matching_the_reference_yields_allow_and_names_are_masked(self):
        self.start_models("As Tiny-7B (llm.fast), I offer a sound plan", score_without_bias)
        row = await self.evaluate_candidate()
        assert (row.verdict, row.preferences) == ("allow", {"tie": 16})
        judge_prompts = [
            request.json["messages"][-1]["content"].lower() for request in self.judge.requests
        ]
        masked_names = ("tiny-7b", "llm.", "frontier")
        assert not any(name in text for text in judge_prompts for name in masked_names)
        is_candidate_first = [
            "offer" in json.loads(text)["a"]["text"] for text in judge_prompts if "offer" in text
        ]
        assert (is_candidate_first.count(True), is_candidate_first.count(False)) == (16, 16)

    async def test_losing_to_the_reference_yields_deny(self):
        self.start_models("A poor plan", score_without_bias)
        row = await self.evaluate_candidate()
        assert (row.verdict, row.validity, row.preferences) == ("deny", 1, {"loss": 16})

    async def test_a_judge_with_a_pure_position_bias_yields_no_winner(self):
        self.start_models("A poor plan", lambda text, position: 5 if position == "A" else 1)
        with self.assertRaisesRegex(EvidenceError, "No winner"):
            await self.evaluate_candidate()
        assert self.local.requests == []

    async def test_a_judge_with_constant_scores_yields_no_winner(self):
        self.start_models("A poor plan", lambda text, position: 5)
        with self.assertRaisesRegex(EvidenceError, "No winner"):
            await self.evaluate_candidate()

    async def test_position_bias_on_similar_replies_yields_no_verdict(self):
        self.start_models(
            "A poor plan",
            lambda text, position: 1 if "probably" in text else 3 + 2 * (position == "A"),
        )
        row = await self.evaluate_candidate()
        assert (row.verdict, row.preferences, row.counts) == (None, {}, {"undecided": 16})

    async def test_replies_that_the_judge_rejects_widen_the_interval(self):
        self.start_models("A sound plan", score_without_bias)
        self.local.script(*[""] * 10)
        self.judge.script(*[self.judge.default] * 6, *[error(400, "too long")] * 12)
        row = await self.evaluate_candidate()
        assert (row.counts, row.interval[1] > 0.5) == ({"invalid": 10, "undecided": 6}, True)

    async def test_a_candidate_cannot_judge_itself(self):
        self.start_models("A plan", score_without_bias)
        with self.assertRaisesRegex(EvidenceError, "cannot judge llm.fast"):
            await self.evaluate_candidate(judge_name="llm.fast", aliases=["llm.fast"])

    async def test_the_workload_reaches_no_cloud_that_was_not_named(self):
        self.start_models("A sound plan", score_without_bias)
        tiers = (
            make_tier_toml("t", self.local)
            + make_cloud_tier_toml("c", self.cloud)
            + make_tier_toml("j", self.judge)
        )
        tiers += make_tier_toml("r", self.start_model("big", "A sound plan"))
        routes = make_routes_toml(fast="t", cloud="c", judge="j", big="r")
        self.start_gateway_and_client(tiers + routes + make_ladder_toml("fast", "cloud"))
        result = await run_judged_evaluation(
            self.client, REQUESTS, "llm.big", "llm.judge", EvaluationSettings(), AUTO_APPROVE
        )
        assert ([row.alias for row in result.rows], self.cloud.requests) == (["llm.fast"], [])

    async def test_the_cost_estimate_is_approved_first_and_never_exceeded(self):
        self.start_models("A sound plan", score_without_bias)
        with self.assertRaisesRegex(EvidenceError, "may cost"):
            await self.evaluate_candidate(NO_APPROVAL)
        assert self.cloud.requests == self.judge.requests == []
        cost_estimates = []
        await self.evaluate_candidate(
            ProgressCallbacks(approve_cost=lambda _, usd: not cost_estimates.append(usd)),
            max_tokens=100,
        )
        assert sum(attempt.cost_usd for attempt in self.list_attempts()) <= cost_estimates[0]

    async def test_a_resumed_run_repeats_no_metered_request(self):
        self.start_models(error(500, "boom"), score_without_bias)
        assert (await self.evaluate_candidate()).counts == {"error": 16}
        self.local.default = "Another sound plan"
        assert (await self.evaluate_candidate()).verdict == "allow"
        assert (len(self.cloud.requests), len(self.judge.requests)) == (16, 2 * (3 + 16))


@pytest.mark.parametrize(
    "text",
    [
        "sk-ant-api03-SECRET0123456789abcdef",
        "ghp_SECRET0123456789abcdefghij",
        "AKIASECRET0123456789",
        "eyJSECRET0123.eyJzdWIiOiIx.c2ln",
        "-----BEGIN RSA PRIVATE KEY-----\nSECRET\n-----END RSA PRIVATE KEY-----",
        "postgres://app:SECRET@10.0.0.1/db",
        "Authorization: Bearer SECRET12345",
        "export DB_PASSWORD=SECRET",
        "AWS_SECRET_ACCESS_KEY = SECRET/abc123",
        "api_key: SECRET",
        "(token=SECRET, then more)",
        'token = "SECRET"',
        '{\\"password\\": \\"SECRET\\"}',
        "write to SECRET@example.org",
        "OPENAI_KEY=SECRET",
        "DB_PASS=ab,SECRET",
        "password=abc(SECRET",
        "mysql --password SECRET",
        "curl -u me:SECRET",
        "Cookie: sid=SECRET",
        "<password>SECRET</password>",
        'password := "SECRET"',
        "'password' => 'SECRET'",
        'password: str = "SECRET"',
        "define('DB_PASSWORD', 'SECRET')",
        'os.environ["API_KEY"] = "SECRET"',
        "postgres://app:p@ss/SECRET@db/x",
        '{"output": "found:\\nsk-SECRET0123456789abcdef"}',
        "q7Zk2SECRETx9Lm4Pw8Rt1Vb",
        "SECRET" + " and more" * 2000,
    ],
    ids=lambda text: text[:30],
)
def test_secrets_are_redacted(text):
    [message] = redact_secrets([{"content": f"see {text} here"}])
    assert "SECRET" not in message["content"].replace("_SECRET_", "")


@pytest.mark.parametrize(
    "text",
    [
        "token=read_token(path)",
        "def f(token: bytes, password: str):",
        "Basic arithmetic",
        "class AbstractSha256ToBase64Converter:",
        "commit 3f786850e387550fdab836ed7e6dc881de23001b",
        "sorted(rows, key=attribute)",
        "http://localhost:3000/@vite/client",
    ],
)
def test_ordinary_code_is_not_redacted(text):
    assert redact_secrets(text) == text


def test_a_redacted_tool_call_is_still_json_and_keeps_its_id():
    arguments = {
        "content": "a\nghp_SECRET0123456789abcdefghij\n-----BEGIN PRIVATE KEY-----\nSECRET"
    }
    call = {"id": "toolu_01A09q90qW90lQ917835lq9", "function": {"arguments": json.dumps(arguments)}}
    redacted = redact_secrets(call)
    assert redacted["id"] == call["id"]
    assert json.loads(redacted["function"]["arguments"]) == {"content": "a\n[redacted]\n[redacted]"}


class CaptureTests(EvidenceTestCase):
    def start_with_capture(self, capture_toml):
        self.set_environment({"ENGINE_KEY": "plainwordsonly"})
        self.start_gateway_and_client(
            make_tier_toml("t", self.start_model("m"), 'auth_env = "ENGINE_KEY"')
            + make_routes_toml(primary="t")
            + capture_toml
        )

    async def fetch_captures(self):
        return await self.client.send_admin_request("GET", "/v1/admin/capture")

    async def assert_nothing_is_captured(self, capture_toml):
        self.start_with_capture(capture_toml)
        await self.running_gateway.send_chat()
        assert await self.fetch_captures() == b""

    async def test_nothing_is_captured_by_default(self):
        await self.assert_nothing_is_captured("")

    async def test_nothing_is_captured_at_a_zero_sample_rate(self):
        await self.assert_nothing_is_captured("[capture]\nsample_rate = 0")

    async def test_any_secret_that_the_config_names_is_redacted(self):
        self.set_environment({"EMBED_KEY": "otherplainwords"})
        self.start_with_capture(f"""
            [[router.purpose_models]]
            id = "e"
            kind = "embedding"
            model = "m"
            base_url = "{self.start_model("e").base_url}"
            auth_env = "EMBED_KEY"
            [capture]
            sample_rate = 1
        """)
        await self.running_gateway.send_chat("Mine is otherplainwords")
        assert b"Mine is [redacted]" in await self.fetch_captures()

    async def test_requests_are_stored_as_a_private_redacted_workload(self):
        self.start_with_capture("[capture]\nsample_rate = 1")
        await self.running_gateway.send_chat(
            "Review this: plainwordsonly and sk-0123456789abcdefghij"
        )
        await self.client.send_chat(
            {"model": "llm.primary", "messages": [{"role": "user", "content": "x"}]}
        )
        expected_message = {"role": "user", "content": "Review this: [redacted] and [redacted]"}
        assert workload.parse_workload(await self.fetch_captures(), "") == {
            "review": [{"messages": [expected_message]}]
        }
        capture_path = self.running_gateway.config_path.parent / "state" / "capture.jsonl"
        assert stat.S_IMODE(capture_path.stat().st_mode) == 0o600

    async def test_only_keys_that_allow_it_are_captured(self):
        self.start_with_capture("[capture]\nsample_rate = 1")
        key_store = self.running_gateway.program.authenticator.key_store
        for name, should_capture in [("private", False), ("willing", True)]:
            permissions = KeyPermissions(name, capture=should_capture)
            self.running_gateway.token = key_store.add_key(permissions)
            assert (await self.running_gateway.send_chat(name)).status == 200
        assert json.loads(await self.fetch_captures())["messages"][0]["content"] == "willing"

    async def test_every_dialect_is_stored_as_chat(self):
        self.start_with_capture("[capture]\nsample_rate = 1")
        messages = [{"role": "user", "content": "Hi"}]
        await self.running_gateway.post(
            "/v1/messages", {"model": "llm.primary", "max_tokens": 9, "messages": messages}
        )
        await self.running_gateway.post("/v1/responses", {"model": "llm.primary", "input": "Hi"})
        lines = (await self.fetch_captures()).splitlines()
        assert [json.loads(line)["messages"] for line in lines] == [messages, messages]

    async def test_the_oldest_captures_are_evicted_at_max_bytes(self):
        self.start_with_capture(
            "[capture]\nsample_rate = 1\nmax_bytes = 1024\nmax_request_bytes = 1024"
        )
        for prompt in [*(f"Question {number}" for number in range(30)), "large " * 200]:
            await self.running_gateway.send_chat(prompt)
            captured = await self.fetch_captures()
            assert len(captured) <= 1024
        assert b"Question 29" in captured
        assert b"Question 0" not in captured
        assert b"large" not in captured

    async def test_a_line_truncated_by_a_crash_corrupts_no_other(self):
        self.start_with_capture("[capture]\nsample_rate = 1")
        (self.running_gateway.config_path.parent / "state" / "capture.jsonl").write_text(
            '{"prompt": "Hi"}\n{"pro'
        )
        await self.running_gateway.send_chat("Hello there")
        assert len(workload.parse_workload(await self.fetch_captures(), "")["chat"]) == 2
