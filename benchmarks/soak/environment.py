"""The gateway and engine processes of the soak test, and the injection of outages and reloads."""

import asyncio
import random
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

from anvil.testing.processes import ServerProcess, find_free_port, start_anvil
from benchmarks.gateways import TOKEN

REPLICAS = ("pool1", "pool2", "pool3")
ENGINES = ("fast", "heavy", "cloud", *REPLICAS)
MODEL = "first"
TIMEOUT_S = 8
SUSPEND_DURATION_S = TIMEOUT_S + 1
RECOVERY_S = 5  # The time for a probe to detect that an engine has recovered.
OUTAGE_INTERVAL_S = 6  # Between outages, every request with a normal behavior must succeed.
NEVER = float("inf")

SERVER_CONFIG = f"""
auth_env = "ANVIL_TOKEN"
decision_log_path = "decisions.jsonl"
startup_timeout_s = {TIMEOUT_S}
idle_timeout_s = {TIMEOUT_S}
admission_timeout_s = {2 * TIMEOUT_S}
hold_status_s = 2
heartbeat_interval_s = 1
"""
ROUTER_TEMPLATE = """
[router]
availability_probe_interval = 6
availability_probe_timeout = 2.9
[[router.tiers]]
id = "fast"
base_url = "{fast}"
metadata_source = "upstream"
max_concurrency = {slots}
[[router.tiers]]
id = "heavy"
base_url = "{heavy}"
metadata_source = "upstream"
[[router.tiers]]
id = "pool"
model = "first"
context_limit = 131072
replica_strategy = "{strategy}"
replicas = [
  {{ id = "pool1", base_url = "{pool1}", max_concurrency = {slots} }},
  {{ id = "pool2", base_url = "{pool2}", max_concurrency = {slots} }},
  {{ id = "pool3", base_url = "{pool3}", max_concurrency = {slots} }},
]
[[router.tiers]]
id = "cloud"
base_url = "{cloud}"
model = "first"
context_limit = 131072
privacy = "cloud"
direct = true
cost_input_per_mtok = 1
cost_output_per_mtok = 2
max_usd_per_day = 1000
[[router.purpose_models]]
id = "vectors"
kind = "embedding"
model = "first"
base_url = "{heavy}"
timeout = 8
[router.model_routes]
llm.fast = "fast"
llm.heavy = "heavy"
llm.pool = "pool"
llm.cloud = "cloud"
[quality]
ladder = ["llm.fast", "llm.heavy"]
[quality.presets.failover]
work_class = "chat"
commit = "first-output"
"""


class SoakEnvironment(ExitStack):
    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.directory = directory
        self.events: Counter[str] = Counter()
        self._outages: list[tuple[str, list[float]]] = []  # An engine, and [start, end] times.
        self._ports = {name: find_free_port() for name in ENGINES}
        self._engines: dict[str, ServerProcess] = {}
        self._settings = cycle([("round_robin", 16), ("capacity", 12), ("affinity", 20)])
        self._router_config = self._build_next_router_config()

    def start_processes(self) -> None:
        self.callback(self._kill_engines)
        for name in ENGINES:
            self._start_engine(name, MODEL)
        for engine in self._engines.values():
            engine.wait_until_ready("/health")
        gateway = start_anvil(
            self.directory, self._router_config, server=SERVER_CONFIG, env={"ANVIL_TOKEN": TOKEN}
        )
        self.gateway = self.enter_context(gateway)

    def has_outage_between(
        self, engines: tuple[str, ...], start_time: float, end_time: float
    ) -> bool:
        return any(
            name in engines and outage_start <= end_time and start_time <= outage_end
            for name, (outage_start, outage_end) in self._outages
        )

    async def inject_outages(self, deadline: float, rng: random.Random) -> None:
        outage_injectors = cycle([self._restart_engine, self._suspend_engine, self._replace_model])
        while time.monotonic() + OUTAGE_INTERVAL_S < deadline:
            await asyncio.sleep(OUTAGE_INTERVAL_S)
            name, span = rng.choice(("fast", "fast", *REPLICAS)), [time.monotonic(), NEVER]
            self._outages.append((name, span))
            await next(outage_injectors)(name)
            await asyncio.sleep(RECOVERY_S)
            span[1] = time.monotonic()

    async def reload_periodically(self, deadline: float, rng: random.Random) -> None:
        """Reload the config at random intervals until `deadline`.

        A reload is not an outage, so it permits no error. One config in four is invalid, and must
        have no effect.
        """
        path = self.directory / "anvil.toml"
        server = path.read_text().removesuffix(self._router_config)
        while time.monotonic() < deadline:
            await asyncio.sleep(rng.uniform(0.5, 4))
            is_invalid = rng.random() < 0.25
            path.with_suffix(".new").write_text(
                server + self._build_next_router_config() + "[" * is_invalid
            )
            path.with_suffix(".new").replace(path)
            self.gateway.process.send_signal(signal.SIGHUP)
            self.events["reloads of an invalid config" if is_invalid else "reloads"] += 1

    async def _suspend_engine(self, name: str) -> None:
        self.events["engines suspended"] += 1
        self._engines[name].process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(SUSPEND_DURATION_S)
        self._engines[name].process.send_signal(signal.SIGCONT)

    async def _restart_engine(self, name: str, model: str = MODEL) -> None:
        self.events["engines killed"] += 1
        self._engines[name].stop_process(signal.SIGKILL)
        await asyncio.to_thread(self._start_engine(name, model).wait_until_ready, "/health")

    async def _replace_model(self, name: str) -> None:
        """Restart the engine `name` with a different model.

        A tier with upstream metadata adopts the new model. A replica is excluded until its
        original model is restored.
        """
        self.events["engines restarted as another model"] += 1
        await self._restart_engine(name, f"other{self.events.total()}")
        if name in REPLICAS:
            await asyncio.sleep(RECOVERY_S)
            await self._restart_engine(name)

    def _start_engine(self, name: str, model: str) -> ServerProcess:
        port, root = self._ports[name], Path(__file__).parents[2]
        command = [sys.executable, "-m", "benchmarks.soak.engine", name, model, port]
        self._engines[name] = ServerProcess(
            command, port, self.directory, {"PYTHONPATH": str(root)}
        )
        return self._engines[name]

    def _kill_engines(self) -> None:
        for engine in self._engines.values():
            engine.stop_process(signal.SIGKILL)

    def _build_next_router_config(self) -> str:
        strategy, slots = next(self._settings)
        urls = {name: f"http://127.0.0.1:{port}/v1" for name, port in self._ports.items()}
        return ROUTER_TEMPLATE.format(strategy=strategy, slots=slots, **urls)
