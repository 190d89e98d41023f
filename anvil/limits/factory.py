"""`open_limit_store`, which creates the local or the Valkey store for a config."""

from importlib.util import find_spec

from anvil.clocks import Reactor, WallClock
from anvil.config.sections.root import Config
from anvil.errors.config import SetupError
from anvil.limits.local_store import LocalLimitStore
from anvil.limits.store import LimitStore, LoadGetter
lazy from anvil.limits.valkey_store import ValkeyLimitStore


def open_limit_store(
    config: Config, reactor: Reactor, wall_clock: WallClock, get_local_load: LoadGetter
) -> LimitStore:
    if config.cluster is None:
        return LocalLimitStore(config.server, reactor, wall_clock)
    if find_spec("txredisapi") is None:
        raise SetupError("cluster", "needs anvil's [valkey] extra, which is not installed")
    return ValkeyLimitStore(config.server, config.cluster, reactor, wall_clock, get_local_load)
