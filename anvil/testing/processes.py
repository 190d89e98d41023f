"""Servers as child processes, for black-box tests and benchmarks."""

import http.client
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Self


class ProcessStartError(Exception):
    """A server did not become ready. The message ends with the tail of its log."""


def find_free_port() -> int:
    """Return a free port below the ephemeral range.

    The kernel could assign an ephemeral port to another socket before the caller binds it.
    """
    while True:
        port = 12_000 + secrets.randbelow(14_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class ServerProcess:
    """A command that listens on a loopback port.

    `directory` is its working directory and `HOME`, and contains its log. It inherits no
    environment variables.
    """

    def __init__(
        self,
        command: Sequence[object],
        port: int,
        directory: Path,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.base_url = f"{self.url}/v1"
        self.log_path = directory / f"{port}.log"
        directory.mkdir(parents=True, exist_ok=True)
        with self.log_path.open("ab") as log_file:
            self.process = subprocess.Popen(
                [str(argument) for argument in command],
                cwd=directory,
                env={"HOME": str(directory), **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                process_group=0,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop_process()

    def wait_until_ready(self, path: str, timeout: float = 120) -> Self:
        """Wait until `path` returns 200, or stop the process and raise `ProcessStartError`."""
        deadline = time.monotonic() + timeout
        while self.get_status(path) != 200:
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop_process()
                log_tail = self.log_path.read_text(errors="replace")[-3000:]
                message = f"{self.process.args!r} did not return 200 for {path}:\n{log_tail}"
                raise ProcessStartError(message)
            time.sleep(0.05)
        return self

    def get_status(self, path: str) -> int | None:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)) as connection:
            try:
                connection.request("GET", path)
                return connection.getresponse().status
            except OSError, http.client.HTTPException:
                return None

    def stop_process(self, stop_signal: signal.Signals = signal.SIGTERM) -> None:
        """Send `stop_signal` to the process group, and SIGKILL if it still runs after 10 s."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, stop_signal)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


def start_fake_llama(directory: Path, *options: object) -> ServerProcess:
    """Start `python -m anvil.testing` with `options` on a free port, and wait until it is ready."""
    port = find_free_port()
    command = [sys.executable, "-m", "anvil.testing", "--port", port, *options]
    return ServerProcess(command, port, directory).wait_until_ready("/health")


def start_anvil(
    directory: Path, config: str, *, server: str = "", env: Mapping[str, str] | None = None
) -> ServerProcess:
    """Start `twistd anvil` on a free port, and wait until it is ready.

    Its config is a generated `[server]` table, then the TOML lines `server`, then `config`.
    """
    port, path = find_free_port(), directory / "anvil.toml"
    directory.mkdir(parents=True, exist_ok=True)
    server_table = f'[server]\nlisten = "127.0.0.1:{port}"\nstate_dir = "state"\n{server}\n'
    path.write_text(server_table + config)
    twistd = Path(sys.executable).with_name("twistd")
    command = [twistd, "--nodaemon", "--pidfile=", "anvil", "-c", path]
    return ServerProcess(command, port, directory, env).wait_until_ready("/healthz")
