"""The `Multiplexer`, which applies the scheduler's effects: it runs engines and admits requests."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from math import inf
from typing import Any

from attrs import define, field
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall
from twisted.logger import Logger

from anvil.clocks import Reactor
from anvil.config.sections.root import Config, get_max_wait_s
from anvil.config.sections.serves import ServesConfig
from anvil.config.value_types import format_suggestion
from anvil.errors.api import ApiError, ErrorSource, make_unavailable_error
from anvil.multiplexer.description import EngineReport, RecipeDescription, describe_recipe
from anvil.multiplexer.engine_instance import EngineInstance
from anvil.multiplexer.launch_spec import LaunchSpec, build_launch_spec
from anvil.multiplexer.scheduler import (
    AdmitRequest,
    RecipePhase,
    RecipeScheduler,
    RejectionReason,
    RejectRequest,
    ScheduledRequest,
    SchedulerEffect,
    StartEngine,
    StopEngine,
)
from anvil.wire.watchdog import Watchdog

LOG_TAIL_LINES = 12  # The number of engine log lines in a failure report.
LOG_TAIL_LINE_LENGTH = 300

log = Logger()


@define
class RecipeEntry:
    """A recipe's client-visible state, which persists across engine instances."""

    launch_spec: LaunchSpec
    description: RecipeDescription
    report: EngineReport = field(factory=EngineReport)
    last_instance: EngineInstance | None = None


class Multiplexer:
    _config: Config

    def __init__(self, reactor: Reactor, watchdog: Watchdog) -> None:
        self._reactor = reactor
        self._watchdog = watchdog
        self._scheduler = RecipeScheduler()
        self._entries: dict[str, RecipeEntry] = {}
        self._instances: dict[str, EngineInstance] = {}
        self._admissions: dict[ScheduledRequest, Deferred[None]] = {}
        self._termination_waiters: dict[EngineInstance, list[Deferred[None]]] = {}
        self._timer: IDelayedCall | None = None
        self._is_advancing = False

    def prepare_recipes(self, config: Config) -> dict[str, RecipeEntry]:
        """Inspect the model files of each recipe in `config`, changing nothing."""
        recipes = config.serves.recipes if config.serves else ()
        return {
            recipe.id: self._build_entry(build_launch_spec(recipe, config)) for recipe in recipes
        }

    def commit_recipes(self, config: Config, entries: dict[str, RecipeEntry]) -> None:
        """Activate `entries`, the latest result of `prepare_recipes`.

        A loaded recipe that was changed or removed stops once drained. The others keep running.
        """
        old_specs = {recipe_id: entry.launch_spec for recipe_id, entry in self._entries.items()}
        new_specs = {recipe_id: entry.launch_spec for recipe_id, entry in entries.items()}
        self._config, self._entries = config, entries
        self._scheduler.apply_config(config.serves or ServesConfig(), get_max_wait_s(config))
        for recipe_id, instance in self._instances.items():
            new_spec = new_specs.get(recipe_id)
            if new_spec is not None and not new_spec.is_equivalent_launch(instance.launch_spec):
                self._scheduler.drain_recipe(recipe_id)
        for recipe_id, new_spec in new_specs.items():
            old_spec = old_specs.get(recipe_id)
            was_preloaded = (
                old_spec is not None
                and old_spec.recipe.preload
                and new_spec.is_equivalent_launch(old_spec)
            )
            if new_spec.recipe.preload and not was_preloaded:
                Deferred.fromCoroutine(self._preload_recipe(recipe_id))
        self._advance_scheduler()

    async def stop_engines(self) -> None:
        self._scheduler.apply_config(ServesConfig(), inf)
        self._advance_scheduler()
        while self._instances:
            await self._wait_for_termination(next(iter(self._instances.values())))

    def get_entry(self, recipe_id: str) -> RecipeEntry:
        """Return the entry for `recipe_id`. Raise a 404 `ApiError` if there is none."""
        if recipe_id not in self._entries:
            message = f"There is no such recipe; {format_suggestion(recipe_id[:64], self._entries)}"
            raise ApiError(404, "recipe_not_found", message)
        return self._entries[recipe_id]

    def get_loaded_instance(self, recipe_id: str) -> EngineInstance:
        """Return the ready instance, for a request that must not load a model or keep it loaded.

        Raise a 503 `ApiError` if the recipe is not loaded.
        """
        self.get_entry(recipe_id)
        if self._scheduler.schedules[recipe_id].phase is not RecipePhase.READY:
            raise make_unavailable_error(
                "recipe_unloaded", f"{recipe_id} is not loaded; an inference request loads it."
            )
        return self._instances[recipe_id]

    @asynccontextmanager
    async def acquire_instance(self, recipe_id: str) -> AsyncIterator[EngineInstance]:
        """Wait until the model is loaded and has a free slot, and keep it loaded for the block."""
        self.get_entry(recipe_id)
        scheduled_request = ScheduledRequest(recipe_id, self._reactor.seconds())
        self._admissions[scheduled_request] = admission = Deferred[None]()
        try:
            self._scheduler.on_request_arrived(scheduled_request)
            self._advance_scheduler()
            await admission
            yield self._instances[recipe_id]
        finally:
            self._admissions.pop(scheduled_request, None)
            self._scheduler.on_request_ended(scheduled_request, self._reactor.seconds())
            self._advance_scheduler()

    async def load_recipe(self, recipe_id: str) -> None:
        self.get_entry(recipe_id)
        schedule = self._scheduler.schedules[recipe_id]
        if schedule.phase is not RecipePhase.READY or schedule.is_draining:
            async with self.acquire_instance(recipe_id):
                pass

    async def unload_recipe(self, recipe_id: str) -> None:
        self.get_entry(recipe_id)
        if (instance := self._instances.get(recipe_id)) is not None:
            terminated = self._wait_for_termination(instance)
            self._scheduler.drain_recipe(recipe_id)
            self._advance_scheduler()
            await terminated

    def iter_recipe_states(self) -> Iterator[dict[str, Any]]:
        """Yield the state of each recipe, which includes no command, path or secret."""
        for recipe_id, entry in self._entries.items():
            schedule, instance = self._scheduler.schedules[recipe_id], entry.last_instance
            yield {
                "id": recipe_id,
                "state": schedule.phase,
                "gpus": schedule.recipe.gpus,
                "vram_mib": schedule.recipe.vram_mib,
                "in_flight": len(schedule.in_flight),
                "waiting": len(schedule.waiting),
                "loads": schedule.load_count,
                "load_s": round(schedule.load_duration_s, 3) or None,
                "failed": instance is not None and instance.failure_reason is not None,
            }

    def on_engine_ready(self, instance: EngineInstance, report: EngineReport) -> None:
        recipe_id = instance.launch_spec.recipe.id
        entry = self._entries.get(recipe_id)
        if entry is not None and entry.launch_spec.digest == instance.launch_spec.digest:
            entry.report, entry.description = report, describe_recipe(entry.launch_spec, report)
        self._scheduler.on_engine_started(recipe_id, self._reactor.seconds())
        duration_s = self._scheduler.schedules[recipe_id].load_duration_s
        log.info("{name} is ready in {duration_s:.1f} s", name=recipe_id, duration_s=duration_s)
        self._advance_scheduler()

    def on_engine_failed(self, instance: EngineInstance) -> None:
        # Report a start failure only after the process exits, so that the error includes its final
        # log lines.
        recipe_id = instance.launch_spec.recipe.id
        if self._scheduler.schedules[recipe_id].phase is RecipePhase.READY:
            self._scheduler.on_engine_failed(recipe_id, self._reactor.seconds())
            self._advance_scheduler()

    def on_engine_terminated(self, instance: EngineInstance) -> None:
        recipe_id = instance.launch_spec.recipe.id
        del self._instances[recipe_id]
        if instance.failure_reason is None:
            log.info("{name} is unloaded", name=recipe_id)
        else:
            log.error("{report}", report=_format_failure_report(instance))
            self._scheduler.on_engine_failed(recipe_id, self._reactor.seconds())
        self._scheduler.on_engine_stopped(recipe_id)
        self._advance_scheduler()
        for terminated in self._termination_waiters.pop(instance, ()):
            terminated.callback(None)

    def _build_entry(self, launch_spec: LaunchSpec) -> RecipeEntry:
        previous_entry = self._entries.get(launch_spec.recipe.id)
        report = (
            previous_entry.report
            if previous_entry and previous_entry.launch_spec.digest == launch_spec.digest
            else EngineReport()
        )
        return RecipeEntry(
            launch_spec,
            describe_recipe(launch_spec, report),
            report,
            previous_entry.last_instance if previous_entry else None,
        )

    async def _preload_recipe(self, recipe_id: str) -> None:
        with suppress(ApiError):  # The failure is logged, and the first request retries.
            await self.load_recipe(recipe_id)

    def _wait_for_termination(self, instance: EngineInstance) -> Deferred[None]:
        self._termination_waiters.setdefault(instance, []).append(terminated := Deferred[None]())
        return terminated

    def _advance_scheduler(self) -> None:
        if self._is_advancing:  # A reentrant call from an effect: the running loop handles it.
            return
        self._is_advancing = True
        try:
            while effects := self._scheduler.compute_effects(self._reactor.seconds()):
                for effect in effects:
                    self._apply_effect(effect)
        finally:
            self._is_advancing = False
        if self._timer is not None and self._timer.active():
            self._timer.cancel()
        if (delay_s := self._scheduler.next_deadline - self._reactor.seconds()) < inf:
            self._timer = self._reactor.callLater(max(0, delay_s), self._advance_scheduler)

    def _apply_effect(self, effect: SchedulerEffect) -> None:
        match effect:
            case StartEngine(recipe_id):
                self._start_engine(recipe_id)
            case StopEngine(recipe_id) if recipe_id in self._instances:
                self._instances[recipe_id].stop_engine()
            case AdmitRequest(scheduled_request) if scheduled_request in self._admissions:
                self._admissions[scheduled_request].callback(None)
            case RejectRequest(scheduled_request, reason) if scheduled_request in self._admissions:
                self._admissions[scheduled_request].errback(
                    self._make_rejection_error(scheduled_request.recipe_id, reason)
                )

    def _start_engine(self, recipe_id: str) -> None:
        log.info("Loading {name}", name=recipe_id)
        recipe = self._entries[recipe_id].launch_spec.recipe
        entry = self._entries[recipe_id] = self._build_entry(
            build_launch_spec(recipe, self._config)
        )
        instance = self._instances[recipe_id] = entry.last_instance = EngineInstance(
            self._reactor, self._watchdog, entry.launch_spec, self
        )
        instance.start_engine()

    def _make_rejection_error(self, recipe_id: str, reason: RejectionReason) -> ApiError:
        instance = self._entries[recipe_id].last_instance if recipe_id in self._entries else None
        if reason == "start_failed" and instance is not None:
            return make_unavailable_error(
                "recipe_start_failed",
                _format_failure_report(instance),
                error_source=ErrorSource.ENGINE,
            )
        if reason == "queue_full":
            message = f"Too many requests are waiting for {recipe_id} (serves.max_queue)."
        elif reason == "wait_timeout":
            timeout_text = f"{get_max_wait_s(self._config):g} s (serves.max_wait_s)"
            message = f"{recipe_id} was not loaded with a free slot within {timeout_text}."
        else:
            message = f"{recipe_id} is no longer served."
        return make_unavailable_error(f"recipe_{reason}", message)


def _format_failure_report(instance: EngineInstance) -> str:
    recipe_id = instance.launch_spec.recipe.id
    lines = [line[:LOG_TAIL_LINE_LENGTH] for line in list(instance.log_lines)[-LOG_TAIL_LINES:]]
    log_tail = (
        [f"Last log lines (`anvil models logs {recipe_id}` has more):", *lines] if lines else []
    )
    return "\n".join([f"The engine for {recipe_id} {instance.failure_reason}.", *log_tail])
