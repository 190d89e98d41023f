"""Helpers that run a multiplexer in the test process, with its engines as child processes."""

import json
import sys
from pathlib import Path

from twisted.internet.defer import Deferred
from twisted.internet.task import deferLater

from anvil.auth.operator_token import load_operator_token
from anvil.config.loader import load_config
from anvil.service.multiplexer import MultiplexerProgram
from anvil.testing.client import LoopbackClient
from anvil.testing.gateway import GatewayTestCase
from anvil.testing.processes import find_free_port
from anvil.wire.server import HttpServerLimits

SCRIPTED_ENGINE_COMMAND = (
    sys.executable,
    "-S",
    str(Path(__file__).with_name("scripted_engine.py")),
)


def build_recipe_toml(name, settings='gpu = "gpu0"', *flags, command=None):
    command = command or [*SCRIPTED_ENGINE_COMMAND, "--alias", name, "--port", "{port}"]
    return f"""
        [[serves.recipes]]
        id = "{name}"
        command = {json.dumps([*command, *flags])}
        {settings}
    """


def build_tier_toml(name, url):
    return f"""
        [[router.tiers]]
        id = "{name}"
        base_url = "{url}/{name}/v1"
        metadata_source = "upstream"
    """


def build_chat_body(model="any", **fields):
    return {"model": model, "messages": [{"role": "user", "content": "Hello"}], **fields}


class RunningMultiplexer(LoopbackClient):
    def __init__(self, toml, directory, reactor):
        self.directory = directory
        self.config_path = directory / "serves.toml"
        self.listen_port = find_free_port()
        self.write_config(toml)
        config = load_config(self.config_path)
        self.program = MultiplexerProgram(config, reactor, HttpServerLimits(shutdown_grace_s=0))
        self.operator_token = load_operator_token(config.server)
        super().__init__(reactor, self.program.listeners.urls[0])
        self.program.start_program()

    def write_config(self, toml):
        base_toml = (
            f'[server]\nstate_dir = "state"\n[serves]\nlisten = "127.0.0.1:{self.listen_port}"\n'
        )
        self.config_path.write_text(base_toml + toml)

    def reload_config(self, toml):
        self.write_config(toml)
        return self.post("/v1/admin/reload", token=self.operator_token)

    def post_recipe_action(self, name, action):
        return self.post(f"/v1/admin/recipes/{name}/{action}", token=self.operator_token)

    def open_chat_request(self, name, **fields):
        return self.open_request("POST", f"/{name}/v1/chat/completions", build_chat_body(**fields))

    async def send_chat(self, name, **fields):
        return await self.open_chat_request(name, **fields).wait_until_closed()

    async def open_held_stream(self, name):
        """Return a stream that has sent its first event, and ends after `release_engines`."""
        stream = self.open_chat_request(name, stream=True, hold=True)
        return await stream.wait_for_body(name.encode())

    def get_recipe_state(self, name):
        return next(
            row for row in self.program.multiplexer.iter_recipe_states() if row["id"] == name
        )

    def read_engine_history(self):
        """Return the engines' events in order: `+NAME` for a start, and `-NAME` for a stop."""
        path = self.directory / "history"
        return path.read_text().split() if path.exists() else []

    def release_engines(self):
        """Let held streams finish, and let engines started with `--slow` become healthy."""
        (self.directory / "released").touch()

    async def stop_multiplexer(self):
        await self.close_connections()
        await self.program.stop_program()
        await deferLater(self.reactor, 0)


class MultiplexerTestCase(GatewayTestCase):
    def start_multiplexer(self, toml, directory=None):
        multiplexer = RunningMultiplexer(toml, directory or self.make_directory(), self.reactor)
        self.addCleanup(lambda: Deferred.fromCoroutine(multiplexer.stop_multiplexer()))
        return multiplexer
