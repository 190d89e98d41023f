"""The harness modules, by the names that `anvil launch` and `anvil connect` accept."""

from anvil.harnesses import aider, claude, cline, codex, continue_cli, openclaw, opencode, pi
from anvil.harnesses.base import Harness

HARNESSES: dict[str, Harness] = {
    "claude": claude,
    "codex": codex,
    "aider": aider,
    "pi": pi,
    "opencode": opencode,
    "openclaw": openclaw,
    "cline": cline,
    "continue": continue_cli,
}
HARNESS_ALIASES = {"claude-code": "claude", "cn": "continue"}
