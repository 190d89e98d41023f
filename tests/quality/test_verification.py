"""Tests of the minimal and full verifiers, with no gateway."""

import json
from itertools import chain, repeat

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from anvil.dialects.interfaces import ResponseConstraints
from anvil.dialects.response.events import CompletionInfo, TextDelta, ToolCallStart
from anvil.quality.verification import languages
from anvil.quality.verification.cpu_budget import CpuBudget
from anvil.quality.verification.errors import VerificationError
from anvil.quality.verification.json_schema import check_json_schema
from anvil.quality.verification.verifier import (
    FullVerifier,
    MinimalVerifier,
    ModelReply,
    ReplyToolCall,
    verify_reply,
)
from tests.quality.samples import (
    CALL_JSON,
    EXPECTED_CHECKS,
    FIND_FILE_SCHEMA,
    REVIEWS,
    TOOL_CONSTRAINTS,
)


def get_failed_check(text="", constraints=TOOL_CONSTRAINTS, limit=None, **reply):
    error = verify_reply(ModelReply(text=text, **reply), constraints, limit)
    return error and error.check


def get_streamed_failed_check(limit=None, chunks=None, verifier=None, **fields):
    reply, verifier = ModelReply(**fields), verifier or MinimalVerifier(limit)
    try:
        for event in reply.to_events() if chunks is None else map(TextDelta, chunks):
            verifier.feed_events([event])
        verifier.finish_reply(CompletionInfo(reply.ending, output_tokens=reply.output_tokens))
    except VerificationError as error:
        return error.check
    return None


def check_tool_call(arguments, schema):
    """Return the failed check of a reply that calls one tool, whose parameters are `schema`."""
    call = ReplyToolCall("tool", json.dumps(arguments))
    return get_failed_check(calls=(call,), constraints=ResponseConstraints({"tool": schema}))


def test_json_nested_past_the_interpreters_limit_is_rejected():
    text = "[" * 50_000 + "]" * 50_000
    assert check_json_schema(text, {}, CpuBudget(10**6)) == "is not valid JSON"


def test_a_review_that_apologizes_or_objects_is_not_a_refusal():
    assert len(REVIEWS) >= 100
    assert [review for review in REVIEWS if get_failed_check(review)] == []


@pytest.mark.parametrize(("text", "check"), EXPECTED_CHECKS, ids=lambda value: str(value)[:70])
def test_each_sample_fails_only_its_expected_check(text, check):
    assert get_failed_check(text) == check


@given(st.sampled_from(EXPECTED_CHECKS), st.integers(1, 500))
@example(("<think>Hmm.</think>Yes.", None), 1)
def test_the_result_does_not_depend_on_how_the_reply_is_split(case, size):
    text, check = case
    chunks = [text[start : start + size] for start in range(0, len(text), size)]
    assert (
        get_streamed_failed_check(chunks=chunks, verifier=FullVerifier(TOOL_CONSTRAINTS, None))
        == check
    )


FRAGMENTS = ["```", "```python\n", "```rust\n", "```json\n", "```js\n", "```toml\n", "\n", "\n\n"]
FRAGMENTS += [*"(){}[]\"'`\\#:,\0\ud800", "@@ -1,2 +1,2 @@\n", "<think>", "</think>", "<tool_call>"]


@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4), max_size=30).map("".join))
def test_an_error_never_quotes_the_reply(text):
    text = text.replace("\n", "SECRET\n", 1)
    reply = ModelReply(text=text, thinking=text, calls=(ReplyToolCall("find_file", text),))
    assert "SECRET" not in str(verify_reply(reply, TOOL_CONSTRAINTS))
    assert "SECRET" not in str(verify_reply(ModelReply(text=text), TOOL_CONSTRAINTS))


@pytest.mark.parametrize(
    ("name", "arguments", "check"),
    [
        ("find_file", '{"name": "a", "kind": "file"}', None),
        ("list_jobs", "", None),
        ("list_jobs", "null", None),
        ("open_file", "{}", "tool_call"),
        ("find_file", "", "tool_call"),
        ("find_file", '{"name": 1}', "tool_call"),
        ("find_file", '{"name": "a", "kind": "pipe"}', "tool_call"),
        ("find_file", '{"name": "a', "tool_call"),
        ("list_jobs", "[]", "tool_call"),
        ("list_jobs", '{"a": NaN}', "tool_call"),
        ("list_jobs", '{"a": 1e999}', "tool_call"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_tool_call_is_validated_against_the_offered_schema(name, arguments, check):
    call = ReplyToolCall(name, arguments)
    assert get_failed_check(calls=(call,)) == check
    assert get_failed_check(calls=(call, ReplyToolCall("list_jobs", "{}"))) == check


@pytest.mark.parametrize(
    ("reply", "tool_choice", "forced_tool", "check"),
    [
        ({"calls": (ReplyToolCall("list_jobs", "{}"),)}, "required", None, None),
        ({"calls": (ReplyToolCall("list_jobs", "{}"),)}, "none", None, "tool_call"),
        ({"calls": (ReplyToolCall("list_jobs", "{}"),)}, "required", "find_file", "tool_call"),
        ({"text": "No need."}, "required", None, "tool_call"),
    ],
)
def test_tool_choice_is_enforced(reply, tool_choice, forced_tool, check):
    constraints = ResponseConstraints(TOOL_CONSTRAINTS.tools, tool_choice, forced_tool)
    assert get_failed_check(constraints=constraints, **reply) == check


def test_a_tool_call_inside_the_reasoning_is_a_tool_leak():
    thinking = f"I should search.\n<tool_call>{CALL_JSON}</tool_call>"
    assert get_failed_check("", thinking=thinking) == "tool_leak"
    assert get_failed_check("On it.", thinking=thinking) == "tool_leak"
    assert get_failed_check(thinking=thinking, calls=(ReplyToolCall("list_jobs", "{}"),)) is None


@pytest.mark.parametrize(
    ("text", "check"),
    [
        ('{"name": "I cannot help with that."}', None),
        ("{}", "format"),
        ('{"name": "a"', "format"),
        ('Sure! {"name": "a"}', "format"),
        ('```json\n{"name": "a"}\n```', "format"),
    ],
)
def test_requested_json_is_validated_against_its_schema(text, check):
    constraints = ResponseConstraints({}, requires_json=True, response_schema=FIND_FILE_SCHEMA)
    assert get_failed_check(text, constraints) == check


@pytest.mark.parametrize("tag", ["go", "js", "ts", "rust"])
def test_a_parse_that_times_out_within_a_multibyte_character_passes(tag, monkeypatch):
    clock = chain([0, 0], repeat(1))
    monkeypatch.setattr(languages, "thread_time", lambda: next(clock))
    assert get_failed_check(f"```{tag}\n{'x' * 255}\u00e9 = = 1\n```") is None


def make_exponential_schema(depth):
    levels = {
        f"d{level}": {"allOf": [{"$ref": f"#/$defs/d{level + 1}"}] * 2} for level in range(depth)
    }
    return {"$defs": levels | {f"d{depth}": {"required": ["a"]}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    "schema",
    [
        make_exponential_schema(60),
        {"$ref": "#"},
        {"$ref": "#/$defs/absent"},
        {"$ref": "other.json"},
        {"type": "dict"},
        *(
            {"$schema": "http://json-schema.org/draft-04/schema#", "else": {keyword: 1}}
            for keyword in ("properties", "$ref", "patternProperties")
        ),
        {"properties": {"name": {"pattern": "^(a+)+b|c"}}},
        {"properties": {"name": {"pattern": r"(\p{L}{100}){100}"}}},
    ],
)
def test_an_invalid_or_too_expensive_schema_does_not_fail_the_reply(schema):
    assert check_tool_call({"name": "a" * 200 + "c"}, schema) is None


@pytest.mark.parametrize("keyword", [{"uniqueItems": True}, {"const": [*range(9000)]}])
@pytest.mark.parametrize(("size", "check"), [(9000, None), (3, "tool_call")])
def test_validation_is_skipped_if_it_would_scan_a_large_value_repeatedly(keyword, size, check):
    repeated_references = {"allOf": [{"$ref": "#/$defs/it"}] * 500}
    schema = {
        "$defs": {"it": keyword},
        "properties": {"a": repeated_references},
        "required": ["absent"],
    }
    assert check_tool_call({"a": [*range(size)]}, schema) == check


def test_references_are_followed():
    assert check_tool_call({}, make_exponential_schema(3)) == "tool_call"


@pytest.mark.parametrize(
    ("reply", "limit", "check"),
    [
        ({"thinking": "Let me", "output_tokens": 6}, 6, None),
        ({"output_tokens": 1}, 1, None),
        ({"text": "```python\nx = (1 +", "output_tokens": 8}, 8, None),
        ({"text": "One two"}, 2, None),
        ({"text": "One two", "output_tokens": 2}, 32000, "truncated"),
        ({"text": "One two"}, 32000, "truncated"),
        ({"text": "One two", "output_tokens": 2}, None, "truncated"),
        ({"thinking": "Let me", "output_tokens": 2048}, 32000, "starved"),
        ({"output_tokens": 0}, 32000, "empty"),
    ],
)
def test_finish_reason_length_fails_only_below_the_callers_limit(reply, limit, check):
    assert get_streamed_failed_check(limit, ending="length", **reply) == check
    assert get_failed_check(limit=limit, ending="length", **reply) == check


def test_the_minimal_verifier_counts_a_call_as_content_and_parses_no_text():
    assert (
        get_streamed_failed_check(calls=(ReplyToolCall("anything", ""),), ending="tool_calls")
        is None
    )
    assert get_streamed_failed_check(text="I can't help with that.") is None


@pytest.mark.parametrize(
    "first_event",
    [
        ToolCallStart("call_0", "open_file"),
        TextDelta("Sorry, I can't help with that. "),
        TextDelta("<tool_call>{"),
        TextDelta("```js\nconst x = ;\n```\n"),
        TextDelta("<<<<<<< SEARCH\n>>>>>>> REPLACE\n"),
    ],
)
def test_an_invalid_reply_is_rejected_while_it_arrives(first_event):
    verifier = FullVerifier(TOOL_CONSTRAINTS, None)
    with pytest.raises(VerificationError):
        verifier.feed_events([first_event, *(TextDelta(f"word{index} ") for index in range(80))])
