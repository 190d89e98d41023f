"""`anvil launch` and `anvil connect` as processes, with a stub harness."""

import json
import subprocess
import sys
from pathlib import Path

from twisted.internet.threads import deferToThread

from anvil.testing.gateway import GatewayTestCase, build_single_tier_config
from anvil.testing.processes import find_free_port

QUALITY = '[quality]\nladder = ["llm.primary"]'
REPORT_SCRIPT = """
import json, os, sys
mode = os.stat(sys.argv[2]).st_mode
print(json.dumps({"args": sys.argv[1:], "env": dict(os.environ), "mode": mode}))
sys.exit(7)
"""


class HarnessCommandTests(GatewayTestCase):
    timeout = 180

    def setUp(self):
        self.home_directory = self.make_directory()
        self.install_stub_harness(REPORT_SCRIPT)

    def install_stub_harness(self, source):
        (self.home_directory / "claude").write_text(f"#!{sys.executable}\n{source}")
        (self.home_directory / "claude").chmod(0o755)

    def start_harness_gateway(self, server="", extra_config=""):
        server = f'listen = "127.0.0.1:{find_free_port()}"\n{server}'
        config = build_single_tier_config(self.start_fake_llama(context=40_000), server=server)
        return self.start_gateway(config + extra_config)

    async def run_cli(self, *arguments, status=0, **variables):
        env = {"HOME": str(self.home_directory), "PATH": str(self.home_directory), **variables}
        command = [sys.executable, "-m", "anvil", *map(str, arguments)]
        process = await deferToThread(
            subprocess.run, command, env=env, capture_output=True, text=True
        )
        assert process.returncode == status, process.stderr
        assert "Traceback" not in process.stderr
        return process

    async def test_the_harness_gets_the_callers_token_and_never_the_operators(self):
        secrets = {"TEST_CALLERS": "callers-token", "TEST_ADMIN": "admins-token"}
        self.set_environment(secrets)
        gateway = self.start_harness_gateway(
            'auth_env = "TEST_CALLERS"\nadmin_auth_env = "TEST_ADMIN"'
        )
        arguments = "launch", "-c", gateway.config_path, "Claude-Code", "--", "-p", "a b"
        process = await self.run_cli(
            *arguments, status=7, https_proxy="p", NO_PROXY="a.test", **secrets
        )

        report = json.loads(process.stdout)
        assert report["args"][2:] == ["-p", "a b"]
        assert report["env"]["ANTHROPIC_AUTH_TOKEN"] == "callers-token"
        assert report["env"]["no_proxy"] == "a.test,127.0.0.1"
        assert "admins-token" not in process.stdout
        assert report["mode"] & 0o777 == 0o600
        assert not Path(report["args"][1]).parent.exists()
        assert "llm.primary (40,000 tokens)" in process.stderr

    async def test_harness_option_before_double_dash_prints_usage_hint(self):
        process = await self.run_cli("launch", "claude", "-p", "hello", status=2)
        assert "anvil launch HARNESS -- -p" in process.stderr

    async def test_the_operator_token_is_rejected_as_a_key(self):
        gateway = self.start_harness_gateway()
        arguments = "launch", "claude", "--url", gateway.url
        process = await self.run_cli(*arguments, status=1, ANVIL_KEY=gateway.operator_token)
        assert "operator's token" in process.stderr
        assert process.stdout == ""

    async def test_missing_key_error_names_the_keys_command(self):
        self.set_environment({"TEST_CALLERS": "callers-token"})
        gateway = self.start_harness_gateway('auth_env = "TEST_CALLERS"')
        process = await self.run_cli("connect", "pi", status=1, ANVIL_URL=f"{gateway.url}/v1/")
        assert "needs a key" in process.stderr
        assert "anvil keys add" in process.stderr

    async def test_an_engine_url_is_rejected_as_the_gateway_url(self):
        engine = self.start_fake_llama()
        process = await self.run_cli("connect", "pi", "--url", engine.url, status=1)
        assert "not as anvil's gateway does" in process.stderr

    async def test_missing_harness_error_includes_the_install_command(self):
        process = await self.run_cli("launch", "continue", status=1)
        assert "no `cn` on PATH. `npm install -g @continuedev/cli`" in process.stderr

    async def test_sigint_is_ignored_and_sigterm_is_forwarded(self):
        self.install_stub_harness(
            "import os, signal, time\n"
            "os.kill(os.getppid(), signal.SIGINT)\n"
            "os.kill(os.getppid(), signal.SIGTERM)\n"
            "time.sleep(100)"
        )
        gateway = self.start_harness_gateway()
        process = await self.run_cli("launch", "claude", "--url", gateway.url, status=143)
        assert "Aborted" not in process.stderr

    async def test_connect_prints_the_public_url_and_not_the_key(self):
        self.set_environment({"TEST_CALLERS": "callers-token"})
        gateway = self.start_harness_gateway(
            'auth_env = "TEST_CALLERS"\npublic_url = "https://anvil.test/"'
        )
        process = await self.run_cli(
            "connect", "codex", "-c", gateway.config_path, TEST_CALLERS="callers-token"
        )
        assert 'base_url = "https://anvil.test/v1"' in process.stdout
        assert "callers-token" not in process.stdout + process.stderr

    async def test_connect_installs_the_adapter_and_lists_no_preset_without_a_rung(self):
        gateway = self.start_harness_gateway(extra_config=QUALITY)
        process = await self.run_cli("connect", "openclaw", "--json", "--url", gateway.url)
        settings = json.loads(json.loads(process.stdout)[0]["text"])
        names = {model["id"] for model in settings["models"]["providers"]["anvil"]["models"]}
        assert {"llm.primary", "auto", "chat"} <= names
        assert "planning" not in names
        assert "agents" not in settings
        [plugin] = settings["plugins"]["entries"]
        manifest = self.home_directory / ".openclaw/extensions" / plugin / "openclaw.plugin.json"
        assert json.loads(manifest.read_text())["id"] == plugin

    async def test_only_codex_is_sent_a_catalog(self):
        gateway = self.start_harness_gateway(extra_config=QUALITY)
        assert "models" not in (await gateway.get("/v1/models")).json
        catalog = (await gateway.get("/v1/models?client_version=0.177.4")).json["models"]
        assert (catalog[0]["slug"], catalog[0]["context_window"]) == ("llm.primary", 40_000)
        assert "anvil/planning" not in [entry["slug"] for entry in catalog]
