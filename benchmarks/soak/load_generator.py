"""Soak test clients. They reuse connections, as harnesses do, and some disconnect mid-request."""

import asyncio
import random
import time
from collections import Counter, deque

import httptools

from benchmarks.client import encode_request
from benchmarks.soak.directives import NORMAL_BEHAVIORS
from benchmarks.soak.engine import reset_connection
from benchmarks.soak.environment import TIMEOUT_S, SoakEnvironment
from benchmarks.soak.scenarios import CORRECT, SoakResponse, SoakScenario, SoakViolationError

REQUEST_TIMEOUT_S = 10 * TIMEOUT_S  # Exceeds the sum of all timeouts in the gateway's config.
MAX_BACKLOG_S = 0.1  # Limits the burst of requests that follows a stall of this process.
MAX_IDLE_CONNECTIONS = 64


class SoakClientProtocol(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._reset_response()

    def send_request(self, request: bytes) -> None:
        self._reset_response()
        self.transport.write(request)

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self.data_event.set()
        self._parser.feed_data(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self._finish_response(is_complete=True)

    def connection_lost(self, error: Exception | None) -> None:
        self.data_event.set()
        self._finish_response(is_complete=False)

    def _reset_response(self) -> None:
        self.data_event = asyncio.Event()
        self.reply: asyncio.Future[SoakResponse] = asyncio.get_running_loop().create_future()
        self._headers: dict[bytes, bytes] = {}
        self._chunks: list[bytes] = []

    def _finish_response(self, *, is_complete: bool) -> None:
        if not self.reply.done():
            status = self._parser.get_status_code() if self._headers else 0
            self.reply.set_result(
                SoakResponse(status, self._headers, b"".join(self._chunks), is_complete)
            )


class SoakLoadGenerator:
    def __init__(self, environment: SoakEnvironment, rng: random.Random) -> None:
        self.scenarios: list[SoakScenario] = []
        self.outcomes: Counter[str] = Counter()
        self.violations: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        self.answered_ids: set[int] = set()
        self._environment = environment
        self._rng = rng
        self._idle_connections: deque[SoakClientProtocol] = deque()

    async def generate_load(self, deadline: float, requests_per_second: int) -> None:
        """Start requests at a constant rate until `deadline`, regardless of response latency."""
        due_time = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            while (now := time.monotonic()) < deadline:
                due_time = max(due_time, now - MAX_BACKLOG_S)
                while due_time < now:
                    due_time += 1 / requests_per_second
                    scenario = SoakScenario.generate_random(len(self.scenarios), self._rng)
                    self.scenarios.append(scenario)
                    tasks.create_task(self._run_scenario(scenario))
                await asyncio.sleep(0.01)
        while self._idle_connections:
            self._idle_connections.pop().transport.close()

    def record_violation(self, violation: str, example: object) -> None:
        self.violations[violation] += 1
        self.examples.setdefault(violation, str(example)[:1500])

    async def _run_scenario(self, scenario: SoakScenario) -> None:
        start_time, connection = time.monotonic(), await self._acquire_connection()
        request = encode_request(
            self._environment.gateway.port, scenario.dialect.path, scenario.build_body()
        )
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT_S):
                if scenario.disconnect_phase:
                    await self._send_and_disconnect(connection, request, scenario.disconnect_phase)
                    return
                connection.send_request(request)
                reply = await connection.reply
        except TimeoutError:
            self.record_violation("no reply", scenario)
            connection.transport.close()
            return
        if reply.is_complete and len(self._idle_connections) < MAX_IDLE_CONNECTIONS:
            self._idle_connections.append(connection)
        else:
            connection.transport.close()
        self._check_response(scenario, reply, start_time)

    def _check_response(
        self, scenario: SoakScenario, reply: SoakResponse, start_time: float
    ) -> None:
        try:
            outcome = scenario.classify_response(reply)
        except SoakViolationError as violation:
            self.record_violation(
                str(violation), (scenario.directive, scenario.name, scenario.dialect.path, reply)
            )
            return
        self.outcomes[outcome if outcome == CORRECT else f"error {outcome}"] += 1
        if outcome == CORRECT:
            self.answered_ids.add(scenario.directive.request_id)
        elif scenario.directive.behavior in NORMAL_BEHAVIORS:
            end_time = time.monotonic()
            if not self._environment.has_outage_between(scenario.engines, start_time, end_time):
                example = scenario.directive, scenario.name, reply
                self.record_violation(f"{outcome}, with no injected failure", example)

    async def _send_and_disconnect(
        self, connection: SoakClientProtocol, request: bytes, disconnect_phase: str
    ) -> None:
        end_offset = {"in the head": 40, "in the body": -10}.get(disconnect_phase)
        connection.send_request(request[:end_offset])
        if disconnect_phase == "in the reply":
            await connection.data_event.wait()
        else:
            await asyncio.sleep(self._rng.choice((0, 0.005, 0.02, 0.5)))
        if self._rng.random() < 0.5:
            reset_connection(connection.transport)
        connection.transport.close()
        self.outcomes[f"client disconnected {disconnect_phase}"] += 1

    async def _acquire_connection(self) -> SoakClientProtocol:
        if self._idle_connections:
            return self._idle_connections.popleft()
        connect = asyncio.get_running_loop().create_connection
        return (await connect(SoakClientProtocol, "127.0.0.1", self._environment.gateway.port))[1]
