"""The scheduler, a state machine that decides which recipes run and admits requests. No I/O.

    unloaded --StartEngine--> starting --on_engine_started--> ready
    ready --StopEngine--> stopping --on_engine_stopped--> unloaded

A recipe holds its GPUs in every phase except `unloaded`. The rules:

- Recipes that wait for GPU memory get it in the order in which they began to wait.
- A recipe that must be evicted gets a time slice of `turn_s`, in which it still admits requests.
  Then it finishes its requests in flight, stops, and moves to the end of the queue.
- If it is idle, it is evicted earlier, after a grace period for an agent's next request.
- No request is aborted for an eviction, and none waits longer than `max_wait_s`.
"""

from collections.abc import Iterable, Iterator
from enum import StrEnum
from itertools import islice
from math import inf
from typing import Literal

from attrs import define, field, frozen

from anvil.config.sections.serves import RecipeConfig, ServesConfig

MAX_IDLE_GRACE_S = 2.0

RejectionReason = Literal["queue_full", "wait_timeout", "start_failed", "removed"]


class RecipePhase(StrEnum):
    UNLOADED = "unloaded"
    STARTING = "starting"
    READY = "ready"
    STOPPING = "stopping"


@define(eq=False)
class ScheduledRequest:
    """The scheduler's handle for one request, from its arrival until it ends."""

    recipe_id: str
    arrived_at: float


@frozen
class StartEngine:
    recipe_id: str


@frozen
class StopEngine:
    recipe_id: str


@frozen
class AdmitRequest:
    request: ScheduledRequest


@frozen
class RejectRequest:
    request: ScheduledRequest
    reason: RejectionReason


SchedulerEffect = StartEngine | StopEngine | AdmitRequest | RejectRequest


@define(eq=False)
class RecipeSchedule:
    """The scheduling state of one recipe."""

    recipe: RecipeConfig
    running_recipe: RecipeConfig  # Holds the GPUs. After a reload it may differ from `recipe`.
    phase: RecipePhase = RecipePhase.UNLOADED
    phase_changed_at: float = -inf
    waiting: dict[ScheduledRequest, None] = field(factory=dict)
    in_flight: set[ScheduledRequest] = field(factory=set)
    admitted_at: float = -inf
    idle_since: float = -inf
    stopped_at: float = -inf
    load_duration_s: float = 0
    load_count: int = 0
    is_newly_loaded: bool = False  # No request has been admitted since the load.
    is_draining: bool = False
    is_removed: bool = False

    @property
    def waiting_since(self) -> float:
        return max(next(iter(self.waiting)).arrived_at, self.stopped_at)


class RecipeScheduler:
    """Turns events into effects.

    After each event, and again at `next_deadline`, call `compute_effects` and apply the result.
    """

    def __init__(self) -> None:
        self.schedules: dict[str, RecipeSchedule] = {}
        self.next_deadline = inf
        self._serves = ServesConfig()
        self._max_wait_s = inf
        self._effects: list[SchedulerEffect] = []
        self._now = 0.0

    def apply_config(self, serves: ServesConfig, max_wait_s: float) -> None:
        self._serves, self._max_wait_s = serves, max_wait_s
        recipes = {recipe.id: recipe for recipe in serves.recipes}
        for recipe_id, recipe in recipes.items():
            schedule = self.schedules.setdefault(recipe_id, RecipeSchedule(recipe, recipe))
            schedule.recipe = recipe
            if recipe.gpus == schedule.running_recipe.gpus and not schedule.is_draining:
                schedule.running_recipe = recipe
            else:
                self.drain_recipe(recipe_id)
        for recipe_id, schedule in self.schedules.items():
            schedule.is_removed = recipe_id not in recipes
            if schedule.is_removed:
                self.drain_recipe(recipe_id)
                self._reject_requests(schedule, list(schedule.waiting), "removed")

    def on_request_arrived(self, request: ScheduledRequest) -> None:
        schedule = self.schedules.get(request.recipe_id)
        if schedule is None or schedule.is_removed:
            self._effects.append(RejectRequest(request, "removed"))
        elif len(schedule.waiting) >= self._serves.max_queue:
            self._effects.append(RejectRequest(request, "queue_full"))
        else:
            schedule.waiting[request] = None

    def on_request_ended(self, request: ScheduledRequest, now: float) -> None:
        """Remove `request`, which has completed or was cancelled while waiting."""
        if (schedule := self.schedules.get(request.recipe_id)) is not None:
            schedule.waiting.pop(request, None)
            if request in schedule.in_flight:
                schedule.in_flight.remove(request)
                schedule.idle_since = now

    def drain_recipe(self, recipe_id: str) -> None:
        """Stop the recipe after its requests in flight end. Waiting requests load it again."""
        schedule = self.schedules[recipe_id]
        schedule.is_draining = schedule.phase in (RecipePhase.STARTING, RecipePhase.READY)

    def on_engine_started(self, recipe_id: str, now: float) -> None:
        schedule = self.schedules[recipe_id]
        if schedule.phase is RecipePhase.STARTING:
            schedule.load_duration_s = now - schedule.phase_changed_at
            schedule.phase = RecipePhase.READY
            schedule.phase_changed_at = schedule.idle_since = now
            schedule.is_newly_loaded = True

    def on_engine_failed(self, recipe_id: str, now: float) -> None:
        """Record that the recipe's engine failed to start, or exited unexpectedly."""
        schedule, self._now = self.schedules[recipe_id], now
        if schedule.phase is RecipePhase.STARTING:
            self._reject_requests(schedule, list(schedule.waiting), "start_failed")
        self._stop_engine(schedule)

    def on_engine_stopped(self, recipe_id: str) -> None:
        """Record that all processes of the recipe's engine have exited."""
        self.schedules[recipe_id].phase = RecipePhase.UNLOADED

    def compute_effects(self, now: float) -> list[SchedulerEffect]:
        """Return the effects that are due at `now`, and update `next_deadline`."""
        self._now, self.next_deadline = now, inf
        for recipe_id, schedule in list(self.schedules.items()):
            self._expire_requests(schedule)
            if not schedule.in_flight and (
                schedule.is_draining or self._has_idle_timeout_expired(schedule)
            ):
                self._stop_engine(schedule)
            if schedule.is_removed and schedule.phase is RecipePhase.UNLOADED:
                del self.schedules[recipe_id]
        preempted = set(self._allocate_gpus())
        for schedule in self.schedules.values():
            if (
                schedule.phase is RecipePhase.READY
                and not schedule.is_draining
                and schedule not in preempted
            ):
                self._admit_requests(schedule)
        effects, self._effects = self._effects, []
        return effects

    def _check_deadline(self, deadline: float) -> bool:
        """Return whether `deadline` has passed. If it has not, include it in `next_deadline`."""
        if deadline > self._now:
            self.next_deadline = min(self.next_deadline, deadline)
        return deadline <= self._now

    def _expire_requests(self, schedule: RecipeSchedule) -> None:
        while oldest_request := next(iter(schedule.waiting), None):
            if not self._check_deadline(oldest_request.arrived_at + self._max_wait_s):
                break
            self._reject_requests(schedule, [oldest_request], "wait_timeout")

    def _has_idle_timeout_expired(self, schedule: RecipeSchedule) -> bool:
        idle_timeout_s = schedule.recipe.idle_unload_s or inf
        return (
            schedule.phase is RecipePhase.READY
            and not schedule.waiting
            and self._check_deadline(schedule.idle_since + idle_timeout_s)
        )

    def _allocate_gpus(self) -> Iterator[RecipeSchedule]:
        """Start and stop engines where possible, and yield schedules whose time slice ended."""
        schedules = self.schedules.values()
        queue = [
            candidate
            for candidate in schedules
            if candidate.waiting and candidate.phase in (RecipePhase.UNLOADED, RecipePhase.STOPPING)
        ]
        queue.sort(key=lambda schedule: (schedule.waiting_since, schedule.stopped_at))
        # Each blocked schedule, with the schedules that it will evict.
        reservations: list[tuple[RecipeSchedule, list[RecipeSchedule]]] = []
        for schedule in queue:
            residents = [
                candidate
                for candidate in schedules
                if candidate.phase is not RecipePhase.UNLOADED and candidate is not schedule
            ]
            victims = self._select_victims(schedule, residents)
            if self._is_blocked_by_reservation(
                schedule, reservations, residents, has_victims=bool(victims)
            ):
                reservations.append((schedule, []))
            elif victims or schedule.phase is RecipePhase.STOPPING:
                reservations.append((schedule, victims))
                yield from self._evict_victims(victims, schedule.waiting_since)
            else:
                schedule.phase = RecipePhase.STARTING
                schedule.phase_changed_at = self._now
                schedule.running_recipe = schedule.recipe
                schedule.load_count += 1
                self._effects.append(StartEngine(schedule.recipe.id))

    def _select_victims(
        self, schedule: RecipeSchedule, residents: list[RecipeSchedule]
    ) -> list[RecipeSchedule]:
        """Return the `residents` to evict for `schedule`. Retain all that fit, busiest first."""

        def get_retention_priority(resident: RecipeSchedule) -> tuple[bool, bool, float]:
            is_retainable = resident.phase is not RecipePhase.STOPPING and not resident.is_draining
            is_busy = bool(resident.in_flight) or resident.phase is RecipePhase.STARTING
            # None of these values increases while the resident drains.
            return is_retainable, is_busy, resident.admitted_at

        retained_recipes, victims = [schedule.recipe], []
        for resident in sorted(residents, key=get_retention_priority, reverse=True):
            if not _has_common_gpu(resident.running_recipe, schedule.recipe):
                continue
            if self._serves.can_run_together([*retained_recipes, resident.running_recipe]):
                retained_recipes.append(resident.running_recipe)
            else:
                victims.append(resident)
        return victims

    def _is_blocked_by_reservation(
        self,
        schedule: RecipeSchedule,
        reservations: list[tuple[RecipeSchedule, list[RecipeSchedule]]],
        residents: list[RecipeSchedule],
        has_victims: bool,
    ) -> bool:
        """Return whether `schedule` needs GPU memory reserved for an earlier one in the queue."""
        reserved_recipes = [other.recipe for other, _ in reservations]
        if not any(_has_common_gpu(recipe, schedule.recipe) for recipe in reserved_recipes):
            return False
        released = {
            released_schedule
            for other, victims in reservations
            for released_schedule in (other, *victims)
        }
        retained_recipes = [
            resident.running_recipe for resident in residents if resident not in released
        ]
        return has_victims or not self._serves.can_run_together(
            [schedule.recipe, *reserved_recipes, *retained_recipes]
        )

    def _evict_victims(
        self, victims: list[RecipeSchedule], requested_at: float
    ) -> Iterator[RecipeSchedule]:
        """Stop `victims` if all of them can stop, and yield those whose time slice has ended."""
        can_stop = []
        for victim in victims:
            slice_deadline = max(victim.phase_changed_at, requested_at) + self._serves.turn_s
            if victim.phase is not RecipePhase.READY:  # Cancel a start with no waiting request.
                can_stop.append(victim.phase is RecipePhase.STOPPING or not victim.waiting)
            elif victim.is_newly_loaded and victim.waiting:
                can_stop.append(False)
            elif self._check_deadline(slice_deadline):
                can_stop.append(not victim.in_flight)
                yield victim
            else:
                # Waiting for the next request is worth a fraction of the time of another load.
                grace_s = min(victim.load_duration_s / 2, MAX_IDLE_GRACE_S)
                is_idle = not victim.in_flight and not victim.waiting
                can_stop.append(is_idle and self._check_deadline(victim.idle_since + grace_s))
        if all(can_stop):
            for victim in victims:
                self._stop_engine(victim)

    def _admit_requests(self, schedule: RecipeSchedule) -> None:
        max_concurrency = schedule.recipe.max_concurrency
        free_slot_count = (
            None if max_concurrency is None else max(0, max_concurrency - len(schedule.in_flight))
        )
        for request in list(islice(schedule.waiting, free_slot_count)):
            del schedule.waiting[request]
            schedule.in_flight.add(request)
            schedule.admitted_at, schedule.is_newly_loaded = self._now, False
            self._effects.append(AdmitRequest(request))

    def _stop_engine(self, schedule: RecipeSchedule) -> None:
        if schedule.phase in (RecipePhase.STARTING, RecipePhase.READY):
            schedule.phase = RecipePhase.STOPPING
            schedule.stopped_at = self._now
            schedule.is_draining = False
            self._effects.append(StopEngine(schedule.recipe.id))

    def _reject_requests(
        self,
        schedule: RecipeSchedule,
        requests: Iterable[ScheduledRequest],
        reason: RejectionReason,
    ) -> None:
        for request in requests:
            del schedule.waiting[request]
            self._effects.append(RejectRequest(request, reason))


def _has_common_gpu(recipe: RecipeConfig, other_recipe: RecipeConfig) -> bool:
    return not set(recipe.gpus).isdisjoint(other_recipe.gpus)
