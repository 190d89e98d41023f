"""The maximum and the actual cost of a cloud request. No I/O."""

from anvil.config.sections.router import TierConfig
from anvil.dialects.interfaces import InboundRequest
from anvil.dialects.response.events import CompletionInfo

IMAGE_TOKENS = 2000
STREAM_BYTES_PER_TOKEN = 4  # SSE framing adds bytes to each token, so this overestimates the cost.
HIDDEN_TOKENS_PER_S = 300  # Reasoning tokens that a provider bills but does not stream.
MAX_OUTPUT_TOKENS = 2**53  # Exceeds any budget, and still converts to a float.


def calculate_cost(tier: TierConfig, prompt_tokens: int, output_tokens: int) -> float:
    prices = tier.cost_input_per_mtok or 0, tier.cost_output_per_mtok or 0
    return calculate_token_cost(prices, prompt_tokens, output_tokens)


def calculate_token_cost(
    prices: tuple[float, float], prompt_tokens: int, output_tokens: int
) -> float:
    """Return the cost in USD, at `prices` in USD per million input and output tokens.

    Cached tokens are charged in full, since providers discount them differently.
    """
    input_price, output_price = prices
    return (prompt_tokens * input_price + output_tokens * output_price) / 1e6


def estimate_max_tokens(inbound: InboundRequest, output_limit: int) -> tuple[int, int]:
    """Return upper bounds of the prompt and output token counts."""
    requirements = inbound.requirements
    output_tokens = min(output_limit * requirements.choice_count, MAX_OUTPUT_TOKENS)
    image_tokens = IMAGE_TOKENS * requirements.image_count
    return inbound.estimate_tokens().upper_bound + image_tokens, output_tokens


def estimate_streamed_tokens(received_bytes: int, duration_s: float) -> int:
    """Return an upper estimate of the output tokens of a stream that reported no usage."""
    return received_bytes // STREAM_BYTES_PER_TOKEN + int(duration_s * HIDDEN_TOKENS_PER_S)


def get_charged_tokens(
    completion_info: CompletionInfo | None,
    max_token_counts: tuple[int, int],
    *,
    is_complete: bool,
    streamed_tokens: int | None,
) -> tuple[int, int]:
    """Return the prompt and output token counts that the provider reported, else upper bounds."""
    prompt_tokens, output_tokens = max_token_counts
    if streamed_tokens is not None:
        output_tokens = min(output_tokens, streamed_tokens)
    if completion_info is not None:
        prompt_tokens = completion_info.prompt_tokens or prompt_tokens
        if is_complete and completion_info.output_tokens is not None:
            output_tokens = completion_info.output_tokens
    return prompt_tokens, output_tokens
