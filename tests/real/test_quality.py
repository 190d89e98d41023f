"""Presets on `twistd anvil` and real llama.cpp."""

import openai
import pytest

STORY = [{"role": "user", "content": "Write a long story about a lighthouse."}]


@pytest.fixture
def client(llama, anvil):
    engine = llama()
    tiers = "".join(
        f"""
        [[router.tiers]]
        id = "{name}"
        base_url = "{engine.base_url}"
        metadata_source = "upstream"
        max_output_tokens = {max_tokens}
        """
        for name, max_tokens in (("fast", 8), ("heavy", 64))
    )
    gateway = anvil(
        f"""{tiers}
        [router.model_routes]
        llm.fast = "fast"
        llm.heavy = "heavy"
        [quality]
        ladder = ["llm.fast", "llm.heavy"]
        """
    )
    with openai.OpenAI(base_url=gateway.base_url, api_key="none", max_retries=0) as client:
        yield client


@pytest.mark.parametrize(("max_tokens", "expected_tier"), [(4, "fast"), (32, "heavy")])
def test_a_reply_escalates_only_if_the_tier_limit_truncates_it(client, max_tokens, expected_tier):
    response = client.chat.completions.with_raw_response.create(
        model="anvil/auto", messages=STORY, max_tokens=max_tokens, temperature=0
    )
    assert response.headers["x-anvil-tier"] == expected_tier
    assert response.headers["x-anvil-work-class"] == "chat"
    assert response.parse().usage.completion_tokens == max_tokens


def test_planning_is_rejected_without_an_eligible_rung(client):
    with pytest.raises(openai.InternalServerError, match="No rung may take planning"):
        client.chat.completions.create(model="anvil/planning", messages=STORY)
