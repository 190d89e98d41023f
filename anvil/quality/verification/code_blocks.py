"""The `code` check: detects a code block that is a syntax error in every enclosing context."""

import re
from collections.abc import Iterator
from contextlib import suppress
from textwrap import dedent

from anvil.quality.verification.cpu_budget import CpuBudget, CpuBudgetExceededError
from anvil.quality.verification.languages import LANGUAGES_BY_TAG, CodeLanguage

USER_QUOTE_PATTERN = (
    r"\byou (?:have|had|wrote)\b|\byour \w+ (?:has|is|reads|says)\b|\b(?:original|currently)\W*:"
    r"|\b(?:problem|bug|error|issue|mistake|culprit) is (?:here|on|in|at|this)\b|\boffending\b"
)
_MAX_LINE_CHARS = 2000  # Python takes quadratic time over a long f-string.
_MAX_FRAGMENT_CHARS = 2000
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_STRING_LITERAL = r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|`[^`]*+`"""

_NON_CODE_MARKER = re.compile(
    r"""\.\.\.(?![\w\[({])|\.\.\.(?:etc|more|rest\ of)|[\u2026\u2192]|\?{3}  # An elision.
        |(?<![\w>)\]:])<[A-Za-z][\w\ .|-]{0,60}>\ *+(?:[,;)\]}]|$)     # A placeholder.
        |\{\{\ ?[\w.]+\ ?[}|]|\{%|<%|\$\{?[A-Z_]{2}                   # A template.
        |^\ *+(?:>>>|=>|[$>]\ |[%!]{1,2}[a-z]|In\ \[|Traceback|\w*(?:Error|Exception):\ )
        |^\ *+(?:pip3?|python3?|uv|npm|npx|pnpm|yarn|node|cargo|curl|go(?!\ \w+[(.]))\ [\w/-]
        |^(?:(?:GET|POST|PUT|PATCH|DELETE)\ |HTTP/\d|(?:data|event):\ )  # HTTP or SSE.
        |^(?:error|warning|panic)(?:\[\w+\])?:\ |^\S+\.\w{1,4}(?::\d+:|\(\d+,\d+\):)  # Diagnostics.
        |^(?:---\ [A-Z]{4}:|thread\ "{2}\ panicked)                    # Test output.
        |^(?:[+-](?![\d+-])|@@|<{7}|={7}|\d+[:|\ ]\ *+[A-Za-z_])      # A diff or a listing.
        |\A\ *+L?\d+\ *+[:|]\ |\A\([a-z\ ]{4,20}\)\ \w                # A listing; an editor hint.
        |\A(?:[\w-]+(?:[/.][\w-]+)+:?\n|module\ \w+[./]|require\ )    # A file name; go.mod.
        |\{\ \.\.\ |^~>|[\u2500-\u257f]                               # Pseudocode or a table.
        |^(?:new\ )?[\w.]++\??(?:<\w+>)?\([\w,\ ]*+(?:\?[,)]|\??:\ )   # A signature.
        |^<[A-Za-z/>]                                                 # Markup.
    """,
    re.VERBOSE | re.MULTILINE,
)
_INTENTIONAL_ERROR_MARKER = re.compile(
    r"syntax ?error|invalid|(?:n't|not|fails? to) (?:compile|parse|valid)|broken|incorrect|wrong"
    r"|malformed|pseudo|missing|typo\b|unclosed|unmatched|\bbad\b|\bbefore:|\u274c|"
    + USER_QUOTE_PATTERN,
    re.IGNORECASE,
)
_PARAGRAPH_BREAK = re.compile(r"\n\n(?=[^\s)\]}])")


def check_code_syntax(
    language_tag: str, code: str, surrounding_text: str, budget: CpuBudget, *, is_closed: bool
) -> str | None:
    """Return a reason if `code` has a syntax error. Return None otherwise, or if `budget` runs out.

    `language_tag` is the fence's language, `surrounding_text` is the prose before and after the
    block, and `is_closed` is whether the block has a closing fence.
    """
    language = LANGUAGES_BY_TAG.get(language_tag)
    with suppress(CpuBudgetExceededError):
        if language and _has_syntax_error(
            language, dedent(code).strip("\n"), surrounding_text, budget, is_closed
        ):
            return f"a block of {language.name} does not parse"
    return None


def _has_syntax_error(
    language: CodeLanguage, code: str, surrounding_text: str, budget: CpuBudget, is_closed: bool
) -> bool:
    with budget.charge_with_overrun(len(code) + 50):
        if not code.strip() or max(map(len, code.split("\n"))) > _MAX_LINE_CHARS:
            return False
        error_line = language.parsers[0](code)
    if error_line is None or _is_illustration(language, code, surrounding_text):
        return False
    fragment, error_line = (
        _find_paragraph(code, error_line) if len(language.wrappers) > 2 else (code, 0)
    )
    if _has_leading_closing_bracket(language, fragment):
        return False
    use_wrappers = error_line < 5 or len(fragment) < _MAX_FRAGMENT_CHARS
    for variant in _iter_parse_variants(
        language, fragment, use_wrappers=use_wrappers, can_be_truncated=is_closed
    ):
        for parse in language.parsers:
            with budget.charge_with_overrun(len(variant) // 2 + 50):
                if parse(variant) is None:
                    return False
    return True


def _is_illustration(language: CodeLanguage, code: str, surrounding_text: str) -> bool:
    """Return whether `code` is not meant to parse, or uses syntax that the parser lacks."""
    comments: list[str] = []

    def strip_token(match: re.Match[str]) -> str:
        if match[1] is None:
            return '""'
        comments.append(match[1])
        return ""

    stripped_code = re.sub(f"{_STRING_LITERAL}|({language.comment_pattern})", strip_token, code)
    comment_text = " ".join(comments)
    has_elision = (
        bool(comment_text) and re.search(r":\s*\n\s*\n|[=:,(]\s*[,;)]", stripped_code) is not None
    )
    return bool(
        has_elision
        or "..." in comment_text
        or "`" in stripped_code  # A fence inside a string ended the block early.
        or _NON_CODE_MARKER.search(stripped_code)
        or re.search(language.exemption_pattern, stripped_code, re.MULTILINE | re.VERBOSE)
        or _INTENTIONAL_ERROR_MARKER.search(f"{surrounding_text} {comment_text}")
    )


def _find_paragraph(code: str, line_index: int) -> tuple[str, int]:
    """Return the paragraph that contains line `line_index`, and the line's index within it.

    A block may contain several unrelated fragments, so only the one with the error is checked.
    """
    for paragraph in _PARAGRAPH_BREAK.split(code):
        line_count = paragraph.count("\n") + 2
        if line_index < line_count:
            break
        line_index -= line_count
    return paragraph, line_index


def _iter_brackets(language: CodeLanguage, code: str) -> Iterator[re.Match[str]]:
    tokens = re.finditer(rf"{_STRING_LITERAL}|{language.comment_pattern}|([(\[{{}}\])])", code)
    return (token for token in tokens if token[1])


def _has_leading_closing_bracket(language: CodeLanguage, code: str) -> bool:
    """Return whether a line starts by closing a bracket that was opened before the block."""
    depth = 0
    for bracket in _iter_brackets(language, code):
        depth += 1 if bracket[1] in _CLOSING_BRACKETS else -1
        if depth < 0:
            return not code[: bracket.start()].rpartition("\n")[2].strip(" \t)]}")
    return False


def _iter_parse_variants(
    language: CodeLanguage, code: str, *, use_wrappers: bool, can_be_truncated: bool
) -> Iterator[str]:
    completed_code = code + _build_closing_brackets(language, code) if can_be_truncated else code
    yield completed_code
    if use_wrappers:
        yield from (wrapper % completed_code for wrapper in language.wrappers)


def _build_closing_brackets(language: CodeLanguage, code: str) -> str:
    """Return the brackets that complete `code` if it shows only the start of a construct."""
    open_brackets: list[re.Match[str]] = []
    for bracket in _iter_brackets(language, code):
        if bracket[1] in _CLOSING_BRACKETS:
            open_brackets.append(bracket)
        elif not open_brackets or _CLOSING_BRACKETS[open_brackets.pop()[1]] != bracket[1]:
            return ""
    if not open_brackets:
        return ""
    rest_of_line = code[open_brackets[-1].end() :].partition("\n")[0]
    trailing_code = re.sub(language.comment_pattern, "", rest_of_line).strip()
    if trailing_code and not code.rstrip().endswith(","):
        return ""
    return "\n" + "".join(_CLOSING_BRACKETS[bracket[1]] for bracket in reversed(open_brackets))
