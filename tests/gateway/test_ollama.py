"""Ollama-specific behaviour, over real sockets."""

from anvil.testing.gateway import GatewayTestCase
from anvil.testing.llamacpp import Reply, Response
from tests.gateway.test_policy import IMAGE
from tests.gateway.test_readiness import build_configured_tier, get_live_tier

MODEL = "smol:135m"


class OllamaTierTests(GatewayTestCase):
    def start_ollama_gateway(self, show_response=None, *, is_loaded=True, model=MODEL):
        self.engine = engine = self.start_fake_llama(
            engine="ollama", model=MODEL, other_models=["b:1b"]
        )
        engine.context = 1000
        if show_response:
            engine.overrides["/api/show"] = Response(200, show_response)
        if not is_loaded:
            engine.overrides["/api/ps"] = Response(200, {"models": []})
            engine.overrides["/api/generate"] = self.load_model
        return self.start_gateway(build_configured_tier(engine, f'model = "{model}"'))

    def load_model(self, request):
        assert request.json == {"model": MODEL}
        del self.engine.overrides["/api/ps"]
        return Response(200, {"done_reason": "load"})

    def count_probes(self, path):
        return [probe.path for probe in self.engine.probes].count(path)

    async def test_an_unloaded_models_context_limit_is_probed_before_a_long_prompt_is_sent(self):
        gateway = self.start_ollama_gateway(is_loaded=False)
        assert (await gateway.send_chat("short")).status == 200
        assert self.count_probes("/api/generate") == 0
        for _ in range(2):
            response = await gateway.send_chat("word " * 1100)
            assert "> 1000 maximum" in response.json["error"]["message"]
        assert (self.count_probes("/api/generate"), len(self.engine.requests)) == (1, 1)
        assert self.count_probes("/api/show") == 1

    async def test_truncation_is_detected_when_the_context_limit_is_unknown(self):
        gateway = self.start_ollama_gateway(is_loaded=False)
        self.engine.overrides["/api/generate"] = Response(404, {})
        self.engine.script(Reply("cut", prompt_tokens=200))
        assert (await gateway.send_chat("word " * 800)).error_code == "context_length_exceeded"

    async def test_num_ctx_gives_the_context_limit_of_an_unloaded_model(self):
        gateway = self.start_ollama_gateway(
            {"parameters": "top_k     20\nnum_ctx     2048"}, is_loaded=False
        )
        assert (await gateway.get("/v1/models/llm.primary")).json["context_window"] == 2048

    async def test_model_names_are_case_insensitive(self):
        gateway = self.start_ollama_gateway(model="Smol:135M")
        await gateway.send_chat()
        assert get_live_tier(gateway).served_model.engine == "ollama"

    async def get_sent_effort(self, capabilities):
        gateway = self.start_ollama_gateway({"capabilities": capabilities})
        await gateway.send_chat(reasoning_effort="xhigh")
        return self.engine.requests[0].json.get("reasoning_effort")

    async def test_a_model_without_thinking_receives_no_effort(self):
        assert await self.get_sent_effort(["completion"]) is None

    async def test_a_model_with_thinking_receives_an_effort(self):
        assert await self.get_sent_effort(["completion", "thinking"]) == "high"

    async def test_an_image_for_a_model_without_vision_is_refused(self):
        response = await self.start_ollama_gateway().send_chat(
            messages=[{"role": "user", "content": [IMAGE]}]
        )
        assert response.error_code == "modality_unsupported"

    async def test_a_local_tier_never_reaches_a_model_that_is_forwarded(self):
        gateway = self.start_ollama_gateway({"remote_host": "https://cloud.invalid"})
        response = await gateway.send_chat()
        assert (response.status, response.error_code) == (503, "tier_not_local")
        assert self.engine.requests == []
