"""Properties of a model's reply that do not depend on its correctness."""

from anvil.quality.verification.verifier import ModelReply


def get_visible_text(reply: ModelReply) -> str:
    """Return the text without reasoning, which an engine with no reasoning parser includes."""
    _, closing_tag, remainder = reply.text.rpartition("</think>")
    return "" if not closing_tag and remainder.lstrip().startswith("<think>") else remainder.strip()


def is_reasoning_exhausted(reply: ModelReply) -> bool:
    """Return whether `reply` reached the token limit with more reasoning than answer."""
    answer_chars = len(get_visible_text(reply)) + sum(len(call.arguments) for call in reply.calls)
    reasoning_chars = len(reply.thinking) + len(reply.text.strip()) - len(get_visible_text(reply))
    return reply.ending == "length" and reasoning_chars > answer_chars
