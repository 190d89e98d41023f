"""One run of a recipe's engine: process start, health polling and termination."""

import socket
from collections import deque
from contextlib import suppress
from typing import Protocol

from twisted.internet import defer
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.task import deferLater

from anvil.clocks import Reactor
from anvil.config.secrets import read_secret
from anvil.engines.metadata import ProbeError, parse_json_object, parse_model_listing
from anvil.multiplexer.description import EngineReport, RecipeDescription, describe_recipe
from anvil.multiplexer.launch_spec import LaunchSpec
from anvil.multiplexer.process import SupervisedProcess
from anvil.wire.client import HttpConnectionPool
from anvil.wire.fetch import FetchError, FetchResponse, HttpFetcher
from anvil.wire.watchdog import Watchdog

MAX_LOG_LINES = 1000
PROBE_TIMEOUT_S = 30  # SGLang's health check generates a token, which may take 20 s.
MAX_PROBE_BYTES = 4 * 2**20


class EngineInstanceListener(Protocol):
    def on_engine_ready(self, instance: EngineInstance, report: EngineReport) -> None: ...

    def on_engine_failed(self, instance: EngineInstance) -> None:
        """Handle an unrequested stop of `instance`, whose cause is in `failure_reason`."""

    def on_engine_terminated(self, instance: EngineInstance) -> None:
        """Handle the final event: all processes have exited, and `log_lines` is complete."""


class EngineInstance:
    # Valid only after `on_engine_ready`.
    description: RecipeDescription
    pool: HttpConnectionPool

    def __init__(
        self,
        reactor: Reactor,
        watchdog: Watchdog,
        launch_spec: LaunchSpec,
        listener: EngineInstanceListener,
    ) -> None:
        self.launch_spec = launch_spec
        self.log_lines: deque[str] = deque(maxlen=MAX_LOG_LINES)
        self.failure_reason: str | None = None
        self._reactor = reactor
        self._listener = listener
        self._secrets = launch_spec.collect_secrets()
        self._watchdog = watchdog
        self._fetcher = HttpFetcher(reactor)
        self._process = SupervisedProcess(self._record_log_line, self._handle_failure)
        self._startup_task: Deferred[None] | None = None

    def start_engine(self) -> None:
        try:
            port = _find_free_port()
        except OSError as error:
            self.failure_reason = f"could not be assigned a port: {error.strerror}"
            self._listener.on_engine_terminated(self)
            return
        self._url = f"http://127.0.0.1:{port}"
        self.pool = HttpConnectionPool(self._reactor, self._watchdog, self._url)
        self._startup_task = Deferred.fromCoroutine(self._wait_until_ready())
        self._process.terminated.addCallback(lambda _: self._listener.on_engine_terminated(self))
        self._process.start_process(self._reactor, self.launch_spec.build_command(port))

    def stop_engine(self) -> None:
        self.pool.close_pool()
        self._process.stop_process()
        startup_task, self._startup_task = self._startup_task, None
        if startup_task is not None:
            startup_task.cancel()

    async def _wait_until_ready(self) -> None:
        recipe = self.launch_spec.recipe
        report_task = Deferred.fromCoroutine(self._fetch_report_when_healthy())
        try:
            report = await report_task.addTimeout(recipe.start_timeout_s, self._reactor)
        except defer.TimeoutError:
            self._startup_task = None
            timeout_text = f"{recipe.start_timeout_s:g} s (start_timeout_s)"
            self._handle_failure(f"did not answer {recipe.health_path} within {timeout_text}")
        except CancelledError:
            pass
        else:
            self._startup_task = None
            self.description = describe_recipe(self.launch_spec, report)
            self._listener.on_engine_ready(self, report)

    async def _fetch_report_when_healthy(self) -> EngineReport:
        started_at = self._reactor.seconds()
        while True:
            # The interval starts short, so that polling adds at most 5% to the load time.
            elapsed_s = self._reactor.seconds() - started_at
            await deferLater(self._reactor, min(0.5, 0.02 + elapsed_s / 20))
            if await self._is_healthy():
                break
        entries, props = [], {}
        with suppress(ProbeError):
            entries = parse_model_listing(await self._fetch_body("/v1/models"))
            props = parse_json_object(await self._fetch_body("/props"), "/props")
        return EngineReport(entries, props)

    async def _is_healthy(self) -> bool:
        path = self.launch_spec.recipe.health_path
        response = await self._send_probe(path)
        # Some engines, such as Ollama, have no /health.
        if response and response.status == 404 and path == "/health":
            response = await self._send_probe("/v1/models")
        return bool(response and response.is_success)

    async def _fetch_body(self, path: str) -> bytes:
        response = await self._send_probe(path)
        return response.body if response and response.is_success else b""

    async def _send_probe(self, path: str) -> FetchResponse | None:
        api_key = read_secret(self.launch_spec.recipe.auth_env)
        try:
            return await self._fetcher.fetch_url(
                "GET",
                self._url + path,
                timeout=PROBE_TIMEOUT_S,
                max_bytes=MAX_PROBE_BYTES,
                headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            )
        except FetchError:
            return None

    def _record_log_line(self, line: str) -> None:
        for secret in self._secrets:
            line = line.replace(secret, "[secret]")
        self.log_lines.append(line)

    def _handle_failure(self, reason: str) -> None:
        self.failure_reason = reason
        self.stop_engine()
        self._listener.on_engine_failed(self)


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
