"""Step 6's rules, over real sockets."""

from twisted.internet.task import deferLater

from anvil.gateway.cost import HIDDEN_TOKENS_PER_S
from anvil.testing.gateway import GatewayTestCase, build_single_tier_config
from anvil.testing.llamacpp import Hold, Reply, error
from tests.gateway.test_readiness import build_configured_tier, start_tls_engine

TOOL = {"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 100_000}}
IMAGE_FIELDS = {"messages": [{"role": "user", "content": [IMAGE, IMAGE]}]}
IMAGE_LIMIT_TEMPLATE = (
    "params.capacity = { media_admission_enabled = true, image_limit = %d,"
    " video_limit = 0, image_tokens_estimate = 3000, video_tokens_estimate = 0 }"
)
OUTPUT_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "n_predict")


def get_sent_limits(engine):
    return {
        engine.requests[-1].json[key]
        for key in OUTPUT_LIMIT_FIELDS
        if key in engine.requests[-1].json
    }


class OutputLimitTests(GatewayTestCase):
    async def send_to_limited_tier(self, **fields):
        """Return the output limits that the engine received, and the response headers."""
        engine = self.start_fake_llama()
        gateway = self.start_gateway(build_single_tier_config(engine, "max_output_tokens = 50"))
        response = await gateway.send_chat(**fields)
        return get_sent_limits(engine), response.headers

    async def assert_clamped(self, field_name):
        sent_limits, headers = await self.send_to_limited_tier(**{field_name: 900})
        assert sent_limits == {50}
        assert headers["x-anvil-max-tokens-requested"] == "900"
        assert headers["x-anvil-max-tokens-applied"] == "50"

    async def assert_sent_without_warning(self, expected_limit, **fields):
        sent_limits, headers = await self.send_to_limited_tier(**fields)
        assert sent_limits == {expected_limit}
        assert "x-anvil-warning" not in headers

    async def test_max_tokens_is_clamped_to_the_tier_limit(self):
        await self.assert_clamped("max_tokens")

    async def test_max_completion_tokens_is_clamped_to_the_tier_limit(self):
        await self.assert_clamped("max_completion_tokens")

    async def test_n_predict_is_clamped_to_the_tier_limit(self):
        await self.assert_clamped("n_predict")

    async def test_a_request_without_a_limit_gets_the_tier_limit(self):
        await self.assert_sent_without_warning(50)

    async def test_a_negative_limit_becomes_the_tier_limit(self):
        await self.assert_sent_without_warning(50, n_predict=-1)

    async def test_a_limit_below_the_tier_limit_is_unchanged(self):
        await self.assert_sent_without_warning(7, max_tokens=7)

    async def test_the_tier_limit_applies_to_extra_body(self):
        engine = self.start_fake_llama()
        gateway = self.start_gateway(build_single_tier_config(engine, "max_output_tokens = 50"))
        await gateway.send_chat()
        gateway.reload_config(
            build_single_tier_config(
                engine, "max_output_tokens = 50\nextra_body = { n_predict = 900 }"
            )
        )
        await gateway.send_chat()
        assert get_sent_limits(engine) == {50}

    async def test_precedence_is_extra_body_then_caller_then_alias_then_tier(self):
        engine = self.start_fake_llama()
        settings = "extra_body = { a = 1 }\nextra_body_defaults = { b = 1, c = 1, d = 1 }"
        options = (
            '[router.alias_options."llm.primary"]\nthinking = false\nextra_body_defaults.c = 2'
        )
        gateway = self.start_gateway(build_single_tier_config(engine, settings) + options)
        await gateway.send_chat(a=3, b=3)
        request_body = engine.requests[0].json
        assert [request_body[key] for key in "abcd"] == [1, 3, 2, 1]
        assert request_body["chat_template_kwargs"] == {"enable_thinking": False}

    async def test_the_output_limit_is_lowered_to_the_remaining_context(self):
        engine = self.start_fake_llama(context=24_000)
        gateway = self.start_gateway(build_single_tier_config(engine))
        response = await gateway.send_chat("word " * 15_000, max_tokens=30_000)
        (sent_limit,) = get_sent_limits(engine)
        assert 8000 < sent_limit <= 24_000 - response.json["usage"]["prompt_tokens"]


class ContextLimitTests(GatewayTestCase):
    async def test_near_the_limit_the_engines_tokenizer_decides(self):
        engine = self.start_fake_llama(context=1000)
        gateway = self.start_gateway(build_single_tier_config(engine))
        assert (await gateway.send_chat("absolute " * 900)).status == 200
        error_response = await gateway.send_chat("a " * 1100 + "considerable " * 50)
        assert error_response.status == 400
        assert error_response.error_code == "context_length_exceeded"
        assert error_response.json["error"]["message"].startswith("prompt is too long: 1215 ")
        assert len(engine.requests) == 1

    async def test_far_from_the_limit_the_tokenizer_is_not_called(self):
        engine = self.start_fake_llama(context=1000)
        gateway = self.start_gateway(build_single_tier_config(engine))
        assert (await gateway.send_chat("short")).status == 200
        result = {"role": "tool", "tool_call_id": "1", "content": "word " * 50_000}
        assert (await gateway.send_chat(messages=[result])).error_code == "context_length_exceeded"
        assert {probe.path for probe in engine.probes} == {"/v1/models", "/props"}

    async def test_without_a_tokenizer_only_a_certain_overflow_is_rejected(self):
        engine = self.start_fake_llama(
            context=1000, overrides={"/apply-template": error(404, "no")}
        )
        gateway = self.start_gateway(build_single_tier_config(engine))
        assert (await gateway.send_chat("considerable " * 400)).status == 200

    async def test_ollama_prompts_are_checked_against_the_upper_estimate(self):
        engine = self.start_fake_llama(engine="ollama", context=1000)
        gateway = self.start_gateway(build_configured_tier(engine, 'model = "fake"'))
        response = await gateway.send_chat("considerable " * 400)
        assert response.error_code == "context_length_exceeded"
        engine.script(Reply("cut", prompt_tokens=5))
        assert (await gateway.send_chat("word " * 300)).error_code == "context_length_exceeded"


class FeatureCheckTests(GatewayTestCase):
    async def assert_error_code(self, modalities, settings, fields, expected_code):
        """Check the 400 error for `fields`. An `expected_code` of None means it is relayed."""
        engine = self.start_fake_llama(modalities=modalities, context=4096)
        gateway = self.start_gateway(build_single_tier_config(engine, settings))
        response = await gateway.send_chat(**fields)
        assert (response.error_code if response.status == 400 else None) == expected_code
        assert bool(engine.requests) == (expected_code is None)

    async def test_tools_require_tool_support(self):
        await self.assert_error_code(
            (), "tool_support = false", {"tools": [TOOL]}, "tools_unsupported"
        )

    async def test_images_require_engine_support(self):
        await self.assert_error_code(
            (), 'modalities = ["text", "image"]', IMAGE_FIELDS, "modality_unsupported"
        )

    async def test_images_require_the_configured_modality(self):
        await self.assert_error_code(
            ["vision"], 'modalities = ["text"]', IMAGE_FIELDS, "modality_unsupported"
        )

    async def test_the_image_count_is_limited(self):
        await self.assert_error_code(
            ["vision"], IMAGE_LIMIT_TEMPLATE % 1, IMAGE_FIELDS, "media_limit_exceeded"
        )

    async def test_image_tokens_count_against_the_context_limit(self):
        await self.assert_error_code(
            ["vision"], IMAGE_LIMIT_TEMPLATE % 2, IMAGE_FIELDS, "context_length_exceeded"
        )

    async def test_supported_images_are_relayed(self):
        await self.assert_error_code(["vision"], "", IMAGE_FIELDS, None)


class CloudTierTests(GatewayTestCase):
    CLOUD_SETTINGS = """
        privacy = "cloud"
        model = "big"
        cost_input_per_mtok = 1000
        cost_output_per_mtok = 1000
        max_usd_per_day = 1
    """

    def start_direct_gateway(self, engine, extra_settings=""):
        settings = f"{self.CLOUD_SETTINGS}direct = true\n{extra_settings}"
        return self.start_gateway(build_configured_tier(engine, settings))

    async def test_a_cloud_alias_without_direct_is_unlisted_forbidden_and_not_probed(self):
        engine = self.start_fake_llama()
        gateway = self.start_gateway(build_configured_tier(engine, self.CLOUD_SETTINGS))
        assert (await gateway.get("/v1/models")).json["data"] == []
        assert (await gateway.send_chat()).status == 403
        response = await gateway.send_chat(model="other")
        assert "llm.primary" not in response.json["error"]["message"]
        assert engine.requests == engine.probes == []

    async def test_a_cloud_tier_whose_key_is_unset_is_unavailable(self):
        gateway = self.start_direct_gateway(self.start_fake_llama(), 'auth_env = "UNSET_KEY"')
        assert (await gateway.send_chat()).error_code == "tier_key_missing"

    async def test_accepted_requests_are_charged_and_cannot_exceed_the_budget(self):
        engine = self.start_fake_llama(
            default=Reply("hi", prompt_tokens=100, completion_tokens=300)
        )
        gateway = self.start_direct_gateway(engine)
        engine.script(error(400, "free", "invalid_request_error"))
        statuses = [(await gateway.send_chat(max_tokens=300)).status for _ in range(4)]
        assert statuses == [400, 200, 200, 503] and len(engine.requests) == 3
        assert [record.attempts[0].cost_usd for record in gateway.records] == [0, 0.4, 0.4, 0]

    async def test_a_truncated_reply_is_charged(self):
        engine = self.start_fake_llama(default=Reply("one two", ending="cut"))
        gateway = self.start_direct_gateway(engine)
        await gateway.send_chat(max_tokens=300, stream=True)
        assert 0 < gateway.program.gateway.limit_store.get_spent_usd("local") < 0.4

    async def test_hidden_reasoning_is_charged_when_the_caller_disconnects(self):
        engine = self.start_fake_llama(default=Hold())
        gateway = self.start_direct_gateway(engine)
        body = {"model": "llm.primary", "prompt": "Hi", "max_tokens": 300, "stream": True}
        response = gateway.open_request("POST", "/v1/completions", body)
        await engine.wait_for_request()
        await deferLater(self.reactor, 0.2)
        response.abort_connection()
        await self.wait_until(lambda: gateway.records)
        assert (
            gateway.program.gateway.limit_store.get_spent_usd("local")
            >= 0.2 * HIDDEN_TOKENS_PER_S / 1000
        )

    async def send_over_tls(self, *, is_trusted):
        """Return the response status and the amount charged."""
        engine, ca_setting = start_tls_engine(self, "127.0.0.1")
        gateway = self.start_direct_gateway(engine, ca_setting if is_trusted else "")
        response = await gateway.send_chat(max_tokens=300)
        return response.status, gateway.program.gateway.limit_store.get_spent_usd("local")

    async def test_a_failed_tls_handshake_is_not_charged(self):
        assert await self.send_over_tls(is_trusted=False) == (502, 0)

    async def test_a_request_after_a_tls_handshake_is_charged(self):
        status, spent_usd = await self.send_over_tls(is_trusted=True)
        assert status == 200 and spent_usd > 0

    async def test_a_choice_count_that_overflows_a_float_is_rejected(self):
        engine = self.start_fake_llama()
        gateway = self.start_direct_gateway(engine)
        assert (await gateway.send_chat(n=10**400)).status in (400, 503)
        assert engine.requests == []
