"""Extraction of the text that the user typed from user turns, to which harnesses add content."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from attrs import frozen

MAX_TURNS = 32
MAX_EXCERPT_CHARS = 1000
_MOSTLY_PASTED_CHARS = 8000
MAX_READ_CHARS = 2**22  # The total for all turns. It exceeds any context window.
_MAX_UNCLOSED_TAGS = 4  # Each unclosed tag costs a search of the remaining text.
_MAX_SEGMENTS = 256  # Per turn: tagged sections, code blocks, or occurrences of "plan".

_OPENING_TAG = re.compile(r"<(?:([A-Za-z][\w-]{0,40})(?: [^<>\n]{0,200})?>|<<BEGIN_(\w{1,60})>>>)")
_PROMPT_TAG = re.compile(
    r"task|query|request|question|feedback|answer|command-args|user[_-](?!instruct|info|rule|shell).*"
)
# Harness tags have compound names, such as system-reminder. Users write <document> or <log>.
_HARNESS_TAG = re.compile(r".*[_-].*|INSTRUCTIONS|summary|skill")
_HARNESS_PREFIXES = (
    *("# AGENTS.md instructions", "Another language model started", "Base directory for this"),
    *("This session is being continued", "[Request interrupted", "Caveat: The messages below"),
    *("Here are summaries of some files", "Here are some READ ONLY", "I have *added these files"),
    *("I am working with you on code in", "These are some files we have"),
    "These files have been *",
    *("I am not sharing the full contents", "I spoke to you previously about", "I did `git reset"),
    *("I made those changes to the files.", "^C KeyboardInterrupt", "Image file: "),
    *("I am not sharing any files", "Don't try and edit any", "I added these files to the chat"),
    *("I committed the changes with", "I updated the files.", "I edited the files myself"),
    *("I ran this command:", "I didn't see any properly", "# Fix any errors below"),
    *("UnifiedDiffNo", "No filename provided before"),
    *("Your task is to create a detailed summary", "CRITICAL: Respond with TEXT ONLY"),
    "You are performing a CONTEXT CHECKPOINT",
    *("The conversation history before this", "[ERROR] You did not use a tool"),
)
_FAILED_EDIT = re.compile(r"# \d+ SEARCH/REPLACE blocks? failed|\[\w+ for '.*'\] Result:")
_MALFORMED_EDIT = "\n^^^ "  # Aider quotes the model's reply, and then marks the error.
_END_OF_EXAMPLES = "I switched to a new code base."
_REMINDERS = (
    *("\n# *SEARCH/REPLACE block* Rules:", "\n# File editing rules:", "\n# V4A Diff Format"),
    *("\nTo suggest changes to a file you MUST", "\nNEVER RETURN CODE!"),
    *("\nYou are diligent and tireless!", "\nPay careful attention to the scope of the user's"),
)
_REPLY_LANGUAGE = re.compile(r"Reply in [\w -]{1,30}\.\n")
_TIMESTAMP = re.compile(r"\A\[\w{3} \d{4}-\d\d-\d\d[^\]\n]{0,30}\] ")
_PASTED_LINE = re.compile(
    r"""^(?:(?:\ {4}|\t|@@|---\ a/|\+|diff\ --|E\ \ |\$\ |\d{4}-\d\d|Traceback|\ *+at\ \S+\ ?\().*
        |.*[;{}]|\ *+(?:def|class|import|from|for|if)\ [^\n]*\):)$""",
    re.VERBOSE | re.MULTILINE,
)
_PLAN_REQUEST = re.compile(
    r"(?i)\W*(?:(?:please|now|so|then|can|could|you|i|we|help|me)\W+){0,4}"
    r"(?:plan (?:out|the|this|how|it|an?|our)\b"
    r"|(?:write|make|draft|create|give|need|want|produce|propose|come up)\b.{0,50}\bplan\b)"
)


@frozen
class UserPrompt:
    excerpt: str  # The start and end of the prose, where users state their request.
    has_pasted_content: bool  # Whether the turn also contains code, a log or a document.
    char_count: int  # Includes the pasted content.


def iter_user_prompts(user_texts: Iterable[str]) -> Iterator[UserPrompt]:
    """Yield the turns that the user wrote, newest first, and skip those that a harness wrote."""
    for text in _limit_texts(user_texts):
        if text[:200].lstrip().startswith(_END_OF_EXAMPLES):
            return
        prose, pasted_chars = _strip_tagged_sections(_strip_reminder(text))
        prose = prose.strip()
        if _is_boilerplate(prose):
            continue
        char_count = len(prose) + pasted_chars
        if char_count:
            excerpt = _extract_excerpt(_strip_code_blocks(prose))
            excerpt = _PASTED_LINE.sub("", excerpt).strip() or prose[:200]
            has_pasted_content = char_count > len(excerpt) + 20
            yield UserPrompt(_TIMESTAMP.sub("", excerpt), has_pasted_content, char_count)


def _limit_texts(user_texts: Iterable[str]) -> Iterator[str]:
    remaining_chars = MAX_READ_CHARS
    for text in islice(user_texts, MAX_TURNS):
        if len(text) >= remaining_chars:
            half = max(remaining_chars // 2, _MOSTLY_PASTED_CHARS)
            yield f"{text[:half]}\n\n{text[max(half, len(text) - half) :]}"
            return
        remaining_chars -= len(text)
        yield text


def _is_boilerplate(prose: str) -> bool:
    failed_edit = _FAILED_EDIT.match(prose[:200]) or _MALFORMED_EDIT in prose[-400:]
    return bool(failed_edit) or prose.startswith(_HARNESS_PREFIXES)


def _strip_reminder(text: str) -> str:
    start = max(0, len(text) - 8000)
    for reminder in _REMINDERS:
        if (index := text.find(reminder, start)) >= 0:
            return text[:index]
    leading_text, _, last_paragraph = text[start:].rpartition("\n\n")
    if leading_text and _REPLY_LANGUAGE.fullmatch(last_paragraph):
        return text[: start + len(leading_text)]
    return text


def _strip_tagged_sections(text: str) -> tuple[str, int]:
    """Return the user's text without tagged sections, and the length of the pasted sections."""
    segments, pasted_chars, start, position, unclosed_count = [], 0, 0, 0, 0
    for _ in range(_MAX_SEGMENTS):
        if unclosed_count > _MAX_UNCLOSED_TAGS or (position := text.find("<", position)) < 0:
            break
        opening_tag = _OPENING_TAG.match(text, position)
        if opening_tag is None or (position > start and text[position - 1] not in "\n "):
            position += 1
            continue
        name = opening_tag[1] or opening_tag[2]
        closing_tag = f"</{name}>" if opening_tag[1] else f"<<<END_{name}>>>"
        if (end := text.find(closing_tag, position, position + 2**20)) < 0:
            position, unclosed_count = position + 1, unclosed_count + 1
            continue
        segments.append(text[start:position])
        if _PROMPT_TAG.fullmatch(name):
            segments.append(text[opening_tag.end() : end])
        elif not _HARNESS_TAG.fullmatch(name):
            pasted_chars += end - position
        start = position = end + len(closing_tag)
    return "\n".join([*segments, text[start:]]) if segments else text, pasted_chars


def _strip_code_blocks(text: str) -> str:
    if "`" not in text:
        return text
    segments = text.split("```", _MAX_SEGMENTS)
    return "\n".join(segments[::2])


def _extract_excerpt(prose: str) -> str:
    if len(prose) <= MAX_EXCERPT_CHARS:
        return prose
    half = MAX_EXCERPT_CHARS // 2
    head, tail = prose[:half], prose[-half:]
    # Keep complete paragraphs, or complete sentences if none fits. The remainder is pasted content.
    head = head.rpartition("\n\n")[0] or head.rpartition(". ")[0] or head
    tail = tail.partition("\n\n")[2] or tail.partition(". ")[2] or tail
    if len(prose) > _MOSTLY_PASTED_CHARS:
        head, tail = head.partition("\n\n")[0], tail.rpartition("\n\n")[2]
    return _find_plan_request(prose) or f"{head}\n{tail}"


def _find_plan_request(prose: str) -> str:
    """Return the first phrase in `prose` that requests a plan, or an empty string.

    All of `prose` is searched, because `planning` is the class that most needs its verdict applied.
    """
    for word in ("plan", "Plan"):
        position = -1
        for _ in range(_MAX_SEGMENTS):
            if (position := prose.find(word, position + 1)) < 0:
                break
            preceding_text = prose[max(0, position - 100) : position]
            sentence_break = max(preceding_text.rfind("\n"), preceding_text.rfind(". "))
            start = position - len(preceding_text) + sentence_break + 1
            if match := _PLAN_REQUEST.match(prose, start, position + 20):
                return match[0]
    return ""
