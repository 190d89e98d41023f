"""A gateway process whose wall clock is stepped while it runs."""

import sys
import time
from datetime import datetime

from twisted.internet.task import deferLater

from anvil.auth.operator_token import load_operator_token
from anvil.config.loader import load_config
from anvil.testing.llamacpp import Reply
from tests.api.test_inference import CHAT_BODY, CHAT_PATH, open_stream
from tests.service.test_twistd import TwistdTestCase

# Run the entry point in argv[1], with the number in the file `offset` added to `time.time`.
LAUNCHER = """
import pathlib, pkgutil, sys, time
offset_path, get_real_time = pathlib.Path("offset").absolute(), time.time
time.time = lambda: get_real_time() + float(offset_path.read_text())
pkgutil.resolve_name(sys.argv.pop(1))()
"""
TWISTD_ARGUMENTS = ("twisted.scripts.twistd:run", "--nodaemon", "--pidfile=")
TWIST_ARGUMENTS = ("twisted.application.twist._twist:Twist.main",)


class SteppedClockTestCase(TwistdTestCase):
    arguments = TWISTD_ARGUMENTS

    def set_clock_offset(self, offset_s):
        (self.home_directory / "offset.new").write_text(str(offset_s))
        (self.home_directory / "offset.new").replace(self.home_directory / "offset")

    async def start_stepped_gateway(self, server=""):
        self.write_config(server=f'state_dir = "state"\n{server}')
        self.set_clock_offset(0)
        self.start_process(
            [sys.executable, "-c", LAUNCHER, *self.arguments, "anvil", "-c", "anvil.toml"]
        )
        await self.wait_for_notification()
        self.token = load_operator_token(load_config(self.home_directory / "anvil.toml").server)

    async def open_paused_stream(self):
        self.engine.script(Reply("one two", hold_after=1))
        return await open_stream(self.client, b"one")


class BackwardStepMixin:
    async def test_a_timeout_fires_after_a_backward_step(self):
        await self.start_stepped_gateway("idle_timeout_s = 2")
        response = await self.open_paused_stream()
        self.set_clock_offset(-3600)
        assert (await response.wait_until_closed()).error_code == "idle_timeout"


class DefaultReactorTests(BackwardStepMixin, SteppedClockTestCase):
    async def test_a_forward_step_does_not_abort_a_stream_or_add_to_its_latency(self):
        await self.start_stepped_gateway()
        response = await self.open_paused_stream()
        self.set_clock_offset(400)
        await deferLater(self.reactor, 0.5)  # Several watchdog ticks in the gateway.
        self.engine.release()
        assert (await response.wait_until_closed()).text == "one two"
        assert response.is_complete
        path = f"/v1/requests/{response.headers['x-anvil-request-id']}"
        record = (await self.client.get(path, token=self.token)).json["record"]
        assert record["latency_ms"] < 100_000
        assert abs(record["started_at"] - time.time()) < 100

    async def test_a_backward_step_moves_dates_but_not_retry_after_or_uptime(self):
        await self.start_stepped_gateway()
        permissions = {"name": "ana", "requests_per_minute": 1}
        key = (await self.client.post("/v1/admin/keys", permissions, token=self.token)).json["key"]
        assert (await self.client.post(CHAT_PATH, CHAT_BODY, token=key)).status == 200
        self.set_clock_offset(-3600)
        response = await self.client.post(CHAT_PATH, CHAT_BODY, token=key)
        assert response.status == 429
        assert 0 < int(response.headers["retry-after"]) <= 60
        revoked = await self.client.open_request(
            "DELETE", "/v1/admin/keys/ana", token=self.token
        ).wait_until_closed()
        assert abs(revoked.json["revoked_at"] - (time.time() - 3600)) < 100
        status = (await self.client.get("/v1/router/status", token=self.token)).json
        assert 0 < status["uptime_seconds"] < 100
        assert abs(datetime.fromisoformat(status["started_at"]).timestamp() - time.time()) < 100
        assert status["tiers"][0]["members"][0]["checked_at"] > time.time() - 3700


class SelectReactorTests(BackwardStepMixin, SteppedClockTestCase):
    arguments = (*TWISTD_ARGUMENTS, "--reactor=select")


class AsyncioReactorTests(BackwardStepMixin, SteppedClockTestCase):
    arguments = (*TWISTD_ARGUMENTS, "--reactor=asyncio")


class TwistCommandTests(BackwardStepMixin, SteppedClockTestCase):
    arguments = (*TWIST_ARGUMENTS, "--reactor=poll")
