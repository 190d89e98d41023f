"""Supervision of the multiplexer and the gateway as child processes of `anvil up`."""

import os
import re
import sys
from collections.abc import Callable
from functools import partial

from twisted.internet.defer import Deferred

from anvil.clocks import Reactor
from anvil.config.sections.root import Config
from anvil.multiplexer.process import ProcessCommand, SupervisedProcess
from anvil.service import systemd
from anvil.service.readiness import listen_for_readiness
from anvil.telemetry.request_log import format_log_line

TWISTD_COMMAND = (sys.executable, "-P", "-c", "from twisted.scripts.twistd import run; run()")
PLUGINS = frozendict(multiplexer="anvil-serves", gateway="anvil")
STOP_MARGIN_S = 15

_LOG_LINE_PATTERN = re.compile(r"\S+T(?P<time>[\d:]{8})\S* \[(?P<source>[^]]*)\] (?P<text>.*)")
_IGNORED_SOURCE_PATTERN = re.compile(r"-|(twisted\..*|anvil\.service\.tap)#info")


class ServiceExitedError(Exception):
    """A service exited. The message names it and its exit status; its output is already printed."""


class ForegroundSupervisor:
    """Starts the services in order, prints their logs, and stops them in reverse order."""

    def __init__(
        self, reactor: Reactor, config: Config, print_line: Callable[[str], object]
    ) -> None:
        self._reactor = reactor
        self._config = config
        self._print_line = print_line
        self._processes: list[SupervisedProcess] = []
        self._next_event: Deferred[str] = Deferred()
        self._exit_error: ServiceExitedError | None = None

    async def start_services(self) -> str:
        """Start the services, and return the gateway's URL.

        The gateway starts last, so that the multiplexer answers its first probes.
        """
        if self._config.serves and self._config.serves.recipes:
            await self._start_service("multiplexer")
        url = await self._start_service("gateway")
        # The services notify this process instead of its supervisor.
        systemd.send_notification("READY=1")
        return url

    async def wait_for_exit(self) -> None:
        """Wait until a service exits, then raise `ServiceExitedError`."""
        while True:
            await self._wait_for_event()

    async def stop_services(self) -> None:
        while self._processes:
            self._processes[-1].stop_process()
            await self._processes[-1].terminated
            self._processes.pop()

    def kill_stopping_service(self) -> None:
        """Kill the service that `stop_services` is waiting for."""
        if self._processes:
            self._processes[-1].kill_group()

    async def _start_service(self, service_name: str) -> str:
        config = self._config
        recipes = config.serves.recipes if config.serves else ()
        engine_stop_timeout_s = max((recipe.stop_timeout_s for recipe in recipes), default=0)
        service_stop_timeout_s = config.server.shutdown_timeout_s + engine_stop_timeout_s
        twistd_arguments = ["-n", "--pidfile=", PLUGINS[service_name], "-c", str(config.path)]
        async with listen_for_readiness(self._reactor, self._notify_waiter) as notify_path:
            command = ProcessCommand(
                arguments=[*TWISTD_COMMAND, *twistd_arguments],
                env=os.environ | {"NOTIFY_SOCKET": notify_path},
                working_directory=config.path.parent,
                stop_timeout_s=service_stop_timeout_s + STOP_MARGIN_S,
            )
            on_exit = partial(self._on_process_exit, service_name)
            process = SupervisedProcess(self._on_output_line, on_exit)
            self._processes.append(process)
            process.start_process(self._reactor, command)
            return await self._wait_for_event()

    async def _wait_for_event(self) -> str:
        self._next_event = Deferred()
        url = "" if self._exit_error else await self._next_event
        if self._exit_error:
            raise self._exit_error
        return url

    def _notify_waiter(self, url: str) -> None:
        if not self._next_event.called:
            self._next_event.callback(url)

    def _on_process_exit(self, service_name: str, exit_description: str) -> None:
        if self._exit_error is None:
            self._exit_error = ServiceExitedError(f"The {service_name} {exit_description}.")
        self._notify_waiter("")

    def _on_output_line(self, line: str) -> None:
        """Print `line` in a short form, omitting twistd's startup and shutdown messages."""
        match = _LOG_LINE_PATTERN.fullmatch(line)
        if match is None:
            self._print_line(format_log_line(line))
        elif not _IGNORED_SOURCE_PATTERN.fullmatch(match["source"]):
            self._print_line(f"{match['time']} {format_log_line(match['text'])}")
