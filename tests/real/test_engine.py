"""The installed engine and the converted models produce correct results."""

import json
import urllib.request
from math import sumprod

import openai
import pytest

from anvil.provisioning.engine_install import install_engine

SENTENCES = ["Cats sleep a lot.", "Paris is the capital of France.", "Berlin is in Germany."]
QUESTION = "What is the capital of France?"


def test_an_installed_engine_needs_no_channel(tmp_path):
    engine = install_engine(should_use_gpu=False)
    assert install_engine(should_use_gpu=False, channel=tmp_path.as_uri()) == engine
    assert not engine.is_gpu_build


@pytest.mark.parametrize("model", ["135M", "360M"])
def test_a_converted_starter_model_answers_correctly(llama, model):
    client = openai.OpenAI(base_url=llama(model).base_url, api_key="none")
    reply = client.chat.completions.create(
        model="smol", messages=[{"role": "user", "content": QUESTION}], temperature=0, max_tokens=7
    )
    assert reply.choices[0].message.content == "The capital of France is Paris."


def test_a_question_is_embedded_nearest_to_its_answer(llama):
    client = openai.OpenAI(base_url=llama("embed").base_url, api_key="none")
    response = client.embeddings.create(model="smol", input=[QUESTION, *SENTENCES])
    question, *others = (item.embedding for item in response.data)
    cats, paris, berlin = (sumprod(question, other) for other in others)
    assert paris > berlin > cats


def test_the_reranker_puts_the_answer_first(llama):
    body = json.dumps({"query": QUESTION, "documents": SENTENCES}).encode()
    with urllib.request.urlopen(f"{llama('rerank').base_url}/rerank", body) as reply:
        assert json.load(reply)["results"][0]["index"] == 1
