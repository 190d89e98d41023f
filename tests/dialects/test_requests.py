"""Passthrough and translation of requests, for each client and engine dialect."""

import json
from types import MappingProxyType

import pytest

from anvil.dialects.interfaces import ResponseConstraints
from anvil.dialects.messages.writer import PLACEHOLDER_SIGNATURE
from anvil.dialects.request.inbound import MAX_UNSPLIT_BYTES
from tests.dialects.support import (
    ANTHROPIC,
    CHAT,
    CLOUD,
    LLAMA,
    MESSAGES,
    OPENAI,
    RESPONSES,
    SCHEMA,
    build_engine_body,
    build_outbound,
    encode_json,
    for_each_client_path,
    for_each_engine,
    make_assistant_message,
    make_request,
    make_target,
    make_text_part,
    make_tool,
    make_tool_exchange,
    make_user_message,
    parse_request,
)

LLAMA_MESSAGES = make_target("anthropic", engine="llamacpp")
PNG = "iVBO" * 100_000
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}},
    MESSAGES: {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": PNG},
    },
    RESPONSES: {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}"},
}
BILLING_LINE = "x-anthropic-billing-header: cc_version=2.1; cch=%s;"


def make_dialect_text_part(path, text):
    return {"type": "input_text" if path == RESPONSES else "text", "text": text}


@pytest.mark.parametrize(("path", "target"), [(CHAT, OPENAI), (MESSAGES, ANTHROPIC)])
@pytest.mark.parametrize("padding_bytes", [0, MAX_UNSPLIT_BYTES])
@pytest.mark.parametrize("field_name", [b"seed", b"zeta"])
def test_passthrough_changes_only_the_model(path, target, padding_bytes, field_name):
    message = b'{"content":"\\u00e9%b", "role":"user","x":[]}' % (b"a" * padding_bytes)
    messages = b"[%b]" % message if padding_bytes else b"[ %b ]" % message
    body = b'{"%b":1.50,"model":"a","messages":%b,' % (field_name, messages)
    body += b'"max_tokens":5,"metadata":{"b":1,"a":2}}'
    expected = body.replace(b'"model":"a"', b'"model":"served"')
    assert build_outbound(path, body, target).body == expected


@pytest.mark.parametrize(("path", "target"), [(CHAT, LLAMA), (MESSAGES, LLAMA_MESSAGES)])
def test_patching_a_large_request_does_not_affect_the_next_attempt(path, target):
    history = [make_user_message("a" * MAX_UNSPLIT_BYTES), {"role": "system", "content": "Go."}]
    request = make_request(path, history, tools=[make_tool(path, schema={"maxLength": 90000})])
    inbound = parse_request(path, request)
    patched_body = inbound.build_outbound(target, stream=False).body
    assert b"<system-message>" in patched_body
    assert b"90000" not in patched_body
    cloud_body = inbound.build_outbound(make_target(target.dialect, local=False), stream=False).body
    assert json.loads(cloud_body) == request | {"model": "served"}


def test_only_anthropic_headers_are_forwarded():
    headers = {
        b"anthropic-beta": b"a-1,b-2",
        b"x-api-key": b"k",
        b"anthropic-version": b"a\r\nb: c",
    }
    lines = (
        parse_request(MESSAGES, make_request(MESSAGES), headers)
        .build_outbound(CLOUD, stream=False)
        .headers
    )
    assert lines.splitlines()[1:] == [b"anthropic-version: 2023-06-01", b"anthropic-beta: a-1,b-2"]


@for_each_client_path
def test_a_tool_turn_is_written_for_chat(path):
    body = build_engine_body(
        path,
        make_request(
            path, [make_user_message("Hi"), *make_tool_exchange(path)], tools=[make_tool(path)]
        ),
    )
    arguments = '{"f": "oak.c"}' if path == MESSAGES else '{"f":"oak.c"}'
    expected = [make_user_message("Hi"), *make_tool_exchange(CHAT, arguments=arguments)]
    expected[1]["content"] = None if path == CHAT else ""
    assert (body["messages"], body["tools"]) == (expected, [make_tool(CHAT)])


@for_each_client_path
def test_a_tool_turn_is_written_for_messages(path):
    history = [make_user_message([make_dialect_text_part(path, "Hi")]), *make_tool_exchange(path)]
    body = build_engine_body(path, make_request(path, history, tools=[make_tool(path)]), ANTHROPIC)
    assert body["messages"] == [
        make_user_message([make_text_part("Hi")]),
        *make_tool_exchange(MESSAGES),
    ]
    assert body["tools"] == [make_tool(MESSAGES)]
    assert body["max_tokens"] > 0


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize(
    ("arguments", "replayed"), [("", {}), ('{"q":"unfin', {"invalid_arguments": '{"q":"unfin'})]
)
def test_invalid_arguments_in_history_are_replaced(path, arguments, replayed):
    body = make_request(
        path, [make_user_message("Hi"), *make_tool_exchange(path, arguments=arguments)]
    )
    (tool_call,) = build_engine_body(path, body)["messages"][1]["tool_calls"]
    assert json.loads(tool_call["function"]["arguments"]) == replayed
    assert (
        build_engine_body(path, body, ANTHROPIC)["messages"][1]["content"][0]["input"] == replayed
    )


def test_repeated_and_illegal_ids_stay_paired_for_anthropic():
    history = [
        make_user_message("Hi"),
        *make_tool_exchange(CHAT, "scan:0"),
        *make_tool_exchange(CHAT, "scan:0"),
    ]
    messages = build_engine_body(CHAT, make_request(CHAT, history), CLOUD)["messages"]
    first_use, first_result, second_use, second_result = (
        item["content"][0] for item in messages[1:]
    )
    assert (
        first_use["id"]
        == first_result["tool_use_id"]
        != second_use["id"]
        == second_result["tool_use_id"]
    )
    assert (
        build_engine_body(CHAT, make_request(CHAT, history[:3]), CLOUD)["messages"] == messages[:3]
    )
    passthrough_body = build_engine_body(
        MESSAGES,
        make_request(MESSAGES, [make_user_message("Hi"), *make_tool_exchange(MESSAGES, "scan:0")]),
        CLOUD,
    )
    assert passthrough_body["messages"][1:] == messages[1:3]
    assert ":" not in first_use["id"]


@for_each_client_path
@for_each_engine
def test_tool_fields_are_omitted_without_tools(path, target):
    choice = {"type": "auto"} if path == MESSAGES else "auto"
    body = build_engine_body(
        path, make_request(path, tools=[], tool_choice=choice, parallel_tool_calls=True), target
    )
    assert not {"tools", "tool_choice", "parallel_tool_calls"} & set(body)


@for_each_client_path
def test_a_named_tool_is_forced_in_the_form_that_the_engine_supports(path):
    choices = {
        CHAT: {"type": "function", "function": {"name": "b"}},
        MESSAGES: {"type": "tool", "name": "b"},
        RESPONSES: {"type": "function", "name": "b"},
    }
    body = make_request(
        path, tools=[make_tool(path, "a"), make_tool(path, "b")], tool_choice=choices[path]
    )
    assert build_engine_body(path, body)["tool_choice"] == choices[CHAT]
    assert build_engine_body(path, body, ANTHROPIC)["tool_choice"] == choices[MESSAGES]
    for_llama = build_engine_body(path, body, LLAMA)
    assert (for_llama["tools"], for_llama["tool_choice"]) == ([make_tool(CHAT, "b")], "required")
    assert parse_request(path, body).get_constraints() == ResponseConstraints(
        {"a": SCHEMA, "b": SCHEMA}, "required", "b"
    )


def test_parallel_calls_can_be_forbidden_across_dialects():
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    body = make_request(MESSAGES, tools=[make_tool(MESSAGES)], tool_choice=choice)
    assert build_engine_body(MESSAGES, body, LLAMA)["parallel_tool_calls"] is False
    body = make_request(CHAT, tools=[make_tool(CHAT)], parallel_tool_calls=False)
    assert build_engine_body(CHAT, body, ANTHROPIC)["tool_choice"] == choice


def make_reasoning_history(path):
    if path == CHAT:
        return [
            make_user_message("Hi"),
            make_assistant_message("Done.", reasoning_content="try the lockfile"),
            make_user_message("Go"),
        ]
    if path == MESSAGES:
        thinking = {
            "type": "thinking",
            "thinking": "try the lockfile",
            "signature": PLACEHOLDER_SIGNATURE,
        }
        return [
            make_user_message("Hi"),
            make_assistant_message([thinking, make_text_part("Done.")]),
            make_user_message("Go"),
        ]
    summary = [{"type": "summary_text", "text": "try the lockfile"}]
    return [
        make_user_message("Hi"),
        {"type": "reasoning", "summary": summary},
        make_assistant_message("Done."),
        make_user_message("Go"),
    ]


@for_each_client_path
@pytest.mark.parametrize(
    ("engine", "name"), [("llamacpp", "reasoning_content"), ("ollama", "reasoning")]
)
def test_reasoning_is_replayed_under_the_name_that_the_engine_reads(path, engine, name):
    message = build_engine_body(
        path, make_request(path, make_reasoning_history(path)), make_target(engine=engine)
    )["messages"][1]
    assert (message[name], message["content"]) == ("try the lockfile", "Done.")


@for_each_client_path
@pytest.mark.parametrize(
    "target",
    [
        CLOUD,
        make_target(strip_reasoning_history=True),
        make_target("anthropic", strip_reasoning_history=True),
    ],
)
def test_thinking_is_stripped_when_unsigned_or_configured(path, target):
    body = build_outbound(path, make_request(path, make_reasoning_history(path)), target).body
    assert b"lockfile" not in body
    assert b"Done." in body


def test_signed_thinking_is_kept_and_blank_text_is_not():
    signed = {"type": "thinking", "thinking": "Hm.", "signature": "real"}
    history = [
        make_user_message("Hi"),
        make_assistant_message(
            [make_text_part(""), signed, make_text_part("\n\n"), make_text_part("Done.")]
        ),
        make_user_message("Go"),
    ]
    messages = build_engine_body(MESSAGES, make_request(MESSAGES, history), CLOUD)["messages"]
    assert messages[1]["content"] == [signed, make_text_part("Done.")]


@pytest.mark.parametrize(
    ("path", "fields", "expected_thinking"),
    [
        (CHAT, {"reasoning_effort": "none"}, False),
        (CHAT, {"reasoning_effort": "low"}, True),
        (CHAT, {"reasoning": {"effort": "none"}}, False),
        (CHAT, {"thinking": {"type": "disabled"}}, False),
        (CHAT, {"enable_thinking": True}, True),
        (
            CHAT,
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            False,
        ),
        (MESSAGES, {"thinking": {"type": "disabled"}}, False),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
        (RESPONSES, {"reasoning": {"effort": "none"}}, False),
        (RESPONSES, {"reasoning": {"effort": "high"}}, True),
    ],
)
@pytest.mark.parametrize("dialect", ["openai", "anthropic"])
def test_client_thinking_option_overrides_the_alias(path, fields, expected_thinking, dialect):
    target = make_target(dialect, engine="llamacpp", thinking=not expected_thinking)
    assert (
        build_engine_body(path, make_request(path, **fields), target)["chat_template_kwargs"][
            "enable_thinking"
        ]
        is expected_thinking
    )


@pytest.mark.parametrize(("alias", "expected_thinking"), [(None, True), (False, False)])
def test_adaptive_thinking_uses_the_alias_setting(alias, expected_thinking):
    body = build_engine_body(
        MESSAGES, make_request(MESSAGES, thinking={"type": "adaptive"}), make_target(thinking=alias)
    )
    assert body["chat_template_kwargs"] == {"enable_thinking": expected_thinking}


def test_the_thinking_option_is_converted_for_each_engine():
    assert (
        build_engine_body(CHAT, make_request(CHAT), make_target(engine="ollama", thinking=False))[
            "reasoning_effort"
        ]
        == "none"
    )
    body = make_request(RESPONSES, reasoning={"effort": "high"}, temperature=0)
    to_openai, to_anthropic = (
        build_engine_body(RESPONSES, body, make_target(local=False)),
        build_outbound(RESPONSES, body, CLOUD),
    )
    assert to_openai["reasoning_effort"] == "high"
    assert "chat_template_kwargs" not in to_openai
    assert json.loads(to_anthropic.body)["thinking"] == {"type": "adaptive"}
    assert to_anthropic.dropped_features == ["temperature"]


def test_thinking_option_overrides_defaults_but_not_extra_body():
    body = make_request(MESSAGES, thinking={"type": "enabled"}, output_config={"effort": "max"})
    defaults = {"chat_template_kwargs": MappingProxyType({"style": 1, "enable_thinking": False})}
    options = build_engine_body(MESSAGES, body, make_target(extra_body_defaults=defaults))[
        "chat_template_kwargs"
    ]
    assert options == {"style": 1, "enable_thinking": True, "reasoning_effort": "high"}
    assert not build_engine_body(MESSAGES, body, make_target(extra_body=defaults))[
        "chat_template_kwargs"
    ]["enable_thinking"]


@pytest.mark.parametrize(
    ("limit", "thinking"),
    [(2000, {"type": "enabled", "budget_tokens": 1500}), (900, {"type": "disabled"})],
)
def test_a_thinking_budget_stays_below_a_lowered_limit(limit, thinking):
    body = make_request(
        MESSAGES, max_tokens=8192, thinking={"type": "enabled", "budget_tokens": 7168}
    )
    assert (
        build_engine_body(
            MESSAGES, body, make_target("anthropic", local=False, output_limit=limit)
        )["thinking"]
        == thinking
    )


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
def test_a_tool_result_image_follows_all_tool_results(path):
    first, first_result = make_tool_exchange(
        path, "k1", result=[make_dialect_text_part(path, "plot saved"), IMAGES[path]]
    )
    second, second_result = make_tool_exchange(path, "k2")
    if path == MESSAGES:
        first["content"] += second["content"]
        history = [
            make_user_message("Hi"),
            first,
            make_user_message(first_result["content"] + second_result["content"]),
        ]
    else:
        history = [make_user_message("Hi"), first, second, first_result, second_result]
    messages = build_engine_body(path, make_request(path, history))["messages"]
    assert [item["role"] for item in messages] == ["user", "assistant", "tool", "tool", "user"]
    assert messages[2]["content"] == "plot saved"
    assert messages[4]["content"][1] == IMAGES[CHAT]
    result = build_engine_body(path, make_request(path, history), ANTHROPIC)["messages"][2][
        "content"
    ][0]
    assert result["content"] == [make_text_part("plot saved"), IMAGES[MESSAGES]]


@for_each_client_path
def test_an_image_is_translated_and_is_not_counted_as_text(path):
    body = make_request(
        path, [make_user_message([make_dialect_text_part(path, "What is it?"), IMAGES[path]])]
    )
    inbound = parse_request(path, body)
    assert inbound.requirements.image_count == 1
    assert inbound.requirements.text_bytes < 500
    assert inbound.estimate_tokens().upper_bound < 100
    assert build_engine_body(path, body)["messages"][0]["content"][1] == IMAGES[CHAT]
    assert build_engine_body(path, body, ANTHROPIC)["messages"][0]["content"][1] == IMAGES[MESSAGES]


def test_audio_and_video_are_counted_and_passed_through():
    parts = [
        {"type": "input_audio", "input_audio": {"data": PNG}},
        {"type": "video_url", "video_url": {"url": PNG}},
    ]
    requirements = parse_request(CHAT, make_request(CHAT, [make_user_message(parts)])).requirements
    assert (requirements.audio_count, requirements.video_count) == (1, 1)
    assert requirements.text_bytes < 500
    assert build_engine_body(CHAT, make_request(CHAT, [make_user_message(parts)]))["messages"] == [
        make_user_message(parts)
    ]


def test_documents_are_translated():
    pdf = {
        "type": "document",
        "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBE"},
    }
    text_document = {"type": "document", "source": {"type": "text", "data": "A note."}}
    search_result = {
        "type": "search_result",
        "title": "Oak",
        "source": "wiki",
        "content": [make_text_part("A tree.")],
    }
    parts = build_engine_body(
        MESSAGES, make_request(MESSAGES, [make_user_message([pdf, text_document, search_result])])
    )["messages"][0]["content"]
    assert parts[0]["file"]["file_data"] == "data:application/pdf;base64,JVBE"
    assert parts[1:] == [
        make_text_part("A note."),
        make_text_part("Oak (wiki)"),
        make_text_part("A tree."),
    ]
    assert build_engine_body(CHAT, make_request(CHAT, [make_user_message(parts[:1])]), CLOUD)[
        "messages"
    ][0]["content"] == [pdf]


def test_failed_tool_result_gets_an_error_prefix():
    tool_use, result = make_tool_exchange(MESSAGES, result="no such file")
    result["content"][0]["is_error"] = True
    assert (
        build_engine_body(
            MESSAGES, make_request(MESSAGES, [make_user_message("Hi"), tool_use, result])
        )["messages"][2]["content"]
        == "Error: no such file"
    )


@pytest.mark.parametrize(("path", "name"), [(MESSAGES, "system"), (RESPONSES, "instructions")])
@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_late_system_message_becomes_tagged_user_text(path, name, role):
    history = [make_user_message("rename foo"), {"role": role, "content": "Helpers: lint, docs"}]
    assert build_engine_body(path, make_request(path, history, **{name: "Be brief."}))[
        "messages"
    ] == [
        {"role": "system", "content": "Be brief."},
        make_user_message("rename foo\n\n<system-message>\nHelpers: lint, docs\n</system-message>"),
    ]


@for_each_client_path
def test_each_turn_preserves_the_previous_prefix(path):
    history, previous_messages = [make_user_message("Hi")], []
    for turn_index in range(4):
        history += [
            *make_tool_exchange(path, f"k{turn_index}"),
            {"role": "system", "content": "budget ok"},
        ]
        messages = build_engine_body(
            path, make_request(path, history), ANTHROPIC if path == CHAT else OPENAI
        )["messages"]
        assert messages[: len(previous_messages)] == previous_messages
        assert "budget ok" in json.dumps(messages[-1])
        previous_messages = messages


@for_each_engine
@pytest.mark.parametrize(
    "system",
    [
        lambda line: [make_text_part(line), make_text_part("Be brief.")],
        lambda line: [make_text_part(f"{line}\nBe brief.")],
        lambda line: f"{line}\n\nBe brief.",
    ],
)
def test_the_billing_line_is_dropped_for_local_engines(target, system):
    first_request, second_request = (
        make_request(MESSAGES, system=system(BILLING_LINE % item)) for item in ("a1", "b2")
    )
    body = build_outbound(MESSAGES, first_request, target).body
    assert body == build_outbound(MESSAGES, second_request, target).body
    assert b'"Be brief."' in body
    assert (
        parse_request(MESSAGES, first_request).hash_prefix()
        == parse_request(MESSAGES, second_request).hash_prefix()
    )
    assert build_engine_body(MESSAGES, first_request, CLOUD)["system"] == first_request["system"]


@for_each_client_path
@for_each_engine
def test_schemas_are_relayed_unchanged_and_in_order(path, target):
    properties = {
        "zone": {"const": 1},
        "amount": {"type": ["integer", "null"]},
        "kind": {"anyOf": []},
    }
    schemas = [{"properties": properties, "maxLength": 90000}, {"properties": []}]
    body = encode_json(
        make_request(
            path,
            tools=[
                make_tool(path, f"t{index}", tool_schema)
                for index, tool_schema in enumerate(schemas)
            ],
        )
    )
    (engine_body,) = {build_outbound(path, body, target).body for _ in range(30)}
    assert all(encode_json(schema) in engine_body for schema in schemas)


@for_each_client_path
@pytest.mark.parametrize("dialect", ["openai", "anthropic"])
def test_keywords_that_llamacpp_cannot_compile_are_removed(path, dialect):
    supported = {
        "pattern": {"type": "string", "pattern": "^[a-z]+$", "maxLength": 9},
        "c": {"const": {"pattern": "x"}},
    }
    schema = {
        "properties": supported
        | {"a": {"items": {"maxLength": 90000}}, "b": {"pattern": r"\w+"}, "d": {"properties": []}}
    }
    body = make_request(path, tools=[make_tool(path), make_tool(path, "big", schema)])
    outbound = build_outbound(path, body, make_target(dialect, engine="llamacpp"))
    assert (
        encode_json(
            {"properties": supported | {"a": {"items": {}}, "b": {}, "d": {"properties": {}}}}
        )
        in outbound.body
    )
    assert outbound.dropped_features == ["schema keywords"]
    assert parse_request(path, body).get_constraints().tools["big"] == schema


@for_each_client_path
def test_structured_output_is_translated(path):
    schema = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 90000}}}
    spec = {"name": "reply", "schema": schema}
    format_fields = {
        CHAT: {"response_format": {"type": "json_schema", "json_schema": spec}},
        MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
        RESPONSES: {"text": {"format": {"type": "json_schema", **spec}}},
    }
    body = make_request(path, **format_fields[path])
    assert (
        build_engine_body(path, body)["response_format"] == format_fields[CHAT]["response_format"]
    )
    assert (
        build_engine_body(path, body, CLOUD)["output_config"]
        == format_fields[MESSAGES]["output_config"]
    )
    assert b"90000" not in build_outbound(path, body, LLAMA).body
    assert parse_request(path, body).get_constraints() == ResponseConstraints(
        {}, requires_json=True, response_schema=schema
    )


def test_json_mode_becomes_an_instruction_for_messages():
    body = build_engine_body(
        CHAT, make_request(CHAT, response_format={"type": "json_object"}), CLOUD
    )
    assert "JSON object" in body["system"]


def test_stop_and_sampling_fields_are_translated_and_others_are_reported():
    body = make_request(MESSAGES, stop_sequences=["@"], temperature=0.5, top_k=3, safeguards={})
    local = build_engine_body(MESSAGES, body)
    assert (local["stop"], local["temperature"], local["top_k"]) == (["@"], 0.5, 3)
    assert build_outbound(MESSAGES, body, make_target(local=False)).dropped_features == [
        "safeguards",
        "top_k",
    ]
    assert build_engine_body(CHAT, make_request(CHAT, stop="@"), CLOUD)["stop_sequences"] == ["@"]


def test_deferred_tools_go_last_and_a_reference_is_text():
    deferred = {"defer_loading": True}
    tools = [
        make_tool(MESSAGES, "Web") | deferred,
        make_tool(MESSAGES, "DeferredToolPlaceholder") | deferred,
        make_tool(MESSAGES),
    ]
    history = [
        make_user_message("Hi"),
        *make_tool_exchange(MESSAGES, result=[{"type": "tool_reference", "tool_name": "Web"}]),
    ]
    body = build_engine_body(MESSAGES, make_request(MESSAGES, history, tools=tools))
    assert body["tools"] == [make_tool(CHAT), make_tool(CHAT, "Web")]
    assert body["messages"][2]["content"] == "The tool Web is now available."


def test_dropping_every_tool_adds_a_system_notice():
    outbound = build_outbound(
        MESSAGES,
        make_request(MESSAGES, tools=[{"type": "web_search_20250305", "name": "web_search"}]),
    )
    assert outbound.dropped_features == ["tool:web_search_20250305"]
    assert "do not make up" in json.loads(outbound.body)["messages"][0]["content"]


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "n_predict"])
@pytest.mark.parametrize("engine", [None, "llamacpp", "ollama", "vllm"])
@pytest.mark.parametrize("requested_limit", [30_000, -1, None])
@pytest.mark.parametrize("source", ["request", "extra_body"])
def test_output_limit_applies_to_every_limit_field(name, engine, requested_limit, source):
    fields = {"request": {}, "extra_body": {}} | {source: {name: requested_limit}}
    target = make_target(engine=engine, output_limit=100, extra_body=fields["extra_body"])
    body = build_engine_body(CHAT, make_request(CHAT, **fields["request"]), target)
    assert body[name] == 100
    if engine in (None, "ollama") or name == "n_predict":
        assert body["max_tokens"] == 100


@for_each_client_path
@for_each_engine
@pytest.mark.parametrize(("requested_limit", "expected_limit"), [(30_000, 8900), (6, 6)])
def test_a_limit_is_lowered_but_never_raised(path, target, requested_limit, expected_limit):
    name = "max_output_tokens" if path == RESPONSES else "max_tokens"
    request = make_request(path, **{name: requested_limit})
    assert parse_request(path, request).output_limit == requested_limit
    body = build_engine_body(path, request, make_target(target.dialect, output_limit=8900))
    assert body["max_tokens"] == expected_limit


def test_ollama_gets_the_limit_as_max_tokens():
    assert (
        build_engine_body(
            CHAT, make_request(CHAT, max_completion_tokens=5), make_target(engine="ollama")
        )["max_tokens"]
        == 5
    )


@pytest.mark.parametrize(
    ("model", "name"), [("gpt-5", "max_completion_tokens"), ("other", "max_tokens")]
)
@pytest.mark.parametrize("requested_field", ["max_tokens", "max_completion_tokens"])
def test_cloud_api_gets_one_limit_field(model, name, requested_field):
    target = make_target(local=False, output_limit=100)
    target.model = model
    assert build_engine_body(
        CHAT, make_request(CHAT, **{requested_field: 50}), target
    ) == make_request(CHAT, model=model, **{name: 50})


def test_model_and_stream_cannot_be_overridden():
    extra = {"model": "x", "stream": True, "top_p": 0.5}
    target = make_target(
        extra_body=extra, extra_body_defaults={"seed": 1, "top_k": 2, "n_predict": 999}
    )
    body = build_engine_body(
        CHAT, make_request(CHAT, MODEL="x", Max_Tokens=9, max_tokens=5, top_p=1, seed=7), target
    )
    assert body == make_request(
        CHAT, model="served", max_tokens=5, top_p=0.5, seed=7, top_k=2, stream=False
    )


@for_each_client_path
@pytest.mark.parametrize("surrogate", [r"\ud83e", r"\udd8a"])
def test_a_lone_surrogate_is_replaced(path, surrogate):
    body = encode_json(
        make_request(path, [make_user_message("Hi"), *make_tool_exchange(path, result="@")])
    )
    body = body.replace(b"@", rf"\ud83e\udd8a \\ud83e {surrogate}".encode())
    assert build_engine_body(path, body)["messages"][2]["content"] == "🦊 \\ud83e \ufffd"
    assert parse_request(path, body).estimate_tokens().expected > 0


@for_each_client_path
def test_a_byte_order_mark_is_ignored(path):
    assert (
        parse_request(path, b"\xef\xbb\xbf" + encode_json(make_request(path))).model
        == "llm.primary"
    )


def test_a_count_includes_the_system_prompt_and_tools():
    path = "/v1/messages/count_tokens"
    minimal_body = {"model": "m", "messages": [make_user_message("hello")]}
    full_body = minimal_body | {
        "system": "Be brief. " * 300,
        "tools": [make_tool(MESSAGES, f"t{index}") for index in range(12)],
    }
    small, large = (
        parse_request(path, minimal_body).estimate_tokens(),
        parse_request(path, full_body).estimate_tokens(),
    )
    assert small.expected < 20
    assert 400 < large.lower_bound <= 1100 < large.expected <= large.upper_bound
    assert len(build_engine_body(path, full_body)["tools"]) == 12


@for_each_client_path
def test_user_texts_are_newest_first_without_tool_results(path):
    history = [
        make_user_message("One"),
        *make_tool_exchange(path),
        make_user_message(
            [make_dialect_text_part(path, "Two"), make_dialect_text_part(path, "Three")]
        ),
    ]
    assert list(parse_request(path, make_request(path, history)).iter_user_texts()) == [
        "Two\n\nThree",
        "One",
    ]


@pytest.mark.parametrize(("prompt", "choices"), [("a", 2), (["a", "b", "c"], 6), ([1, 2, 3], 2)])
def test_choice_count_includes_every_prompt(prompt, choices):
    body = {"model": "m", "prompt": prompt, "n": 2}
    assert parse_request("/v1/completions", body).requirements.choice_count == choices
