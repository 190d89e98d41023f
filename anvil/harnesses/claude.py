"""Launch settings and config snippets for Claude Code."""

from pathlib import Path

from anvil.harnesses.base import (
    ConfigSnippet,
    HarnessInvocation,
    HarnessLaunch,
    HarnessSettings,
    extract_option,
    format_json,
    merge_settings,
    parse_user_settings,
)
from anvil.harnesses.target import KEY_VARIABLE, PLACEHOLDER_KEY, REQUEST_TIMEOUT_S, HarnessTarget

PROGRAM = "claude"
INSTALL_COMMAND = "npm install -g @anthropic-ai/claude-code"

# Each would bypass the gateway, or send it another service's secret.
_CONFLICTING_VARIABLES = (
    *("ANTHROPIC_API_KEY", "ANTHROPIC_CUSTOM_HEADERS", "ANTHROPIC_UNIX_SOCKET"),
    *(f"CLAUDE_CODE_USE_{api}" for api in ("BEDROCK", "VERTEX", "FOUNDRY", "ANTHROPIC_AWS")),
    *("CLAUDE_CODE_USE_MANTLE", "CLAUDE_CODE_USE_GATEWAY"),
)


def prepare_launch(target: HarnessTarget, invocation: HarnessInvocation) -> HarnessLaunch:
    """Pass settings with `--settings`: `env` in the user's settings overrides the environment."""
    settings_values, args = extract_option(invocation.args, "--settings")
    overrides = _build_settings(target)
    overrides["env"] |= dict.fromkeys(_CONFLICTING_VARIABLES, "") | {
        "ANTHROPIC_AUTH_TOKEN": target.key or PLACEHOLDER_KEY
    }
    user_settings = _load_user_settings(settings_values[-1]) if settings_values else {}
    path = invocation.temporary_directory / "settings.json"
    return HarnessLaunch(
        args=["--settings", str(path), *args],
        env=overrides["env"],
        files={path: format_json(merge_settings(user_settings, overrides))},
    )


def build_snippets(target: HarnessTarget) -> list[ConfigSnippet]:
    key_command = f"printenv {KEY_VARIABLE}" if target.key else f"echo {PLACEHOLDER_KEY}"
    settings = {"apiKeyHelper": key_command} | _build_settings(target)
    return [ConfigSnippet("~/.claude/settings.json", format_json(settings))]


def _load_user_settings(value: str) -> HarnessSettings:
    is_inline = value.lstrip().startswith("{")
    text = value if is_inline else Path(value).read_text("utf-8-sig", "replace")
    return parse_user_settings(text, "--settings")


def _build_settings(target: HarnessTarget) -> HarnessSettings:
    main, small, planning = target.main, target.small, target.planning
    max_output_tokens = min(main.max_output_tokens, planning.max_output_tokens)
    timeout_ms = str(REQUEST_TIMEOUT_S * 1000)
    env = {
        "ANTHROPIC_BASE_URL": target.url,
        # `opusplan` selects Opus in plan mode and Sonnet otherwise.
        "ANTHROPIC_MODEL": main.id if planning == main else "opusplan",
        "ANTHROPIC_DEFAULT_FABLE_MODEL": planning.id,
        "ANTHROPIC_DEFAULT_OPUS_MODEL": planning.id,
        "ANTHROPIC_DEFAULT_SONNET_MODEL": main.id,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": small.id,
        "ANTHROPIC_SMALL_FAST_MODEL": small.id,
        "CLAUDE_CODE_SUBAGENT_MODEL": main.id,
        # One context limit applies to all models, and a conversation switches between these two.
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(min(main.context_limit, planning.context_limit)),
        "CLAUDE_CODE_DISABLE_1M_CONTEXT": "1",
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(max_output_tokens),
        "API_TIMEOUT_MS": timeout_ms,
        "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS": timeout_ms,
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": timeout_ms,
        "CLAUDE_CODE_AUTO_MODE_SERVER": "0",  # Only Anthropic's servers classify actions.
    }
    if main.is_preset:
        env["CLAUDE_CODE_ENABLE_GATEWAY_MODEL_DISCOVERY"] = "1"
    # WebSearch also runs on Anthropic's servers. A local model would fabricate the results.
    return {"env": env, "permissions": {"deny": ["WebSearch"]}}
