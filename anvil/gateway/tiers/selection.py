"""Strategies that choose a tier's member for a request, only among the members passed to them."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from anvil.gateway.tiers.member_semaphore import MemberSemaphore

MAX_AFFINITY_ENTRIES = 10_000
# The approximate time of one output token, in prompt tokens, on any hardware.
PROMPT_TOKENS_PER_OUTPUT_TOKEN = 30


class SelectableMember(Protocol):
    id: str
    semaphore: MemberSemaphore


class SelectionHints(Struct, gc=False):
    """The properties of a request that a strategy may use."""

    arrived_at: float
    conversation_key: int = 0
    prompt_tokens: int = 0


class RoundRobinStrategy:
    def __init__(self) -> None:
        self._last_member_id = ""

    def choose_member[M: SelectableMember](
        self,
        free_members: Sequence[M],
        ready_members: Sequence[M],
        hints: SelectionHints,
        now: float,
    ) -> M | None:
        """Return the member for the request, or None to keep the request queued.

        `free_members` is the subset of `ready_members` with a free slot. Both are sorted by id.
        """
        return self._choose_next_member(free_members)

    def _choose_next_member[M: SelectableMember](self, candidates: Sequence[M]) -> M:
        selected_member = candidates[0]
        for member in candidates:
            if member.id > self._last_member_id:
                selected_member = member
                break
        self._last_member_id = selected_member.id
        return selected_member


class CapacityStrategy(RoundRobinStrategy):
    def choose_member[M: SelectableMember](
        self,
        free_members: Sequence[M],
        ready_members: Sequence[M],
        hints: SelectionHints,
        now: float,
    ) -> M | None:
        return self._choose_least_loaded(free_members)

    def _choose_least_loaded[M: SelectableMember](self, members: Sequence[M]) -> M:
        loads = [member.semaphore.active_count / member.semaphore.parallelism for member in members]
        min_load = min(loads)
        return self._choose_next_member(
            [member for member, load in zip(members, loads, strict=True) if load == min_load]
        )


class AffinityStrategy(CapacityStrategy):
    """Route a conversation to the member that has its prefix cached.

    If that member is busy, the request waits until another member has been underutilized for as
    long as processing the prompt there would take. However long the first member stays busy, the
    delay is at most twice that of the optimal choice.
    """

    def __init__(self) -> None:
        super().__init__()
        self.member_by_conversation: dict[int, str] = {}  # The least recently used comes first.
        self.seconds_per_token = 0.001

    def choose_member[M: SelectableMember](
        self,
        free_members: Sequence[M],
        ready_members: Sequence[M],
        hints: SelectionHints,
        now: float,
    ) -> M | None:
        preferred_id = self.member_by_conversation.get(hints.conversation_key)
        preferred_member = next(
            (member for member in ready_members if member.id == preferred_id), None
        )
        underutilized_members = [
            member
            for member in free_members
            if member.semaphore.active_count < member.semaphore.parallelism
        ]
        if preferred_member is None:
            return self._assign_conversation(hints, self._choose_least_loaded(free_members))
        if preferred_member in underutilized_members or (
            preferred_member in free_members and not underutilized_members
        ):
            return self._assign_conversation(hints, preferred_member)
        idle_cutoff = now - hints.prompt_tokens * self.seconds_per_token
        idle_members = [
            member
            for member in underutilized_members
            if max(member.semaphore.underutilized_since, hints.arrived_at) <= idle_cutoff
        ]
        if not idle_members:
            return None
        return self._assign_conversation(hints, self._choose_least_loaded(idle_members))

    def record_timing(self, duration_s: float, prompt_tokens: int, output_tokens: int) -> None:
        """Update `seconds_per_token` from the `duration_s` of these uncached and output tokens."""
        if prompt_tokens >= 128:  # For a shorter prompt, overhead dominates the duration.
            sample = duration_s / (prompt_tokens + PROMPT_TOKENS_PER_OUTPUT_TOKEN * output_tokens)
            self.seconds_per_token += (sample - self.seconds_per_token) / 4

    def _assign_conversation[M: SelectableMember](self, hints: SelectionHints, member: M) -> M:
        self.member_by_conversation.pop(hints.conversation_key, None)
        self.member_by_conversation[hints.conversation_key] = member.id
        if len(self.member_by_conversation) > MAX_AFFINITY_ENTRIES:
            del self.member_by_conversation[next(iter(self.member_by_conversation))]
        return member


STRATEGIES = frozendict(
    round_robin=RoundRobinStrategy, capacity=CapacityStrategy, affinity=AffinityStrategy
)
