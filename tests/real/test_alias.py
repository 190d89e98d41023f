"""The official client, `twistd anvil` and a real llama.cpp that is replaced during the test."""

import time

import openai
import pytest

ALIAS = "llm.primary"
PROBE_INTERVAL_S = 1
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
LONG_MESSAGES = [{"role": "user", "content": "word " * 700}]


def build_config(engine):
    return f"""
        [router]
        availability_probe_interval = {PROBE_INTERVAL_S}

        [[router.tiers]]
        id = "local"
        base_url = "{engine.base_url}"
        metadata_source = "upstream"

        [router.model_routes]
        {ALIAS} = "local"
    """


def fetch_streamed_text(client):
    stream = client.chat.completions.create(
        model=ALIAS, messages=QUESTION, temperature=0, max_tokens=12, stream=True
    )
    chunks = list(stream)
    assert len(chunks) > 3
    assert {chunk.model for chunk in chunks} == {ALIAS}
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def test_an_alias_follows_its_engine_to_another_model_and_context(llama, anvil):
    first = llama(name="first", context=512)
    gateway = anvil(
        build_config(first), server='auth_env = "TOKEN"', env={"TOKEN": "a-callers-token"}
    )
    client = openai.OpenAI(base_url=gateway.base_url, api_key="a-callers-token", max_retries=0)
    assert "Paris" in fetch_streamed_text(client)
    assert client.models.retrieve(ALIAS).context_window == 512
    with pytest.raises(openai.BadRequestError, match="context"):
        client.chat.completions.create(model=ALIAS, messages=LONG_MESSAGES, max_tokens=1)

    first.stop_process()
    with pytest.raises(openai.InternalServerError) as raised:
        fetch_streamed_text(client)
    assert raised.value.status_code == 503

    llama(name="second", context=1024, port=first.port)
    time.sleep(PROBE_INTERVAL_S)
    assert "Paris" in fetch_streamed_text(client)
    assert client.models.retrieve(ALIAS).context_window == 1024
    completion = client.chat.completions.create(model=ALIAS, messages=LONG_MESSAGES, max_tokens=1)
    assert completion.usage.prompt_tokens > 700
