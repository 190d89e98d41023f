"""The gateway as a separate process, started in each way that operators start it."""

import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import urllib.request
from pathlib import Path
from unittest import skipUnless

import pytest
import trustme
from twisted.internet.defer import Deferred
from twisted.internet.threads import deferToThread

from anvil.config.loader import load_config
from anvil.testing.client import LoopbackClient
from anvil.testing.gateway import GatewayTestCase, build_single_tier_config
from anvil.testing.llamacpp import Reply
from anvil.testing.processes import find_free_port
from tests.api.test_inference import CHAT_BODY, CHAT_PATH, STREAM_BODY, open_stream

ROOT = Path(__file__).parents[2]
TWISTD = str(Path(sys.executable).with_name("twistd"))
FOREGROUND_COMMAND = [TWISTD, "--nodaemon", "--pidfile=", "anvil", "-c", "anvil.toml"]
# Passes descriptor argv[1] to the command as systemd does. The test keeps the socket open.
SOCKET_ACTIVATION_SCRIPT = """
import os, sys
os.dup2(int(sys.argv[1]), 3)
os.environ.update(LISTEN_FDS="1", LISTEN_PID=str(os.getpid()))
os.execv(sys.argv[2], sys.argv[2:])
"""


class TwistdTestCase(GatewayTestCase):
    timeout = 120

    def setUp(self):
        self.home_directory = self.make_directory()
        self.port = find_free_port()
        self.engine = self.start_fake_llama()
        self.notify_socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.addCleanup(self.notify_socket.close)
        self.notify_socket.bind(str(self.home_directory / "notify"))
        self.notify_socket.settimeout(60)
        self.env = {
            "HOME": str(self.home_directory),
            "NOTIFY_SOCKET": str(self.home_directory / "notify"),
        }
        self.client = LoopbackClient(self.reactor, f"http://127.0.0.1:{self.port}")
        self.addCleanup(lambda: Deferred.fromCoroutine(self.client.close_connections()))
        self.write_config()

    def write_config(self, settings="", listen=None, server=""):
        listen = listen or f"127.0.0.1:{self.port}"
        server = f'listen = "{listen}"\n{server}'
        (self.home_directory / "new.toml").write_text(
            build_single_tier_config(self.engine, settings, server=server)
        )
        (self.home_directory / "new.toml").replace(self.home_directory / "anvil.toml")

    def start_process(self, command=FOREGROUND_COMMAND, **options):
        with (self.home_directory / "log").open("ab") as log:
            process = subprocess.Popen(
                command, cwd=self.home_directory, env=self.env, stdout=log, stderr=log, **options
            )
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        return process

    def start_with_socket(self, listener):
        command = [
            sys.executable,
            "-c",
            SOCKET_ACTIVATION_SCRIPT,
            str(listener.fileno()),
            *FOREGROUND_COMMAND,
        ]
        return self.start_process(command, pass_fds=[listener.fileno()])

    async def wait_for_notification(self, expected="READY=1"):
        try:
            while expected not in (await deferToThread(self.notify_socket.recv, 4096)).decode():
                pass
        except TimeoutError:
            self.fail((self.home_directory / "log").read_text())

    def run_command(self, command=FOREGROUND_COMMAND):
        options = {
            "cwd": self.home_directory,
            "env": self.env,
            "capture_output": True,
            "text": True,
        }
        return deferToThread(subprocess.run, command, timeout=60, **options)


class TwistdStartupTests(TwistdTestCase):
    async def test_the_gateway_runs_as_a_daemon(self):
        assert (await self.run_command([TWISTD, "anvil", "-c", "anvil.toml"])).returncode == 0
        pid_file = self.home_directory / "twistd.pid"
        try:
            assert (await self.client.post(CHAT_PATH, CHAT_BODY)).text == "Hello from the fake."
        finally:
            os.kill(int(pid_file.read_text()), signal.SIGTERM)
        await self.wait_until(lambda: not pid_file.exists())

    async def check_startup_error(self, expected_status, expected_message):
        result = await self.run_command()
        assert (result.returncode, result.stderr.count("\n")) == (expected_status, 1)
        assert expected_message in result.stderr

    async def test_an_unknown_key_is_a_one_line_error(self):
        self.write_config("dialekt = 1")
        await self.check_startup_error(78, "did you mean dialect")

    async def test_a_port_in_use_is_a_one_line_error(self):
        self.write_config(listen=f"127.0.0.1:{self.engine.port}")
        await self.check_startup_error(1, "already in use")

    async def test_a_public_address_without_a_token_is_a_one_line_error(self):
        self.write_config(listen="0.0.0.0:0")
        await self.check_startup_error(78, "server.auth_env")

    async def test_tls_applies_to_an_inherited_socket(self):
        authority = trustme.CA()
        pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        pem.write_to_path(self.home_directory / "key.pem")
        tls_context = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
        self.write_config(listen="ssl:0:privateKey=key.pem")

        def fetch_models():
            url = f"https://127.0.0.1:{self.port}/v1/models"
            opener = urllib.request.build_opener(
                urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls_context)
            )
            with opener.open(url) as response:
                return response.read()

        with socket.create_server(("127.0.0.1", self.port)) as listener:
            self.start_with_socket(listener)
            assert b"llm.primary" in await deferToThread(fetch_models)

    async def test_the_cli_connects_over_a_unix_socket(self):
        self.write_config(listen="unix:anvil.sock")
        self.start_process()
        await self.wait_for_notification()
        result = await self.run_command(
            [sys.executable, "-m", "anvil", "status", "-c", "anvil.toml"]
        )
        assert "llm.primary" in result.stdout, result.stderr

    @skipUnless(shutil.which("systemd-socket-activate"), "needs systemd")
    async def test_systemd_socket_activate_starts_the_gateway(self):
        self.write_config(listen="127.0.0.1:0")
        activate_path = shutil.which("systemd-socket-activate")
        self.start_process([activate_path, "-l", f"127.0.0.1:{self.port}", *FOREGROUND_COMMAND])
        await self.wait_until(lambda: "Listening" in (self.home_directory / "log").read_text())
        assert (await self.client.post(CHAT_PATH, CHAT_BODY)).status == 200

    @skipUnless(shutil.which("systemd-analyze"), "needs systemd")
    def test_the_systemd_unit_is_hardened(self):
        command = ["systemd-analyze", "security", "--offline=true", "--threshold=20"]
        unit = ROOT / "systemd/anvil.service"
        assert subprocess.run([*command, unit], capture_output=True).returncode == 0


@pytest.mark.parametrize("path", ["etc/anvil.toml", "systemd/anvil.toml"])
def test_a_shipped_config_routes_the_primary_alias(path):
    assert load_config(ROOT / path).router.model_routes == {"llm.primary": "local"}


class TwistdRuntimeTests(TwistdTestCase):
    async def test_sigterm_finishes_an_open_stream(self):
        process = self.start_process()
        await self.wait_for_notification()
        self.engine.script(Reply("one two", hold_after=1))
        response = await open_stream(self.client, b"one")
        process.terminate()
        await self.wait_for_notification("STOPPING=1")
        self.engine.release()
        assert (await response.wait_until_closed()).text == "one two" and response.is_complete
        await deferToThread(process.wait)

    async def test_no_request_fails_through_100_reloads_and_a_restart(self):
        responses, is_sending = [], True

        async def send_requests():
            while is_sending:
                responses.append(await self.client.post(CHAT_PATH, STREAM_BODY))

        self.engine.default = Reply("one two", delay=0.002)
        with socket.create_server(("127.0.0.1", self.port)) as listener:
            process = self.start_with_socket(listener)
            await self.wait_for_notification()
            callers = [Deferred.fromCoroutine(send_requests()) for _ in range(4)]
            for reload_index in range(100):
                self.write_config(f"max_concurrency = {1 + reload_index % 3}")
                process.send_signal(signal.SIGHUP)
                await self.wait_for_notification()
            process.terminate()
            await deferToThread(process.wait)
            self.start_with_socket(listener)
            response_count = len(responses)
            await self.wait_until(lambda: len(responses) > response_count + 20)
            is_sending = False
            for caller in callers:
                await caller
        assert {(response.status, response.is_complete) for response in responses} == {(200, True)}
        assert (self.home_directory / "log").read_text().count("Reloaded") == 100

    @skipUnless(sys.platform == "linux", "reads /proc")
    async def test_a_stalled_client_of_an_endless_stream_adds_under_5_mb(self):
        process = self.start_process()
        await self.wait_for_notification()

        def get_resident_bytes():
            pages = Path(f"/proc/{process.pid}/statm").read_text().split()[1]
            return int(pages) * os.sysconf("SC_PAGE_SIZE")

        await self.client.post(CHAT_PATH, STREAM_BODY)
        initial_bytes = get_resident_bytes()
        self.engine.script(Reply(["x" * 5000], ending="never"))
        response = await open_stream(self.client, b"x")
        response.transport.pauseProducing()
        for _ in range(500):  # Enough iterations for the engine to send far more than 5 MB.
            await self.client.get("/healthz")
        assert get_resident_bytes() - initial_bytes < 5 * 2**20
