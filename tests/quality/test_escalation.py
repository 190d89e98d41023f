"""Tests of verification, escalation, queueing and circuit breaking, over real sockets."""

import random
from itertools import product

from anvil.config.sections.quality import WORK_CLASSES
from anvil.quality import escalation, sinks
from anvil.testing.llamacpp import Hold, Raw, Reply, Response, ToolCall, error
from tests.parametrize import parametrize_method
from tests.quality.base import DIALECT_NAMES, REFUSAL, SCHEMA, LadderTestCase, build_request

METERED = 'metered = ["review", "planning", "chat"]\n'
FAILOVER = """
[quality.presets.coder]
work_class = "quick-edit"
ladder = ["llm.heavy", "llm.fast"]
commit = "first-output"
"""
# Each reply, with the check that must reject it. "POISON" must never reach the caller.
INVALID_REPLIES = [
    ("empty", Reply(" ")),
    ("starved", Reply(reasoning="POISON", finish="length")),
    ("truncated", Reply("POISON and", finish="length")),
    ("truncated", Reply(tool_calls=[ToolCall("find_file", '{"name": "POISON')])),
    ("tool_call", Reply(tool_calls=[ToolCall("POISON")])),
    ("tool_call", Reply(tool_calls=[ToolCall("find_file", {"POISON": 1})])),
    ("tool_leak", Reply('<tool_call>{"name": "find_file", "arguments": {"name": "POISON"}}')),
    ("tool_leak", Reply(reasoning="<function=find_file>POISON</function>")),
    ("code", Reply("```python\nPOISON = = 1\n```")),
    ("edits", Reply("<<<<<<< SEARCH\nPOISON\n>>>>>>> REPLACE")),
    ("refusal", Reply(f"{REFUSAL} POISON")),
    ("repetition", Reply(["POISON again and again. " * 10] * 10)),
]
INVALID_REPLY_CASES = {
    f"{dialect}_{'streamed' if stream else 'plain'}_{check}{index}": (dialect, stream, check, reply)
    for dialect, stream in product(DIALECT_NAMES, (True, False))
    for index, (check, reply) in enumerate(INVALID_REPLIES)
}
SMALL_LIMIT_CASES = {
    f"{dialect}_{limit}": (dialect, limit) for dialect, limit in product(DIALECT_NAMES, (1, 6))
}
JSON_FORMATS = {
    "chat": {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    "messages": {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    "responses": {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}},
}


def get_tier_and_attempts(response):
    return response.headers["x-anvil-tier"], response.headers["x-anvil-attempts"]


class VerificationTests(LadderTestCase):
    @parametrize_method(**INVALID_REPLY_CASES)
    async def test_an_invalid_reply_escalates_and_none_of_it_is_sent(
        self, dialect, stream, check, invalid_reply
    ):
        self.start_ladder()
        self.fast.script(invalid_reply)
        response = self.open_request(dialect=dialect, tools=True, stream=stream)
        await response.wait_until_closed()
        assert (response.status, response.is_complete) == (200, True)
        assert b"From heavy." in response.body and b"POISON" not in response.body
        assert self.get_failed_checks() == [check, None]
        assert get_tier_and_attempts(response) == ("heavy", "2")
        assert response.headers["x-anvil-work-class"] == "review"

    @parametrize_method(**{dialect: (dialect,) for dialect in DIALECT_NAMES})
    async def test_requested_json_is_validated(self, dialect):
        self.start_ladder()
        self.fast.script('{"POISON": 1}', '{"name": "a"}')
        await self.open_request(dialect=dialect, **JSON_FORMATS[dialect]).wait_until_closed()
        assert self.get_failed_checks() == ["format", None]
        await self.open_request(dialect=dialect, **JSON_FORMATS[dialect]).wait_until_closed()
        assert self.get_failed_checks() == [None]

    async def test_a_call_that_the_callers_dialect_cannot_encode_escalates_under_any_verifier(self):
        self.start_ladder()
        self.fast.script(Reply("POISON", tool_calls=[ToolCall("POISON", "{name: 1}")]))
        response = await self.open_request("chat", "messages", tools=True).wait_until_closed()
        assert b"From heavy." in response.body and b"POISON" not in response.body
        assert get_tier_and_attempts(response) == ("heavy", "2")
        assert self.get_failed_checks() == ["tool_call", None]

    async def test_each_rungs_verdict_selects_its_verifier(self):
        self.start_ladder()
        self.fast.default = self.heavy.default = REFUSAL
        assert (await self.send_chat("chat")).headers["x-anvil-tier"] == "fast"
        assert (await self.send_chat("review")).text == REFUSAL
        verdicts = [attempt.verdict for attempt in self.anvil.records[-1].attempts]
        assert verdicts == ["allow-with-verify", "allow"]

    async def test_a_buffered_reply_arrives_complete_with_its_calls_and_usage(self):
        self.start_ladder()
        calls = [ToolCall("find_file", {"name": name}) for name in "ab"]
        self.fast.default = Reply(reasoning="Hm.", tool_calls=calls, completion_tokens=9)
        plain = await self.open_request(tools=True).wait_until_closed()
        choice = plain.json["choices"][0]
        arguments = [call["function"]["arguments"] for call in choice["message"]["tool_calls"]]
        assert arguments == [call.arguments for call in calls]
        assert (choice["finish_reason"], plain.json["model"]) == ("tool_calls", "anvil/review")
        assert self.fast.requests[0].json["model"] == "fast-model"
        usage = {"include_usage": True}
        streamed = self.open_request(tools=True, stream=True, stream_options=usage)
        await streamed.wait_until_closed()
        assert streamed.events[-1]["usage"]["completion_tokens"] == 9
        assert streamed.body.endswith(b"data: [DONE]\n\n")

    @parametrize_method(**SMALL_LIMIT_CASES)
    async def test_truncation_at_the_callers_limit_does_not_escalate(self, dialect, limit):
        self.start_ladder()
        self.fast.script(Reply(reasoning=["a"] * limit, finish="length"))
        response = await self.open_request(dialect=dialect, limit=limit).wait_until_closed()
        assert response.status == 200
        assert any(word in response.body for word in (b'"length"', b'"max_tokens"', b"incomplete"))
        assert self.count_engine_requests() == [1, 0, 0]

    async def test_a_call_truncated_at_the_callers_limit_has_finish_reason_length(self):
        self.start_ladder()
        truncated_call = ToolCall("find_file", '{"name":"first li')
        self.fast.script(
            Reply(tool_calls=[truncated_call], finish="tool_calls", completion_tokens=40)
        )
        response = await self.open_request(tools=True, limit=40).wait_until_closed()
        assert response.json["choices"][0]["finish_reason"] == "length"

    async def test_a_rejected_generation_is_cancelled_before_it_ends(self):
        self.start_ladder()
        self.fast.script(
            Reply([REFUSAL, *(f" word{index}" for index in range(200))], hold_after=100)
        )
        assert (await self.send_chat()).text == "From heavy."
        await self.fast.requests[0].hung_up()

    async def test_a_long_reply_is_sent_in_chunks_and_one_over_the_buffer_limit_escalates(self):
        self.start_ladder()
        self.patch(sinks, "MAX_BUFFERED_BYTES", 500_000)
        long_tokens = ["\u00e9\r\n" * 1000] * 100
        self.fast.script(Reply(long_tokens), Reply(long_tokens, ending="never"))
        response = await self.send_chat("chat", stream=True)
        assert response.text == "".join(long_tokens) and len(response.events) > 50
        assert (await self.send_chat("chat")).text == "From heavy."
        assert self.anvil.records[-1].attempts[0].failed_check == "too_large"

    async def test_heartbeats_contain_nothing_of_a_buffered_reply(self):
        self.start_ladder(preamble="[server]\nhold_status_s = 0.01\nheartbeat_interval_s = 0.01")
        self.fast.default = Reply(f"{REFUSAL} POISON", hold_after=7)
        responses = [self.open_request(dialect=dialect, stream=True) for dialect in DIALECT_NAMES]
        await self.wait_until(
            lambda: all(pending.body for pending in responses) and self.fast.in_flight == 3
        )
        for held_request in self.fast.requests:
            held_request.release()
        for response in responses:
            await response.wait_until_closed()
            assert response.is_complete and b"From heavy." in response.body
            assert b"Sorry" not in response.body and "x-anvil-tier" not in response.headers
        assert responses[1].body.count(b"event: message_start") == 1

    async def test_a_heartbeat_does_not_commit_to_an_unbuffered_attempt(self):
        self.start_ladder(FAILOVER, preamble="[server]\nhold_status_s = 0.3")
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: 9\r\n\r\n"
        self.heavy.script(Raw(head, then="hold"))
        response = self.open_request("anvil/coder", stream=True)
        await self.wait_until(lambda: response.body and self.heavy.requests)
        self.heavy.release()
        await response.wait_until_closed()
        assert response.is_complete and response.text == "From fast."
        assert "x-anvil-tier" not in response.headers

    @parametrize_method(streamed=(True,), plain=(False,))
    async def test_a_client_disconnect_stops_the_escalation(self, stream):
        self.start_ladder()
        self.fast.script(Reply("one two three", hold_after=1))
        response = self.open_request(stream=stream)
        held_request = await self.fast.wait_for_request()
        response.abort_connection()
        await held_request.hung_up()
        assert self.get_attempt_outcomes() == [("llm.fast", "client_disconnected")]
        assert self.count_engine_requests() == [1, 0, 0]


class EscalationTests(LadderTestCase):
    async def test_exhaustion_lists_each_rung_and_its_reason(self):
        self.start_ladder(preamble="[router]\nexhaustion_status = 529")
        self.fast.script(REFUSAL)
        self.heavy.script(error(500, "could not parse POISON"))
        response = await self.send_chat(stream=True)
        assert (response.status, response.error_code) == (529, "ladder_exhausted")
        assert response.json["error"]["message"] == (
            "No rung of review could answer. "
            "llm.fast: its reply failed the refusal check: it declines the request. "
            "llm.heavy: its engine failed (upstream_error). "
            "llm.cloud: it is a cloud tier, and review is not metered."
        )
        assert (response.headers["retry-after"], response.headers["x-anvil-attempts"]) == ("5", "2")

    async def test_exclusion_by_policy_disables_retries_and_names_the_remedies(self):
        self.start_ladder()
        response = await self.send_chat("planning")
        assert (response.status, response.error_code) == (503, "no_eligible_rung")
        assert response.headers["x-should-retry"] == "false"
        assert all(word in response.body for word in (b"anvil eval", b"metered", b"verdicts"))
        assert self.count_engine_requests() == [0, 0, 0]

    async def test_a_cloud_reply_is_streamed_unbuffered_and_charged(self):
        self.start_ladder(METERED)
        self.cloud.script(Reply(REFUSAL, hold_after=1, prompt_tokens=1000, completion_tokens=100))
        response = await self.open_request("planning", stream=True).wait_for_body(b"Sorry")
        self.cloud.requests[0].release()
        assert (await response.wait_until_closed()).text == REFUSAL
        assert get_tier_and_attempts(response) == ("cloud", "1")
        assert self.anvil.records[-1].attempts[0].cost_usd == 0.0045

    async def test_the_daily_budget_survives_a_restart(self):
        prices = "cost_input_per_mtok = 1\ncost_output_per_mtok = 1\nmax_usd_per_day = 1"
        first = self.start_ladder(METERED, prices=prices)
        self.cloud.script(Reply("Dear.", prompt_tokens=1_000_000))
        assert (await self.send_chat("planning")).status == 200
        await first.stop_gateway()
        self.start_ladder(METERED, prices=prices, directory=first.config_path.parent)
        assert b"max_usd_per_day is spent" in (await self.send_chat("planning")).body
        assert self.count_engine_requests() == [0, 0, 1]

    async def test_context_is_checked_at_every_rung(self):
        self.start_ladder()
        assert (await self.send_chat(prompt="word " * 15_000)).text == "From heavy."
        response = await self.send_chat(prompt="word " * 60_000)
        assert (response.status, response.error_code) == (400, "context_length_exceeded")
        assert b"is 32768 tokens" in response.body
        await self.anvil.program.limit_store.set_drain(("heavy", None), "repairs")
        assert (await self.send_chat(prompt="word " * 15_000)).error_code == "ladder_exhausted"
        assert self.count_engine_requests() == [0, 1, 0]

    async def test_overflows_on_every_rung_report_the_largest_context(self):
        self.start_ladder(ladder='[quality]\nladder = ["llm.fast", "llm.heavy"]\n')
        self.fast.default = self.heavy.default = error(400, "exceeds the available context size")
        response = await self.send_chat()
        assert (response.status, response.error_code) == (400, "context_length_exceeded")
        assert b"is 32768 tokens" in response.body

    async def test_exhaustion_quotes_only_the_summary_of_an_overflow(self):
        self.start_ladder()
        self.fast.script(error(400, "exceeds the available context size"))
        self.heavy.script(error(500, "boom"))
        message = (await self.send_chat()).json["error"]["message"]
        assert "llm.fast: prompt is too long: 8193 tokens > 8192 maximum. llm.heavy:" in message

    async def test_an_overflow_from_the_engine_escalates_and_a_caller_error_does_not(self):
        self.start_ladder()
        self.fast.script(error(400, "exceeds the available context size"), error(400, "bad field"))
        assert (await self.send_chat()).text == "From heavy."
        assert (await self.send_chat()).status == (await self.send_chat(n=2)).status == 400
        assert self.count_engine_requests() == [2, 1, 0]

    async def test_first_output_escalates_only_before_the_first_token(self):
        self.start_ladder(FAILOVER)
        self.heavy.script(error(500, "boom"), Reply("alpha beta", hold_after=1, ending="cut"))
        assert (await self.send_chat("coder", stream=True)).text == "From fast."
        response = await self.open_request("coder", stream=True).wait_for_body(b"alpha")
        self.heavy.requests[1].release()
        assert not (await response.wait_until_closed()).is_complete
        assert self.count_engine_requests() == [1, 2, 0]

    async def test_an_attempt_that_failed_before_commit_does_not_affect_the_next_reply(self):
        self.start_ladder(FAILOVER)
        body = b'data: {"choices":[{"delta":{"content":"POISON"}}]}\n\n'
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: %d\r\n\r\n"
        self.heavy.script(Raw(head % len(body) + body))
        response = await self.open_request("coder", "messages", stream=True).wait_until_closed()
        assert response.events[0]["type"] == "message_start" and b"POISON" not in response.body

    async def test_only_the_conversation_that_escalated_stays_on_the_higher_rung(self):
        self.start_ladder()
        self.fast.script(REFUSAL)
        await self.send_chat()
        turns = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]
        assert (await self.send_chat(messages=turns)).text == "From heavy."
        assert "escalated" in (await self.fetch_route(messages=turns))["reason"]
        assert (await self.send_chat()).text == "From fast."
        assert (await self.send_chat(prompt="Another")).text == "From fast."

    async def test_a_new_conversation_with_the_same_prefix_starts_at_the_first_rung(self):
        self.start_ladder()

        def send_conversation(exchanges):
            roles = ("user", "assistant") * exchanges + ("user",)
            return self.send_chat(messages=[{"role": role, "content": "Hello"} for role in roles])

        self.fast.script(REFUSAL)
        tiers = [
            (await send_conversation(exchanges)).headers["x-anvil-tier"]
            for exchanges in (1, 2, 0, 3, 1, 2)
        ]
        assert tiers == ["heavy", "heavy", "fast", "heavy", "fast", "fast"]


class BusyRungTests(LadderTestCase):
    async def occupy_slot(self, llama, alias):
        llama.script(Hold())
        self.open_request(alias)
        return await llama.wait_for_request()

    async def test_a_busy_rung_is_skipped_for_a_free_local_one(self):
        self.patch(escalation, "SHORT_QUEUE_TIMEOUT_S", 0.01)
        self.start_ladder(fast="max_concurrency = 1")
        await self.occupy_slot(self.fast, "llm.fast")
        assert (await self.send_chat()).text == "From heavy."
        assert self.get_attempt_outcomes() == [
            ("llm.fast", "admission_timeout"),
            ("llm.heavy", "served"),
        ]

    async def test_a_busy_rung_is_retried_if_the_free_one_fails(self):
        self.patch(escalation, "SHORT_QUEUE_TIMEOUT_S", 0.01)
        self.start_ladder(METERED, fast="max_concurrency = 1")
        held_request = await self.occupy_slot(self.fast, "llm.fast")
        self.heavy.script(error(500, "boom"))
        response = self.open_request()
        queue = self.anvil.program.gateway.routing.tiers["fast"].admission_queue
        await self.wait_until(lambda: self.heavy.requests and queue.queued_count)
        held_request.release()
        assert (await response.wait_until_closed()).text == "From fast."

    async def test_a_busy_local_rung_never_escalates_to_cloud(self):
        self.start_ladder(METERED, fast="max_concurrency = 1\nmax_queue = 0")
        await self.occupy_slot(self.fast, "llm.fast")
        self.heavy.default = " "
        assert b"a local rung is only busy" in (await self.send_chat()).body
        assert self.cloud.requests == []


class CircuitBreakerTests(LadderTestCase):
    async def test_engine_errors_open_the_breaker_for_presets_only(self):
        self.start_ladder()
        self.fast.default = error(500, "boom")
        for _ in range(5):
            assert (await self.send_chat()).text == "From heavy."
        assert self.count_engine_requests() == [3, 5, 0]
        assert "circuit breaker is open" in (await self.fetch_route())["candidates"][0]["excluded"]
        assert (await self.send_chat("llm.fast")).status == 502

    async def test_rejections_client_errors_and_drains_do_not_open_the_breaker(self):
        self.start_ladder()
        for response in (REFUSAL, error(400, "bad field"), Response(429), Reply(finish="length")):
            self.fast.script(*[response] * 4)
            for _ in range(4):
                await self.send_chat()
        limit_store = self.anvil.program.limit_store
        await limit_store.set_drain(("fast", None), "repairs")
        for _ in range(4):
            assert (await self.send_chat()).headers["x-anvil-attempts"] == "1"
        await limit_store.set_drain(("fast", None), None)
        assert (await self.send_chat()).text == "From fast."


class RandomizedLadderTests(LadderTestCase):
    def choose_engine_behavior(self, rng, name):
        return rng.choice(
            [
                *[Reply([f"GOOD-{name}"])] * 4,
                Reply([REFUSAL, f" REFUSED-{name}"]),
                Reply("POISON", finish="length"),
                Reply("POISON one", ending=rng.choice(["cut", "reset", "error", "unfinished"])),
                error(rng.choice([500, 503, 429]), "down"),
                Raw(),
            ]
        )

    async def test_no_request_gets_rejected_text_a_forbidden_tier_or_a_substitute_for_a_pin(self):
        rng, engines = random.Random(5), {"fast": self.fast, "heavy": self.heavy}
        self.start_ladder()
        served_tiers = set()
        for _ in range(120):
            work_class, metered = rng.choice(WORK_CLASSES), rng.random() < 0.5
            names = rng.sample(["fast", "heavy", "cloud"], rng.randint(1, 3))
            verdicts = {
                name: rng.choice(["allow", "allow-with-verify", "deny"]) for name in engines
            }
            verdicts["cloud"] = rng.choice(["allow", "allow", "deny"])
            quality = f"[quality]\nladder = {[f'llm.{name}' for name in names]}\n"
            quality += f"metered = {[work_class] * metered}\n"
            for name, verdict in verdicts.items():
                quality += f'[quality.verdicts."llm.{name}"]\n{work_class} = "{verdict}"\n'
            self.anvil.reload_config(self.build_config(ladder=quality))
            self.anvil.program.quality_router.state.circuit_breakers.clear()
            for name, llama in engines.items():
                llama.default = self.choose_engine_behavior(rng, name)
            self.cloud.default = rng.choice([Reply(["GOOD-cloud"]), error(500, "down")])
            allowed = {
                name for name in names if verdicts[name] != "deny" and (name != "cloud" or metered)
            }

            dialect, stream = rng.choice(DIALECT_NAMES), rng.random() < 0.5
            request = build_request(dialect, work_class, stream=stream)
            response, engine_names = await self.send_traced_request(*request)
            assert set(engine_names) <= allowed and len(set(engine_names)) == len(engine_names)
            assert b"POISON" not in response.body and response.is_complete
            tier = response.headers.get("x-anvil-tier")
            served_tiers.add(tier)
            for name in verdicts:
                has_refusal_text = f"REFUSED-{name}".encode() in response.body
                assert not has_refusal_text or verdicts[name] == "allow"
                has_tier_text = has_refusal_text or f"GOOD-{name}".encode() in response.body
                assert has_tier_text == (name == tier)

            pinned = rng.choice(list(engines))
            model = rng.choice(["", "model:"]) + f"llm.{pinned}"
            request = build_request(dialect, model, stream=stream)
            _, engine_names = await self.send_traced_request(*request)
            assert engine_names == [pinned]
        assert served_tiers == {"fast", "heavy", "cloud", None}

    async def send_traced_request(self, path, body):
        """Return the response, and the engine name of each upstream request that it caused."""
        before = self.count_engine_requests()
        response = await self.anvil.post(path, body)
        counts = zip(("fast", "heavy", "cloud"), before, self.count_engine_requests(), strict=True)
        return response, [name for name, old, new in counts for _ in range(new - old)]
