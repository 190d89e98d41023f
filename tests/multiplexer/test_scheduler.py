from collections import Counter
from math import inf

from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from anvil.config.sections.serves import GpuConfig, RecipeConfig, ServesConfig
from anvil.multiplexer.scheduler import (
    AdmitRequest,
    RecipePhase,
    RecipeScheduler,
    RejectRequest,
    ScheduledRequest,
    StartEngine,
    StopEngine,
)

GPUS = (GpuConfig(id="a", vram_mib=24), GpuConfig(id="b", vram_mib=24))


def make_recipe(name, gpu="a", **settings):
    return RecipeConfig(id=name, command=("engine", "{port}"), gpu=gpu, **settings)


class SchedulerSimulation:
    """Simulates the engines and the clients, using only the scheduler's effects."""

    def __init__(self, *recipes, max_wait_s=inf, load_s=4, stop_s=3, **settings):
        self.scheduler = RecipeScheduler()
        self.now, self.load_s, self.stop_s = 0.0, load_s, stop_s
        self.running, self.ready, self.timers, self.history = {}, set(), [], []
        self.waiting, self.in_flight, self.admitted, self.rejected = {}, set(), {}, {}
        self.max_wait_s = max_wait_s
        self.apply_config(*recipes, **settings)

    def apply_config(self, *recipes, **settings):
        self.recipes = {recipe.id: recipe for recipe in recipes}
        self.scheduler.apply_config(
            ServesConfig(recipes=recipes, gpus=GPUS, **settings), self.max_wait_s
        )
        self.apply_effects()

    def submit_request(self, name, duration_s=1):
        request = ScheduledRequest(name, self.now)
        self.waiting[request] = duration_s
        self.scheduler.on_request_arrived(request)
        self.apply_effects()
        return request

    def end_request(self, request):
        self.waiting.pop(request, None)
        self.in_flight.discard(request)
        self.scheduler.on_request_ended(request, self.now)
        self.apply_effects()

    def simulate_crash(self, name):
        for request in [candidate for candidate in self.in_flight if candidate.recipe_id == name]:
            self.in_flight.remove(request)
            self.schedule_call(0, self.end_request, request)
        self.scheduler.on_engine_failed(name, self.now)
        self.apply_effects()

    def schedule_call(self, delay_s, callback, *arguments):
        self.timers.append((self.now + delay_s, callback, arguments))
        self.timers.sort(key=lambda timer: timer[0])

    def advance_clock(self, duration_s):
        end_time = self.now + duration_s
        while (next_time := self._get_next_event_time()) <= end_time:
            self.now = next_time
            if self.timers and self.timers[0][0] == next_time:
                _, callback, arguments = self.timers.pop(0)
                callback(*arguments)
            self.apply_effects()
        self.now = end_time

    def apply_effects(self):
        for effect in self.scheduler.compute_effects(self.now):
            match effect:
                case StartEngine(name):
                    assert name not in self.running
                    self.running[name] = self.recipes[name]
                    self.history.append(f"+{name}")
                    self.schedule_call(self.load_s, self._on_engine_started, name)
                    self._check_gpu_capacity()
                case StopEngine(name):
                    assert self._count_in_flight(name) == 0
                    self.ready.discard(name)
                    self.history.append(f"-{name}")
                    self.timers = [timer for timer in self.timers if timer[2] != (name,)]
                    self.schedule_call(self.stop_s, self._on_engine_stopped, name)
                case AdmitRequest(request):
                    assert request.recipe_id in self.ready
                    self.in_flight.add(request)
                    active_count = self._count_in_flight(request.recipe_id)
                    assert active_count <= (self.recipes[request.recipe_id].max_concurrency or inf)
                    self.admitted[request] = self.now
                    self.schedule_call(self.waiting.pop(request), self.end_request, request)
                case RejectRequest(request, reason):
                    del self.waiting[request]
                    self.rejected[request] = reason

    def _get_next_event_time(self):
        return min(self.scheduler.next_deadline, self.timers[0][0] if self.timers else inf)

    def _count_in_flight(self, name):
        return sum(request.recipe_id == name for request in self.in_flight)

    def _on_engine_started(self, name):
        self.ready.add(name)
        self.scheduler.on_engine_started(name, self.now)

    def _on_engine_stopped(self, name):
        del self.running[name]
        self.scheduler.on_engine_stopped(name)

    def _check_gpu_capacity(self):
        used_mib = Counter()
        for recipe in self.running.values():
            used_mib.update(dict.fromkeys(recipe.gpus, recipe.vram_mib or 24))
        assert max(used_mib.values(), default=0) <= 24


def test_alternating_requests_cost_one_load_each():
    simulation = SchedulerSimulation(make_recipe("red"), make_recipe("blue"))
    requests = [simulation.submit_request(name) for name in ("red", "blue") * 12]
    simulation.advance_clock(60)
    assert simulation.history == ["+red", "-red", "+blue"]
    assert set(simulation.admitted) == set(requests)


def test_a_stream_longer_than_the_time_slice_is_not_aborted():
    simulation = SchedulerSimulation(make_recipe("red"), make_recipe("blue"))
    simulation.submit_request("red", duration_s=100)
    blue = simulation.submit_request("blue")
    simulation.advance_clock(200)
    assert simulation.admitted[blue] == 4 + 100 + 3 + 4


def test_a_busy_model_is_evicted_after_its_time_slice():
    simulation = SchedulerSimulation(make_recipe("red"), make_recipe("blue"))
    simulation.submit_request("red", duration_s=2)
    blue = simulation.submit_request("blue")
    for _ in range(100):
        simulation.submit_request("red", duration_s=2)
        simulation.advance_clock(1)
    assert 4 + 30 + 3 + 4 <= simulation.admitted[blue] <= 4 + 30 + 2 + 3 + 4
    assert not simulation.waiting


def test_a_long_queue_does_not_extend_the_time_slice():
    simulation = SchedulerSimulation(make_recipe("red", max_concurrency=1), make_recipe("blue"))
    for _ in range(50):
        simulation.submit_request("red", duration_s=10)
    simulation.advance_clock(1)
    blue = simulation.submit_request("blue")
    simulation.advance_clock(1000)
    assert simulation.admitted[blue] == 4 + 30 + 3 + 4
    assert len(simulation.admitted) == 51


def test_a_model_stays_loaded_during_the_idle_grace_period():
    simulation = SchedulerSimulation(make_recipe("red"), make_recipe("blue"))
    simulation.submit_request("red")
    simulation.submit_request("blue")
    simulation.advance_clock(4 + 1 + 0.5)
    assert simulation.admitted[simulation.submit_request("red")] == simulation.now


def test_eviction_is_minimal_and_least_recently_used_first():
    simulation = SchedulerSimulation(
        *(make_recipe(name, vram_mib=10) for name in ("x", "y", "z")), make_recipe("far", "b")
    )
    for name in ("far", "x", "y", "x", "z"):
        simulation.submit_request(name)
        simulation.advance_clock(20)
    assert simulation.history == ["+far", "+x", "+y", "-y", "+z"]


def test_two_busy_models_cannot_starve_a_third_by_draining_alternately():
    simulation = SchedulerSimulation(
        *(make_recipe(name, vram_mib=10) for name in ("x", "y", "z")), turn_s=0
    )
    simulation.submit_request("x", duration_s=3)
    simulation.submit_request("y", duration_s=3)
    simulation.advance_clock(4)
    simulation.submit_request("x", duration_s=1)
    simulation.advance_clock(0.5)
    simulation.submit_request("y", duration_s=1)
    third = simulation.submit_request("z")
    for _ in range(100):
        simulation.advance_clock(0.6)
        simulation.submit_request("x", duration_s=3)
        simulation.submit_request("y", duration_s=3)
    assert simulation.admitted[third] == 4 + 3 + 3 + 4


def test_a_small_model_starts_early_if_it_delays_no_other():
    simulation = SchedulerSimulation(
        make_recipe("x", vram_mib=20),
        make_recipe("y", vram_mib=20),
        make_recipe("small", vram_mib=2),
    )
    simulation.submit_request("x", duration_s=100)
    simulation.submit_request("y")
    small = simulation.submit_request("small")
    simulation.advance_clock(200)
    assert simulation.admitted[small] == 4
    assert set(simulation.running) == {"y", "small"}


def test_idle_time_counts_from_the_end_of_the_last_request():
    simulation = SchedulerSimulation(make_recipe("red", idle_unload_s=2))
    simulation.submit_request("red", duration_s=6)
    simulation.advance_clock(4 + 6 + 1.9)
    assert simulation.history == ["+red"]
    simulation.advance_clock(0.2)
    assert simulation.history == ["+red", "-red"]


def test_a_request_during_a_stop_waits_and_loads_the_model_again():
    simulation = SchedulerSimulation(make_recipe("red", idle_unload_s=2))
    simulation.submit_request("red")
    simulation.advance_clock(4 + 1 + 2 + 1)
    late = simulation.submit_request("red")
    simulation.advance_clock(6)
    assert simulation.admitted[late] == 4 + 1 + 2 + 3 + 4


def test_a_failed_start_rejects_queued_requests_and_can_be_retried():
    simulation = SchedulerSimulation(make_recipe("red"))
    first = simulation.submit_request("red")
    simulation.simulate_crash("red")
    second = simulation.submit_request("red")
    simulation.advance_clock(10)
    assert simulation.rejected == {first: "start_failed"}
    assert second in simulation.admitted


def test_a_start_with_no_queued_requests_is_preempted():
    simulation = SchedulerSimulation(make_recipe("red"), make_recipe("blue"), load_s=100)
    simulation.end_request(simulation.submit_request("red"))
    assert simulation.history == ["+red"]
    simulation.submit_request("blue")
    assert simulation.history == ["+red", "-red"]


def test_the_wait_and_the_queue_are_bounded():
    simulation = SchedulerSimulation(make_recipe("red"), load_s=100, max_wait_s=50, max_queue=1)
    first, second = simulation.submit_request("red"), simulation.submit_request("red")
    simulation.advance_clock(50)
    assert simulation.rejected == {first: "wait_timeout", second: "queue_full"}


def test_a_removed_recipe_finishes_its_request_and_rejects_queued_ones():
    simulation = SchedulerSimulation(make_recipe("red", max_concurrency=1))
    simulation.submit_request("red", duration_s=10)
    queued = simulation.submit_request("red")
    simulation.advance_clock(5)
    simulation.apply_config()
    assert (simulation.rejected, simulation.history) == ({queued: "removed"}, ["+red"])
    simulation.advance_clock(20)
    assert not simulation.running and not simulation.scheduler.schedules


NAMES = ("p", "q", "r", "s")
RECIPE_NAMES = st.sampled_from(NAMES)
GPU_ASSIGNMENTS = st.sampled_from(["a", "a", "b", ("a", "b"), ()])
VRAM_SIZES = st.sampled_from([None, 6, 12, 18])


def make_recipe_strategy(name, sizes=VRAM_SIZES):
    return st.builds(
        make_recipe,
        st.just(name),
        GPU_ASSIGNMENTS,
        vram_mib=sizes,
        max_concurrency=st.sampled_from([None, 1, 2]),
        idle_unload_s=st.sampled_from([None, 2]),
    )


@given(
    st.tuples(*map(make_recipe_strategy, NAMES)),
    st.sampled_from([0, 10]),
    st.randoms(use_true_random=True),
)
def test_under_constant_load_no_model_waits_more_than_one_round(all_recipes, turn_s, random):
    simulation = SchedulerSimulation(*all_recipes, turn_s=turn_s)
    round_s = len(NAMES) * (simulation.load_s + turn_s + 5 + simulation.stop_s)
    for _ in range(300):
        simulation.submit_request(random.choice(NAMES), duration_s=random.randint(1, 5))
        simulation.advance_clock(random.choice([0, 1, 2]))
    served_at = dict.fromkeys(NAMES, 0)
    for request, admitted_at in simulation.admitted.items():
        assert admitted_at - max(request.arrived_at, served_at[request.recipe_id]) <= round_s
        served_at[request.recipe_id] = admitted_at
    for request in simulation.waiting:
        assert simulation.now - max(request.arrived_at, served_at[request.recipe_id]) <= round_s


class SchedulerStateMachine(RuleBasedStateMachine):
    """Generates random events for a `SchedulerSimulation`, which checks each effect.

    No GPU may be overcommitted, and no request may be aborted or admitted to an engine that is not
    ready.
    """

    simulation = None

    @initialize(
        all_recipes=st.tuples(*map(make_recipe_strategy, NAMES)),
        max_wait_s=st.sampled_from([20, inf]),
    )
    def create_simulation(self, all_recipes, max_wait_s):
        self.vram_sizes = {recipe.id: recipe.vram_mib for recipe in all_recipes}
        self.simulation = SchedulerSimulation(
            *all_recipes, max_wait_s=max_wait_s, turn_s=5, max_queue=4
        )

    @rule(name=RECIPE_NAMES, duration_s=st.integers(0, 12))
    def submit_request(self, name, duration_s):
        self.simulation.submit_request(name, duration_s)

    @rule(duration_s=st.integers(0, 8))
    def advance_clock(self, duration_s):
        self.simulation.advance_clock(duration_s)

    @precondition(lambda self: self.simulation.waiting)
    @rule(data=st.data())
    def cancel_queued_request(self, data):
        self.simulation.end_request(data.draw(st.sampled_from(list(self.simulation.waiting))))

    @rule(name=RECIPE_NAMES)
    def simulate_crash(self, name):
        if name in self.simulation.running:
            self.simulation.simulate_crash(name)

    @rule(name=RECIPE_NAMES)
    def unload_recipe(self, name):
        if name in self.simulation.recipes:
            self.simulation.scheduler.drain_recipe(name)
            self.simulation.apply_effects()

    @rule(name=RECIPE_NAMES, data=st.data())
    def reload_recipe(self, name, data):
        new_recipe = data.draw(
            st.none() | make_recipe_strategy(name, st.just(self.vram_sizes[name]))
        )
        recipes = self.simulation.recipes | {name: new_recipe}
        self.simulation.apply_config(*filter(None, recipes.values()), turn_s=5, max_queue=4)

    @invariant()
    def check_max_wait(self):
        simulation = self.simulation
        assert all(
            simulation.now - request.arrived_at < simulation.max_wait_s
            for request in simulation.waiting
        )

    @invariant()
    def check_loaded_recipes(self):
        schedules = self.simulation.scheduler.schedules.items()
        loaded_ids = {
            name for name, schedule in schedules if schedule.phase is not RecipePhase.UNLOADED
        }
        assert loaded_ids == set(self.simulation.running)

    def teardown(self):
        if self.simulation is not None:
            self.simulation.advance_clock(1000)
            assert not self.simulation.waiting and not self.simulation.in_flight


TestSchedulerStateMachine = SchedulerStateMachine.TestCase
