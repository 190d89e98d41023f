"""`LimitStore`, the interface to the counts that gateways must agree on.

A single gateway stores them locally; a cluster stores them in Valkey.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from twisted.internet.defer import Deferred

from anvil.auth.caller import Caller
from anvil.storage.replicated_table import ReplicatedTable

ReleaseCallback = Callable[[], None]
type LoadGetter = Callable[[], Mapping[str, int]]  # Returns active request counts by name.
DrainTarget = tuple[str, str | None]  # A tier id, and a member id or None for the entire tier.


class LimitStore(Protocol):
    """Rate, concurrency, budget and drain state.

    The coroutines raise `ApiError` if a limit is reached or its count is unavailable. A cancelled
    coroutine leaves nothing acquired.
    """

    is_shared: bool  # Whether other gateways use it, so that slots need leases.
    drains: Mapping[DrainTarget, str]  # The reason for each drain. Reading it never waits.
    propagation_delay_s: float  # The maximum time for another gateway to see a change and respond.

    @property
    def is_reachable(self) -> bool:
        """Whether the latest attempt to read the counts succeeded."""

    async def set_drain(self, target: DrainTarget, reason: str | None) -> None:
        """Drain `target` for `reason`, or readmit it if `reason` is None."""

    async def admit_request(self, caller: Caller) -> ReleaseCallback:
        """Count one request against the caller's concurrency and rate limits."""

    async def acquire_lease(self, limits: Mapping[str, int]) -> ReleaseCallback | None:
        """Acquire one slot under each of `limits`. If any is full, acquire none and return None."""

    async def reserve_budget(
        self, tier_id: str, max_cost_usd: float, daily_budget_usd: float
    ) -> Callable[[float], None]:
        """Reserve `max_cost_usd`. Return a callback to be called once with the actual cost."""

    def get_spent_usd(self, tier_id: str) -> float:
        """Return the USD reserved or spent since midnight UTC, as of the last sync."""

    def get_remote_load(self, name: str) -> int:
        """Return the other gateways' total `LoadGetter` count for `name`, as of the last sync."""

    def replicate_table(self, table: ReplicatedTable[Any]) -> None:
        """Keep `table` synchronized on every gateway."""

    async def commit_table(self, table: ReplicatedTable[Any]) -> None:
        """Save the changes to `table`, and send them to the other gateways if it is replicated."""

    def close_store(self) -> Deferred[None]:
        """Save pending changes, and stop every timer and connection."""
