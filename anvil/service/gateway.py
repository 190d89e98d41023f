"""Construct the gateway, and start, reload and stop it.

The quality router, media jobs, capture and evidence are imported only when configured or used.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from operator import attrgetter

from attrs import frozen
from twisted.internet.defer import Deferred
from twisted.logger import Logger
lazy from prometheus_client import Metric

from anvil.api import dashboard, media, models, quality, token_count
from anvil.api.admin import evidence, keys, transition
from anvil.api.admin import gateway as admin
from anvil.api.inference import InferenceApi
from anvil.api.monitoring import decisions, health, metrics, recipes, reports, resources, timeline
from anvil.api.site import ApiSite
from anvil.auth.authenticator import Authenticator, ServiceTokens
from anvil.auth.caller import Caller
from anvil.auth.origins import check_origin
from anvil.clocks import Reactor, WallClock
from anvil.config.loader import load_config
from anvil.config.sections.media import MediaConfig
from anvil.config.sections.root import Config
from anvil.errors.config import ConfigError, ConfigIssue
from anvil.gateway import snapshot
from anvil.gateway.pipeline import Gateway
from anvil.gateway.tiers.routing import RoutingTable
from anvil.gateway.transitions import TransitionService
from anvil.limits.factory import open_limit_store
from anvil.limits.usage import UsageTracker
from anvil.quality import profile
from anvil.service.listeners import ServiceListeners
from anvil.service.usage import UsageCollector
from anvil.telemetry.recorder import DecisionRecorder
from anvil.wire.fetch import HttpFetcher
from anvil.wire.headers import Headers
from anvil.wire.server import HttpServerFactory, HttpServerLimits
from anvil.wire.watchdog import Watchdog
lazy from anvil.evidence.server.capture import RequestCapturer
lazy from anvil.evidence.server.service import EvidenceService
lazy from anvil.media.jobs.service import JobService
lazy from anvil.quality.presets import PresetRegistry
lazy from anvil.quality.router import QualityRouter
lazy from anvil.quality.state import RouterState

RESTART_REQUIRED_KEYS = (
    "server.listen",
    "server.state_dir",
    "server.admission_state_path",
    "cluster",
)

log = Logger()

# An alias is evaluated lazily. attrs evaluates annotations, which would trigger these imports.
type _QualityRouter = QualityRouter
type _JobService = JobService
type _Capturer = RequestCapturer


@frozen(kw_only=True)
class _PreparedConfig:
    """A validated config, and the objects built from it that are not yet in service."""

    config: Config
    routing: RoutingTable
    tokens: ServiceTokens
    quality_profile: profile.QualityProfile
    quality_router: _QualityRouter | None
    job_service: _JobService | None
    capturer: _Capturer | None


class GatewayProgram:
    """The gateway's components. The constructor binds the listening sockets."""

    def __init__(
        self,
        config: Config,
        reactor: Reactor,
        wall_clock: WallClock,
        limits: HttpServerLimits | None = None,
    ) -> None:
        self.config = config
        self.quality_router: QualityRouter | None = None
        self.job_service: JobService | None = None
        self._profile = profile.QualityProfile()
        self._is_capturing = False
        self._is_running = False
        self._reactor = reactor
        self._wall_clock = wall_clock

        self.watchdog = Watchdog(reactor)
        self.authenticator = Authenticator(config.server, reactor, wall_clock)
        self.limit_store = open_limit_store(config, reactor, wall_clock, self._get_local_load)
        self.usage_tracker = UsageTracker(config.server, reactor, wall_clock)
        self.limit_store.replicate_table(self.authenticator.key_store.table)
        self.limit_store.replicate_table(self.usage_tracker.table)
        self._usage_collector = UsageCollector(self.usage_tracker, reactor)
        self.recorder = DecisionRecorder(reactor, config.server)
        self.recorder.observers.append(self._usage_collector.add_record)
        self.gateway = Gateway(config, self.limit_store, reactor, wall_clock, self.watchdog)
        self.site = ApiSite(self._identify_caller)
        self.inference = InferenceApi(self.site, self.gateway, self.recorder, wall_clock)
        self.server = HttpServerFactory(self.site, self.watchdog, limits)
        self._register_routes()

        self._commit_config(self._prepare_config(config))
        self.listeners = ServiceListeners(
            reactor, self.server, config.server.listen, config.path.parent
        )
        self._require_token_if_exposed(config)

    def start_program(self) -> None:
        self._is_running = True
        self.gateway.tier_registry.start_tiers()
        self._usage_collector.start_saving()
        if self.job_service is not None:
            self.job_service.start_service()

    def reload_config(self) -> None:
        """Apply the config file, or raise `ConfigError` and change nothing.

        This never yields to the reactor, so no request sees a partly applied config.
        """
        old_config = self.config
        new_config = load_config(old_config.path)
        if changed_keys := [
            key
            for key in RESTART_REQUIRED_KEYS
            if attrgetter(key)(old_config) != attrgetter(key)(new_config)
        ]:
            reason = "cannot change in a reload; restart the gateway"
            raise ConfigError(new_config.path, [ConfigIssue(key, reason) for key in changed_keys])
        self._require_token_if_exposed(new_config)
        self._commit_config(self._prepare_config(new_config))
        log.info("Reloaded {path}", path=str(new_config.path))

    async def stop_program(self) -> None:
        self._is_running = False
        job_service = self.job_service
        await self.listeners.stop_listening()
        # Stop jobs first, to end the responses that wait for one. Downloads in progress finish.
        jobs_stopped = None
        if job_service is not None:
            jobs_stopped = Deferred.fromCoroutine(job_service.stop_service())
        await self.server.close_connections(self.config.server.shutdown_timeout_s)
        if self._is_capturing:
            await self._capturer.wait_until_idle()
        if jobs_stopped is not None:
            await jobs_stopped
        self._usage_collector.stop_saving()
        self.gateway.tier_registry.stop_tiers()
        self.watchdog.stop_timer()
        await self.recorder.close_log()
        await self.limit_store.close_store()

    def _register_routes(self) -> None:
        site, gateway, inference, recorder = self.site, self.gateway, self.inference, self.recorder
        reactor, wall_clock = self._reactor, self._wall_clock
        key_store = self.authenticator.key_store
        health.register_routes(site, gateway)
        models.register_routes(site, gateway, inference)
        token_count.register_routes(site, gateway, inference)
        quality.register_routes(site, lambda: self.quality_router, reactor, wall_clock)
        media.register_routes(site, gateway, self.authenticator, lambda: self.job_service)
        recipes.register_routes(site, HttpFetcher(reactor), lambda: self.config.serves)
        reports.register_routes(site, gateway, wall_clock)
        decisions.register_routes(site, gateway, recorder)
        timeline.register_routes(site, recorder, wall_clock)
        metrics.register_routes(site, gateway, recorder, reactor, self._collect_metrics)
        dashboard.register_routes(site)
        keys.register_caller_key_route(site, gateway, key_store, self.usage_tracker)
        keys.register_management_routes(site, gateway, key_store, self.usage_tracker, wall_clock)
        transition.register_routes(site, TransitionService(gateway, reactor))
        admin.register_tier_route(site, gateway, inference)
        admin.register_reload_route(site, self.reload_config)
        evidence.register_evidence_routes(
            site, lambda: self._evidence_service, lambda: self._capturer.read_captures()
        )
        evidence.register_promotion_routes(site, lambda: self._evidence_service)

    def _prepare_config(self, config: Config) -> _PreparedConfig:
        """Load and validate all that `config` needs, changing nothing. May raise `ConfigError`."""
        state_directory = config.server.state_dir
        routing = self.gateway.tier_registry.prepare_routing(config)
        quality_router, quality_profile = None, self._profile
        if config.quality is not None:
            presets = PresetRegistry.from_config(config)
            quality_router = QualityRouter(self.gateway, routing, presets, self._router_state)
            quality_profile = presets.profile
        else:
            # No request reads the profile. The next promotion reports it if it is invalid.
            with suppress(profile.ProfileError):
                quality_profile = profile.load_profile(profile.get_profile_path(state_directory))
        job_service = self.job_service  # Kept if `[media]` is removed, so that its jobs finish.
        if job_service is None and config.media is not None:
            directory = state_directory / "media"
            job_service = JobService(self._reactor, self._wall_clock, directory, config.media)
        return _PreparedConfig(
            config=config,
            routing=routing,
            quality_profile=quality_profile,
            quality_router=quality_router,
            job_service=job_service,
            capturer=None if config.capture is None else self._capturer,
            # Last, because it writes a new operator.token if that file was deleted.
            tokens=self.authenticator.prepare_tokens(config.server),
        )

    def _commit_config(self, prepared: _PreparedConfig) -> None:
        """Put `prepared` in service. This reads no file and does not raise."""
        self.config = config = prepared.config
        self._profile = prepared.quality_profile
        self.quality_router = prepared.quality_router
        previous_job_service, self.job_service = self.job_service, prepared.job_service
        self.authenticator.commit_tokens(prepared.tokens)
        self.site.apply_config(config.server.max_body_bytes, config.router.exhaustion_status)
        self.inference.set_preset_router(prepared.quality_router)
        if prepared.capturer is not None and not self._is_capturing:
            self._is_capturing = True
            self.inference.observers.append(prepared.capturer.sample_request)
        self.recorder.apply_config(config.server)
        # These start probes and jobs, so they come after every reference has been swapped.
        self.gateway.tier_registry.commit_routing(prepared.routing)
        if previous_job_service is not None:
            previous_job_service.apply_config(config.media or MediaConfig())
        elif self.job_service is not None and self._is_running:
            self.job_service.start_service()

    @cached_property
    def _router_state(self) -> RouterState:
        return RouterState()

    @cached_property
    def _evidence_service(self) -> EvidenceService:
        return EvidenceService(
            self._reactor, self._wall_clock, self.gateway, lambda: self._profile, self.reload_config
        )

    @cached_property
    def _capturer(self) -> RequestCapturer:
        return RequestCapturer(self._reactor, self.config.server.state_dir)

    def _identify_caller(self, headers: Headers) -> Caller | None:
        check_origin(headers, self.config.server, self.authenticator.is_keyless)
        return self.authenticator.identify_caller(headers)

    def _get_local_load(self) -> dict[str, int]:
        return snapshot.count_local_load(self.gateway.routing.tiers.values())

    def _collect_metrics(self) -> Iterator[Metric]:
        if self.job_service is not None:
            yield from self.job_service.metrics.collect_metrics(self.job_service.repository)
        yield from resources.collect_resource_gauges(self.server)

    def _require_token_if_exposed(self, config: Config) -> None:
        has_token = config.server.auth_env or self.authenticator.key_store.table.entries
        if not has_token and not self.listeners.is_local_only:
            reason = (
                "is required to listen beyond loopback (or run `anvil keys add` on loopback first)"
            )
            raise ConfigError(config.path, [ConfigIssue("server.auth_env", reason)])
