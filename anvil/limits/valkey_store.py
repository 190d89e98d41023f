"""`ValkeyLimitStore`, the `LimitStore` of a cluster.

Each gateway maintains its counts, and the script `valkey_store.lua` sums them in Valkey. The script
uses the field names of `_ScriptRequest` and `_ScriptResult`, so change both together.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.task import deferLater

from anvil.auth.caller import Caller
from anvil.clocks import Reactor, WallClock
from anvil.config.sections.server import ClusterConfig, ServerConfig
from anvil.errors.api import ApiError, make_unavailable_error
from anvil.limits import errors
from anvil.limits.local_store import LocalLimitStore
from anvil.limits.store import LoadGetter, ReleaseCallback
from anvil.limits.valkey_connection import ValkeyConnection
from anvil.storage.replicated_table import ReplicatedTable, TableEntry

SYNC_INTERVAL_S = 0.25
RECOVERY_PERIOD_S = 1.5  # Long enough for every live gateway to reconnect and resend its counts.
RECOVERY_POLL_INTERVAL_S = 0.05
RECOVERY_TIMEOUT_S = 5


class _TableUpdate(Struct):
    """Some or all entries of a table, each as JSON text that the script stores unchanged."""

    revision: str
    entries: dict[str, str]


class _ScriptRequest(Struct):
    held_counts: Mapping[str, int] = {}  # Includes the slots being requested.
    is_full_sync: bool = False  # Whether `held_counts` has every count of this gateway.
    limits: Mapping[str, int] = {}
    is_fair: bool = False  # Whether gateways acquire `limits` in FIFO order.
    rate_limits: Mapping[str, int] = {}  # Requests per minute, by client name.
    tables: dict[str, _TableUpdate] = {}
    gateway_id: str = ""
    lease_ms: int = 0
    recovery_ms: int = 0
    serial: int = 0
    acknowledged_serial: int = 0  # The last `serial` to which Valkey replied.


class _ScriptResult(Struct):
    is_recovering: bool = False
    is_full: bool = False
    wait_ms: int = 0
    remote_counts: dict[str, int] = {}
    tables: dict[str, _TableUpdate] = {}


class _TableReplica:
    """Synchronization state of one table: the entries that Valkey is known to have."""

    def __init__(self, table: ReplicatedTable[Any]) -> None:
        self._table = table
        self._decoder = msgspec.json.Decoder(TableEntry[table.value_type])  # type: ignore[name-defined]
        self._revision = ""
        self._timestamps: dict[str, int] = {}

    def build_update(self) -> _TableUpdate:
        changed_entries = {
            name: msgspec.json.encode(entry).decode()
            for name, entry in self._table.entries.items()
            if entry.updated_at_ms > self._timestamps.get(name, -1)
        }
        return _TableUpdate(self._revision, changed_entries)

    def apply_update(self, update: _TableUpdate) -> None:
        entries = {name: self._decoder.decode(text) for name, text in update.entries.items()}
        self._revision = update.revision
        self._timestamps = {name: entry.updated_at_ms for name, entry in entries.items()}
        self._table.merge_entries(entries)
        self._table.schedule_save()


class ValkeyLimitStore(LocalLimitStore):
    is_shared = True
    propagation_delay_s = 4 * SYNC_INTERVAL_S

    def __init__(
        self,
        server: ServerConfig,
        cluster: ClusterConfig,
        reactor: Reactor,
        wall_clock: WallClock,
        get_local_load: LoadGetter,
    ) -> None:
        super().__init__(server, reactor, wall_clock)
        self._get_local_load = get_local_load
        self._connection = ValkeyConnection(cluster, reactor)
        self._lease_ms = round(max(cluster.lease_s, 4 * SYNC_INTERVAL_S) * 1000)
        self._replicas = {table.name: _TableReplica(table) for table in self._tables}
        self._serials = count(1)
        self._acknowledged_serial = 0
        self._remote_counts: Mapping[str, int] = {}
        self._is_starting = True
        self._is_closing = False
        self._sync_task = Deferred.fromCoroutine(self._run_sync_loop())

    @property
    def is_reachable(self) -> bool:
        return self._connection.is_connected

    async def admit_request(self, caller: Caller) -> ReleaseCallback:
        limit, rate = caller.max_concurrency, caller.requests_per_minute
        result, release = await self._acquire_counts(
            {f"client\t{caller.name}": limit} if limit else {},
            rate_limits={caller.name: rate} if rate else {},
        )
        if result.is_full:
            raise errors.make_concurrency_limit_error(caller)
        if result.wait_ms:
            raise errors.make_rate_limit_error(caller, result.wait_ms / 1000)
        return release

    async def acquire_lease(self, limits: Mapping[str, int]) -> ReleaseCallback | None:
        result, release = await self._acquire_counts(limits, is_fair=True)
        return None if result.is_full else release

    def get_remote_load(self, name: str) -> int:
        return self._remote_counts.get(f"load\t{name}", 0)

    def replicate_table(self, table: ReplicatedTable[Any]) -> None:
        super().replicate_table(table)
        self._replicas[table.name] = _TableReplica(table)

    async def commit_table(self, table: ReplicatedTable[Any]) -> None:
        await table.save_changes()
        if table.name not in self._replicas:
            return
        try:
            await self._send_request(self._build_table_request(table))
        except ApiError:
            raise make_unavailable_error(
                "cluster_unavailable",
                "The change applies to this gateway only, until Valkey can be reached again.",
            ) from None

    def close_store(self) -> Deferred[None]:
        self._is_closing = True
        self._sync_task.addErrback(lambda failure: failure.trap(CancelledError)).cancel()
        return Deferred.fromCoroutine(self._flush_and_close())

    async def _flush_and_close(self) -> None:
        with suppress(ApiError):
            await self._sync_state()
        await self._connection.close_connection()
        await super().close_store()

    async def _run_sync_loop(self) -> None:
        await deferLater(self._reactor, 0)  # twistd forks before it runs the reactor.
        while not self._is_closing:
            if not self._connection.is_connected:
                await self._connection.open_connection()
            self._is_starting = False
            with suppress(ApiError):
                await self._sync_state()
            if not self._is_closing:
                await deferLater(self._reactor, SYNC_INTERVAL_S)

    async def _sync_state(self) -> None:
        """Renew the lease with all current counts, and exchange table updates."""
        updates = {name: replica.build_update() for name, replica in self._replicas.items()}
        load = {
            f"load\t{name}": active_count
            for name, active_count in self._get_local_load().items()
            if active_count
        }
        result = await self._send_request(
            _ScriptRequest({**self._held_counts, **load}, is_full_sync=True, tables=updates)
        )
        self._remote_counts = result.remote_counts

    async def _acquire_counts(
        self,
        limits: Mapping[str, int],
        *,
        rate_limits: Mapping[str, int] = frozendict(),
        is_fair: bool = False,
    ) -> tuple[_ScriptResult, ReleaseCallback]:
        """Request one slot under each of `limits`. Nothing is held if the result is a rejection."""
        if not (limits or rate_limits):
            return _ScriptResult(), lambda: None
        deadline = self._reactor.seconds() + RECOVERY_TIMEOUT_S
        while True:
            # Increment first, so that every later message includes this request.
            release = self._increment_counts(list(limits))
            request = _ScriptRequest(
                self._get_held_counts(limits),
                limits=limits,
                is_fair=is_fair,
                rate_limits=dict(rate_limits),
            )
            try:
                result = await self._send_if_started(request)
            except BaseException:
                release()
                raise
            if result.is_recovering or result.is_full or result.wait_ms:
                release()
            if not result.is_recovering:
                return result, release
            await self._wait_for_recovery(deadline)

    def _decrement_counts(self, names: Iterable[str]) -> None:
        super()._decrement_counts(names)
        pending_request = Deferred.fromCoroutine(
            self._send_request(_ScriptRequest(self._get_held_counts(names)))
        )
        # If this fails, the next sync sends the counts.
        pending_request.addErrback(lambda failure: failure.trap(ApiError))

    async def _confirm_budget(self, budget_prefix: str, limit: int) -> bool:
        deadline = self._reactor.seconds() + RECOVERY_TIMEOUT_S
        while True:
            result = await self._send_if_started(self._build_table_request(self._budget_table))
            if not result.is_recovering:
                return self._get_total_spent(budget_prefix) <= limit
            await self._wait_for_recovery(deadline)

    def _build_table_request(self, table: ReplicatedTable[Any]) -> _ScriptRequest:
        return _ScriptRequest(tables={table.name: self._replicas[table.name].build_update()})

    def _get_held_counts(self, names: Iterable[str]) -> dict[str, int]:
        return {name: self._held_counts[name] for name in names}

    async def _send_if_started(self, request: _ScriptRequest) -> _ScriptResult:
        if self._is_starting:
            return _ScriptResult(is_recovering=True)
        return await self._send_request(request)

    async def _wait_for_recovery(self, deadline: float) -> None:
        if self._reactor.seconds() > deadline:
            raise errors.make_cluster_unavailable_error()
        await deferLater(self._reactor, RECOVERY_POLL_INTERVAL_S)

    async def _send_request(self, request: _ScriptRequest) -> _ScriptResult:
        request = replace(
            request,
            gateway_id=self._instance_id,
            lease_ms=self._lease_ms,
            recovery_ms=round(RECOVERY_PERIOD_S * 1000),
            serial=next(self._serials),
            acknowledged_serial=self._acknowledged_serial,
        )
        text = await self._connection.run_script(msgspec.json.encode(request))
        self._acknowledged_serial = max(self._acknowledged_serial, request.serial)
        try:
            result = msgspec.json.decode(text, type=_ScriptResult)
            for name, update in result.tables.items():
                self._replicas[name].apply_update(update)
        except msgspec.DecodeError as error:
            self._connection.handle_error(error)
            raise errors.make_cluster_unavailable_error() from None
        return result
