"""Recorded harness requests and the official clients, sent through anvil to real llama.cpp."""

import json
from math import sumprod

import anthropic
import httpx2
import openai
import pytest

from anvil.gateway.policy import TEMPLATE_OVERHEAD_TOKENS
from anvil.testing.processes import start_anvil
from tests.dialects.sdk_clients import create_sdk_client, parse_with_sdk
from tests.dialects.support import (
    CHAT,
    CLIENT_PATHS,
    MESSAGES,
    RESPONSES,
    load_recorded_requests,
    make_request,
    make_target,
    make_tool,
    make_tool_exchange,
    make_user_message,
    parse_request,
)
from tests.real.servers import TOOLS_TEMPLATE

RECORDED_REQUESTS = load_recorded_requests()
TEXT_REQUEST_NAMES = [
    name
    for name, (path, body) in RECORDED_REQUESTS.items()
    if not parse_request(path, body).requirements.image_count
]
APPEND_ONLY_HARNESSES = [
    "claude-code",
    "codex",
    "pi",
    "pi/messages",
    "opencode",
    "opencode/responses",
]
HTTP_OPTIONS = {"timeout": 300, "trust_env": False}
# llama.cpp logs this, responds with 200, and does not constrain the output.
GRAMMAR_ERROR = "failed to parse grammar"
STRICT_TEMPLATE = """
{%- for message in messages[1:] -%}
  {%- if message.role == "system"
      or (message.role == "tool" and messages[loop.index0].role == "user") -%}
    {{- raise_exception("A message is out of place.") -}}
  {%- endif -%}
{%- endfor -%}
"""
DIALECTS = ["openai", "anthropic"]
QUESTION = [make_user_message("What is the capital of France?")]


@pytest.fixture(scope="module")
def engine(module_llama):
    return module_llama(context=8192, tools=True)


@pytest.fixture(scope="module")
def gateway(engine, tmp_path_factory):
    """Start a gateway with one alias for each of the engine's dialects."""
    tiers = "".join(
        f"""
        [[router.tiers]]
        id = "{dialect}"
        base_url = "{engine.base_url}"
        model = "smol"
        context_limit = 8192
        engine = "llamacpp"
        dialect = "{dialect}"
        max_output_tokens = 8
        """
        for dialect in DIALECTS
    )
    routes = "".join(f'{dialect} = "{dialect}"\n' for dialect in DIALECTS)
    config = f"{tiers}\n[router.model_routes]\n{routes}"
    with start_anvil(tmp_path_factory.mktemp("anvil"), config) as server:
        yield server


def send_request(gateway, path, body, dialect="openai"):
    body = body | {"model": dialect}
    response = httpx2.post(gateway.url + path, json=body, **HTTP_OPTIONS)
    assert response.status_code == 200, response.text
    return response.content


def truncate_strings(value):
    """Return `value` with long strings truncated, because prefill dominates the engine's time."""
    if isinstance(value, dict):
        return {name: truncate_strings(item) for name, item in value.items()}
    if isinstance(value, list):
        return [truncate_strings(item) for item in value]
    return value[:100] if isinstance(value, str) and value[:1] != "{" else value


@pytest.fixture(scope="module")
def small_batch_engine(module_llama):
    """Start an engine whose small batches let the client disconnect early in the prefill."""
    return module_llama(context=8192, tools=True, flags=["--batch-size", "2"])


@pytest.mark.parametrize("name", TEXT_REQUEST_NAMES)
def test_the_translation_of_a_recorded_text_request_is_accepted(small_batch_engine, name):
    """Read only the first progress event, which is sent after the template and grammar pass."""
    inbound = parse_request(*RECORDED_REQUESTS[name])
    engine_target = make_target(engine="llamacpp", extra_body={"return_progress": True})
    outbound_body = inbound.build_outbound(engine_target, stream=True).body
    url = small_batch_engine.url + CHAT
    with httpx2.stream("POST", url, content=outbound_body, **HTTP_OPTIONS) as response:
        assert response.status_code == 200, response.read()
        first_event = json.loads(next(response.iter_lines()).removeprefix("data: "))
    estimate, token_count = inbound.estimate_tokens(), first_event["prompt_progress"]["total"]
    assert estimate.lower_bound < token_count < estimate.upper_bound + TEMPLATE_OVERHEAD_TOKENS
    assert GRAMMAR_ERROR not in small_batch_engine.log_path.read_text()


@pytest.mark.parametrize("harness", APPEND_ONLY_HARNESSES)
def test_a_second_turn_is_cached(gateway, harness):
    usage = []
    for path, body in (RECORDED_REQUESTS[f"{harness}/turn{number}"] for number in (1, 2)):
        fields = {"stream": False, "tools": body["tools"][:1]}
        reply = send_request(gateway, path, truncate_strings(body | fields))
        usage.append(parse_with_sdk(path, reply, stream=False).usage)
    (first_prompt_tokens, _, _), (_, cached_tokens, _) = usage
    print(f"{harness}: {cached_tokens} of {first_prompt_tokens} tokens cached")
    assert cached_tokens > 0.9 * first_prompt_tokens


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_prefill_is_continued_and_not_repeated(gateway, stream, dialect):
    history = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    body = make_request(MESSAGES, history, temperature=0, stream=stream, max_tokens=2)
    assert parse_with_sdk(
        MESSAGES, send_request(gateway, MESSAGES, body, dialect), stream
    ).text.startswith(" Paris")


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("path", CLIENT_PATHS)
def test_streamed_and_non_streamed_replies_are_equal(gateway, path, dialect):
    body = make_request(path, QUESTION, temperature=0)
    plain = parse_with_sdk(path, send_request(gateway, path, body, dialect), stream=False)
    streamed = parse_with_sdk(path, send_request(gateway, path, body | {"stream": True}, dialect))
    assert "Paris" in plain.text
    assert (streamed.text, streamed.finish_reason) == (plain.text, plain.finish_reason)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize(
    ("path", "thinking_fields"),
    [
        (CHAT, {"reasoning_effort": "low"}),
        (MESSAGES, {"thinking": {"type": "adaptive"}}),
        (RESPONSES, {"reasoning": {"effort": "low"}}),
    ],
)
def test_the_thinking_option_reaches_the_template(
    gateway, path, thinking_fields, is_enabled, dialect
):
    body = make_request(path, QUESTION, temperature=0, **(thinking_fields if is_enabled else {}))
    reply = send_request(gateway, path, body, dialect)
    assert bool(parse_with_sdk(path, reply, stream=False).thinking) == is_enabled


@pytest.mark.parametrize(
    "keywords",
    [
        {"maxLength": 90000},
        {"pattern": r"\w+"},
        {"pattern": r"^[\s\S]{0,300}$"},
        {"pattern": r"^\d+$"},
    ],
)
@pytest.mark.parametrize("field_name", ["tools", "response_format"])
def test_schemas_that_break_the_engines_grammar_are_accepted(engine, gateway, field_name, keywords):
    schema = {"type": "object", "properties": {"f": {"type": "string", **keywords}}}
    field_values = {
        "tools": [make_tool(CHAT, schema=schema)],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    }
    body = make_request(CHAT, **{field_name: field_values[field_name]})
    assert json.loads(send_request(gateway, CHAT, body))["choices"]
    assert GRAMMAR_ERROR not in engine.log_path.read_text()


@pytest.mark.parametrize(("path", "dialect"), [(CHAT, "openai"), (MESSAGES, "anthropic")])
def test_a_strict_template_accepts_a_passthrough_request(llama, anvil, tmp_path, path, dialect):
    (template := tmp_path / "strict.jinja").write_text(STRICT_TEMPLATE + TOOLS_TEMPLATE.read_text())
    engine = llama(flags=["--chat-template-file", template])
    system_message = {"role": "system", "content": "Be brief."}
    history = [*QUESTION, system_message, *make_tool_exchange(path), system_message]
    if path == MESSAGES:
        history[3]["content"].append({"type": "text", "text": "Go on."})
    body = make_request(path, history, max_tokens=1)
    assert httpx2.post(engine.url + path, json=body, **HTTP_OPTIONS).status_code != 200
    tier = f'id = "t"\nbase_url = "{engine.base_url}"\nmodel = "smol"\ncontext_limit = 2048'
    config = f'[[router.tiers]]\n{tier}\ndialect = "{dialect}"\n[router.model_routes]\nt = "t"'
    assert json.loads(send_request(anvil(config), path, body, "t"))["usage"]


def test_an_overflow_reaches_the_anthropic_client_with_anthropics_message(gateway):
    api_client = create_sdk_client(anthropic.Anthropic, gateway.url)
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 8192"):
        api_client.messages.create(
            model="openai", max_tokens=9, messages=[make_user_message("word " * 9000)]
        )


def test_embedding_and_rerank_requests_are_relayed(llama, anvil):
    gateway = anvil(
        "".join(
            f"""
            [[router.purpose_models]]
            id = "{model}"
            kind = "{purpose}"
            model = "{model}"
            base_url = "{llama(model).base_url}"
            """
            for model, purpose in (("embed", "embedding"), ("rerank", "rerank"))
        )
    )
    texts = ["Bananas are yellow.", "Paris is the capital of France.", "The French capital"]
    api_client = create_sdk_client(openai.OpenAI, gateway.base_url)
    reply = api_client.embeddings.create(model="embed", input=texts)
    banana, paris, capital = (item.embedding for item in reply.data)
    assert (reply.model, len(paris)) == ("embed", 384)
    assert sumprod(capital, paris) > sumprod(capital, banana) + 0.3
    rerank_body = {"model": "rerank", "query": QUESTION[0]["content"], "documents": texts[:2]}
    ranked = api_client.post("/rerank", body=rerank_body, cast_to=object)
    assert (ranked["model"], [item["index"] for item in ranked["results"]]) == ("rerank", [1, 0])
