"""`SlotReservation`: a request's slot on one member and, in a cluster, its shared lease."""

from collections.abc import Callable, Sequence

from anvil.dialects.request.analysis import BYTES_PER_TOKEN
from anvil.gateway.request_context import RequestContext
from anvil.gateway.tiers.live_tier import LiveMember, LiveTier
from anvil.gateway.tiers.member_semaphore import UNLIMITED
from anvil.gateway.tiers.selection import SelectionHints
from anvil.limits.store import LimitStore, ReleaseCallback
from anvil.telemetry.records import AttemptRecord


class SlotReservation:
    member: LiveMember
    _is_held = False
    _release_lease: ReleaseCallback | None = None

    def __init__(
        self,
        context: RequestContext,
        tier: LiveTier,
        limit_store: LimitStore,
        member_id: str | None,
    ) -> None:
        self._context = context
        self._tier = tier
        self._limit_store = limit_store
        self._member_id = member_id

    def get_ready_members(self) -> Sequence[LiveMember]:
        if self._member_id is None:
            return self._tier.get_ready_members()
        # Ignore drains, since a member is measured before it is readmitted.
        member = next(
            candidate for candidate in self._tier.members if candidate.id == self._member_id
        )
        if not self._tier.is_usable(member):
            raise self._tier.make_member_down_error(member)
        return [member]

    async def acquire_slot(
        self, attempt: AttemptRecord, now: Callable[[], float], queue_timeout_s: float | None
    ) -> None:
        """Wait for a slot and set `member`. Raise `ApiError` on a timeout, overload or outage."""
        context, tier, admission_queue = self._context, self._tier, self._tier.admission_queue
        if tier.config.replica_strategy == "affinity":
            prompt_tokens = context.inbound.requirements.text_bytes // BYTES_PER_TOKEN
            hints = SelectionHints(now(), context.get_conversation_key(), prompt_tokens)
        else:
            hints = SelectionHints(now())
        member, is_retry = admission_queue.try_acquire_slot(self.get_ready_members(), hints), False
        while True:
            if member is None:
                timeout_s = context.routing.config.server.admission_timeout_s
                if queue_timeout_s is not None:
                    timeout_s = min(queue_timeout_s, timeout_s)
                try:
                    member = await admission_queue.wait_for_slot(
                        context.caller.name,
                        self.get_ready_members,
                        hints,
                        timeout_s,
                        is_retry=is_retry,
                    )
                finally:
                    attempt.admission_wait_ms = (now() - hints.arrived_at) * 1000
            self.member, self._is_held = member, True
            if tier.fresh_until <= hints.arrived_at + attempt.admission_wait_ms / 1000:
                await tier.refresh_health(now())
            has_lease = not self._limit_store.is_shared or await self._acquire_lease()
            if has_lease and member in self.get_ready_members():
                attempt.member_id = member.id
                return
            self.release_slot()
            member, is_retry = None, True

    def release_slot(self) -> None:
        """Release the slot and the lease. Do nothing if no slot is held."""
        if not self._is_held:
            return
        self._is_held = False
        release_lease, self._release_lease = self._release_lease, None
        try:
            if release_lease is not None:
                release_lease()
        finally:
            self._tier.admission_queue.release_slot(self.member)

    async def _acquire_lease(self) -> bool:
        admission_queue, semaphore = self._tier.admission_queue, self.member.semaphore
        all_limits = {
            admission_queue.name: admission_queue.max_concurrency,
            f"{self._tier.id}/{self.member.id}": semaphore.limit,
        }
        limits = {name: limit for name, limit in all_limits.items() if limit != UNLIMITED}
        if not limits:
            return True
        self._release_lease = await self._limit_store.acquire_lease(limits)
        if self._release_lease is None:
            semaphore.set_contended(True)
        return self._release_lease is not None
