"""`LocalLimitStore`, the `LimitStore` of a single gateway."""

import secrets
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from twisted.internet.defer import Deferred, gatherResults

from anvil.auth.caller import Caller
from anvil.clocks import Reactor, WallClock
from anvil.config.sections.server import ServerConfig
from anvil.limits import errors
from anvil.limits.store import DrainTarget, ReleaseCallback
from anvil.storage.replicated_table import ReplicatedTable

DAY_S = 86400
MINUTE_S = 60
NANODOLLARS_PER_USD = 10**9  # Amounts are integer nanodollars, so that sums are exact.


class LocalLimitStore:
    is_shared = False
    propagation_delay_s = 0.0

    def __init__(self, server: ServerConfig, reactor: Reactor, wall_clock: WallClock) -> None:
        self._reactor = reactor
        self._wall_clock = wall_clock
        self._instance_id = secrets.token_hex(8)
        self._held_counts: Counter[str] = Counter()
        self._arrival_times: defaultdict[str, deque[float]] = defaultdict(deque)
        drains_path = server.admission_state_path or server.state_dir / "drains.json"
        self._drain_table: ReplicatedTable[str | None] = ReplicatedTable(
            "drains", drains_path, str | None, reactor, wall_clock, on_change=self._index_drains
        )
        # Keyed by "DAY TIER\tINSTANCE". Each process writes separate entries, which are summed.
        self._budget_table: ReplicatedTable[int] = ReplicatedTable(
            "budget", server.state_dir / "budget.json", int, reactor, wall_clock
        )
        self._tables: list[ReplicatedTable[Any]] = [self._drain_table, self._budget_table]
        self._index_drains()

    @property
    def is_reachable(self) -> bool:
        return True

    async def set_drain(self, target: DrainTarget, reason: str | None) -> None:
        tier_id, member_id = target
        self._drain_table.set_value(f"{tier_id}\t{member_id or ''}", reason)
        await self.commit_table(self._drain_table)

    async def admit_request(self, caller: Caller) -> ReleaseCallback:
        name = f"client\t{caller.name}"
        if caller.max_concurrency is not None and self._held_counts[name] >= caller.max_concurrency:
            raise errors.make_concurrency_limit_error(caller)
        if caller.requests_per_minute is not None:
            now, arrival_times = self._reactor.seconds(), self._arrival_times[caller.name]
            while arrival_times and arrival_times[0] <= now - MINUTE_S:
                arrival_times.popleft()
            if len(arrival_times) >= caller.requests_per_minute:
                raise errors.make_rate_limit_error(caller, arrival_times[0] + MINUTE_S - now)
            arrival_times.append(now)
        return self._increment_counts([name])

    async def acquire_lease(self, limits: Mapping[str, int]) -> ReleaseCallback | None:
        if any(self._held_counts[name] >= limit for name, limit in limits.items()):
            return None
        return self._increment_counts(list(limits))

    async def reserve_budget(
        self, tier_id: str, max_cost_usd: float, daily_budget_usd: float
    ) -> Callable[[float], None]:
        """Save the reservation before returning, so that a crash can only overcount."""
        budget_prefix = self._get_budget_prefix(tier_id)
        amount = round(max_cost_usd * NANODOLLARS_PER_USD)
        limit = round(daily_budget_usd * NANODOLLARS_PER_USD)
        expires_at = self._wall_clock() + 2 * DAY_S
        entry_name = budget_prefix + self._instance_id

        def add_charge(delta: int) -> None:
            self._budget_table.set_value(
                entry_name, self._budget_table.get_value(entry_name, 0) + delta, expires_at
            )

        def finalize_cost(actual_cost_usd: float) -> None:
            add_charge(round(actual_cost_usd * NANODOLLARS_PER_USD) - amount)
            self._budget_table.schedule_save()

        if self._get_total_spent(budget_prefix) + amount > limit:
            raise errors.make_budget_error(tier_id, max_cost_usd, daily_budget_usd)
        add_charge(amount)
        try:
            if not await self._confirm_budget(budget_prefix, limit):
                raise errors.make_budget_error(tier_id, max_cost_usd, daily_budget_usd)
            await self._budget_table.save_changes()
        except BaseException:
            finalize_cost(0)
            raise
        return finalize_cost

    def get_spent_usd(self, tier_id: str) -> float:
        return self._get_total_spent(self._get_budget_prefix(tier_id)) / NANODOLLARS_PER_USD

    def get_remote_load(self, name: str) -> int:
        return 0

    def replicate_table(self, table: ReplicatedTable[Any]) -> None:
        self._tables.append(table)

    async def commit_table(self, table: ReplicatedTable[Any]) -> None:
        await table.save_changes()

    def close_store(self) -> Deferred[None]:
        pending_saves = [table.schedule_save() for table in self._tables]
        return gatherResults(pending_saves).addCallback(lambda _: None)

    async def _confirm_budget(self, budget_prefix: str, limit: int) -> bool:
        return True

    def _get_budget_prefix(self, tier_id: str) -> str:
        return f"{int(self._wall_clock() // DAY_S)} {tier_id}\t"

    def _get_total_spent(self, budget_prefix: str) -> int:
        return sum(
            amount
            for name, amount in self._budget_table.list_items()
            if name.startswith(budget_prefix)
        )

    def _increment_counts(self, names: list[str]) -> ReleaseCallback:
        """Increment the count of each of `names`, and return an idempotent release callback."""
        for name in names:
            self._held_counts[name] += 1

        def release_counts() -> None:
            if names:
                self._decrement_counts(names)
                names.clear()

        return release_counts

    def _decrement_counts(self, names: Iterable[str]) -> None:
        for name in names:
            self._held_counts[name] -= 1
            if not self._held_counts[name]:
                del self._held_counts[name]

    def _index_drains(self) -> None:
        drains: dict[DrainTarget, str] = {}
        for name, reason in self._drain_table.list_items():
            tier_id, _, member_id = name.partition("\t")
            if reason is not None:
                drains[tier_id, member_id or None] = reason
        self.drains: Mapping[DrainTarget, str] = drains
