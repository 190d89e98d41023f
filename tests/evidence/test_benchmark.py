"""The capacity benchmark: its load, summary statistics and recommendation."""

import pytest

from anvil.dialects.response.events import CompletionInfo
from anvil.evidence import benchmark
from anvil.evidence.benchmark import (
    BenchmarkLoad,
    ConcurrencyLevel,
    list_concurrency_levels,
    recommend_concurrency,
    summarize_level,
)
from anvil.evidence.client import TimedReply
from anvil.evidence.serving_state import TierServingState
from anvil.quality.verification.verifier import ModelReply
from anvil.testing.llamacpp import Reply, error
from tests.evidence.base import NO_APPROVAL, EvidenceTestCase, make_tier_toml


def make_timed_reply(first_token_s, duration_s, **counts):
    return TimedReply(
        ModelReply(), CompletionInfo(**counts), duration_s, first_token_s, event_count=3
    )


def test_rates_are_computed_from_reported_token_counts():
    replies = [
        make_timed_reply(1, 3, output_tokens=101, prompt_tokens=1000, cached_tokens=0),
        make_timed_reply(2, 6, output_tokens=99, prompt_tokens=1000, cached_tokens=900),
    ]
    assert summarize_level(2, replies, [], 8) == ConcurrencyLevel(
        2, 2, (), 25, 24.5, 0.45, 1, 2, 3, 6
    )


def test_rates_are_none_without_token_counts():
    level = summarize_level(1, [make_timed_reply(1, 2)], [], 2)
    assert (level.tokens_per_s, level.stream_tokens_per_s, level.cache_hit_rate) == (None,) * 3


@pytest.mark.parametrize(
    ("rates", "limit", "expected_concurrency", "expected_advice"),
    [
        ([50, 90, 160, 170], None, 4, "least"),
        ([50, 51, 49, 50], None, 1, "least"),
        ([50, 90, 160, 300], None, 8, "--up-to"),
        ([50, 90, 160, 300], 8, 8, "present limit"),
        ([50, 90, "failed"], None, 2, "failed at 4"),
        ([None], None, None, "nothing to recommend"),
    ],
)
def test_the_recommendation_is_the_concurrency_that_saturates_throughput(
    rates, limit, expected_concurrency, expected_advice
):
    levels = [
        ConcurrencyLevel(
            2**power, 1, *((("boom",), 999) if rate == "failed" else ((), rate)), *[None] * 6
        )
        for power, rate in enumerate(rates)
    ]
    recommended, advice = recommend_concurrency(
        levels, TierServingState(id="t", fingerprint="f", max_concurrency=limit)
    )
    assert recommended == expected_concurrency
    assert expected_advice in advice


@pytest.mark.parametrize(
    ("max_concurrency", "expected"), [(1, [1]), (6, [1, 2, 4, 6]), (8, [1, 2, 4, 8])]
)
def test_levels_double_up_to_the_maximum(max_concurrency, expected):
    assert list_concurrency_levels(max_concurrency) == expected


class BenchmarkTests(EvidenceTestCase):
    async def test_the_load_is_seeded_growing_and_within_the_context(self):
        llama = self.start_model(
            "m", Reply("a b c", completion_tokens=50, delay=0.01), context=2048
        )
        self.start_gateway_and_client(make_tier_toml("new", llama))
        tier_state, load = await self.fetch_tier_state("new"), BenchmarkLoad(up_to=4, turns=2)
        result = await benchmark.run_benchmark(self.client, tier_state, load, NO_APPROVAL)
        assert [(level.concurrency, level.completed) for level in result.levels] == [
            (1, 2),
            (2, 4),
            (4, 8),
        ]
        first, second = (request.json["messages"] for request in llama.requests[1:3])
        assert second[: len(first)] == first
        sent_bodies = sorted(request.body for request in llama.requests)
        assert len(set(sent_bodies)) == len(sent_bodies)
        llama.requests.clear()
        await benchmark.run_benchmark(self.client, tier_state, load, NO_APPROVAL)
        assert sorted(request.body for request in llama.requests) == sent_bodies
        stored_results = await self.client.find_documents(
            benchmark.DOCUMENT_TYPE, "new", benchmark.BenchmarkResult
        )
        assert stored_results[0] == result

    async def test_concurrency_stops_increasing_once_requests_fail(self):
        llama = self.start_model("m", error(500, "out of memory"))
        llama.script("warm", "one")
        self.start_gateway_and_client(make_tier_toml("new", llama))
        result = await benchmark.run_benchmark(
            self.client, await self.fetch_tier_state("new"), BenchmarkLoad(turns=1), NO_APPROVAL
        )
        assert [len(level.errors) for level in result.levels] == [0, 2]
        assert result.max_concurrency == 1
