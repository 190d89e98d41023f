import os
import shutil
import signal
import socket
import tempfile
import time
from pathlib import Path

from twisted.internet import reactor
from twisted.internet.task import deferLater
from twisted.trial.unittest import SkipTest

from anvil.limits import valkey_store
from anvil.testing.processes import ServerProcess, find_free_port

VALKEY_EXECUTABLE = shutil.which("valkey-server") or shutil.which("redis-server")


def make_temporary_directory(test_case):
    directory = Path(tempfile.mkdtemp(prefix="anvil-"))
    test_case.addCleanup(shutil.rmtree, directory)
    return directory


def set_environment_variable(test_case, name, value):
    os.environ[name] = value
    test_case.addCleanup(os.environ.pop, name, None)


def skip_recovery_period(test_case):
    """Shorten the recovery period, for a test in which Valkey has lost no data."""
    return test_case.patch(valkey_store, "RECOVERY_PERIOD_S", 0.001)


async def wait_until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        await deferLater(reactor, 0.02)


class ValkeyServer:
    """A real Valkey process with persistence disabled."""

    def __init__(self, directory, *options):
        if VALKEY_EXECUTABLE is None:
            raise SkipTest("needs valkey-server or redis-server")
        self.port = find_free_port()
        self.url = f"valkey://127.0.0.1:{self.port}"
        self._directory = directory
        address_options = ("--bind", "127.0.0.1", "--port", self.port)
        self._command = [VALKEY_EXECUTABLE, *address_options, "--save", "", *options]
        self.start_server()

    def start_server(self):
        self._server = ServerProcess(self._command, self.port, self._directory)
        while self._server.process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.02)
        raise AssertionError(self._server.log_path.read_text())

    def stop_server(self):
        self._server.stop_process(signal.SIGKILL)

    def disconnect_clients(self):
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(b"CLIENT KILL TYPE normal\r\n")
            assert connection.recv(64).startswith(b":")

    def send_signal(self, signal_number):
        self._server.process.send_signal(signal_number)
