"""Real Ollama behind anvil. These tests run only if `ollama` is on the PATH."""

import shutil
import subprocess
import tomllib
from math import sumprod
from pathlib import Path

import httpx2
import pytest

from anvil.testing.processes import ServerProcess, find_free_port, start_anvil
from tests.cli.up_process import run_command, start_anvil_up
from tests.dialects.sdk_clients import parse_with_sdk
from tests.dialects.support import (
    CHAT,
    CLIENT_PATHS,
    MESSAGES,
    RESPONSES,
    make_request,
    make_tool,
    make_tool_exchange,
    make_user_message,
)
from tests.real.servers import get_model_path

OLLAMA = shutil.which("ollama")
pytestmark = pytest.mark.skipif(not OLLAMA, reason="ollama is not on the PATH")

CONTEXT_TOKENS = 1024
HTTP_OPTIONS = {"timeout": 300, "trust_env": False}
PLAIN_MODEL, TOOL_MODEL = "someone/smol:135m", "tools"
CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
TEMPLATES = {
    PLAIN_MODEL: CHATML + "<|im_start|>assistant\n",
    TOOL_MODEL: Path(__file__).with_name("ollama.tmpl").read_text().removesuffix("\n"),
}
TIERS = {
    "plain": (PLAIN_MODEL, "openai"),
    "tools": (TOOL_MODEL, "openai"),
    "native": (TOOL_MODEL, "anthropic"),
}
QUESTION = [make_user_message("What is the capital of France?")]
# The request fields that enable thinking, and those that disable it.
THINKING_FIELDS = {
    CHAT: ({"reasoning_effort": "minimal"}, {"reasoning_effort": "none"}),
    MESSAGES: ({"thinking": {"type": "adaptive"}}, {"thinking": {"type": "disabled"}}),
    RESPONSES: ({"reasoning": {"effort": "xhigh"}}, {"reasoning": {"effort": "none"}}),
}
parametrize_path = pytest.mark.parametrize("path", CLIENT_PATHS)
parametrize_alias = pytest.mark.parametrize("alias", ["tools", "native"])


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("ollama"), find_free_port()
    env = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(directory)}
    env |= {"OLLAMA_CONTEXT_LENGTH": str(CONTEXT_TOKENS)}
    modelfiles = {
        name: f'FROM {get_model_path("135M")}\nTEMPLATE """{template}"""\nPARAMETER stop <|im_end|>'
        for name, template in TEMPLATES.items()
    } | {"vectors": f"FROM {get_model_path('embed')}"}
    with ServerProcess([OLLAMA, "serve"], port, directory, env) as server:
        server.wait_until_ready("/api/version")
        for name, modelfile in modelfiles.items():
            (directory / "Modelfile").write_text(f"{modelfile}\nPARAMETER num_thread 1\n")
            command = [OLLAMA, "create", name]
            subprocess.run(command, cwd=directory, env=env, check=True, capture_output=True)
        yield server


def build_config(ollama):
    """Return a config whose tiers omit `engine`, and declare far more than the real context."""
    tiers = "".join(
        f"""
        [[router.tiers]]
        id = "{name}"
        base_url = "{ollama.base_url}"
        model = "{model}"
        dialect = "{dialect}"
        context_limit = 131072
        max_output_tokens = 40
        """
        for name, (model, dialect) in TIERS.items()
    )
    return f"""
        [router]
        availability_probe_timeout = 30
        {tiers}
        [[router.purpose_models]]
        id = "vectors"
        kind = "embedding"
        model = "vectors"
        base_url = "{ollama.base_url}"
        [router.model_routes]
    """ + "".join(f'{name} = "{name}"\n' for name in TIERS)


@pytest.fixture(scope="module")
def gateway(ollama, tmp_path_factory):
    with start_anvil(tmp_path_factory.mktemp("anvil"), build_config(ollama)) as server:
        yield server


def post_json(server, path, body):
    return httpx2.post(server.url + path, json=body, **HTTP_OPTIONS)


def send_request(gateway, path, alias, history=QUESTION, stream=False, **fields):
    body = make_request(path, history, model=alias, stream=stream, temperature=0, **fields)
    response = post_json(gateway, path, body)
    assert response.status_code == 200, response.text
    return parse_with_sdk(path, response.content, stream)


def unload_models(ollama):
    while loaded := httpx2.get(f"{ollama.url}/api/ps", **HTTP_OPTIONS).json()["models"]:
        post_json(ollama, "/api/generate", {"model": loaded[0]["name"], "keep_alive": 0})


@parametrize_alias
@parametrize_path
def test_streamed_and_non_streamed_replies_are_equal(gateway, alias, path):
    plain, streamed = (
        send_request(gateway, path, alias, stream=stream, **THINKING_FIELDS[path][1])
        for stream in (False, True)
    )
    assert "Paris" in plain.text
    assert (streamed.text, streamed.finish_reason) == (plain.text, plain.finish_reason)
    assert streamed.thinking == ""


@parametrize_alias
@parametrize_path
def test_thinking_can_be_enabled(gateway, alias, path):
    limit = {"max_output_tokens" if path == RESPONSES else "max_tokens": 4}
    assert send_request(gateway, path, alias, **limit, **THINKING_FIELDS[path][0]).thinking


@parametrize_alias
@parametrize_path
def test_a_tool_is_called_unless_tool_choice_is_none(gateway, alias, path):
    """The history shows the same call twice, because the model is not trained to call tools."""
    question = make_user_message("Size of oak.c?")
    history = [
        question,
        make_tool_exchange(path, "k1")[0],
        question,
        make_tool_exchange(path, "k2")[0],
        question,
    ]
    reply = send_request(gateway, path, alias, history, stream=True, tools=[make_tool(path)])
    assert [call[1:] for call in reply.tool_calls] == [("stat", {"f": "oak.c"})]
    assert reply.finish_reason == "tool_calls"
    fields = {
        "tool_choice": {"type": "none"} if path == MESSAGES else "none",
        **THINKING_FIELDS[path][1],
    }
    assert not send_request(
        gateway, path, alias, history, tools=[make_tool(path)], **fields
    ).tool_calls


@parametrize_path
def test_a_model_without_reasoning_answers_a_request_for_reasoning(gateway, path):
    assert "Paris" in send_request(gateway, path, "plain", **THINKING_FIELDS[path][0]).text


@pytest.mark.parametrize(
    ("fields", "expected_tokens"), [({"max_completion_tokens": 3}, 3), ({"n_predict": 900}, 40)]
)
def test_the_output_limit_applies_to_every_limit_field(gateway, fields, expected_tokens):
    story = [make_user_message("Write a long story.")]
    reply = send_request(gateway, CHAT, "plain", story, **fields)
    assert (reply.finish_reason, reply.usage[2]) == ("length", expected_tokens)


def test_a_developer_message_is_included_in_the_prompt(gateway):
    developer_message = {"role": "developer", "content": "word " * 50}
    baseline, with_message = (
        send_request(gateway, CHAT, "plain", [*prefix, *QUESTION])
        for prefix in ([], [developer_message])
    )
    assert with_message.usage[0] > baseline.usage[0] + 50


@parametrize_path
def test_an_overflow_is_refused_whether_or_not_the_model_is_loaded(ollama, anvil, path):
    """The excess is small, so a truncated prompt could not be detected from its usage."""
    unload_models(ollama)
    gateway = anvil(build_config(ollama))
    for stream in (True, False):  # The model is unloaded for the first request.
        body = make_request(
            path, [make_user_message("word " * (CONTEXT_TOKENS + 50))], model="plain", stream=stream
        )
        response = post_json(gateway, path, body)
        assert response.status_code == 400
        assert f"> {CONTEXT_TOKENS} maximum" in response.json()["error"]["message"]


def test_an_embedding_request_is_relayed(gateway):
    texts = ["Bananas are yellow.", "Paris is the capital of France.", "The French capital"]
    reply = post_json(gateway, "/v1/embeddings", {"model": "vectors", "input": texts}).json()
    banana, paris, capital = (item["embedding"] for item in reply["data"])
    assert sumprod(capital, paris) > sumprod(capital, banana) + 0.3


def test_up_writes_a_config_that_answers_and_that_the_doctor_passes(ollama, tmp_path):
    post_json(ollama, "/api/generate", {"model": PLAIN_MODEL})
    port, path = find_free_port(), tmp_path / "a.toml"
    options = ["-c", path, "--engine", ollama.url, "--listen", f"127.0.0.1:{port}"]
    with start_anvil_up(tmp_path, port, *options) as gateway:
        assert "Paris" in send_request(gateway, CHAT, "llm.primary", reasoning_effort="none").text
        doctor = run_command(tmp_path, "doctor", "-c", path)
    tiers = tomllib.loads(path.read_text())["router"]["tiers"]
    assert {tier["model"] for tier in tiers} == {PLAIN_MODEL, f"{TOOL_MODEL}:latest"}
    assert tiers[0]["context_limit"] == CONTEXT_TOKENS
    assert doctor.returncode == 0
    assert f"with a context of {CONTEXT_TOKENS}" in " ".join(doctor.stdout.split())
