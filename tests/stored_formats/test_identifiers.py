"""Literal values that commit f652d36 computed. Never update them.

A different fingerprint makes all stored evidence stale. Clients store signatures and tool names in
their conversations, and send them back after an upgrade.
"""

import os

import pytest

from anvil.testing.processes import find_free_port
from tests.stored_formats.deployment import OPERATOR_TOKEN, StoredDeployment

# Between them, the two declared tiers set every key that is part of a fingerprint.
EXTRA_CONFIG = """
[[router.tiers]]
id = "declared"
base_url = "http://UPSTREAM/cloud/v1"
privacy = "cloud"
model = "declared-model"
context_limit = 32768
max_output_tokens = 2048
tool_support = false
modalities = ["text", "image"]
extra_body = { top_k = 40, chat_template_kwargs = { style = "café" } }
extra_body_defaults = { temperature = 0.5 }
strip_reasoning_history = true
engine = "vLLM"
quantization = "FP8"
params.fingerprint = { model_revision = "r2", image_digest = "sha256:abc" }

[[router.tiers]]
id = "anthropic"
base_url = "http://UPSTREAM/cloud/v1"
dialect = "anthropic"
privacy = "cloud"
direct = true
model = "anthropic-model"
context_limit = 200000
cost_input_per_mtok = 3
cost_output_per_mtok = 15
max_usd_per_day = 5

[[router.tiers]]
id = "vllm"
base_url = "http://UPSTREAM/vllm/v1"
metadata_source = "upstream"

[[router.tiers]]
id = "recipe"
base_url = "http://MULTIPLEXER/tiny/v1"
metadata_source = "upstream"

[serves]
listen = "MULTIPLEXER"

[[serves.recipes]]
id = "tiny"
command = ["./llama-server", "-m", "models/tiny-Q4_K_M.gguf", "--port", "{port}"]
env = { LLAMA_ARG_THREADS = "2", LLAMA_ARG_BATCH = "64" }
"""
MODEL_MTIME_NS = 1_700_000_000_123_456_000
USER_MESSAGE = {"role": "user", "content": "Hello"}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with StoredDeployment(tmp_path_factory.mktemp("identifiers")) as deployment:
        multiplexer_port = find_free_port()
        config = deployment.config_path.read_text() + EXTRA_CONFIG
        deployment.config_path.write_text(
            config.replace("UPSTREAM", deployment.upstream.address)
            .replace("MULTIPLEXER", f"127.0.0.1:{multiplexer_port}")
            .replace("[router.model_routes]", '[router.model_routes]\nllm.anthropic = "anthropic"'),
            "utf-8",
        )
        os.utime(deployment.directory / "models/tiny-Q4_K_M.gguf", ns=(0, MODEL_MTIME_NS))
        deployment.start_twistd("anvil-serves", multiplexer_port, "/health")
        deployment.start_gateway()
        yield deployment


@pytest.mark.parametrize(
    ("tier_id", "source", "expected_digest"),
    [
        ("cloud", "declared", "437d0dece05638e20cd4860a4000a1ee2e36d7f516c05ebb4579da9927f40e33"),
        (
            "declared",
            "declared",
            "9882ac6c658632a550bbdcadc82e9b9fe5106f2ff842e4960b1ffc943935675c",
        ),
        (
            "anthropic",
            "declared",
            "159bb0efd1aefb259a0151886d82a38687d00dae52d3f23ee0d5011229881aa8",
        ),
        ("small", "observed", "f2afce74665a84e4bd9ec1e646cd32ecb48541a9694b2ed787cbf173135c7501"),
        ("pool", "observed", "c773e9bf0bdcdb42bad7c4f968dee2e4bfd87abd8d36184e21cab7f4b9730c6e"),
        ("spare", "observed", "4452aacd3a56134a6a04bdb51eb6ada35b6fad2cabbf97f5fe9c547af8a88230"),
        ("vllm", "observed", "eb999a38b4960b1e5c59e32ac379d568686d49bd84d41b701f68897c1102d9a6"),
        ("recipe", "observed", "e87a5a8e07c8d99924799039d5f2cb1feaf3cbd117ef2ea2d512c8654eb9c4cc"),
    ],
    ids=["minimal", "all_keys", "anthropic", "llama.cpp", "replicas", "ollama", "vllm", "recipe"],
)
def test_tier_fingerprint(gateway, tier_id, source, expected_digest):
    tier = gateway.get_tier_status(tier_id)
    assert tier["fingerprint"] == f"sha256:{expected_digest}"
    assert tier["fingerprint_source"] == source


@pytest.mark.parametrize(
    ("alias", "expected_digest"),
    [("llm.large", "e243c60ddde1751a"), ("llm.small", "94d73da43898c509")],
    ids=["without_options", "with_options"],
)
def test_alias_options_digest(gateway, alias, expected_digest):
    aliases = gateway.send_request("/v1/admin/survey", token=OPERATOR_TOKEN).json["aliases"]
    assert aliases[alias]["options"] == expected_digest


def test_messages_response_marks_unsigned_thinking(gateway):
    body = {"model": "llm.large", "max_tokens": 2048, "messages": [USER_MESSAGE]}
    body["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    block = gateway.send_request("/v1/messages", body).json["content"][0]
    assert block["signature"] == "anvil-unsigned-v1"


@pytest.mark.parametrize(
    ("signature", "expected_types"),
    [("anvil-unsigned-v1", ["text"]), ("engine-signature", ["thinking", "text"])],
)
def test_only_signed_thinking_is_sent_to_anthropic(gateway, signature, expected_types):
    content = [
        {"type": "thinking", "thinking": "A greeting.", "signature": signature},
        {"type": "text", "text": "Hello."},
    ]
    messages = [USER_MESSAGE, {"role": "assistant", "content": content}, USER_MESSAGE]
    body = {"model": "llm.anthropic", "max_tokens": 64, "messages": messages}
    gateway.send_request("/v1/messages", body)
    blocks = gateway.upstream.inference_requests.pop()["messages"][1]["content"]
    assert [block["type"] for block in blocks] == expected_types


def test_responses_reasoning_has_the_prefix(gateway):
    body = {"model": "llm.large", "input": "Hello", "include": ["reasoning.encrypted_content"]}
    item = gateway.send_request("/v1/responses", body).json["output"][0]
    assert item["encrypted_content"] == "anvil-v1:"


def test_signature_is_extracted_from_encrypted_content(gateway):
    summary = [{"type": "summary_text", "text": "A greeting."}]
    reasoning = {"type": "reasoning", "summary": summary, "encrypted_content": "anvil-v1:c2ln"}
    items = [USER_MESSAGE, reasoning, {"role": "assistant", "content": "Hello."}, USER_MESSAGE]
    gateway.send_request("/v1/responses", {"model": "llm.anthropic", "input": items})
    block = gateway.upstream.inference_requests.pop()["messages"][1]["content"][0]
    assert block["signature"] == "c2ln"


def test_tool_call_id_is_encoded_for_anthropic(gateway):
    call = {"id": "read:0", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "read:0", "content": "Done."}
    messages = [USER_MESSAGE, {"role": "assistant", "tool_calls": [call]}, result]
    gateway.send_chat("llm.anthropic", messages=messages)
    block = gateway.upstream.inference_requests.pop()["messages"][1]["content"][0]
    assert block["id"] == "toolu_2dddf05adcfc0532d64a31fd"


@pytest.mark.parametrize(
    ("namespace", "expected_name"),
    [("files", "files__read"), ("n" * 64, "n" * 49 + "__read_8a2ee141")],
    ids=["short", "hashed"],
)
def test_namespaced_tool_name(gateway, namespace, expected_name):
    function = {"type": "function", "name": "read", "parameters": {"type": "object"}}
    tools = [{"type": "namespace", "name": namespace, "tools": [function]}]
    gateway.send_request("/v1/responses", {"model": "llm.large", "input": "Hello", "tools": tools})
    [tool] = gateway.upstream.inference_requests.pop()["tools"]
    assert tool["function"]["name"] == expected_name
