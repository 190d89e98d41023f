"""twistd support for both services: options, startup errors, signals and notifications."""

import gc
import resource
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, NoReturn, Protocol

from twisted.application.service import Service
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorCore
from twisted.logger import Logger
from twisted.python import usage

from anvil.clocks import Reactor
from anvil.config.loader import get_default_config_path, load_config
from anvil.config.sections.root import Config
from anvil.errors.config import ConfigError
from anvil.service import systemd
from anvil.service.listeners import ListenError, ServiceListeners
from anvil.wire.twisted_internals import install_reactor

log = Logger()


class Options(usage.Options):
    optParameters: ClassVar = [
        ["config", "c", None, "The config file. Default: ANVIL_CONFIG, else the user's config."]
    ]

    def postOptions(self) -> None:
        reactor = install_reactor()
        # `twist --reactor` runs the instance in its options, not the installed one.
        if self.parent is not None and IReactorCore.providedBy(self.parent.get("reactor")):
            self.parent["reactor"] = reactor


class ServiceProgram(Protocol):
    listeners: ServiceListeners

    def start_program(self) -> None: ...

    def reload_config(self) -> None:
        """Apply the config file, or raise `ConfigError` and change nothing."""

    async def stop_program(self) -> None: ...


def make_service(
    options: Options, build_program: Callable[[Config, Reactor], ServiceProgram]
) -> Service:
    """Build the service, or exit on a config or listen error before twistd daemonizes."""
    reactor = install_reactor()
    with suppress(ValueError):  # macOS reports a hard limit that it does not allow.
        _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    try:
        config_path = Path(options["config"]) if options["config"] else get_default_config_path()
        return DaemonService(build_program(load_config(config_path), reactor), reactor)
    except ConfigError as error:
        _exit_with_error(error, error.exit_status)
    except ListenError as error:
        _exit_with_error(error, 1)


def _exit_with_error(error: Exception, exit_status: int) -> NoReturn:
    print(error, file=sys.__stderr__)  # twistd has redirected sys.stderr to the log.
    sys.exit(exit_status)


def _tune_memory() -> None:
    # Requests create few reference cycles, so collect rarely and skip the objects of modules.
    gc.freeze()
    gc.set_threshold(20_000)
    # After freeing a block of this size, glibc retains up to twice as much (mallopt(3)). Otherwise
    # it returns each request body to the kernel, and the next body causes a page fault per page.
    bytes(8 * 2**20)


class DaemonService(Service):
    """Runs a `ServiceProgram`, reloads it on SIGHUP, and reports its state to systemd."""

    def __init__(self, program: ServiceProgram, reactor: Reactor) -> None:
        self._program = program
        self._reactor = reactor

    def startService(self) -> None:
        self.running = True
        signal.signal(
            signal.SIGHUP, lambda *_: self._reactor.callFromThread(self._on_reload_signal)
        )
        self._program.start_program()
        self._reactor.callWhenRunning(self._notify_ready)

    def stopService(self) -> Deferred[None]:
        self.running = False
        systemd.send_notification("STOPPING=1")
        return Deferred.fromCoroutine(self._program.stop_program())

    def _notify_ready(self) -> None:
        _tune_memory()
        urls = " ".join(self._program.listeners.urls)
        status = f"Listening on {urls}"
        log.info("{status}", status=status)
        systemd.send_notification("READY=1", f"STATUS={status}", f"X_ANVIL_URLS={urls}")

    def _on_reload_signal(self) -> None:
        if not self.running:
            return
        systemd.send_notification("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            self._program.reload_config()
        except ConfigError as error:
            log.error("The reload changed nothing:\n{error}", error=str(error))
        finally:
            systemd.send_notification("READY=1")
