"""The inference routes, as seen by an HTTP client."""

import gzip
import json
from compression import zstd

from anvil.testing.gateway import GatewayTestCase, build_single_tier_config
from anvil.testing.llamacpp import Hold, Raw, Reply, Response, error
from anvil.wire.server import HttpServerLimits
from tests.parametrize import parametrize_method

CHAT_PATH = "/v1/chat/completions"
CHAT_BODY = {"model": "llm.primary", "messages": [{"role": "user", "content": "Hello"}]}
STREAM_BODY = {**CHAT_BODY, "stream": True}
FOREIGN_ORIGIN = {"Origin": "https://page.invalid"}
FOREIGN_HOST = {"Host": "other.invalid"}
LOCALHOST_PREFIXED_HOST = {"Host": "localhost.other.invalid"}


def open_stream(client, expected):
    """Send a streaming chat request, and wait until the response body contains `expected`."""
    return client.open_request("POST", CHAT_PATH, STREAM_BODY).wait_for_body(expected)


def make_redirect_response(request):
    return Response(302, b"", {"Location": f"http://{request.headers['host']}"})


class InferenceResponseTests(GatewayTestCase):
    def setUp(self):
        self.engine = self.start_fake_llama(model="smol")
        self.anvil = self.start_gateway(build_single_tier_config(self.engine))

    async def test_a_response_echoes_the_requested_model_and_names_the_tier_and_member(self):
        self.engine.script("def f():\n    return  1")
        response = await self.anvil.send_chat(model=" LLM.Primary ")
        assert response.text == "def f():\n    return  1"
        assert response.json["model"] == " LLM.Primary "
        assert self.engine.requests[0].json["model"] == "smol"
        assert response.headers["x-anvil-tier"] == response.headers["x-anvil-member"] == "local"

    async def test_a_stream_is_relayed_as_it_arrives(self):
        self.engine.script(Reply("one two three", hold_after=1))
        response = await open_stream(self.anvil, b"one")
        assert b"two" not in response.body
        self.engine.release()
        await response.wait_until_closed()
        assert response.text == "one two three"
        assert response.is_complete and response.body.endswith(b"data: [DONE]\n\n")

    async def test_text_completions_are_relayed(self):
        self.engine.script("world")
        response = await self.anvil.post(
            "/v1/completions", {"model": "llm.primary", "prompt": "Hi"}
        )
        assert response.json["choices"][0]["text"] == "world"

    async def test_unknown_fields_pass_through_in_order(self):
        extra_fields = {"zeta": {"b": 1, "a": [1.50]}, "seed": 7, "min_p": 0.1}
        await self.anvil.send_chat(**extra_fields)
        request_body = self.engine.requests[0].json
        forwarded_fields = {key: request_body[key] for key in request_body if key in extra_fields}
        assert json.dumps(forwarded_fields) == json.dumps(extra_fields)

    @parametrize_method(gzip=("gzip", gzip.compress), zstd=("zstd", zstd.compress))
    async def test_a_compressed_body_is_accepted(self, encoding, compress):
        body = compress(json.dumps(CHAT_BODY).encode())
        response = await self.anvil.post(CHAT_PATH, body, headers={"Content-Encoding": encoding})
        assert response.status == 200

    async def test_an_unknown_content_encoding_is_named_in_the_error(self):
        response = await self.anvil.post(CHAT_PATH, CHAT_BODY, headers={"Content-Encoding": "br"})
        assert response.status == 415 and "'br'" in response.json["error"]["message"]

    async def test_the_record_contains_metadata_and_no_prompt_or_reply_text(self):
        self.engine.script(Reply("secret reply", prompt_tokens=90, cached_tokens=80))
        body = {**STREAM_BODY, "messages": [{"role": "user", "content": "secret prompt"}]}
        id_headers = {"X-Request-Id": "mine-1", "session-id": "parent", "thread-id": "child"}
        response = await self.anvil.post(CHAT_PATH, body, headers=id_headers)
        (record,) = self.anvil.records
        (attempt,) = record.attempts
        assert record.gateway_request_id == response.headers["x-anvil-request-id"]
        assert record.request_id == response.headers["x-request-id"] == "mine-1"
        assert (record.route, record.outcome) == ("llm.primary", "served")
        assert record.session_id == "child"
        assert record.response_bytes == len(response.body)
        assert (attempt.prompt_tokens, attempt.cache_read_input_tokens) == (90, 80)
        assert (attempt.completion_tokens, attempt.finish_reason) == (2, "stop")
        assert "secret" not in repr(record)

    async def test_only_listed_headers_reach_the_engine(self):
        trace = f"00-{'a' * 32}-{'b' * 16}-01"
        headers = {"x-team-token": "canary-in", "traceparent": trace, "Cookie": "canary-in"}
        await self.anvil.post(CHAT_PATH, CHAT_BODY, token="canary-in", headers=headers)
        forwarded_headers = self.engine.requests[0].headers
        assert "canary" not in repr(forwarded_headers)
        assert forwarded_headers["traceparent"] == trace


class RequestRejectionTests(GatewayTestCase):
    @parametrize_method(
        invalid_json=(b"{nope", {}, 400, "JSON"),
        wrong_type=({**CHAT_BODY, "stream": "yes"}, {}, 400, "stream"),
        unknown_model=({**CHAT_BODY, "model": "gpt-9"}, {}, 404, "llm.primary"),
        oversized=(b" " * 2001, {}, 413, "2000"),
        oversized_gzip=(
            gzip.compress(b" " * 10**6),
            {"Content-Encoding": "gzip"},
            413,
            "decompressed",
        ),
    )
    async def test_bad_input_names_its_cause_and_reaches_no_engine(
        self, body, headers, expected_status, expected_message
    ):
        engine = self.start_fake_llama()
        gateway = self.start_gateway(
            build_single_tier_config(engine, server="max_body_bytes = 2000")
        )
        response = await gateway.post(CHAT_PATH, body, headers=headers)
        assert response.status == expected_status
        assert expected_message in response.json["error"]["message"]
        assert [record.status for record in gateway.records] == [expected_status]
        assert engine.requests == []

    async def test_a_large_body_is_relayed_and_one_over_the_buffer_limit_gets_retry_after(self):
        engine = self.start_fake_llama(default=Hold("Read."))
        gateway = self.start_gateway(
            build_single_tier_config(engine), limits=HttpServerLimits(max_buffered_bytes=8 * 2**20)
        )
        first = gateway.send_chat(user="x" * 5 * 2**20)
        request = await engine.wait_for_request()
        second = await gateway.send_chat(user="x" * 5 * 2**20)
        assert (second.error_code, second.headers["retry-after"]) == ("server_busy", "2")
        request.release()
        assert (await first).text == "Read."

    async def test_a_wrong_path_or_method_is_explained(self):
        gateway = self.start_gateway(build_single_tier_config(self.start_fake_llama()))
        response = await gateway.post("/v1/v1/chat/completions", CHAT_BODY)
        assert response.status == 404
        assert f"Did you mean {CHAT_PATH}" in response.json["error"]["message"]
        response = await gateway.get(CHAT_PATH)
        assert (response.status, response.headers["allow"]) == (405, "POST")
        assert (await gateway.post(CHAT_PATH + "/?beta=true", CHAT_BODY)).status == 200

    async def test_a_token_is_checked_before_the_body_is_sent(self):
        self.set_environment({"TEST_TOKEN": "right-token"})
        gateway = self.start_gateway(
            build_single_tier_config(self.start_fake_llama(), server='auth_env = "TEST_TOKEN"')
        )
        headers = {"Content-Length": "1000000", "Expect": "100-continue"}
        response = await gateway.post(CHAT_PATH, token="wrong-token", headers=headers)
        assert response.status == 401 and b"wrong-token" not in response.body
        assert (await gateway.get("/no/such/path")).status == 401
        assert (await gateway.post(CHAT_PATH, CHAT_BODY, token="right-token")).status == 200
        response = await gateway.post(CHAT_PATH, CHAT_BODY, headers={"x-api-key": "right-token"})
        assert response.status == 200
        assert (await gateway.post("/v1/admin/reload", token="right-token")).status == 403
        assert (await gateway.get("/healthz")).status == 200


class OriginTests(GatewayTestCase):
    def setUp(self):
        self.engine = self.start_fake_llama()
        server = 'allowed_origins = ["https://app.invalid"]'
        self.anvil = self.start_gateway(build_single_tier_config(self.engine, server=server))

    def send_request(self, method, headers):
        return self.anvil.open_request(
            method, CHAT_PATH, CHAT_BODY, headers=headers
        ).wait_until_closed()

    @parametrize_method(
        preflight_origin=("OPTIONS", FOREIGN_ORIGIN),
        preflight_host=("OPTIONS", FOREIGN_HOST),
        preflight_localhost_prefix=("OPTIONS", LOCALHOST_PREFIXED_HOST),
        post_origin=("POST", FOREIGN_ORIGIN),
        post_host=("POST", FOREIGN_HOST),
        post_localhost_prefix=("POST", LOCALHOST_PREFIXED_HOST),
    )
    async def test_a_foreign_origin_or_host_is_rejected(self, method, headers):
        response = await self.send_request(method, headers)
        assert response.status == 403 and "access-control-allow-origin" not in response.headers
        assert self.engine.requests == []

    @parametrize_method(preflight=("OPTIONS",), post=("POST",))
    async def test_a_listed_origin_is_allowed(self, method):
        response = await self.send_request(method, {"Origin": "https://app.invalid"})
        assert response.status == 200
        assert response.headers["access-control-allow-origin"] == "https://app.invalid"


class EngineFailureRelayTests(GatewayTestCase):
    parametrize_failures = parametrize_method(
        bad_request=(error(400, "bad grammar", "invalid_request_error"), 400),
        bad_key=(error(401, "bad key"), 502),
        rate_limit=(Response(429, {"error": {"message": "slow down"}}, {"Retry-After": "3"}), 429),
        server_error=(error(500, "boom"), 502),
        redirect=(make_redirect_response, 502),
        html_body=(Response(200, b"<html>"), 502),
        malformed_http=(Raw(b"garbage\r\n\r\n"), 502),
        reset=(Raw(then="reset"), 502),
        kv_cache_full=(Reply("", ending="error"), 529),
    )

    async def check_failure_status(self, body, scripted, expected_status):
        engine = self.start_fake_llama()
        gateway = self.start_gateway(
            build_single_tier_config(engine, router="exhaustion_status = 529")
        )
        engine.script(scripted)
        assert (await gateway.post(CHAT_PATH, body)).status == expected_status
        assert len(engine.requests) == 1, "the request must not be retried"

    @parametrize_failures
    async def test_an_unstreamed_failure_is_an_http_error(self, scripted, expected_status):
        await self.check_failure_status(CHAT_BODY, scripted, expected_status)

    @parametrize_failures
    async def test_a_stream_failure_before_output_is_an_http_error(self, scripted, expected_status):
        await self.check_failure_status(STREAM_BODY, scripted, expected_status)

    @parametrize_method(
        cut=("cut",), reset=("reset",), error=("error",), unfinished=("unfinished",)
    )
    async def test_a_mid_stream_failure_is_an_error_event_without_done(self, ending):
        engine = self.start_fake_llama()
        gateway = self.start_gateway(build_single_tier_config(engine))
        engine.script(Reply("one two", hold_after=1, ending=ending))
        response = await open_stream(gateway, b"one")
        engine.release()
        await response.wait_until_closed()
        assert "error" in response.events[-1]
        assert not response.is_complete and b"[DONE]" not in response.body
        assert gateway.records[-1].outcome == response.error_code

    async def test_the_tiers_key_and_address_never_reach_the_caller(self):
        self.set_environment({"TIER_KEY": "canary-up-71-0123456789"})
        engine = self.start_fake_llama(api_key="canary-up-71-0123456789")
        gateway = self.start_gateway(build_single_tier_config(engine, 'auth_env = "TIER_KEY"'))
        engine_message = (
            f"bad field at {engine.url}/v1 for canary-up-71-0123456789 (canary-up-71-***)"
        )
        engine.script(error(400, engine_message, "invalid_request_error"))
        message = (await gateway.send_chat()).json["error"]["message"]
        assert "bad field" in message
        assert "canary" not in message and str(engine.port) not in message

    async def test_redacting_a_short_key_does_not_corrupt_the_context_overflow_message(self):
        self.set_environment({"TIER_KEY": "x"})
        engine = self.start_fake_llama(api_key="x")
        gateway = self.start_gateway(build_single_tier_config(engine, 'auth_env = "TIER_KEY"'))
        engine.script(error(400, "too long", "exceed_context_size_error"), error(400, "bad key=x."))
        assert b"maximum context length" in (await gateway.send_chat()).body
        assert b"bad key=[hidden]." in (await gateway.send_chat()).body

    @parametrize_method(
        startup=("startup", Hold()),
        idle=("idle", Reply("one two", hold_after=1)),
        total=("total", Reply("one two", delay=0.01, ending="never")),
    )
    async def test_a_timeout_error_names_its_setting(self, setting, scripted):
        engine = self.start_fake_llama()
        gateway = self.start_gateway(
            build_single_tier_config(engine, server=f"{setting}_timeout_s = 0.1")
        )
        engine.script(scripted)
        response = await gateway.post(CHAT_PATH, STREAM_BODY)
        assert response.error_code == f"{setting}_timeout"
        assert f"server.{setting}_timeout_s".encode() in response.body
        await engine.requests[-1].hung_up()

    async def test_the_tier_and_relay_timeouts_do_not_apply_to_chat(self):
        engine = self.start_fake_llama(default=Reply("slow", delay=0.35))
        gateway = self.start_gateway(
            build_single_tier_config(engine, "timeout = 0.01", router="relay_timeout = 0.01")
        )
        assert (await gateway.send_chat()).text == "slow"

    async def receive_delayed_response(self, scripted):
        """Hold `scripted` until the client has two heartbeats, and return the final response."""
        engine = self.start_fake_llama()
        timing_settings = "hold_status_s = 0.05\nheartbeat_interval_s = 0.05"
        gateway = self.start_gateway(build_single_tier_config(engine, server=timing_settings))
        engine.script(Hold(scripted))
        response = await open_stream(gateway, b"\n\n")
        await self.wait_until(lambda: response.body.count(b"\n\n") > 1)
        engine.release()
        return await response.wait_until_closed()

    async def test_a_delayed_reply_follows_a_status_line_and_heartbeats(self):
        response = await self.receive_delayed_response("late")
        assert (response.status, response.text, response.is_complete) == (200, "late", True)

    async def test_a_delayed_error_follows_a_status_line_and_heartbeats(self):
        response = await self.receive_delayed_response(error(500, "boom"))
        assert (response.status, response.text, response.is_complete) == (200, "", False)
        assert response.error_code == "upstream_error"


class ClientDisconnectTests(GatewayTestCase):
    @parametrize_method(
        unstreamed=(CHAT_BODY, Hold()),
        before_output=(STREAM_BODY, Hold()),
        mid_stream=(STREAM_BODY, Reply("one two", hold_after=1)),
    )
    async def test_a_disconnect_cancels_the_engine_request_and_releases_the_slot(
        self, body, scripted
    ):
        engine = self.start_fake_llama()
        gateway = self.start_gateway(build_single_tier_config(engine, "max_concurrency = 1"))
        admission_queue = gateway.program.gateway.routing.tiers["local"].admission_queue
        engine.script(scripted)
        running = gateway.open_request("POST", CHAT_PATH, body)
        request = await engine.wait_for_request()
        if isinstance(scripted, Reply):
            await running.wait_for_body(b"one")
        queued = gateway.open_request("POST", CHAT_PATH, body)
        await self.wait_until(lambda: admission_queue.queued_count == 1)
        queued.abort_connection()
        await self.wait_until(lambda: admission_queue.queued_count == 0)
        running.abort_connection()
        await request.hung_up()
        assert admission_queue.active_count == 0
        assert len(engine.requests) == 1
        assert {record.outcome for record in gateway.records} == {"client_disconnected"}
        assert (await gateway.send_chat()).status == 200

    async def test_no_slot_leaks_on_aborts_timeouts_bad_requests_or_a_failing_observer(self):
        engine = self.start_fake_llama(default=Hold())
        config_text = build_single_tier_config(
            engine, "max_concurrency = 2", server="startup_timeout_s = 0.2"
        )
        gateway = self.start_gateway(config_text)
        for _ in range(5):
            running = gateway.open_request("POST", CHAT_PATH, STREAM_BODY)
            await engine.wait_for_request()
            running.abort_connection()
        pending_responses = [gateway.send_chat() for _ in range(5)]
        assert {(await pending).status for pending in pending_responses} == {504}
        assert {(await gateway.send_chat(messages=7)).status for _ in range(5)} == {400}
        engine.default = "Fine."
        gateway.program.inference.observers.append(lambda *_: 1 / 0)
        assert {(await gateway.send_chat()).status for _ in range(3)} == {200}
        assert len(self.flushLoggedErrors(ZeroDivisionError)) == 3
        gateway.program.inference.observers.pop()
        assert gateway.program.gateway.routing.tiers["local"].admission_queue.active_count == 0
        assert (await gateway.send_chat()).text == "Fine."

    async def test_a_stalled_client_applies_backpressure_until_it_resumes(self):
        engine = self.start_fake_llama(default=Reply(["x" * 20_000], ending="never"))
        gateway = self.start_gateway(build_single_tier_config(engine))
        response = await open_stream(gateway, b"x")
        response.transport.pauseProducing()
        (connection,) = gateway.program.server.connections
        await self.wait_until(lambda: connection.is_paused)
        assert len(connection.transport.dataBuffer) + connection.transport._tempDataLen < 2**20
        response.transport.resumeProducing()
        await self.wait_until(lambda: len(response.body) > 2**23)
        response.abort_connection()
        await engine.requests[0].hung_up()
