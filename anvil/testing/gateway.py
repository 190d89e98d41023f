"""An in-process gateway on a real loopback socket.

class ChatTests(GatewayTestCase):
    async def test_a_stream_is_relayed(self):
        llama = self.start_fake_llama()
        gateway = self.start_gateway(build_single_tier_config(llama))
        response = await gateway.send_chat("Hello", stream=True)
        assert response.text == "Hello from the fake."
"""

import os
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import tomlkit
from attrs import evolve
from twisted.internet.defer import Deferred
from twisted.internet.task import deferLater
from twisted.trial.unittest import TestCase
lazy from twisted.internet import reactor as global_reactor

from anvil.auth.operator_token import load_operator_token
from anvil.clocks import Reactor
from anvil.config.loader import load_config
from anvil.service.gateway import GatewayProgram
from anvil.telemetry.records import DecisionRecord
from anvil.testing.client import ClientResponse, LoopbackClient
from anvil.testing.llamacpp import FakeLlama
from anvil.wire.server import HttpServerLimits


def build_single_tier_config(
    llama: FakeLlama, settings: str = "", *, router: str = "", server: str = ""
) -> str:
    """Return a config with the alias `llm.primary` on the upstream-metadata tier `local`.

    `settings`, `router` and `server` are TOML lines for the tier, `[router]` and `[server]`.
    """
    return f"""
        [server]
        {server}
        [router]
        {router}
        [[router.tiers]]
        id = "local"
        base_url = "{llama.base_url}"
        metadata_source = "upstream"
        {settings}
        [router.model_routes]
        llm.primary = "local"
    """


class RunningGateway(LoopbackClient):
    """A started gateway, and a client for it.

    `listen`, `state_dir` and a long probe timeout are added unless `config_text` sets them.
    """

    def __init__(
        self,
        config_text: str,
        directory: Path,
        reactor: Reactor,
        limits: HttpServerLimits | None = None,
    ) -> None:
        self.config_path = directory / "anvil.toml"
        self._listen = "127.0.0.1:0"
        self.write_config(config_text)
        limits = evolve(limits or HttpServerLimits(), shutdown_grace_s=0)
        self.program = GatewayProgram(load_config(self.config_path), reactor, time.time, limits)
        self.operator_token = load_operator_token(self.program.config.server)
        self.records: list[DecisionRecord] = []
        self.program.recorder.observers.append(self.records.append)
        self._is_stopped = False
        super().__init__(reactor, self.program.listeners.urls[0])
        self.program.start_program()

    def write_config(self, config_text: str) -> None:
        document = tomlkit.parse(config_text)
        server = document.setdefault("server", {})
        server.setdefault("listen", self._listen)
        server.setdefault("state_dir", "state")
        # A slow test run must not cause a probe timeout, which would mark the engine as down.
        document.setdefault("router", {}).setdefault("availability_probe_timeout", 30)
        self.config_path.write_text(tomlkit.dumps(document))

    def reload_config(self, config_text: str) -> None:
        self.write_config(config_text)
        self.program.reload_config()

    def send_chat(
        self, prompt: str = "Hello", *, model: str = "llm.primary", **fields: Any
    ) -> Deferred[ClientResponse]:
        body = {"model": model, "messages": [{"role": "user", "content": prompt}], **fields}
        return self.post("/v1/chat/completions", body)

    async def stop_gateway(self, *, should_abort: bool = True) -> None:
        """Stop the gateway. Abort open connections if `should_abort`, else let them finish."""
        if not self._is_stopped:
            self._is_stopped = True
            if should_abort:
                await self.close_connections()
                for connection in list(self.program.server.connections):
                    connection.abort_connection()
            await self.program.stop_program()
            await deferLater(self.reactor, 0)  # Aborted sockets close in the next iteration.


class GatewayTestCase(TestCase):
    """Starts fakes and gateways, and stops them after the test."""

    timeout = 60

    @property
    def reactor(self) -> Reactor:
        return cast(Reactor, global_reactor)

    def make_directory(self) -> Path:
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        return Path(directory.name)

    def set_environment(self, variables: Mapping[str, str]) -> None:
        for name, value in variables.items():
            os.environ[name] = value
            self.addCleanup(os.environ.pop, name, None)

    def start_fake_llama(self, **settings: Any) -> FakeLlama:
        llama = FakeLlama(**settings).start()
        self.addCleanup(llama.stop)
        return llama

    def start_gateway(
        self,
        config_text: str,
        *,
        directory: Path | None = None,
        limits: HttpServerLimits | None = None,
    ) -> RunningGateway:
        """Start a gateway. To reuse a stopped one's state, pass its `config_path.parent`."""
        gateway = RunningGateway(
            config_text, directory or self.make_directory(), self.reactor, limits
        )
        self.addCleanup(lambda: Deferred.fromCoroutine(gateway.stop_gateway()))
        return gateway

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Poll until `condition()` is true. The test's timeout is the only limit."""
        while not condition():
            await deferLater(self.reactor, 0.002)
