"""The `edits` check: line-based state machines that detect incomplete edit blocks and diffs."""

import re

from anvil.quality.verification.code_blocks import USER_QUOTE_PATTERN

_MARKER = re.compile(
    r"""(?P<search>(?:<{5,9}|-{5,9})\ SEARCH>?)|(?P<divider>={5,9})
        |(?P<replace>(?:>{5,9}|\+{5,9})\ REPLACE)
        |(?P<begin>\*\*\*\ Begin\ Patch)|(?P<end>\*\*\*\ End\ Patch)""",
    re.VERBOSE,
)
_INVALID_STATE = "broken"
# Maps a state and a marker to the next state. Other pairs leave the state unchanged, because
# `=======` also underlines headings.
_TRANSITIONS = {
    ("outside", "search"): "searching",
    ("outside", "replace"): _INVALID_STATE,
    ("outside", "begin"): "patching",
    ("searching", "divider"): "replacing",
    ("mentioned", "divider"): "replacing",
    ("mentioned", "search"): "searching",
    ("searching", "search"): _INVALID_STATE,
    ("searching", "replace"): _INVALID_STATE,
    ("replacing", "replace"): "outside",
    ("replacing", "divider"): "divided",  # Aider accepts a second divider as the block's end.
    ("replacing", "search"): _INVALID_STATE,
    ("divided", "replace"): "outside",
    ("divided", "search"): "searching",
    ("patching", "end"): "outside",
}
_HUNK_HEADER = re.compile(r"@@ -\d{1,9}(?:,(\d{1,9}))? \+\d{1,9}(?:,(\d{1,9}))? @@")
_EXCERPT_INTRODUCTION = re.compile(
    rf"\b(?:hunk|header|excerpt|your|lines?|consider|suggest\w*)\b|{USER_QUOTE_PATTERN}",
    re.IGNORECASE,
)
_PARTIAL_HUNK_HEADER = re.compile(r"@@ -\d+(?:,\d*)?(?: \+?[\d,]*)? ?@?$")


class EditBlockChecker:
    """Checks the marker order of SEARCH/REPLACE blocks, and of Codex and Aider patches."""

    def __init__(self) -> None:
        self._state = "outside"
        self._is_after_marker = False
        self.marker_count = 0

    @property
    def is_open(self) -> bool:
        return self._state not in ("outside", "divided", "mentioned")

    def check_line(self, stripped_line: str) -> str | None:
        if marker := _MARKER.fullmatch(stripped_line):
            self.marker_count += 1
            self._state = _TRANSITIONS.get((self._state, marker.lastgroup or ""), self._state)
        elif self._is_after_marker and self._state == "searching" and stripped_line == "```":
            self._state = "mentioned"  # The marker is only quoted, unless a divider follows.
        self._is_after_marker = marker is not None
        return "an edit block's markers are out of order" if self._state == _INVALID_STATE else None

    def check_end(self) -> str | None:
        return "an edit block is never closed" if self.is_open else None


class DiffHunkChecker:
    """Checks each hunk against the line counts in its header. A hunk without counts passes."""

    def __init__(self) -> None:
        self._old_lines_remaining = self._new_lines_remaining = self._indent = 0
        self._has_file_header = False
        self.is_open = False

    def check_line(self, line: str, preceding_text: str) -> str | None:
        """Consume `line`, and return a reason if it shows that a hunk is invalid.

        `preceding_text` is the prose before the diff. It identifies a review, which quotes only
        part of a hunk.
        """
        if self.is_open and (reason := self._count_line(line[self._indent :])):
            return reason
        header = line.lstrip()
        self._has_file_header |= header.startswith("+++ ")
        if self.is_open or not header.startswith("@@ -"):
            return None
        if not self._has_file_header and _EXCERPT_INTRODUCTION.search(preceding_text):
            return None
        if header_match := _HUNK_HEADER.match(header):
            self._old_lines_remaining, self._new_lines_remaining = (
                int(count or 1) for count in header_match.groups()
            )
            self._indent, self.is_open = len(line) - len(header), True
        elif _PARTIAL_HUNK_HEADER.match(header.rstrip()):
            return "a diff has a broken hunk header"
        return None

    def check_end(self) -> str | None:
        """Close the open hunk, and return a reason if it is truncated.

        Models miscount one side by a line or two, which the tools that apply diffs tolerate.
        """
        is_truncated = self.is_open and (
            min(self._old_lines_remaining, self._new_lines_remaining) > 0
            or self._old_lines_remaining + self._new_lines_remaining > 2
        )
        self.is_open = False
        return "a diff's hunk is shorter than its header says" if is_truncated else None

    def _count_line(self, line: str) -> str | None:
        if line.lstrip("+-#/ \t").startswith(("...", "\u2026")):
            self.is_open = False
        elif line[:1] in ("", " ", "\t", "-", "+", "\\"):
            self._old_lines_remaining -= not line.startswith(("+", "\\"))
            self._new_lines_remaining -= not line.startswith(("-", "\\"))
            self.is_open = self._old_lines_remaining > 0 or self._new_lines_remaining > 0
        else:
            return self.check_end()
        return None
