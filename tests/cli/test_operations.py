"""`anvil status`, `drain`, `readmit` and `keys`, run as processes against a gateway."""

import json
import subprocess
import sys

from twisted.internet.threads import deferToThread

from anvil.testing.llamacpp import Reply
from anvil.testing.processes import find_free_port
from tests.api.base import CHAT_PATH, TwoTierTestCase, build_chat_body


class OperatorCommandTests(TwoTierTestCase):
    timeout = 180

    def start_listening_gateway(self, server=""):
        self.running_gateway = self.start_two_tier_gateway(
            server=f'listen = "127.0.0.1:{find_free_port()}"\n{server}'
        )
        return self.running_gateway

    async def run_command(self, *arguments, expected_status=0, **variables):
        env = {"HOME": str(self.make_directory()), "COLUMNS": "120"}
        env |= variables or {"ANVIL_CONFIG": str(self.running_gateway.config_path)}
        command = [sys.executable, "-m", "anvil", *arguments]
        result = await deferToThread(
            subprocess.run, command, env=env, capture_output=True, text=True
        )
        assert result.returncode == expected_status, result.stderr
        assert "Traceback" not in result.stderr
        return result

    async def test_a_drain_shows_in_status_until_the_readmit_probe_passes(self):
        gateway = self.start_listening_gateway()
        self.replica_a.default = Reply("one two", hold_after=1)
        await gateway.open_request(
            "POST", CHAT_PATH, build_chat_body("llm.heavy", stream=True)
        ).wait_for_body(b"one")
        drain_result = await self.run_command(
            "drain", "pair/a", "--reason", "[red]fan", "--wait", ".1", expected_status=1
        )
        assert "open requests: 1" in drain_result.stderr
        status_output = " ".join((await self.run_command("status")).stdout.split())
        assert "pair degraded llm.heavy fake 8,192 1/4 0 a drained 1/2 b up 0/2" in status_output
        assert "pair/a is drained ([red]fan)" in status_output
        await self.replica_a.stop()
        readmit_result = await self.run_command("readmit", "pair/a", expected_status=1)
        assert "failed its probe" in readmit_result.stderr
        self.replica_a.start()
        assert "readmitted" in (await self.run_command("readmit", "pair/a")).stdout
        assert not gateway.program.limit_store.drains

    async def test_status_with_an_exported_client_key_shows_only_its_models(self):
        gateway = self.start_listening_gateway()
        add_result = await self.run_command(
            "keys", "add", "ana", "-m", "llm.quick", "--expires", "30d"
        )
        assert "now needs a token" in add_result.stderr
        exports = (line.split()[1] for line in add_result.stdout.splitlines() if "export" in line)
        client_variables = dict(export.split("=") for export in exports)
        await gateway.post(
            CHAT_PATH, build_chat_body("llm.quick"), token=client_variables["ANVIL_KEY"]
        )
        status_output = (await self.run_command("status", **client_variables)).stdout
        assert "llm.quick" in status_output
        assert "llm.heavy" not in status_output
        [row] = json.loads((await self.run_command("keys", "list", "--json")).stdout)
        assert row["usage"]["requests"] == 1
        assert round((row["expires_at"] - row["created_at"]) / 86400) == 30
        await self.run_command("keys", "revoke", "ana")
        status_result = await self.run_command("status", expected_status=1, **client_variables)
        assert "ANVIL_KEY" in status_result.stderr

    async def test_an_empty_operator_token_is_reported_as_a_config_error(self):
        gateway = self.start_listening_gateway()
        (gateway.config_path.parent / "state/operator.token").write_text("")
        result = await self.run_command("keys", "list", expected_status=78)
        assert "holds no token" in result.stderr
