"""A capacity benchmark: agent conversations that share a system prompt and grow each turn."""

from collections.abc import Sequence
from random import Random

import msgspec
from attrs import frozen
from msgspec import Struct

from anvil.errors.api import ApiError
from anvil.evidence.client import (
    EvidenceClient,
    Json,
    ProgressCallbacks,
    TimedReply,
    build_tier_chat_path,
    make_user_messages,
    run_concurrently,
)
from anvil.evidence.serving_state import EvidenceError, TierServingState
from anvil.evidence.tasks.recall import TOKENS_PER_LINE, generate_filler_lines
from anvil.telemetry.percentiles import compute_percentile

DOCUMENT_TYPE = "benchmark"
# A fraction of the best throughput. Concurrency beyond the level that reaches it only adds latency.
SUFFICIENT_THROUGHPUT_RATIO = 0.9


@frozen(kw_only=True)
class BenchmarkLoad:
    up_to: int | None = None
    turns: int = 4
    prompt_tokens: int = 4000  # At the last turn. Half of it is the shared system prompt.
    output_tokens: int = 128
    seed: int = 0


class ConcurrencyLevel(Struct, frozen=True):
    """The measurements at one concurrency.

    A rate is None if the engine reported no token counts, since stream events are not tokens.
    """

    concurrency: int
    completed: int
    errors: tuple[str, ...]
    tokens_per_s: float | None
    stream_tokens_per_s: float | None  # The median over replies, after the first token.
    cache_hit_rate: float | None
    first_token_p50_s: float | None
    first_token_p95_s: float | None
    total_p50_s: float | None
    total_p95_s: float | None


class BenchmarkResult(Struct, frozen=True):
    tier: str
    fingerprint: str
    measured_at: str = msgspec.field(name="at")
    load: BenchmarkLoad
    levels: tuple[ConcurrencyLevel, ...]
    max_concurrency: int | None
    advice: str


async def run_benchmark(
    client: EvidenceClient,
    tier: TierServingState,
    load: BenchmarkLoad,
    callbacks: ProgressCallbacks,
) -> BenchmarkResult:
    """Measure `tier` at rising concurrency until a request fails; store and return the result."""
    fingerprint = tier.require_measurable()
    max_prompt_tokens = int(tier.effective_context * 0.6) - load.output_tokens
    prompt_tokens = min(load.prompt_tokens, max_prompt_tokens)
    if prompt_tokens < 2 * load.turns * TOKENS_PER_LINE:
        raise EvidenceError(
            f"{load.turns} turns do not fit the prompt size and {tier.id}'s context."
        )
    concurrencies = list_concurrency_levels(
        load.up_to or tier.max_concurrency or 2 * (tier.slot_count or 8)
    )
    request_count = sum(concurrencies) * load.turns
    if tier.cloud:
        request_cost_usd = tier.compute_cost_usd(2 * prompt_tokens, load.output_tokens)
        callbacks.require_approval(
            f"A benchmark of {tier.id}", request_cost_usd * (request_count + 1)
        )
    simulator = _AgentSimulator(client, tier, load, prompt_tokens, callbacks, request_count)
    await simulator.warm_cache()
    levels: list[ConcurrencyLevel] = []
    for concurrency in concurrencies:
        levels.append(await simulator.measure_level(concurrency))
        if levels[-1].errors:
            break
    result = BenchmarkResult(
        tier.id,
        fingerprint,
        client.get_timestamp(),
        load,
        tuple(levels),
        *recommend_concurrency(levels, tier),
    )
    await client.store_document(DOCUMENT_TYPE, tier.id, result, tier)
    return result


def list_concurrency_levels(max_concurrency: int) -> list[int]:
    """Return the powers of two below `max_concurrency`, followed by `max_concurrency`."""
    return sorted({max_concurrency, *(2**power for power in range(max_concurrency.bit_length()))})


def recommend_concurrency(
    levels: Sequence[ConcurrencyLevel], tier: TierServingState
) -> tuple[int | None, str]:
    """Return the recommended `max_concurrency`, or None without token rates, and the reason."""
    rates = {
        level.concurrency: level.tokens_per_s
        for level in levels
        if level.tokens_per_s and not level.errors
    }
    if not rates:
        return None, "No level finished with token counts, so there is nothing to recommend."
    recommended = min(
        concurrency
        for concurrency, rate in rates.items()
        if rate >= SUFFICIENT_THROUGHPUT_RATIO * max(rates.values())
    )
    advice = f"It is the least that gives {SUFFICIENT_THROUGHPUT_RATIO:.0%} of the best throughput."
    if levels[-1].errors:
        advice += f" Requests failed at {levels[-1].concurrency}."
    elif tier.max_concurrency and recommended >= tier.max_concurrency:
        recommended = tier.max_concurrency
        advice = "That is the tier's present limit; raise it to measure further."
    elif recommended == levels[-1].concurrency:
        advice = "Nothing higher was measured; raise --up-to to go further."
    return recommended, advice


def summarize_level(
    concurrency: int, replies: Sequence[TimedReply], errors: Sequence[str], duration_s: float
) -> ConcurrencyLevel:
    output_token_counts = [reply.usage.output_tokens for reply in replies]
    first_token_times = [
        reply.first_token_s for reply in replies if reply.first_token_s is not None
    ]
    durations = [reply.duration_s for reply in replies]
    stream_rates = [
        (tokens - 1) / (reply.duration_s - reply.first_token_s)
        for reply, tokens in zip(replies, output_token_counts, strict=True)
        if tokens and reply.first_token_s is not None and reply.duration_s > reply.first_token_s
    ]
    cached_token_counts = [reply.usage.cached_tokens for reply in replies]
    prompt_tokens = sum(reply.usage.prompt_tokens or 0 for reply in replies)
    tokens_per_s = cache_hit_rate = None
    if output_token_counts and None not in output_token_counts:
        tokens_per_s = sum(filter(None, output_token_counts)) / duration_s
    if prompt_tokens and any(count is not None for count in cached_token_counts):
        cache_hit_rate = sum(filter(None, cached_token_counts)) / prompt_tokens
    return ConcurrencyLevel(
        concurrency,
        len(replies),
        tuple(errors),
        tokens_per_s=tokens_per_s,
        stream_tokens_per_s=compute_percentile(stream_rates, 0.5),
        cache_hit_rate=cache_hit_rate,
        first_token_p50_s=compute_percentile(first_token_times, 0.5),
        first_token_p95_s=compute_percentile(first_token_times, 0.95),
        total_p50_s=compute_percentile(durations, 0.5),
        total_p95_s=compute_percentile(durations, 0.95),
    )


class _AgentSimulator:
    def __init__(
        self,
        client: EvidenceClient,
        tier: TierServingState,
        load: BenchmarkLoad,
        prompt_tokens: int,
        callbacks: ProgressCallbacks,
        request_count: int,
    ) -> None:
        self._client, self._tier, self._load = client, tier, load
        self._callbacks, self._completed_count, self._request_count = callbacks, 0, request_count
        line_count = prompt_tokens // 2 // TOKENS_PER_LINE
        self._lines_per_turn = line_count // load.turns
        filler_text = "\n".join(generate_filler_lines(Random(load.seed), line_count))
        self._system_message = {
            "role": "system",
            "content": f"You keep the site's diary.\n{filler_text}",
        }

    async def warm_cache(self) -> None:
        """Load the model and cache the system prompt, so that the first level includes neither."""
        try:
            await self._send_chat([self._system_message, *make_user_messages("Say hello.")])
        except ApiError as error:
            raise EvidenceError(
                f"Tier {self._tier.id} failed the warm-up request: {error}"
            ) from None

    async def measure_level(self, concurrency: int) -> ConcurrencyLevel:
        replies: list[TimedReply] = []
        errors: list[str] = []

        async def run_conversation(agent_index: int) -> None:
            rng = Random(f"{self._load.seed}/{concurrency}/{agent_index}")
            history: list[Json] = [self._system_message]
            for _ in range(self._load.turns):
                output = "\n".join(generate_filler_lines(rng, self._lines_per_turn))
                history += make_user_messages(
                    f"Log {rng.getrandbits(32)}:\n{output}\nRetell it at length."
                )
                try:
                    replies.append(await self._send_chat(history))
                except ApiError as error:
                    errors.append(error.message)
                # The assistant turn is fixed, so that every tier receives the same load.
                history.append({"role": "assistant", "content": "Noted."})
                self._completed_count += 1
                self._callbacks.on_progress(
                    f"{concurrency} at once", self._completed_count, self._request_count
                )

        start_time = self._client.clock.seconds()
        await run_concurrently(range(concurrency), run_conversation, concurrency)
        duration_s = self._client.clock.seconds() - start_time
        return summarize_level(concurrency, replies, errors, duration_s)

    async def _send_chat(self, messages: list[Json]) -> TimedReply:
        body = {"messages": messages, "max_tokens": self._load.output_tokens}
        return await self._client.send_chat(body, build_tier_chat_path(self._tier))
