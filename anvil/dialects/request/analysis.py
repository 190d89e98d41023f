"""Conversation properties that routing uses: token estimates, prefix hash and constraints."""

from collections.abc import Iterator
from hashlib import sha256
from string import ascii_letters, digits, punctuation

from anvil.dialects.codec import STRING_DECODER, join_paragraphs
from anvil.dialects.interfaces import ResponseConstraints, TokenEstimate
from anvil.dialects.request import schemas
from anvil.dialects.request.conversation import Conversation

BYTES_PER_TOKEN = 4  # For estimates that must not decode the text.
SAMPLE_COUNT, SAMPLE_BYTES = 128, 128  # A longer text is estimated from evenly spaced samples.
TOKENS_PER_TURN = 5
TOKENS_PER_TOOL = 20
_CLASS_BY_BYTE = {
    **dict.fromkeys(ascii_letters.encode(), b"a"),
    **dict.fromkeys(digits.encode(), b"0"),
    **dict.fromkeys(punctuation.encode() + b"\n", b"."),
    **dict.fromkeys(range(128, 256), b"u"),
}
_BYTE_CLASS_TABLE = b"".join(_CLASS_BY_BYTE.get(byte, b" ") for byte in range(256))
_LETTER_TABLE = b"".join(
    b"a" if byte_class == ord("a") else b" " for byte_class in _BYTE_CLASS_TABLE
)


def estimate_tokens(conversation: Conversation, *, include_tools: bool = True) -> TokenEstimate:
    """Estimate the tokens of `conversation`, excluding media.

    Chat templates may omit reasoning, so it adds nothing to `lower_bound`.
    """
    turns, counted_tools = conversation.turns, conversation.tools if include_tools else []
    texts = [STRING_DECODER.decode(text) for turn in turns for text in turn.get_texts()]
    texts += [call.name + call.arguments for turn in turns for call in turn.tool_calls or ()]
    texts += [STRING_DECODER.decode(tool.description) for tool in counted_tools if tool.description]
    texts += [tool.name + str(tool.schema, "utf-8") for tool in counted_tools]
    reasoning_texts = [
        STRING_DECODER.decode(block.text) for turn in turns for block in turn.reasoning_blocks or ()
    ]
    content = estimate_text_tokens(" ".join(texts).encode())
    reasoning = estimate_text_tokens(" ".join(reasoning_texts).encode())
    overhead_tokens = TOKENS_PER_TURN * (len(turns) + 1) + TOKENS_PER_TOOL * len(counted_tools)
    return TokenEstimate(
        content.lower_bound,
        content.expected + reasoning.expected + overhead_tokens,
        content.upper_bound + reasoning.upper_bound + 2 * overhead_tokens,
    )


def estimate_text_tokens(text: bytes) -> TokenEstimate:
    """Estimate from counts of words, digits and punctuation, as bytes per token vary fivefold."""
    sample = _sample_text(text)
    byte_classes = sample.translate(_BYTE_CLASS_TABLE)
    letter_count, digit_count, punctuation_count, non_ascii_bytes = map(byte_classes.count, b"a0.u")
    word_count = (b" " + sample.translate(_LETTER_TABLE)).count(b" a")
    lower_bound = max(word_count * 0.7, letter_count / 16) + digit_count / 8 + non_ascii_bytes / 16
    expected = (
        max(word_count + letter_count / 24, letter_count / 6)
        + digit_count * 0.8
        + punctuation_count * 0.7
        + non_ascii_bytes / 3.5
    )
    upper_bound = (
        max(word_count + letter_count / 8, letter_count / 3)
        + digit_count * 1.2
        + punctuation_count
        + non_ascii_bytes / 2
    )
    scale = len(text) / len(sample) if sample else 0
    return TokenEstimate(
        int(lower_bound * scale), round(expected * scale), round(upper_bound * scale)
    )


def _sample_text(text: bytes) -> bytes:
    stride = len(text) / SAMPLE_COUNT
    if stride <= 2 * SAMPLE_BYTES:
        return text
    # Vary each sample's offset in its stride, or all could miss the same part of periodic text.
    starts = (
        int(index * stride + index * 0.618 % 1 * (stride - SAMPLE_BYTES))
        for index in range(SAMPLE_COUNT)
    )
    return b"".join([text[start : start + SAMPLE_BYTES] for start in starts])


def hash_prefix(conversation: Conversation) -> bytes:
    digest = sha256()
    for turn in conversation.turns:
        if turn.role == "assistant":
            break
        for text in turn.get_texts():
            digest.update(text)
    return digest.digest()[:16]


def iter_user_texts(conversation: Conversation) -> Iterator[str]:
    for turn in reversed(conversation.turns):
        if turn.role == "user" and (texts := turn.get_texts()):
            yield STRING_DECODER.decode(join_paragraphs(texts))


def extract_constraints(conversation: Conversation) -> ResponseConstraints:
    json_format = conversation.json_format
    schema = json_format.schema if json_format else None
    return ResponseConstraints(
        {tool.name: schemas.decode_schema(tool.schema) for tool in conversation.tools},
        conversation.tool_choice or "auto",
        conversation.forced_tool,
        requires_json=json_format is not None,
        response_schema=schemas.decode_schema(schema) if schema else None,
    )
