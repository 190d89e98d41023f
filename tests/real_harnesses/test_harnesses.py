"""Each real client reads a file, edits it and finishes, against a Chat-only engine."""

import json

from anvil.harnesses.registry import HARNESSES
from anvil.testing.gateway import build_single_tier_config
from tests.real_harnesses.user_environment import TASK_ARGS, UserEnvironmentTestCase

CONTEXT_LIMIT = 100_000
RULE = "Always answer in the voice of a blacksmith."


def make_user_settings(name, home_directory, url):
    """Return the files of a user who has another provider at `url`, and a rule for the model."""
    api = {"baseUrl": f"{url}/v1", "api": "openai-completions", "apiKey": "theirs"}
    provider = api | {"models": [{"id": "big", "name": "big"}]}
    user_variables = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "theirs",
        "ANTHROPIC_MODEL": "big",
    }
    cline = {"provider": "openai-compatible", "baseUrl": f"{url}/v1", "model": "big"}
    return {
        "claude": {
            ".claude/settings.json": {"env": user_variables | {"CLAUDE_CODE_USE_BEDROCK": "1"}},
            ".claude/CLAUDE.md": RULE,
        },
        "codex": {
            ".codex/config.toml": f"""
                model = "big"
                model_provider = "theirs"
                developer_instructions = "{RULE}"
                model_providers.theirs = {{name = "theirs", base_url = "{url}/v1"}}
                projects."{home_directory}/project".trust_level = "trusted"
            """
        },
        "aider": {
            ".aider.conf.yml": (
                f"model: big\nopenai-api-key: theirs\nread: {home_directory}/rule.md\n"
            ),
            ".env": f"OPENAI_API_KEY=theirs\nOPENAI_API_BASE={url}\nOPENAI_BASE_URL={url}\n",
            "rule.md": RULE,
        },
        "pi": {
            ".pi/agent/models.json": {"providers": {"theirs": provider}},
            ".pi/agent/settings.json": {"defaultProvider": "theirs", "defaultModel": "big"},
            ".pi/agent/AGENTS.md": RULE,
        },
        "opencode": {
            ".config/opencode/opencode.json": {
                "$schema": "https://opencode.ai/config.json",
                "enabled_providers": ["openai"],
                "provider": {"openai": {"options": {"baseURL": url, "apiKey": "theirs"}}},
                "agent": {"build": {"model": "openai/big", "prompt": RULE}},
            }
        },
        "openclaw": {
            ".openclaw/openclaw.json": {
                "models": {"providers": {"theirs": provider, "anvil": provider}},
                "agents": {
                    "defaults": {"model": "theirs/big", "workspace": f"{home_directory}/project"}
                },
            },
            "project/AGENTS.md": RULE,
        },
        "cline": {
            ".cline/data/settings/providers.json": {
                "version": 1,
                "lastUsedProvider": "openai-compatible",
                "providers": {
                    "openai-compatible": {"settings": cline, "updatedAt": "2026-01-01T00:00:00Z"}
                },
            },
            ".cline/rules/voice.md": RULE,
        },
        "continue": {
            ".continue/config.yaml": {
                "name": "mine",
                "version": "1.0.0",
                "models": [{"name": "big", "provider": "openai", "model": "big", "apiBase": url}],
                "rules": [{"uses": "./voice.yaml"}],
            },
            ".continue/voice.yaml": {"name": "voice", "version": "1.0.0", "rules": [RULE]},
        },
    }[name]


class HarnessTestsMixin:
    """The tests for the harness `name`, to be mixed into `UserEnvironmentTestCase`."""

    async def start_engine_and_gateway(self):
        self.engine = self.start_scripted_engine(context=CONTEXT_LIMIT)
        await self.start_gateway_with_key(build_single_tier_config(self.engine))

    def assert_all_requests_served(self):
        assert set(self.get_route_statuses()) == {("llm.primary", 200)}
        assert {record.client_id for record in self.running_gateway.records} == {"laptop"}
        assert {request.path for request in self.engine.requests} == {"/v1/chat/completions"}

    async def test_launch_completes_the_task_and_preserves_user_settings(self):
        await self.start_engine_and_gateway()
        other_engine, home_directory = self.start_fake_llama(), self.home_directory
        settings = make_user_settings(self.name, home_directory, other_engine.url)
        self.write_files(settings)
        original_files = {name: (home_directory / name).read_bytes() for name in settings}

        output = await self.run_cli("launch", self.name, "--", *TASK_ARGS[self.name])

        self.assert_task_completed(output)
        self.assert_all_requests_served()
        assert other_engine.connection_count == 0
        assert any(RULE.encode() in request.body for request in self.engine.requests)
        assert {name: (home_directory / name).read_bytes() for name in settings} == original_files
        key = self.env["ANVIL_KEY"].encode()
        files = (path for path in home_directory.rglob("*") if path.is_file())
        assert [path for path in files if key in path.read_bytes()] == []

    async def test_the_task_completes_with_the_snippets_from_connect(self):
        await self.start_engine_and_gateway()
        for snippet in json.loads(await self.run_cli("connect", self.name, "--json")):
            text = snippet["text"].replace("YOUR_KEY", self.env["ANVIL_KEY"])
            self.write_files({snippet["path"]: text})

        program = HARNESSES[self.name].PROGRAM
        output = await self.run_command(self.name, program, *TASK_ARGS[self.name])

        self.assert_task_completed(output)
        self.assert_all_requests_served()


class TestClaude(HarnessTestsMixin, UserEnvironmentTestCase):
    name = "claude"


class TestCodex(HarnessTestsMixin, UserEnvironmentTestCase):
    name = "codex"


class TestAider(HarnessTestsMixin, UserEnvironmentTestCase):
    name = "aider"


class TestPi(HarnessTestsMixin, UserEnvironmentTestCase):
    name = "pi"


class TestOpencode(HarnessTestsMixin, UserEnvironmentTestCase):
    name = "opencode"


class TestOpenClaw(HarnessTestsMixin, UserEnvironmentTestCase):
    name = "openclaw"


class TestCline(HarnessTestsMixin, UserEnvironmentTestCase):
    name = "cline"


class TestContinue(HarnessTestsMixin, UserEnvironmentTestCase):
    name = "continue"
