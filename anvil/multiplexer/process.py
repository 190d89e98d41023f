"""A child process that cannot outlive this one. The `supervisor` module is the child's side."""

import json
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from attrs import frozen
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IProcessTransport
from twisted.internet.protocol import ProcessProtocol
from twisted.python.failure import Failure

from anvil.clocks import Reactor
from anvil.multiplexer import supervisor

MAX_LINE_BYTES = 2048


@frozen(kw_only=True)
class ProcessCommand:
    arguments: Sequence[str]
    env: Mapping[str, str]
    working_directory: Path
    stop_arguments: Sequence[str] = ()
    stop_timeout_s: float = 10


class SupervisedProcess(ProcessProtocol):
    """A command that runs under the supervisor.

    `on_line` receives each line of its output. `on_exit` receives the exit reason, unless
    `stop_process` was called first. `terminated` fires after that, when the command's process group
    is empty.
    """

    transport: IProcessTransport  # None until the process has been spawned.

    def __init__(self, on_line: Callable[[str], object], on_exit: Callable[[str], object]) -> None:
        self.terminated: Deferred[None] = Deferred()
        self.group_id: int | None = None
        self._on_line = on_line
        self._on_exit = on_exit
        self._is_exiting = False
        self._partial_lines: dict[int, bytes] = {}

    def start_process(self, reactor: Reactor, command: ProcessCommand) -> None:
        supervisor_options = {
            "command": command.arguments,
            "stop_command": command.stop_arguments,
            "stop_timeout_s": command.stop_timeout_s,
        }
        self._reactor = reactor
        options_json = json.dumps(supervisor_options)
        arguments = [sys.executable, "-I", "-S", supervisor.__file__, options_json]
        pipes = {0: "w", 1: "r", 2: "r", supervisor.STATUS_FD: "r"}
        try:
            reactor.spawnProcess(
                self,
                sys.executable,
                arguments,
                command.env,
                str(command.working_directory),
                childFDs=pipes,
            )
        except OSError as error:
            self._notify_exit(f"could not be started: {error.strerror}")
            self.terminated.callback(None)

    def stop_process(self) -> None:
        self._is_exiting = True
        if self.transport is not None:
            self.transport.closeStdin()

    def kill_group(self) -> None:
        if self.group_id is not None and not self.terminated.called:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.group_id, signal.SIGKILL)

    def childDataReceived(self, childFD: int, data: bytes) -> None:
        # A progress bar redraws itself after a carriage return, which also ends a line here.
        *lines, partial_line = (self._partial_lines.get(childFD, b"") + data + b".").splitlines()
        self._partial_lines[childFD] = partial_line[:-1][:MAX_LINE_BYTES]
        for line in filter(None, lines):
            text = line[:MAX_LINE_BYTES].decode(errors="replace")
            if childFD == supervisor.STATUS_FD:
                self._handle_status_line(text)
            else:
                self._on_line(text)

    def childConnectionLost(self, childFD: int) -> None:
        self.childDataReceived(childFD, b"\n")

    def processExited(self, reason: Failure) -> None:
        if getattr(reason.value, "signal", None):  # The supervisor itself was killed.
            self.kill_group()
        # A daemon that left the process group may hold the pipes open indefinitely, so close them
        # after a delay in which pending output is read.
        self._disconnect_timer = self._reactor.callLater(1, self.transport.loseConnection)

    def processEnded(self, reason: Failure) -> None:
        if self._disconnect_timer.active():
            self._disconnect_timer.cancel()
        self._notify_exit("lost its supervisor process")
        self.terminated.callback(None)

    def _handle_status_line(self, line: str) -> None:
        status_type, _, detail = line.partition(" ")
        if status_type == "group":
            self.group_id = int(detail)
        else:
            self._notify_exit(detail)

    def _notify_exit(self, exit_reason: str) -> None:
        if not self._is_exiting:
            self._is_exiting = True
            self._on_exit(exit_reason)
