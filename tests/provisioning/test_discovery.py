"""Discovery of running engines. These tests probe only ports that they opened."""

import pytest
from pytest_twisted import blockon, ensureDeferred
from twisted.internet import reactor

from anvil.config.loader import parse_config
from anvil.engines.metadata import EngineMetadata
from anvil.provisioning import config_generation
from anvil.provisioning.discovery import (
    DiscoveredEngine,
    EngineNotFoundError,
    discover_engines,
    inspect_engine,
)
from anvil.testing.llamacpp import FakeLlama, Response


@pytest.fixture
def start_engine():
    """Return a function that starts a fake engine, which is stopped after the test."""
    fakes = []

    def start_fake_llama(**settings):
        fakes.append(FakeLlama(**settings).start())
        return fakes[-1]

    yield start_fake_llama
    for fake in fakes:
        blockon(fake.stop())


async def discover_router_config(*fakes):
    engines = await discover_engines(reactor, [f"127.0.0.1:{fake.port}" for fake in fakes])
    return parse_config(config_generation.generate_engine_config(engines), "anvil.toml").router


async def expect_discovery_error(url):
    with pytest.raises(EngineNotFoundError) as raised:
        await inspect_engine(reactor, url)
    return str(raised.value)


@ensureDeferred
async def test_an_engine_with_one_model_uses_upstream_metadata(start_engine):
    first = start_engine(model="Smol.gguf")
    second = start_engine(model="smol", engine="vllm")
    router = await discover_router_config(first, second)
    assert router.model_routes == {
        "llm.primary": "smol",
        "llm.smol": "smol",
        "llm.smol-2": "smol-2",
    }
    assert [tier.metadata_source for tier in router.tiers] == ["upstream", "upstream"]
    assert first.requests == second.requests == []


@ensureDeferred
async def test_several_models_give_a_configured_tier_each(start_engine):
    fake = start_engine(engine="vllm", model="a/b", other_models=["c", "x-embed"], context=9000)
    router = await discover_router_config(fake)
    assert [(tier.model, tier.context_limit) for tier in router.tiers] == [
        ("a/b", 9000),
        ("c", 9000),
    ]


@ensureDeferred
async def test_an_unloaded_ollama_model_gets_a_context_that_is_never_too_large(start_engine):
    other_models = ["cold:latest", "gpt-oss:120b-cloud"]
    fake = start_engine(
        engine="ollama", model="warm:latest", other_models=other_models, context=16384
    )
    tiers = (await discover_router_config(fake)).tiers
    assert [(tier.id, tier.context_limit) for tier in tiers] == [
        ("warm", 16384),
        ("cold", 4096),
    ]


@pytest.mark.parametrize(
    "show_body", [{"capabilities": ["embedding"]}, {"remote_host": "https://cloud.invalid"}]
)
@ensureDeferred
async def test_ollama_embedding_and_remote_models_are_excluded(start_engine, show_body):
    fake = start_engine(engine="ollama", overrides={"/api/show": Response(200, show_body)})
    assert "no local chat model" in await expect_discovery_error(fake.url)


@ensureDeferred
async def test_ollama_is_identified_for_a_model_in_any_namespace(start_engine):
    name = "hf.co/someone/m-GGUF:Q4_K_M"
    fake = start_engine(engine="ollama", model=name, other_models=["team/big:120b-cloud"])
    [model] = (await inspect_engine(reactor, fake.url)).models
    assert (model.model, model.engine, model.context_limit) == (name, "ollama", fake.context)


@ensureDeferred
async def test_an_unknown_server_is_accepted_only_with_an_explicit_url(start_engine):
    listing = Response(200, {"data": [{"id": "paid-model", "owned_by": "openai"}]})
    fake = start_engine(engine="vllm", overrides={"/v1/models": listing})
    assert await discover_engines(reactor, [fake.url]) == []
    assert (await inspect_engine(reactor, fake.url)).models


@pytest.mark.parametrize("url_template", ["http://{}", "http://{}/", "http://{}/v1/", "{}"])
@ensureDeferred
async def test_the_scheme_and_the_v1_suffix_are_optional(start_engine, url_template):
    address = f"127.0.0.1:{start_engine().port}"
    engine = await inspect_engine(reactor, url_template.format(address))
    assert engine.url == f"http://{address}/v1"


@ensureDeferred
async def test_a_url_with_a_password_is_rejected_without_showing_it(start_engine):
    url = f"http://me:secret@127.0.0.1:{start_engine().port}"
    assert "secret" not in await expect_discovery_error(url)


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (Response(200, "<html>"), "not a JSON object"),
        (Response(404, {}), "answered 404"),
        (Response(401, {}), "requires an API key"),
        (Response(503, {}), "may be loading"),
    ],
)
@ensureDeferred
async def test_a_non_engine_is_skipped_or_reported(start_engine, response, expected_message):
    fake = start_engine(overrides={"/v1/models": response})
    assert await discover_engines(reactor, [fake.url]) == []
    assert expected_message in await expect_discovery_error(fake.url)


@ensureDeferred
async def test_the_config_names_the_key_variable_and_omits_the_key(start_engine, monkeypatch):
    monkeypatch.setenv("DISCOVERY_KEY", "canary")
    fake = start_engine(engine="vllm", api_key="canary")
    text = config_generation.generate_engine_config(
        [await inspect_engine(reactor, fake.url, "DISCOVERY_KEY")]
    )
    assert fake.probes[0].headers["authorization"] == "Bearer canary"
    assert 'auth_env = "DISCOVERY_KEY"' in text
    assert "canary" not in text


def test_a_public_address_is_never_configured_as_local():
    public_engine = DiscoveredEngine(
        url="https://a.invalid/v1",
        models=(EngineMetadata(model="m"),),
        has_upstream_metadata=True,
    )
    with pytest.raises(EngineNotFoundError, match="outside your own network"):
        config_generation.generate_engine_config([public_engine])
