"""Usage totals by client name, persisted in the state directory."""

import socket
from collections import defaultdict
from hashlib import sha256

from msgspec import Struct

from anvil.clocks import Reactor, WallClock
from anvil.config.sections.server import ServerConfig
from anvil.storage.replicated_table import ReplicatedTable


class ClientUsage(Struct, gc=False):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    cost_usd: float = 0
    last_used_at: float = 0

    def __add__(self, other: ClientUsage) -> ClientUsage:
        return ClientUsage(
            self.requests + other.requests,
            self.prompt_tokens + other.prompt_tokens,
            self.cached_tokens + other.cached_tokens,
            self.completion_tokens + other.completion_tokens,
            self.cost_usd + other.cost_usd,
            max(self.last_used_at, other.last_used_at),
        )


class UsageTracker:
    """Usage totals. Each gateway writes only entries with its id, so the table can be shared."""

    def __init__(self, server: ServerConfig, reactor: Reactor, wall_clock: WallClock) -> None:
        self.table: ReplicatedTable[ClientUsage] = ReplicatedTable(
            "usage", server.state_dir / "usage.json", ClientUsage, reactor, wall_clock
        )
        # Callers increment these in place.
        self.pending_usage: defaultdict[str, ClientUsage] = defaultdict(ClientUsage)
        instance_identity = ascii((socket.gethostname(), server.listen, server.state_dir))
        self._gateway_id = sha256(instance_identity.encode()).hexdigest()[:12]

    def flush_pending(self) -> None:
        for client_name, usage in self.pending_usage.items():
            entry_name = f"{client_name}\t{self._gateway_id}"
            self.table.set_value(
                entry_name, self.table.get_value(entry_name, ClientUsage()) + usage
            )
        self.pending_usage.clear()

    def get_totals(self) -> defaultdict[str, ClientUsage]:
        totals: defaultdict[str, ClientUsage] = defaultdict(ClientUsage)
        for entry_name, usage in (*self.table.list_items(), *self.pending_usage.items()):
            totals[entry_name.partition("\t")[0]] += usage
        return totals
