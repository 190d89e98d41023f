"""A line-based Markdown scanner that passes each part of a reply to the applicable check."""

import re

from attrs import Factory, define, frozen

from anvil.dialects.interfaces import ResponseConstraints
from anvil.quality.verification import tool_calls
from anvil.quality.verification.code_blocks import check_code_syntax
from anvil.quality.verification.cpu_budget import CpuBudget
from anvil.quality.verification.edit_blocks import DiffHunkChecker, EditBlockChecker
from anvil.quality.verification.errors import raise_if_failed

_FENCE = re.compile(r"(\s*(?:[-*] |\d+\. )?)(`{3,}|~{3,})\s*([^`]*)")
_CONTEXT_CHARS = 160
_MAX_MARKER_CHARS = 200


@define
class _FencedBlock:
    fence: str
    indent: int
    language_tag: str
    preceding_text: str
    initial_marker_count: int  # The number of edit markers in the reply before this block.
    lines: list[str] = Factory(list)
    nesting_depth: int = 0


@frozen
class _UncheckedCodeBlock:
    block: _FencedBlock
    is_closed: bool


class MarkdownChecker:
    """Checks text incrementally. `feed_text` and `finish_text` raise `VerificationError`."""

    def __init__(self, constraints: ResponseConstraints, budget: CpuBudget) -> None:
        self._constraints = constraints
        self._budget = budget
        self._edit_checker = EditBlockChecker()
        self._hunk_checker = DiffHunkChecker()
        self._open_block: _FencedBlock | None = None
        # The check is deferred: prose after the block may state that its error is intentional.
        self._pending_block: _UncheckedCodeBlock | None = None
        self._recent_prose = ""  # The last `_CONTEXT_CHARS` of prose since the previous block.
        self._partial_line = ""

    @property
    def is_in_prose(self) -> bool:
        return self._open_block is None and not self._edit_checker.is_open

    def feed_text(self, text: str) -> None:
        *lines, self._partial_line = (self._partial_line + text).split("\n")
        for line in lines:
            self._process_line(line.removesuffix("\r"))
        line_chars = len(self._partial_line)
        if self.is_in_prose and _MAX_MARKER_CHARS < line_chars <= _MAX_MARKER_CHARS + len(text):
            # Check now, because the end of the line may be far away.
            self._check_tool_leak(self._partial_line)
            self._check_pending_block(self._partial_line[:_CONTEXT_CHARS])

    def finish_text(self) -> None:
        if self._partial_line:
            self._process_line(self._partial_line)
        raise_if_failed("edits", self._edit_checker.check_end() or self._hunk_checker.check_end())
        if self._open_block is not None:
            self._close_block(self._open_block, is_closed=False)
        self._check_pending_block()

    def _process_line(self, line: str) -> None:
        stripped = line.strip()
        raise_if_failed("edits", self._edit_checker.check_line(stripped))
        if self._edit_checker.is_open:
            return
        raise_if_failed("edits", self._hunk_checker.check_line(line, self._recent_prose))
        fence = None if self._hunk_checker.is_open else _FENCE.fullmatch(line)
        if self._open_block is not None:
            self._process_block_line(self._open_block, line, fence)
        elif fence:
            self._check_pending_block()
            language_tag = re.split(r"[\s:{]", fence[3].lower(), maxsplit=1)[0]
            self._open_block = _FencedBlock(
                fence[2],
                len(fence[1]),
                language_tag,
                self._recent_prose,
                self._edit_checker.marker_count,
            )
        elif stripped and not self._hunk_checker.is_open:
            self._check_tool_leak(line)
            self._recent_prose = f"{self._recent_prose}{line[:_CONTEXT_CHARS]}\n"
            if len(self._recent_prose) > _CONTEXT_CHARS:
                self._check_pending_block()
            self._recent_prose = (self._recent_prose + line[_CONTEXT_CHARS:])[-_CONTEXT_CHARS:]

    def _process_block_line(
        self, block: _FencedBlock, line: str, fence: re.Match[str] | None
    ) -> None:
        if fence and fence[2].startswith(block.fence) and len(fence[1]) < block.indent + 4:
            if fence[3].strip():
                block.nesting_depth += 1
            elif block.nesting_depth:
                block.nesting_depth -= 1
            else:
                self._close_block(block, is_closed=True)
                return
        block.lines.append(line)

    def _close_block(self, block: _FencedBlock, *, is_closed: bool) -> None:
        self._open_block, self._recent_prose = None, ""
        if (
            block.initial_marker_count == self._edit_checker.marker_count
            and not block.nesting_depth
        ):
            self._pending_block = _UncheckedCodeBlock(block, is_closed)

    def _check_tool_leak(self, line: str) -> None:
        reason = tool_calls.check_tool_leak(line, self._recent_prose, self._constraints)
        raise_if_failed("tool_leak", reason)

    def _check_pending_block(self, unread_text: str = "") -> None:
        pending_block, self._pending_block = self._pending_block, None
        if pending_block is not None:
            block, code = pending_block.block, "\n".join(pending_block.block.lines)
            surrounding_text = f"{block.preceding_text} {self._recent_prose}{unread_text}"
            reason = check_code_syntax(
                block.language_tag,
                code,
                surrounding_text,
                self._budget,
                is_closed=pending_block.is_closed,
            )
            raise_if_failed("code", reason)
