from collections import Counter

import pytest
from attrs import define
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from twisted.internet.task import Clock

from anvil.errors.api import ApiError, make_unavailable_error
from anvil.gateway.tiers.admission_queue import AdmissionQueue
from anvil.gateway.tiers.member_semaphore import UNLIMITED, MemberSemaphore
from anvil.gateway.tiers.selection import MAX_AFFINITY_ENTRIES, STRATEGIES, SelectionHints
from anvil.wire.watchdog import Watchdog


@define(eq=False)
class StubMember:
    id: str
    semaphore: MemberSemaphore


class AdmissionSimulation:
    """An `AdmissionQueue` with stub members, and requests that run until `finish_request`."""

    def __init__(self, *limits, strategy="round_robin", max_concurrency=UNLIMITED, max_queue=256):
        self.clock = Clock()
        self.watchdog = Watchdog(self.clock)
        self.admission_queue = AdmissionQueue(self.watchdog, "t")
        self.admission_queue.apply_settings(max_concurrency, max_queue, strategy)
        self.members = [StubMember(name, MemberSemaphore()) for name in "abcd"[: len(limits)]]
        self.admission_queue.add_members(self.members)
        for member, limit in zip(self.members, limits, strict=True):
            member.semaphore.set_limit(limit)
        self.down_member_ids = set()
        self.running, self.waiting, self.rejected = {}, {}, {}

    def get_ready_members(self):
        if members := [member for member in self.members if member.id not in self.down_member_ids]:
            return members
        raise make_unavailable_error("down", "Down.")

    def submit_request(self, name, client="x", conversation=0, prompt_tokens=0, queue_timeout_s=10):
        hints = SelectionHints(self.clock.seconds(), conversation, prompt_tokens)
        try:
            if member := self.admission_queue.try_acquire_slot(self.get_ready_members(), hints):
                self._on_admitted(member, name)
            else:
                self.waiting[name] = self.admission_queue.wait_for_slot(
                    client, self.get_ready_members, hints, queue_timeout_s
                )
                self.waiting[name].addCallbacks(
                    self._on_admitted, self._on_rejected, [name], {}, [name]
                )
        except ApiError as error:
            self.rejected[name] = error.code
        return self.running[name].id if name in self.running else None

    def finish_request(self, name):
        self.admission_queue.release_slot(self.running.pop(name))

    def advance_clock(self, seconds):
        self.clock.pump([0.1] * round(seconds * 10))

    def _on_admitted(self, member, name):
        assert member.id not in self.down_member_ids
        assert member.semaphore.active_count <= member.semaphore.limit
        assert self.admission_queue.active_count <= self.admission_queue.max_concurrency
        self.waiting.pop(name, None)
        self.running[name] = member

    def _on_rejected(self, failure, name):
        del self.waiting[name]
        self.rejected[name] = getattr(failure.value, "code", "cancelled")


class AdmissionStateMachine(RuleBasedStateMachine):
    @initialize(strategy=st.sampled_from(sorted(STRATEGIES)), max_concurrency=st.integers(1, 5))
    def create_tier(self, strategy, max_concurrency):
        self.tier = AdmissionSimulation(
            1, 2, strategy=strategy, max_concurrency=max_concurrency, max_queue=4
        )
        self.submitted_count = self.finished_count = 0

    @rule(
        client=st.sampled_from("xyz"),
        conversation=st.integers(0, 2),
        request_count=st.integers(1, 4),
    )
    def submit_requests(self, client, conversation, request_count):
        for _ in range(request_count):
            self.tier.submit_request(
                self.submitted_count, client, conversation, prompt_tokens=150, queue_timeout_s=2
            )
            self.submitted_count += 1

    @precondition(lambda self: self.tier.running)
    @rule(data=st.data())
    def finish_request(self, data):
        self.tier.finish_request(data.draw(st.sampled_from(sorted(self.tier.running))))
        self.finished_count += 1

    @precondition(lambda self: self.tier.waiting)
    @rule(data=st.data())
    def cancel_request(self, data):
        self.tier.waiting[data.draw(st.sampled_from(sorted(self.tier.waiting)))].cancel()

    @rule(member=st.sampled_from("ab"))
    def toggle_member_health(self, member):
        self.tier.down_member_ids ^= {member}

    @rule(member=st.sampled_from("ab"), limit=st.integers(1, 3))
    def set_member_limit(self, member, limit):
        self.tier.admission_queue.semaphores[member].set_limit(limit)

    @rule()
    def check_no_waiter_with_free_slot(self):
        self.tier.advance_clock(0.5)
        assert not (
            self.tier.waiting
            and self.tier.admission_queue.has_free_slot(self.tier.get_ready_members())
        )

    @invariant()
    def check_request_and_slot_counts(self):
        tier = self.tier
        assert self.submitted_count == self.finished_count + sum(
            map(len, (tier.running, tier.waiting, tier.rejected))
        )
        assert tier.admission_queue.queued_count == len(tier.waiting) <= 4
        assert tier.admission_queue.active_count == len(tier.running)
        active_counts = Counter(tier.running.values())
        assert all(
            member.semaphore.active_count == active_counts[member] for member in tier.members
        )
        for member in tier.members:
            assert member.semaphore.tokens == max(member.semaphore.limit - active_counts[member], 0)
            assert not member.semaphore.waiting
        assert len(tier.watchdog) == bool(tier.waiting)


TestAdmissionStateMachine = AdmissionStateMachine.TestCase


def test_clients_are_served_round_robin_each_in_arrival_order():
    tier, order = AdmissionSimulation(1), []
    for name in ["x0", "x1", "x2", "x3", "y1", "y2", "z1"]:
        tier.submit_request(name, client=name[0])
    assert tier.admission_queue.get_queue_positions("y") == [2, 5]
    while tier.running:
        order += tier.running
        tier.finish_request(order[-1])
    assert order == ["x0", "x1", "y1", "z1", "x2", "y2", "x3"]


def test_a_full_queue_evicts_from_the_client_with_the_most_requests():
    tier = AdmissionSimulation(1, max_queue=3)
    for name in ["x0", "x1", "x2", "x3", "x4", "y1"]:
        tier.submit_request(name, client=name[0])
    assert tier.rejected == {"x4": "queue_full", "x3": "queue_full"}
    assert list(tier.waiting) == ["x1", "x2", "y1"]


def test_waiters_are_rejected_on_timeout_or_when_the_tier_goes_down():
    tier = AdmissionSimulation(1)
    for name, queue_timeout_s in [("running", 1), ("short", 1), ("long", 100)]:
        tier.submit_request(name, queue_timeout_s=queue_timeout_s)
    tier.advance_clock(1.2)
    tier.down_member_ids.add("a")
    tier.advance_clock(0.1)
    assert tier.rejected == {"short": "admission_timeout", "long": "down"}


def test_a_thousand_waiters_that_finish_synchronously_are_all_admitted():
    tier = AdmissionSimulation(1, max_queue=1000)
    tier.submit_request("first")
    for name in range(1000):
        tier.submit_request(name)
        tier.waiting[name].addCallback(lambda _, name=name: tier.finish_request(name))
    tier.finish_request("first")
    assert tier.admission_queue.active_count == tier.admission_queue.queued_count == 0
    assert tier.rejected == {}


@pytest.mark.parametrize(
    ("strategy", "expected_ids"), [("round_robin", "abababbb"), ("capacity", "abbbabbb")]
)
def test_members_are_chosen_round_robin_or_by_relative_load(strategy, expected_ids):
    tier = AdmissionSimulation(3 if strategy == "round_robin" else 2, 6, strategy=strategy)
    assert "".join(tier.submit_request(name) for name in range(8)) == expected_ids


def test_new_conversations_are_distributed_and_known_ones_keep_their_member():
    tier, member_ids = AdmissionSimulation(1, 1, 1, strategy="affinity"), []
    for conversation in [1, 2, 3, 3, 1, 2, 1]:
        member_ids.append(tier.submit_request("request", conversation=conversation))
        tier.finish_request("request")
    assert "".join(member_ids) == "abccaba"


def test_a_conversation_waits_for_its_member_only_as_long_as_a_prefill_would_take():
    tier = AdmissionSimulation(1, 1, strategy="affinity")
    tier.submit_request("first", conversation=1)
    tier.submit_request("second", conversation=1, prompt_tokens=2000)
    tier.advance_clock(1)
    tier.finish_request("first")
    assert tier.running["second"].id == "a"
    tier.submit_request("third", conversation=1, prompt_tokens=2000)
    tier.advance_clock(1.8)
    assert "third" in tier.waiting
    tier.advance_clock(0.4)
    assert tier.running["third"].id == "b"


def test_a_conversation_whose_member_is_down_is_reassigned_immediately():
    tier = AdmissionSimulation(1, 1, strategy="affinity")
    tier.submit_request("first", conversation=1)
    tier.down_member_ids.add("a")
    assert tier.submit_request("second", conversation=1, prompt_tokens=10**6) == "b"


def test_the_table_of_conversations_is_bounded():
    tier = AdmissionSimulation(1, 1, strategy="affinity")
    for conversation in range(MAX_AFFINITY_ENTRIES + 10):
        tier.submit_request("request", conversation=conversation)
        tier.finish_request("request")
    assert len(tier.admission_queue.strategy.member_by_conversation) == MAX_AFFINITY_ENTRIES
