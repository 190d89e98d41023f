"""The replies of an unfinished evaluation, stored by the gateway so that no request is repeated."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Self

import msgspec

from anvil.errors.api import ApiError, make_unavailable_error
from anvil.evidence.client import (
    EvidenceClient,
    Json,
    ProgressCallbacks,
    TimedReply,
    parse_chat_request,
    run_concurrently,
)
from anvil.evidence.serving_state import AliasServingState

DOCUMENT_TYPE = "answer"
MAX_CONCURRENCY = 8
MAX_CONSECUTIVE_FAILURES = 5


def compute_request_digest(body: Json) -> str:
    return sha256(msgspec.json.encode(body, order="sorted")).hexdigest()[:24]


class ResponseCache:
    """One alias's replies, valid while its options and its tier's fingerprint are unchanged."""

    def __init__(
        self,
        client: EvidenceClient,
        alias: AliasServingState,
        key: str,
        replies: dict[str, TimedReply],
    ) -> None:
        self.alias = alias
        self._client, self._key, self._replies = client, key, replies
        self._consecutive_failures = 0

    @classmethod
    async def load_from_gateway(
        cls, client: EvidenceClient, alias: AliasServingState, namespace: str, *, should_reset: bool
    ) -> Self:
        alias.tier.require_in_service()
        key = f"{namespace}/{alias.binding}"
        if should_reset:
            await client.delete_documents(DOCUMENT_TYPE, key)
        entries = await client.find_documents(DOCUMENT_TYPE, key, tuple[str, TimedReply])
        return cls(client, alias, key, dict(entries))

    async def delete_replies(self) -> None:
        await self._client.delete_documents(DOCUMENT_TYPE, self._key)

    def estimate_max_cost(self, bodies: Sequence[Json]) -> float:
        """Return an upper bound in USD on the cost of the `bodies` that have no cached reply."""
        uncached_bodies = (
            body
            for body in bodies
            if self.alias.tier.cloud and compute_request_digest(body) not in self._replies
        )
        return sum(
            self.alias.tier.compute_cost_usd(
                parse_chat_request(body).estimate_tokens().upper_bound, body["max_tokens"]
            )
            for body in uncached_bodies
        )

    async def fetch_replies(
        self, bodies: Sequence[Json], label: str, callbacks: ProgressCallbacks
    ) -> list[TimedReply | ApiError]:
        """Return a reply or an error for each of `bodies`, in order, sending only uncached ones."""
        results: dict[int, TimedReply | ApiError] = {}

        async def fetch_result(index: int) -> None:
            callbacks.on_progress(f"{self.alias.name}: {label}", len(results), len(bodies))
            results[index] = await self._fetch_reply(bodies[index])

        await run_concurrently(range(len(bodies)), fetch_result, self._choose_concurrency(bodies))
        return [results[index] for index in range(len(bodies))]

    def _choose_concurrency(self, bodies: Sequence[Json]) -> int:
        """Return how many requests fit in the context, which llama.cpp's slots may share."""
        tier = self.alias.tier
        slot_count = min(tier.max_concurrency or tier.slot_count or 2, MAX_CONCURRENCY)
        max_request_tokens = max(
            (
                parse_chat_request(body).estimate_tokens().upper_bound + body["max_tokens"]
                for body in bodies
            ),
            default=1,
        )
        return max(min(slot_count, tier.effective_context // max_request_tokens), 1)

    async def _fetch_reply(self, body: Json) -> TimedReply | ApiError:
        request_digest = compute_request_digest(body)
        if request_digest in self._replies:
            return self._replies[request_digest]
        if self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES:
            return make_unavailable_error(
                "not_asked", f"not asked, after {MAX_CONSECUTIVE_FAILURES} failures in a row"
            )
        try:
            reply = await self._client.send_chat(body | {"model": self.alias.name})
        except ApiError as error:
            self._consecutive_failures += error.status != 400
            return error
        self._consecutive_failures = 0
        await self._client.store_document(
            DOCUMENT_TYPE, self._key, (request_digest, reply), self.alias
        )
        self._replies[request_digest] = reply
        return reply
