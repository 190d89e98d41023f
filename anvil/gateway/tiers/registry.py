"""`TierRegistry`, which holds the live tiers and replaces them on a config reload."""

from anvil.clocks import Reactor, WallClock
from anvil.config.sections.root import Config
from anvil.config.sections.router import RouterConfig, TierConfig
from anvil.errors.config import ConfigError, ConfigIssue
from anvil.gateway.tiers.admission_queue import AdmissionQueue
from anvil.gateway.tiers.live_tier import LiveMember, LiveTier
from anvil.gateway.tiers.routing import RoutingTable, iter_tier_configs
from anvil.limits.store import LimitStore
from anvil.wire.watchdog import Watchdog

AUDIO_QUEUE_NAME = "(audio)"


class TierRegistry:
    def __init__(
        self,
        config: Config,
        limit_store: LimitStore,
        reactor: Reactor,
        wall_clock: WallClock,
        watchdog: Watchdog,
    ) -> None:
        self._limit_store = limit_store
        self._reactor = reactor
        self._wall_clock = wall_clock
        self._watchdog = watchdog
        self._admission_queues: dict[str, AdmissionQueue[LiveMember]] = {}
        self._is_running = False
        self.routing = RoutingTable(config, {}, {})  # No tier is in service until `commit_routing`.

    def start_tiers(self) -> None:
        self._is_running = True
        for tier in self.routing.tiers.values():
            tier.start_monitors()

    def stop_tiers(self) -> None:
        self._is_running = False
        for tier in self.routing.tiers.values():
            tier.retire_members()

    def prepare_routing(self, config: Config) -> RoutingTable:
        """Build the routing table of `config`, changing nothing. May raise `ConfigError`.

        An unchanged tier keeps its connections and probes; every tier keeps its counts.
        """
        admission_queues = dict(self._admission_queues)
        tiers = {
            tier.id: self._get_or_create_tier(tier, config, admission_queues)
            for tier in iter_tier_configs(config.router)
        }
        return RoutingTable.from_config(config, tiers)

    def commit_routing(self, routing: RoutingTable) -> None:
        """Put the latest result of `prepare_routing` in service, and retire replaced tiers."""
        old_tiers, new_tiers = self.routing.tiers, routing.tiers
        self.routing = routing
        self._admission_queues = {
            name: admission_queue
            for name, admission_queue in self._admission_queues.items()
            if admission_queue.active_count or admission_queue.queued_count
        } | {tier.admission_queue.name: tier.admission_queue for tier in new_tiers.values()}
        for tier in old_tiers.values():
            if new_tiers.get(tier.id) is not tier:
                tier.retire_members()
        for tier in new_tiers.values():
            if self._is_running and old_tiers.get(tier.id) is not tier:
                tier.start_monitors()

    def _get_or_create_tier(
        self,
        tier: TierConfig,
        config: Config,
        admission_queues: dict[str, AdmissionQueue[LiveMember]],
    ) -> LiveTier:
        router, old_tier = config.router, self.routing.tiers.get(tier.id)
        if (
            old_tier is not None
            and old_tier.config == tier
            and _get_probe_settings(old_tier.router) == _get_probe_settings(router)
        ):
            return old_tier
        is_audio = any(route.id == tier.id for route in router.audio_routes)
        queue_name = AUDIO_QUEUE_NAME if is_audio else tier.id
        admission_queue = admission_queues.setdefault(
            queue_name, AdmissionQueue(self._watchdog, queue_name)
        )
        try:
            return LiveTier(
                tier,
                router,
                admission_queue,
                self._limit_store,
                self._reactor,
                self._wall_clock,
                self._watchdog,
            )
        except (OSError, ValueError) as error:
            issue = ConfigIssue(f"tier {tier.id}", f"its ca_file or address is unusable: {error}")
            raise ConfigError(config.path, [issue]) from None


def _get_probe_settings(router: RouterConfig) -> tuple[float, float, int]:
    return (
        router.availability_probe_interval,
        router.availability_probe_timeout,
        router.availability_probe_max_bytes,
    )
