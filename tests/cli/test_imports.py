"""Commands that need no network do not import Twisted or Jinja2."""

import subprocess
import sys

import pytest

from anvil.cli.main import COMMANDS, main

LIST_MODULES_SCRIPT = """
import sys
from anvil.cli.main import main
main(sys.argv[1:], standalone_mode=False)
print(*sys.modules, file=sys.stderr)
"""


@pytest.mark.parametrize(
    ("arguments", "unexpected_modules"),
    [
        (["--help"], {"twisted", "anvil.config"}),
        (["check", "--help"], {"twisted", "anvil.quality"}),
        (["drain", "--help"], {"twisted"}),
        (["readmit", "--help"], {"twisted"}),
        (["connect", "--help"], {"twisted"}),
        (["eval", "--help"], {"jinja2"}),
    ],
)
def test_help_does_not_import_heavy_modules(tmp_path, arguments, unexpected_modules):
    command = [sys.executable, "-c", LIST_MODULES_SCRIPT, *arguments]
    result = subprocess.run(
        command, env={"HOME": str(tmp_path)}, capture_output=True, text=True, check=True
    )
    assert not unexpected_modules & set(result.stderr.split())


@pytest.mark.parametrize("name", COMMANDS)
def test_every_listed_command_is_found_in_its_module(name):
    assert main.get_command(None, name).name == name
