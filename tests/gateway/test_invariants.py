"""The gateway's invariants, for generated traffic and engine failures over real sockets."""

import random

from hypothesis import given
from hypothesis import strategies as st

from anvil.config.sections.router import TierConfig
from anvil.dialects.interfaces import TokenEstimate
from anvil.engines.metadata import EngineMetadata
from anvil.errors.api import ApiError
from anvil.gateway import policy
from anvil.gateway.tiers.served_model import resolve_served_model
from anvil.testing.gateway import GatewayTestCase
from anvil.testing.llamacpp import Raw, Reply, error

ENGINE_FAILURES = [
    error(500, "boom"),
    error(503, "busy"),
    Raw(then="reset"),
    Reply("a b", ending="cut"),
]
SURFACE_BY_PATH = {
    "/v1/chat/completions": "chat",
    "/v1/messages": "chat",
    "/v1/responses": "chat",
    "/v1/embeddings": "embedding",
    "/v1/rerank": "rerank",
    "/v1/audio/speech": "tts",
}
ROUTES = {"llm.a": "a", "llm.also-a": "a", "llm.b": "b", "llm.pool": "pool"}
SURFACE_BY_MODEL = dict.fromkeys(ROUTES, "chat") | {
    "embed": "embedding",
    "rank": "rerank",
    "speech": "tts",
}
UNKNOWN_MODELS = ["a", "pool", "model-a", "spare", "llm", "llm.a.b", "anvil/llm.a", "llm.a\0", "*"]


def build_request_body(path, model, marker):
    messages = [{"role": "user", "content": marker}]
    return {"model": model} | {
        "/v1/chat/completions": {"messages": messages},
        "/v1/messages": {"messages": messages, "max_tokens": 9},
        "/v1/responses": {"input": marker},
        "/v1/embeddings": {"input": marker},
        "/v1/rerank": {"query": marker, "documents": ["d"]},
        "/v1/audio/speech": {"input": marker, "voice": "v"},
    }[path]


class RoutingInvariantTests(GatewayTestCase):
    def setUp(self):
        names = ["a", "b", "pool0", "pool1", "spare", "embed", "rank", "speech"]
        self.engines = {
            name: self.start_fake_llama(model=f"model-{name.rstrip('01')}") for name in names
        }
        urls = {name: f'base_url = "{engine.base_url}"' for name, engine in self.engines.items()}
        upstream = 'metadata_source = "upstream"'
        self.anvil = self.start_gateway(f"""
            [router]
            tiers = [
              {{ id = "a", {urls["a"]}, {upstream} }},
              {{ id = "b", {urls["b"]}, {upstream}, max_concurrency = 2 }},
              {{ id = "spare", {urls["spare"]}, {upstream} }},
              {{ id = "pool", model = "model-pool", context_limit = 999, replicas = [
                {{ id = "m0", {urls["pool0"]} }}, {{ id = "m1", {urls["pool1"]} }} ] }},
            ]
            purpose_models = [
              {{ id = "e", kind = "embedding", model = "embed", {urls["embed"]} }},
              {{ id = "r", kind = "rerank", model = "rank", {urls["rank"]} }},
            ]
            audio_routes = [{{ id = "s", purpose = "tts", model = "speech", {urls["speech"]} }}]
            [router.model_routes]
            {"\n".join(f'"{alias}" = "{tier}"' for alias, tier in ROUTES.items())}
        """)

    async def test_a_request_reaches_its_tier_exactly_once_or_reaches_no_engine(self):
        rng, requests = random.Random(1), []
        for engine in self.engines.values():
            engine.default = lambda _: rng.choice([*ENGINE_FAILURES, "ok", "ok"])
        initial_state = self.anvil.config_path.read_bytes(), self.anvil.program.gateway.routing
        for index in range(400):
            path = rng.choice(list(SURFACE_BY_PATH))
            name = rng.choice([*SURFACE_BY_MODEL, *SURFACE_BY_MODEL, *UNKNOWN_MODELS])
            name_variant = rng.choice([name, name.upper(), f" {name}\t"])
            body = build_request_body(path, name_variant, f"<{index}>")
            if SURFACE_BY_PATH[path] == "chat":
                body["stream"] = rng.random() < 0.5
            requests.append((path, name, self.anvil.post(path, body)))
        responses = [await response for _, _, response in requests]

        for index, ((path, name, _), response) in enumerate(zip(requests, responses, strict=True)):
            received_by = [
                (engine_name.rstrip("01"), request.json["model"])
                for engine_name, engine in self.engines.items()
                for request in engine.requests
                if b"<%d>" % index in request.body
            ]
            if SURFACE_BY_MODEL.get(name) != SURFACE_BY_PATH[path]:
                assert (response.status, received_by) == (404, []), (path, name)
            elif name in ROUTES:
                assert received_by == [(ROUTES[name], f"model-{ROUTES[name]}")], response.body
            else:
                assert received_by == [(name, name)]
        probes = {
            (probe.method, probe.path)
            for engine in self.engines.values()
            for probe in engine.probes
        }
        assert probes == {("GET", "/v1/models"), ("GET", "/props")}
        assert initial_state == (
            self.anvil.config_path.read_bytes(),
            self.anvil.program.gateway.routing,
        )

    async def test_a_tier_that_is_down_does_not_fall_back_to_another(self):
        await self.engines["a"].stop()
        assert (await self.anvil.send_chat(model="llm.a")).status == 503
        assert (await self.anvil.send_chat(model="llm.b")).status == 200
        assert sum(len(engine.requests) for engine in self.engines.values()) == 1


modality_sets = st.frozensets(st.sampled_from(["image", "video", "audio"]))
context_limits = st.integers(100, 10**6)


@given(
    context_limits,
    st.none() | modality_sets,
    st.lists(st.tuples(st.none() | context_limits, st.none() | modality_sets)),
)
def test_metadata_never_raises_a_limit_or_enables_a_feature(context_limit, modalities, reports):
    tier = TierConfig(
        id="t", model="m", context_limit=context_limit, modalities=modalities and tuple(modalities)
    )
    served_model = resolve_served_model(
        tier,
        [
            EngineMetadata(model="x", context_limit=reported_limit, modalities=reported_modalities)
            for reported_limit, reported_modalities in reports
        ],
    )
    assert served_model.model == "m" and served_model.context_limit <= context_limit
    assert modalities is None or served_model.modalities <= {"text", *modalities}


@given(context_limits, st.lists(context_limits, min_size=3, max_size=3), st.integers(1, 10**6))
def test_only_a_certain_overflow_is_rejected_and_no_limit_is_raised(
    context_limit, token_counts, requested_limit
):
    estimate = TokenEstimate(*sorted(token_counts))
    served_model = resolve_served_model(
        TierConfig(id="t", model="m", context_limit=context_limit), []
    )
    try:
        limit = policy.fit_output_limit(estimate, served_model, requested_limit)
    except ApiError:
        assert estimate.lower_bound + min(requested_limit, policy.MIN_OUTPUT_TOKENS) > context_limit
    else:
        assert 0 < limit <= requested_limit and estimate.lower_bound + limit <= context_limit
