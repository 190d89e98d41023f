"""`LiveTier` and `LiveMember`: the connections, probes and slots of a tier in service."""

from collections.abc import Sequence

from anvil import __version__
from anvil.clocks import Reactor, WallClock
from anvil.config.secrets import read_secret
from anvil.config.sections.router import MemberConfig, RouterConfig, TierConfig
from anvil.dialects.messages.prompt import API_VERSION
from anvil.engines.probe import EngineProbe
from anvil.errors.api import ApiError, ErrorSource, make_unavailable_error
from anvil.gateway.tiers.admission_queue import AdmissionQueue
from anvil.gateway.tiers.health_monitor import HealthMonitor
from anvil.gateway.tiers.member_semaphore import UNLIMITED, MemberSemaphore
from anvil.gateway.tiers.served_model import resolve_served_model
from anvil.limits.store import LimitStore
from anvil.wire.client import HttpConnectionPool
from anvil.wire.fetch import HttpFetcher
from anvil.wire.headers import encode_header, encode_headers
from anvil.wire.watchdog import Watchdog

TIER_DRAINED_CODE = "tier_drained"
TIER_UNAVAILABLE_CODE = "tier_unavailable"
METADATA_UNAVAILABLE_CODE = "upstream_metadata_unavailable"
KEY_MISSING_CODE = "tier_key_missing"


class LiveMember:
    def __init__(
        self,
        tier: LiveTier,
        config: MemberConfig,
        reactor: Reactor,
        wall_clock: WallClock,
        watchdog: Watchdog,
    ) -> None:
        self.id = config.id
        self.config = config
        self.semaphore = tier.admission_queue.semaphores.get(config.id) or MemberSemaphore()
        self.pool = HttpConnectionPool(
            reactor, watchdog, config.root_url + "/v1", tier.config.ca_file
        )
        self.monitor = HealthMonitor(
            reactor,
            wall_clock,
            tier.config,
            EngineProbe(tier.fetcher, tier.router, tier.config, config.root_url, tier.headers),
            tier.router.availability_probe_interval,
            is_busy=lambda: self.semaphore.active_count > 0,
            on_result=tier.update_derived_state,
        )
        self.response_headers = encode_header("X-Anvil-Tier", tier.id)
        self.response_headers += encode_header("X-Anvil-Member", config.id)


class LiveTier:
    def __init__(
        self,
        config: TierConfig,
        router: RouterConfig,
        admission_queue: AdmissionQueue[LiveMember],
        limit_store: LimitStore,
        reactor: Reactor,
        wall_clock: WallClock,
        watchdog: Watchdog,
    ) -> None:
        self.id = config.id
        self.config = config
        self.router = router
        self.admission_queue = admission_queue
        self.is_cloud = config.privacy == "cloud"
        self.api_key = read_secret(config.auth_env)
        self.headers = {
            "User-Agent": f"anvil/{__version__}",
            **build_auth_headers(config, self.api_key),
        }
        self.header_lines = encode_headers(self.headers)
        self.fetcher = HttpFetcher(reactor, config.ca_file)
        self.members = [
            LiveMember(self, member, reactor, wall_clock, watchdog)
            for member in sorted(config.members, key=lambda member: member.id)
        ]
        self.served_model = resolve_served_model(config, ())
        self._limit_store = limit_store
        self._is_in_service = False
        self.update_derived_state()

    def start_monitors(self) -> None:
        self._is_in_service = True
        self.admission_queue.add_members(self.members)
        self.update_derived_state()
        for member in self.members:
            member.monitor.start_probing()

    def retire_members(self) -> None:
        """Stop the probes and close the pools. Requests in progress finish on this tier."""
        self._is_in_service = False
        for member in self.members:
            member.monitor.stop_probing()
            member.pool.close_pool()

    async def refresh_health(self, now: float) -> None:
        """Wait for a probe of each member whose last result has expired at `now`."""
        stale_monitors = [
            member.monitor for member in self.members if member.monitor.fresh_until <= now
        ]
        for probe_finished in [monitor.refresh_health() for monitor in stale_monitors]:
            await probe_finished

    def get_ready_members(self) -> Sequence[LiveMember]:
        """Step 5: return the usable, undrained members. Raise `ApiError` if there are none."""
        members = self._usable_members
        if drains := self._limit_store.drains:
            members = [member for member in members if (self.id, member.id) not in drains]
            if (self.id, None) in drains or (self._usable_members and not members):
                message = f"Tier {self.id} is drained. `anvil readmit` puts it back in service."
                raise make_unavailable_error(TIER_DRAINED_CODE, message, retry_after=30)
        if not members:
            raise self.make_member_down_error(self.members[0])
        return members

    def get_outage_error(self) -> ApiError | None:
        try:
            self.get_ready_members()
        except ApiError as error:
            return error
        return None

    def is_available(self) -> bool:
        """Return whether the tier has no outage and a member is ready.

        This is stricter than `get_outage_error`, since a tier with no health check is tried even
        when it is down.
        """
        return self.get_outage_error() is None and any(
            member.monitor.health.is_ready for member in self.members
        )

    def has_free_slot(self) -> bool:
        return self.get_outage_error() is None and self.admission_queue.has_free_slot(
            self.get_ready_members()
        )

    def is_usable(self, member: LiveMember) -> bool:
        return member.monitor.is_usable and not self._is_key_missing

    def make_member_down_error(self, member: LiveMember) -> ApiError:
        if self._is_key_missing:
            message = f"Tier {self.id} is unavailable: the variable that auth_env names is unset."
            return make_unavailable_error(KEY_MISSING_CODE, message, retry_after=30)
        health = member.monitor.health
        is_unreachable = health.failure is not None and health.failure.is_engine_unavailable
        return make_unavailable_error(
            TIER_UNAVAILABLE_CODE if is_unreachable else METADATA_UNAVAILABLE_CODE,
            f"Tier {self.id} is unavailable: {health.message} ({health.reason}).",
            error_source=ErrorSource.ENGINE,
        )

    def update_derived_state(self) -> None:
        """Recompute the served model, usable members and limits, so that requests need not."""
        monitors = [member.monitor for member in self.members]
        served_model = resolve_served_model(
            self.config,
            [monitor.engine_metadata for monitor in monitors if monitor.engine_metadata],
        )
        if served_model != self.served_model:
            self.served_model = served_model
        self.fresh_until = min(monitor.fresh_until for monitor in monitors)
        self._usable_members = list(filter(self.is_usable, self.members))
        if self._is_in_service:
            self._apply_limits()

    @property
    def _is_key_missing(self) -> bool:
        return self.is_cloud and self.config.auth_env is not None and self.api_key is None

    def _apply_limits(self) -> None:
        config, admission_queue = self.config, self.admission_queue
        if config.max_concurrency == "auto":
            # If the slot count is unknown now, keep the last one that the engine reported.
            max_concurrency = self.served_model.slot_count or admission_queue.max_concurrency
        else:
            max_concurrency = config.max_concurrency or UNLIMITED
        admission_queue.apply_settings(max_concurrency, config.max_queue, config.replica_strategy)
        for member in self.members:
            engine_metadata = member.monitor.engine_metadata
            limit = member.config.max_concurrency if config.replicas else max_concurrency
            member.semaphore.set_limit(
                limit or UNLIMITED, engine_metadata.slot_count if engine_metadata else None
            )


def build_version_header(tier: TierConfig) -> dict[str, str]:
    """Return the header without which Anthropic rejects even a model listing.

    A relayed request gets this header from its dialect instead.
    """
    return {"Anthropic-Version": API_VERSION.decode()} if tier.dialect == "anthropic" else {}


def build_auth_headers(tier: TierConfig, api_key: str | None) -> dict[str, str]:
    if tier.dialect == "openai":
        return {"Authorization": f"Bearer {api_key}"} if api_key else {}
    if api_key is None:
        return {}
    # Anthropic accepts only X-Api-Key; a local engine with its dialect may require Authorization.
    bearer_header = {"Authorization": f"Bearer {api_key}"} if tier.privacy == "local" else {}
    return {"X-Api-Key": api_key, **bearer_header}
