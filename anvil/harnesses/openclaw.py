"""Launch settings and config snippets for OpenClaw, and installation of its `/v1/route` adapter."""

import os
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from anvil.harnesses import pi
from anvil.harnesses.base import (
    ConfigSnippet,
    HarnessInvocation,
    HarnessLaunch,
    HarnessSettings,
    extract_option,
    format_json,
)
from anvil.harnesses.target import REQUEST_TIMEOUT_S, HarnessTarget
from anvil.storage.atomic_files import write_file_atomically

PROGRAM = "openclaw"
INSTALL_COMMAND = "npm install -g openclaw"

_CONFIG_PATH = "~/.openclaw/openclaw.json"
_ADAPTER_NAME = "anvil-router"
_ADAPTER_FILES = ("index.js", "openclaw.plugin.json", "package.json")


def prepare_launch(target: HarnessTarget, invocation: HarnessInvocation) -> HarnessLaunch:
    """Generate a config that includes the user's, which OpenClaw can then read but not modify."""
    environ, directory = invocation.environ, invocation.temporary_directory
    profiles, _ = extract_option(invocation.args, "--profile")
    state_directory = _get_state_directory(
        {**environ, **({"OPENCLAW_PROFILE": profiles[-1]} if profiles else {})}
    )
    user_config_path = (
        _get_path_variable(environ, "OPENCLAW_CONFIG_PATH") or state_directory / "openclaw.json"
    )
    # Includes concatenate lists, so first reset any provider that was copied from `connect`.
    reset_path, path = directory / "blank.json", directory / "openclaw.json"
    includes = [str(user_config_path), str(reset_path)] if user_config_path.exists() else []
    settings = {
        "$include": includes,
        **_build_provider_settings(target),
        **_build_agent_defaults(target),
    }
    roots = (
        user_config_path.parent,
        user_config_path.resolve().parent,
        environ.get("OPENCLAW_INCLUDE_ROOTS"),
    )
    return HarnessLaunch(
        # OpenClaw's other commands use a daemon, which has not loaded these settings.
        args=invocation.args or ["tui", "--local"],
        env={
            "OPENCLAW_CONFIG_PATH": str(path),
            "OPENCLAW_CONFIG_READONLY": "1",
            "OPENCLAW_INCLUDE_ROOTS": os.pathsep.join(str(root) for root in roots if root),
            "OPENCLAW_STATE_DIR": str(state_directory),
        },
        files={
            path: format_json(settings),
            reset_path: format_json({"models": {"providers": {"anvil": None}}}),
        },
    )


def build_snippets(target: HarnessTarget) -> list[ConfigSnippet]:
    provider_settings = _build_provider_settings(target)
    agent_defaults = _build_agent_defaults(target)
    if not has_adapter(target):
        return [ConfigSnippet(_CONFIG_PATH, format_json(provider_settings | agent_defaults))]
    adapter = {"enabled": True, "hooks": {"allowConversationAccess": True}}
    return [
        ConfigSnippet(
            _CONFIG_PATH,
            format_json(provider_settings | {"plugins": {"entries": {_ADAPTER_NAME: adapter}}}),
            "A turn uses anvil if a rung is trusted for it, and otherwise your default model.",
        ),
        ConfigSnippet(
            _CONFIG_PATH, format_json(agent_defaults), "Add this only to send every turn to anvil."
        ),
    ]


def has_adapter(target: HarnessTarget) -> bool:
    return any(model.is_preset for model in target.models)


def install_adapter(environ: Mapping[str, str]) -> Path:
    """Copy the adapter into OpenClaw's extensions directory, and return its path.

    OpenClaw discovers it there, but passes it no turn until the config allows that.
    """
    directory = _get_state_directory(environ) / "extensions" / _ADAPTER_NAME
    for name in _ADAPTER_FILES:
        source = files("anvil.harnesses") / "openclaw_adapter" / name
        write_file_atomically(directory / name, source.read_bytes(), mode=0o644)
    return directory


def _build_provider_settings(target: HarnessTarget) -> HarnessSettings:
    provider = pi.build_provider(target) | {"timeoutSeconds": REQUEST_TIMEOUT_S}
    return {"models": {"providers": {"anvil": provider}}}


def _build_agent_defaults(target: HarnessTarget) -> HarnessSettings:
    main = f"anvil/{target.main.name}"
    defaults = {
        "model": {"primary": main},
        "utilityModel": f"anvil/{target.small.name}",
        "subagents": {"model": main},
        "compaction": {"model": main},
    }
    return {"agents": {"defaults": defaults}}


def _get_state_directory(environ: Mapping[str, str]) -> Path:
    home_directory = (
        _get_path_variable(environ, "OPENCLAW_HOME")
        or _get_path_variable(environ, "HOME")
        or Path.home()
    )
    profile = environ.get("OPENCLAW_PROFILE") or "default"
    name = ".openclaw" if profile == "default" else f".openclaw-{profile}"
    return _get_path_variable(environ, "OPENCLAW_STATE_DIR") or home_directory / name


def _get_path_variable(environ: Mapping[str, str], name: str) -> Path | None:
    value = environ.get(name, "").strip()
    return Path(value).expanduser().absolute() if value else None
