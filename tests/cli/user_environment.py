"""Runs the `anvil` command with a HOME, PATH and simulated GPUs that the test defines."""

import json
import subprocess
import sys


class UserEnvironment:
    def __init__(self, home_directory):
        self.home_directory = home_directory
        self.config_path = home_directory / "anvil.toml"
        (home_directory / "bin").mkdir()
        self.variables = {"HOME": str(home_directory), "PATH": str(home_directory / "bin")}

    def install_program(self, name, script=""):
        program = self.home_directory / "bin" / name
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        return program

    def simulate_gpus(self, *gpus_gib, driver="580.65.06"):
        rows = (
            f"{index}, GPU-{index}0ab, {driver}, {gib * 1024}, RTX"
            for index, gib in enumerate(gpus_gib)
        )
        if gpus_gib:
            self.install_program("nvidia-smi", "\n".join(f"echo '{row}'" for row in rows))

    def run_command(self, *arguments, expected_status=0):
        result = subprocess.run(
            [sys.executable, "-m", "anvil", *map(str, arguments)],
            env=self.variables | {"ANVIL_CONFIG": str(self.config_path)},
            cwd=self.home_directory,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == expected_status, result.stdout + result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def run_json_command(self, *arguments, expected_status=0):
        return json.loads(
            self.run_command(*arguments, "--json", expected_status=expected_status).stdout
        )
