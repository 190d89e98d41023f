"""The `tool_call` and `tool_leak` checks: invalid tool calls, and calls written as text."""

import re

from anvil.dialects.interfaces import ResponseConstraints
from anvil.quality.verification.cpu_budget import CpuBudget
from anvil.quality.verification.json_schema import check_json_schema

# The tool call syntax in the chat templates of the common model families.
_OPENING_TAG = r"<(?:seed:|minimax:)?(?:tool_call|function_call|tool_use|tools)>"
_TOOL_CALL_MARKUP = re.compile(
    rf"""{_OPENING_TAG}\s*(?:[{{\[]|<(?!/)|[\w.-]+\s*[<({{])|(?<!\w\ ){_OPENING_TAG}\s*$"""
    r"""
        |(?:[}>\]]\s{0,8}|^\ {0,8})</(?:tool_call|function_call)>
        |<function(?:=|\ name=")[\w.-]|<(?:\w+:)?invoke\ name="|\[TOOL_CALLS\]\s*[\w\[]
        |<\|(?:python_tag|tool_calls?(?:_section)?(?:_begin|_start)?)\|?>\s*\S
        |<\uff5ctool\u2581calls?\u2581begin|\bto=functions\.\w""",
    re.VERBOSE | re.MULTILINE,
)
_JSON_TOOL_CALL = re.compile(
    r"""\s*+\[?\s*+\{\s*(?:"type":\s*"function",\s*)?"name":\s*"([^"\n]{1,200})",
        \s*"(?:arguments|parameters|input)":(?!\s*\{\s*"type":\s*"object")""",
    re.VERBOSE,
)
_INLINE_CODE = re.compile(r"`[^`\n]+`|^ {0,3}>.*", re.MULTILINE)
_EXAMPLE_INTRODUCTION = re.compile(
    r"\b(?:example|e\.g|such as|looks? like|like this|format|syntax|for instance)\b|[\"']$", re.I
)


def check_tool_name(tool_name: str, constraints: ResponseConstraints) -> str | None:
    if tool_name not in constraints.tools:
        return "it calls a tool that was not offered"
    if constraints.tool_choice == "none":
        return 'it calls a tool though tool_choice is "none"'
    if constraints.forced_tool not in (None, tool_name):
        return "it calls a tool other than the one that tool_choice names"
    return None


def check_tool_arguments(
    tool_name: str, arguments: str, constraints: ResponseConstraints, budget: CpuBudget
) -> str | None:
    if arguments.strip() in ("", "null"):  # How engines encode a call without arguments.
        arguments = "{}"
    if not arguments.lstrip().startswith("{"):
        return "a tool call's input is not a JSON object"
    reason = check_json_schema(arguments, constraints.tools.get(tool_name), budget)
    return reason and f"a tool call's input {reason}"


def check_required_tool_call(constraints: ResponseConstraints) -> str | None:
    """Return a reason if `constraints` require a tool call. Use it for a reply that has none."""
    is_required = constraints.tool_choice == "required" or constraints.forced_tool
    return "it calls no tool though tool_choice requires one" if is_required else None


def check_tool_leak(
    prose: str, preceding_text: str, constraints: ResponseConstraints
) -> str | None:
    """Return a reason if `prose`, which is outside any code block, contains a tool call as text.

    `preceding_text` is the prose before it, which may introduce the call as an example.
    """
    if not constraints.tools or not any(map(prose.__contains__, ("<", "{", "[TOOL", "to="))):
        return None
    prose = _INLINE_CODE.sub("", prose)
    markup = _TOOL_CALL_MARKUP.search(prose)
    if markup is None and not _has_json_tool_call_prefix(prose, constraints):
        return None
    lead_in = (preceding_text + prose[: markup.start() if markup else 0])[-160:]
    if _EXAMPLE_INTRODUCTION.search(lead_in) or _TOOL_CALL_MARKUP.search(preceding_text):
        return None
    return "it writes a tool call as text"


def is_only_json_tool_call(prefix: str, suffix: str, constraints: ResponseConstraints) -> bool:
    """Return whether the text with `prefix` and `suffix` is only a JSON call, fenced or not."""
    if prefix.startswith("```"):
        prefix = prefix.partition("\n")[2]
    has_json_suffix = suffix.rstrip().endswith(("}", "]", "```"))
    return has_json_suffix and _has_json_tool_call_prefix(prefix, constraints)


def _has_json_tool_call_prefix(text: str, constraints: ResponseConstraints) -> bool:
    match = _JSON_TOOL_CALL.match(text)
    can_call_tools = constraints.tool_choice != "none" and not constraints.requires_json
    return can_call_tools and match is not None and match[1] in constraints.tools


def check_reasoning_tool_leak(reasoning: str, constraints: ResponseConstraints) -> str | None:
    """Return a reason if `reasoning` contains a tool call. Use it for a reply that has no call."""
    if constraints.tools and _TOOL_CALL_MARKUP.search(_INLINE_CODE.sub("", reasoning)):
        return "it writes a tool call inside its reasoning"
    return None
