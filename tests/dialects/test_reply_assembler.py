"""Accumulation and replay of response events."""

import pytest

from anvil.dialects.response.assembler import ENTRY_OVERHEAD_BYTES, ReplyAssembler
from anvil.dialects.response.events import (
    TextDelta,
    ThinkingDelta,
    ThinkingSignature,
    ToolCallDelta,
    ToolCallStart,
)

READ_CALL, LIST_CALL = ToolCallStart("call_1", "read"), ToolCallStart("call_2", "list")
EVENTS = [
    *(ThinkingDelta("a"), ThinkingDelta("b"), ThinkingSignature("signed")),
    *(TextDelta("c\r"), TextDelta("\nd")),
    *(READ_CALL, ToolCallDelta("{"), ToolCallDelta("}"), LIST_CALL),
    TextDelta("e"),
]


@pytest.mark.parametrize(
    ("delta_type", "expected"), [(ThinkingDelta, "ab"), (TextDelta, "c\r\nde")]
)
def test_text_is_joined_across_other_events(delta_type, expected):
    assert ReplyAssembler(EVENTS).join_text(delta_type) == expected


def test_tool_calls_have_their_complete_arguments():
    assert ReplyAssembler(EVENTS).list_tool_calls() == [(READ_CALL, "{}"), (LIST_CALL, "")]


def test_replayed_events_keep_their_order_and_respect_max_delta_chars():
    assert list(ReplyAssembler(EVENTS).iter_events(max_delta_chars=3)) == [
        *(ThinkingDelta("ab"), ThinkingSignature("signed"), TextDelta("c\r\n"), TextDelta("d")),
        *(READ_CALL, ToolCallDelta("{}"), LIST_CALL, TextDelta("e")),
    ]


@pytest.mark.parametrize("chunks", [["aéb"], ["a", "é", "b"]])
def test_size_counts_utf8_bytes_and_ignores_chunking(chunks):
    assert ReplyAssembler(map(TextDelta, chunks)).size_bytes == ENTRY_OVERHEAD_BYTES + 4
