"""Verifiers that check a reply incrementally as it streams. They do no I/O, and bounded work.

Text is checked in chunks of a fixed length, so that the cost per token is negligible and the result
does not depend on how the engine split the reply.
"""

from collections.abc import Callable, Iterable

from attrs import frozen

from anvil.dialects.interfaces import ResponseConstraints
from anvil.dialects.response.events import (
    CompletionInfo,
    FinishReason,
    ResponseEvent,
    TextDelta,
    ThinkingDelta,
    ToolCallDelta,
    ToolCallStart,
)
from anvil.quality.verification import tool_calls
from anvil.quality.verification.cpu_budget import CpuBudget
from anvil.quality.verification.errors import VerificationError, raise_if_failed
from anvil.quality.verification.json_schema import check_json_schema
from anvil.quality.verification.markdown import MarkdownChecker
from anvil.quality.verification.refusal import REFUSAL_PREFIX_CHARS, check_refusal
from anvil.quality.verification.repetition import REPETITION_WINDOW_CHARS, check_repetition

MAX_PARSED_CHARS = 2**17  # The limit on text that the line-based checks parse.
MAX_SCANNED_CHARS = 2**20  # The limit for `check_repetition` on the text, reasoning or one call.
_CHUNK_CHARS = REFUSAL_PREFIX_CHARS
_NEAR_LIMIT_RATIO = 0.9
_THINK_OPEN_TAG, _THINK_CLOSE_TAG = "<think>", "</think>"


class MinimalVerifier:
    """Checks that a reply is neither empty nor truncated.

    `feed_events` and `finish_reply` raise `VerificationError`.
    """

    def __init__(self, output_limit: int | None) -> None:
        """Create a verifier. `output_limit` is the token limit that the caller requested."""
        self._output_limit = output_limit if output_limit and output_limit > 0 else None
        self._char_count = 0
        self._has_text = self._has_reasoning = self._has_tool_call = False
        self._pending_text = ""  # Buffered while it could be the start of a think tag.
        self._is_in_think_tag = False

    def feed_events(self, events: Iterable[ResponseEvent]) -> None:
        for event in events:
            if type(event) is TextDelta:
                self._char_count += len(event.text)
                text = event.text if self._has_text else self._strip_inline_reasoning(event.text)
                if text:
                    self._on_text(text)
            elif type(event) is ThinkingDelta:
                self._char_count += len(event.text)
                self._on_reasoning(event.text)
            elif type(event) is ToolCallDelta:
                self._char_count += len(event.fragment)
                self._on_tool_arguments(event.fragment)
            elif type(event) is ToolCallStart:
                self._on_tool_call(event.name)

    def finish_reply(self, completion_info: CompletionInfo) -> None:
        if self._pending_text and not self._is_in_think_tag:
            self._has_text = True
            self._on_text(self._pending_text)
        is_truncated = completion_info.finish_reason == "length"
        if is_truncated and self._has_reached_output_limit(completion_info):
            return  # The caller set this limit, which would truncate any other rung's reply too.
        if not (self._has_text or self._has_tool_call):
            self._reject_empty_reply()
        if is_truncated:
            raise VerificationError("truncated", "it was truncated, but not by the caller's limit")
        self._check_complete_reply(completion_info)

    def _has_reached_output_limit(self, completion_info: CompletionInfo) -> bool:
        if self._output_limit is None:
            return False
        # The margin of 16 is for chat template tokens, which do not appear in the text.
        max_output_tokens = completion_info.output_tokens or self._char_count + 16
        return max_output_tokens >= self._output_limit * _NEAR_LIMIT_RATIO - 2

    def _strip_inline_reasoning(self, text: str) -> str:
        """Return `text` without the reasoning in a leading think tag.

        An engine with no reasoning parser emits the reasoning at the start of the text.
        """
        text, self._pending_text = self._pending_text + text, ""
        if self._is_in_think_tag or (
            not self._has_reasoning and text.lstrip().startswith(_THINK_OPEN_TAG)
        ):
            reasoning, closing_tag, text = text.partition(_THINK_CLOSE_TAG)
            self._is_in_think_tag = not closing_tag
            if not closing_tag:
                self._pending_text = reasoning[-len(_THINK_CLOSE_TAG) :]
                reasoning = reasoning[: -len(_THINK_CLOSE_TAG)]
            self._on_reasoning(reasoning)
        text = text.lstrip()
        if not text or (not self._has_reasoning and _THINK_OPEN_TAG.startswith(text)):
            self._pending_text += text
            return ""
        self._has_text = True
        return text

    def _reject_empty_reply(self) -> None:
        if self._has_reasoning:
            raise VerificationError("starved", "it has reasoning but no text and no tool call")
        raise VerificationError("empty", "it has no text and no tool call")

    def _check_complete_reply(self, completion_info: CompletionInfo) -> None:
        pass

    def _on_text(self, text: str) -> None:
        pass

    def _on_reasoning(self, text: str) -> None:
        self._has_reasoning = True

    def _on_tool_call(self, name: str) -> None:
        self._has_tool_call = True

    def _on_tool_arguments(self, fragment: str) -> None:
        pass


class _ChunkedScanner:
    """Calls `on_chunk` for each `_CHUNK_CHARS` of a stream, and keeps the latest text in `tail`."""

    def __init__(self, on_chunk: Callable[[str], None]) -> None:
        self.tail = ""
        self.scanned_chars = 0
        self._on_chunk = on_chunk
        self._buffer = ""

    def feed_text(self, text: str) -> None:
        if self.scanned_chars >= MAX_SCANNED_CHARS:
            return
        self._buffer = buffer = self._buffer + text[:MAX_SCANNED_CHARS]
        if len(buffer) >= _CHUNK_CHARS:
            aligned_length = len(buffer) - len(buffer) % _CHUNK_CHARS
            self._buffer = buffer[aligned_length:]
            for start in range(0, aligned_length, _CHUNK_CHARS):
                self._scan_chunk(buffer[start : start + _CHUNK_CHARS])

    def flush_buffer(self) -> None:
        buffer, self._buffer = self._buffer, ""
        if buffer:
            self._scan_chunk(buffer)

    def _scan_chunk(self, chunk: str) -> None:
        if self.scanned_chars < MAX_SCANNED_CHARS:
            self.tail = (self.tail + chunk)[-REPETITION_WINDOW_CHARS:]
            self.scanned_chars += len(chunk)
            self._on_chunk(chunk)


class FullVerifier(MinimalVerifier):
    """Adds the tool call, code, edit, format, refusal and repetition checks."""

    def __init__(self, constraints: ResponseConstraints, output_limit: int | None) -> None:
        super().__init__(output_limit)
        self._constraints = constraints
        self._budget = CpuBudget()
        self._markdown_checker = MarkdownChecker(constraints, self._budget)
        self._text_scanner = _ChunkedScanner(self._check_text_chunk)
        self._reasoning_scanner = _ChunkedScanner(self._check_reasoning_chunk)
        self._arguments_scanner = _ChunkedScanner(self._check_arguments_chunk)
        self._json_fragments: list[str] = []
        self._first_chunk = ""
        self._current_tool_name: str | None = None
        self._argument_fragments: list[str] = []

    def _on_text(self, text: str) -> None:
        if self._constraints.requires_json:
            self._json_fragments.append(text)
        self._text_scanner.feed_text(text)

    def _on_reasoning(self, text: str) -> None:
        super()._on_reasoning(text)
        self._reasoning_scanner.feed_text(text)

    def _on_tool_call(self, name: str) -> None:
        self._check_current_tool_call()
        raise_if_failed("tool_call", tool_calls.check_tool_name(name, self._constraints))
        super()._on_tool_call(name)
        self._current_tool_name, self._argument_fragments = name, []
        self._arguments_scanner = _ChunkedScanner(self._check_arguments_chunk)

    def _on_tool_arguments(self, fragment: str) -> None:
        self._argument_fragments.append(fragment)
        self._arguments_scanner.feed_text(fragment)

    def _check_text_chunk(self, chunk: str) -> None:
        requires_json = self._constraints.requires_json
        if not self._first_chunk:
            self._first_chunk = chunk
            if not self._has_tool_call and not chunk.startswith(("{", "[")):
                raise_if_failed("refusal", check_refusal(chunk))
            if (
                requires_json
                and not self._constraints.tools
                and chunk[0] not in '{["-0123456789tfn'
            ):
                raise VerificationError("format", "it is not valid JSON")
        is_markdown = not requires_json and self._text_scanner.scanned_chars <= MAX_PARSED_CHARS
        if is_markdown:
            self._markdown_checker.feed_text(chunk)
        is_prose = is_markdown and self._markdown_checker.is_in_prose
        raise_if_failed("repetition", check_repetition(self._text_scanner.tail, is_prose=is_prose))

    def _check_reasoning_chunk(self, _: str) -> None:
        reason = check_repetition(self._reasoning_scanner.tail, is_prose=False)
        raise_if_failed("repetition", reason)

    def _check_arguments_chunk(self, _: str) -> None:
        reason = check_repetition(self._arguments_scanner.tail, is_prose=False)
        raise_if_failed("repetition", reason)

    def _check_current_tool_call(self) -> None:
        if self._current_tool_name is not None:
            arguments = "".join(self._argument_fragments)
            reason = tool_calls.check_tool_arguments(
                self._current_tool_name, arguments, self._constraints, self._budget
            )
            raise_if_failed("tool_call", reason)

    def _reject_empty_reply(self) -> None:
        self._check_reasoning()
        super()._reject_empty_reply()

    def _check_reasoning(self) -> None:
        self._reasoning_scanner.flush_buffer()
        raise_if_failed(
            "tool_leak",
            tool_calls.check_reasoning_tool_leak(self._reasoning_scanner.tail, self._constraints),
        )

    def _check_complete_reply(self, completion_info: CompletionInfo) -> None:
        if completion_info.finish_reason == "content_filter":
            raise VerificationError("refusal", "a content filter ended it")
        self._text_scanner.flush_buffer()
        self._check_current_tool_call()
        # A stop sequence can end a reply at any position, including inside a block.
        if (
            self._text_scanner.scanned_chars <= MAX_PARSED_CHARS
            and completion_info.finish_reason != "stop_sequence"
        ):
            self._markdown_checker.finish_text()
        if self._has_tool_call:
            return
        self._check_reasoning()
        if tool_calls.is_only_json_tool_call(
            self._first_chunk, self._text_scanner.tail, self._constraints
        ):
            raise VerificationError("tool_leak", "it writes a tool call as text")
        raise_if_failed("tool_call", tool_calls.check_required_tool_call(self._constraints))
        if self._constraints.requires_json:
            reason = check_json_schema(
                "".join(self._json_fragments), self._constraints.response_schema, self._budget
            )
            raise_if_failed("format", reason and f"it {reason}")


@frozen
class ReplyToolCall:
    name: str
    arguments: str


@frozen(kw_only=True)
class ModelReply:
    """A complete reply. Its field names, and those of `ReplyToolCall`, are a stored format."""

    text: str = ""
    thinking: str = ""
    calls: tuple[ReplyToolCall, ...] = ()
    ending: FinishReason = "stop"
    output_tokens: int | None = None

    def to_events(self) -> list[ResponseEvent]:
        events: list[ResponseEvent] = [ThinkingDelta(self.thinking)] if self.thinking else []
        events.append(TextDelta(self.text))
        for index, tool_call in enumerate(self.calls):
            events += (
                ToolCallStart(f"call_{index}", tool_call.name),
                ToolCallDelta(tool_call.arguments),
            )
        return events


def verify_reply(
    reply: ModelReply, constraints: ResponseConstraints, output_limit: int | None = None
) -> VerificationError | None:
    """Run every check on a complete `reply`. Return the error, or None if the reply passes."""
    return run_verifier(FullVerifier(constraints, output_limit), reply)


def run_verifier(verifier: MinimalVerifier, reply: ModelReply) -> VerificationError | None:
    """Feed a complete `reply` to `verifier`. Return its error, or None if the reply passes."""
    try:
        verifier.feed_events(reply.to_events())
        verifier.finish_reply(CompletionInfo(reply.ending, output_tokens=reply.output_tokens))
    except VerificationError as error:
        return error
    return None
