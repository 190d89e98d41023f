"""A test case with a fresh home directory, a one-file project and a minimal environment."""

import json
import subprocess
import sys

from twisted.internet.threads import deferToThread

from anvil.testing.gateway import GatewayTestCase
from tests.real_harnesses.installer import NODE_BIN_DIRECTORY, get_bin_directory
from tests.real_harnesses.scripted_model import (
    EDITED_TEXT,
    FINAL_MESSAGE,
    ORIGINAL_TEXT,
    TASK,
    make_scripted_model,
)

COMMAND_TIMEOUT_S = 400
TASK_ARGS = {
    "claude": ["-p", TASK, "--allowedTools", "Read,Edit"],
    "codex": ["exec", "-c", "model_reasoning_effort=low", "--sandbox", "workspace-write", TASK],
    "aider": ["--yes-always", "--no-check-update", "--no-analytics", "--no-pretty", "-m", TASK],
    "pi": ["-p", TASK],
    "opencode": ["run", TASK],
    "openclaw": ["agent", "--local", "--agent", "main", "--message", TASK],
    "cline": [TASK],
    "continue": ["--auto", "-p", TASK],
}
# Without these variables, the clients block on unreachable network services.
OFFLINE_VARIABLES = {
    "aider": {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "BROWSER": "true"},
    "pi": {"PI_OFFLINE": "1"},
    "opencode": {"OPENCODE_DISABLE_MODELS_FETCH": "1", "npm_config_offline": "true"},
}


class UserEnvironmentTestCase(GatewayTestCase):
    timeout = 3 * COMMAND_TIMEOUT_S

    def setUp(self):
        self.home_directory = self.make_directory()
        self.notes_path = self.home_directory / "project" / "notes.txt"
        self.env = {
            "HOME": str(self.home_directory),
            "LANG": "C.UTF-8",
            "TERM": "dumb",
            "SHELL": "/bin/bash",
            "TMPDIR": str(self.make_directory()),
            "DO_NOT_TRACK": "1",
            "PATH": "/usr/bin:/bin",
        }
        self.write_files({"project/notes.txt": f"{ORIGINAL_TEXT}\n"})
        self.write_files({".gitconfig": "[user]\nname = test\nemail = test@example.com\n"})
        commit = "git init -q && git add . && git commit -qm notes"
        subprocess.run(commit, shell=True, cwd=self.notes_path.parent, env=self.env, check=True)

    def start_scripted_engine(self, **settings):
        return self.start_fake_llama(default=make_scripted_model(self.notes_path), **settings)

    async def start_gateway_with_key(self, config):
        """Start a gateway and set ANVIL_KEY. The client receives only that key and the URL."""
        self.running_gateway = self.start_gateway(config)
        response = await self.running_gateway.post(
            "/v1/admin/keys", {"name": "laptop"}, token=self.running_gateway.operator_token
        )
        self.env["ANVIL_KEY"] = response.json["key"]

    def write_files(self, files):
        for name, content in files.items():
            path = self.home_directory / name.removeprefix("~/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content if isinstance(content, str) else json.dumps(content))

    async def run_command(self, name, *command):
        """Run `command` with harness `name` on PATH, assert that it succeeds, and return stdout."""
        path = f"{get_bin_directory(name)}:{NODE_BIN_DIRECTORY}:{self.env['PATH']}"
        log_directory = self.make_directory()
        # Redirect to files, because a daemon that outlives the command would keep a pipe open.
        with (
            (log_directory / "out").open("w") as stdout,
            (log_directory / "err").open("w") as stderr,
        ):
            process = await deferToThread(
                subprocess.run,
                ["timeout", "--signal=KILL", str(COMMAND_TIMEOUT_S), *command],
                env=self.env | OFFLINE_VARIABLES.get(name, {}) | {"PATH": path},
                cwd=self.notes_path.parent,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        stdout, stderr = (
            (log_directory / file_name).read_text(errors="replace") for file_name in ("out", "err")
        )
        print(stdout, stderr, self.get_route_statuses())
        assert process.returncode == 0
        return stdout

    def run_cli(self, command, name, *args):
        program = [sys.executable, "-m", "anvil"]
        return self.run_command(
            name, *program, command, name, "--url", self.running_gateway.url, *args
        )

    def get_route_statuses(self):
        return [(record.route, record.status) for record in self.running_gateway.records]

    def assert_task_completed(self, output):
        assert FINAL_MESSAGE in output
        assert self.notes_path.read_text() == f"{EDITED_TEXT}\n"
