"""`HealthMonitor`, which probes one member periodically, one probe at a time."""

from collections.abc import Callable

from attrs import evolve, frozen
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IDelayedCall
from twisted.logger import Logger

from anvil.clocks import MonotonicClock, WallClock
from anvil.config.sections.router import TierConfig
from anvil.engines.metadata import EngineMetadata, ProbeError, ProbeFailure, validate_limits
from anvil.engines.probe import EngineProbe

NO_EXPIRY = float("inf")
log = Logger()


@frozen
class HealthStatus:
    is_ready: bool
    reason: str  # A stable code.
    message: str = ""
    checked_at: float | None = None  # Unix time.
    latency_ms: float | None = None
    failure: ProbeFailure | None = None  # None if ready, not yet probed, or the probe crashed.
    is_unchecked: bool = False  # Ready only because the tier configures no health check.


UNCHECKED_HEALTH = HealthStatus(True, "availability_not_configured", is_unchecked=True)


class HealthMonitor:
    """The health and metadata of one member.

    If the tier configures no health check, probe results are reported but never make it unusable.
    """

    def __init__(
        self,
        clock: MonotonicClock,
        wall_clock: WallClock,
        tier: TierConfig,
        probe: EngineProbe,
        interval_s: float,
        is_busy: Callable[[], bool],
        on_result: Callable[[], None],
    ) -> None:
        self._clock = clock
        self._wall_clock = wall_clock
        self._tier = tier
        self._probe = probe
        self._interval_s = interval_s
        self._is_busy = is_busy
        self._on_result = on_result
        self._uses_upstream_metadata = tier.metadata_source == "upstream"
        self._requires_model_listing = bool(
            tier.model is None or tier.model_identity or tier.replicas
        )
        self._is_check_required = self._requires_model_listing or tier.health_path is not None
        self._should_probe = self._is_check_required or tier.privacy == "local"
        self._active_probe: Deferred[None] | None = None
        self._waiters: list[Deferred[None]] = []
        self._timer: IDelayedCall | None = None
        self._is_started = False

        self.engine_metadata: EngineMetadata | None = None  # The latest, kept during an outage.
        self.health = HealthStatus(False, "probe_pending", "it has not been probed yet")
        self.fresh_until = 0.0
        if not self._should_probe:
            self.health, self.fresh_until = UNCHECKED_HEALTH, NO_EXPIRY

    @property
    def is_usable(self) -> bool:
        return self.health.is_ready or not self._is_check_required

    def start_probing(self) -> None:
        self._is_started = True
        if self._should_probe:
            self._start_probe()

    def stop_probing(self) -> None:
        """Stop the background probes. A request in progress may still start one on demand."""
        self._is_started = False
        self._cancel_timer()
        if self._active_probe is not None and not self._waiters:
            self._active_probe.cancel()

    def refresh_health(self) -> Deferred[None]:
        """Return a Deferred that fires when the running probe, or else a new one, finishes."""
        probe_finished: Deferred[None] = Deferred(self._waiters.remove)
        self._waiters.append(probe_finished)
        self._start_probe()
        return probe_finished

    async def run_fresh_probe(self) -> HealthStatus:
        """Return the result of a probe that starts after this call."""
        if self._active_probe is not None:
            await self.refresh_health()
        await self.refresh_health()
        return self.health

    def record_connection_refused(self, message: str) -> None:
        """Mark the member as down after a request failed to connect to it."""
        if self._should_probe:
            self._set_health(
                HealthStatus(
                    False,
                    "connection_refused",
                    message,
                    self._wall_clock(),
                    failure=ProbeFailure.CONNECTION,
                )
            )

    def _start_probe(self) -> None:
        if self._active_probe is None:
            self._cancel_timer()
            active_probe: Deferred[None] = Deferred()
            self._active_probe = active_probe
            active_probe.addCallback(lambda _: Deferred.fromCoroutine(self._run_probe()))
            active_probe.addBoth(self._on_probe_finished)
            active_probe.callback(None)

    async def _run_probe(self) -> None:
        started_at = self._clock.seconds()
        try:
            health = await self._check_engine()
        except CancelledError:
            return
        except ProbeError as error:
            if error.failure is ProbeFailure.TIMEOUT and self._can_keep_last_result():
                return
            health = HealthStatus(False, error.reason, str(error), failure=error.failure)
        except Exception:  # noqa: BLE001 - the tier must fail closed on any engine response
            log.failure("Probing tier {tier} failed", tier=self._tier.id)
            health = HealthStatus(False, "probe_failed", "the probe failed; see the gateway's log")
        latency_ms = (self._clock.seconds() - started_at) * 1000
        self._set_health(evolve(health, checked_at=self._wall_clock(), latency_ms=latency_ms))

    async def _check_engine(self) -> HealthStatus:
        try:
            await self._probe.check_health()
        except ProbeError as error:
            if error.failure is not ProbeFailure.TIMEOUT or not self._is_busy():
                raise
        if (
            self._requires_model_listing
            or self._tier.privacy == "local"
            or not self._is_check_required
        ):
            try:
                await self._update_metadata()
            except ProbeError as error:
                if self._is_health_failure(error):
                    raise
        if self._requires_model_listing:
            is_upstream = self._uses_upstream_metadata
            return HealthStatus(
                True, "upstream_metadata_passed" if is_upstream else "identity_passed"
            )
        return HealthStatus(True, "health_passed") if self._is_check_required else UNCHECKED_HEALTH

    async def _update_metadata(self) -> None:
        engine_metadata = await self._probe.fetch_metadata(
            should_match_model=self._requires_model_listing
        )
        previous_metadata = self.engine_metadata
        if (
            previous_metadata is not None
            and previous_metadata.identity == engine_metadata.identity
            and not self._uses_upstream_metadata
        ):
            # Ollama reports no context while the model is unloaded.
            engine_metadata = evolve(
                engine_metadata,
                context_limit=engine_metadata.context_limit or previous_metadata.context_limit,
            )
        if self._uses_upstream_metadata:
            validate_limits(engine_metadata, self._tier.max_output_tokens)
        self.engine_metadata = engine_metadata

    def _can_keep_last_result(self) -> bool:
        """Return whether the engine is busy and its last good result is still fresh.

        A probe timeout is then ignored, so that the queued requests are not rejected.
        """
        return self._is_busy() and self.health.is_ready and self._clock.seconds() < self.fresh_until

    def _is_health_failure(self, error: ProbeError) -> bool:
        if error.failure is ProbeFailure.TIMEOUT and self._is_busy():
            return self._uses_upstream_metadata or (
                self._requires_model_listing and not self.health.is_ready
            )
        return self._requires_model_listing or (
            not self._is_check_required and error.failure.is_transport_failure
        )

    def _set_health(self, health: HealthStatus) -> None:
        if health.reason != self.health.reason and (self.health.checked_at or not health.is_ready):
            state = "ready" if health.is_ready else f"unavailable: {health.message}"
            log.info("Tier {tier} is {state}", tier=self._tier.id, state=state)
        self.health = health
        self.fresh_until = (
            self._clock.seconds() + self._interval_s if self._is_check_required else NO_EXPIRY
        )
        self._on_result()

    def _on_probe_finished(self, _: object) -> None:
        self._active_probe = None
        if self._is_started and self._should_probe:
            self._timer = self._clock.callLater(self._interval_s / 2, self._start_probe)
        for _ in range(len(self._waiters)):  # A waiter added here waits for the next probe.
            if self._waiters:
                self._waiters.pop(0).callback(None)

    def _cancel_timer(self) -> None:
        if self._timer is not None and self._timer.active():
            self._timer.cancel()
