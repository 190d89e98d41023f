"""Launch settings and config snippets for opencode."""

from anvil.harnesses.base import (
    ConfigSnippet,
    HarnessInvocation,
    HarnessLaunch,
    HarnessSettings,
    format_json,
    merge_settings,
    parse_user_settings,
)
from anvil.harnesses.target import KEY_VARIABLE, REQUEST_TIMEOUT_S, HarnessModel, HarnessTarget

PROGRAM = "opencode"
INSTALL_COMMAND = "npm install -g opencode-ai"

_INLINE_CONFIG_VARIABLE = "OPENCODE_CONFIG_CONTENT"  # Overrides all the user's config files.


def prepare_launch(target: HarnessTarget, invocation: HarnessInvocation) -> HarnessLaunch:
    user_settings = parse_user_settings(
        invocation.environ.get(_INLINE_CONFIG_VARIABLE) or "{}", _INLINE_CONFIG_VARIABLE
    )
    agents = dict.fromkeys(("build", "general", "explore", "compaction"), target.main)
    agents |= {"title": target.small, "summary": target.small}
    overrides = {
        "enabled_providers": ["anvil"],
        "agent": {name: {"model": _format_model_name(model)} for name, model in agents.items()},
    }
    settings = merge_settings(user_settings, merge_settings(_build_settings(target), overrides))
    return HarnessLaunch(args=invocation.args, env={_INLINE_CONFIG_VARIABLE: format_json(settings)})


def build_snippets(target: HarnessTarget) -> list[ConfigSnippet]:
    return [ConfigSnippet("~/.config/opencode/opencode.json", format_json(_build_settings(target)))]


def _build_settings(target: HarnessTarget) -> HarnessSettings:
    provider = {
        "name": "anvil",
        "npm": "@ai-sdk/openai-compatible",
        "options": {
            "baseURL": target.base_url,
            "apiKey": target.get_key_reference(f"{{env:{KEY_VARIABLE}}}"),
            "headerTimeout": REQUEST_TIMEOUT_S * 1000,
            "chunkTimeout": REQUEST_TIMEOUT_S * 1000,
        },
        "models": {model.name: _build_model_entry(model) for model in target.models},
    }
    return {
        "model": _format_model_name(target.main),
        "small_model": _format_model_name(target.small),
        "agent": {"plan": {"model": _format_model_name(target.planning)}},
        "provider": {"anvil": provider},
    }


def _build_model_entry(model: HarnessModel) -> HarnessSettings:
    return {
        "limit": {"context": model.context_limit, "output": model.max_output_tokens},
        "attachment": model.supports_images,
        "modalities": {
            "input": ["text", "image"] if model.supports_images else ["text"],
            "output": ["text"],
        },
    }


def _format_model_name(model: HarnessModel) -> str:
    return f"anvil/{model.name}"
