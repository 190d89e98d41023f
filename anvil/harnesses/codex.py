"""Launch settings and config snippets for Codex."""

from collections.abc import Iterator

import tomlkit

from anvil.harnesses.base import ConfigSnippet, HarnessInvocation, HarnessLaunch, HarnessSettings
from anvil.harnesses.target import KEY_VARIABLE, REQUEST_TIMEOUT_S, HarnessTarget

PROGRAM = "codex"
INSTALL_COMMAND = "npm install -g @openai/codex"


def prepare_launch(target: HarnessTarget, invocation: HarnessInvocation) -> HarnessLaunch:
    overrides = [
        argument
        for assignment in _flatten_settings(_build_settings(target))
        for argument in ("-c", assignment)
    ]
    return HarnessLaunch(args=[*overrides, *invocation.args])


def build_snippets(target: HarnessTarget) -> list[ConfigSnippet]:
    note = "The lines before the first [table] go at the top."
    return [ConfigSnippet("~/.codex/config.toml", tomlkit.dumps(_build_settings(target)), note)]


def _build_settings(target: HarnessTarget) -> HarnessSettings:
    provider = {
        "name": "anvil",
        "base_url": target.base_url,
        "wire_api": "responses",
        "stream_idle_timeout_ms": REQUEST_TIMEOUT_S * 1000,
    }
    return {
        "model": target.main.id,
        "model_provider": "anvil",
        "model_context_window": target.main.context_limit,
        "model_auto_compact_token_limit": target.main.context_limit - target.main.max_output_tokens,
        "review_model": target.main.id,
        "web_search": "disabled",  # It runs on OpenAI's servers.
        "agents": {"default_subagent_model": target.main.id},
        "memories": {"extract_model": target.small.id, "consolidation_model": target.main.id},
        "model_providers": {"anvil": provider | ({"env_key": KEY_VARIABLE} if target.key else {})},
    }


def _flatten_settings(settings: HarnessSettings, prefix: str = "") -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}={tomlkit.item(value).as_string()}"
