"""Launch settings and config snippets for pi."""

from anvil.harnesses.base import (
    ConfigSnippet,
    HarnessInvocation,
    HarnessLaunch,
    HarnessSettings,
    format_json,
)
from anvil.harnesses.target import KEY_VARIABLE, REQUEST_TIMEOUT_S, HarnessTarget

PROGRAM = "pi"
INSTALL_COMMAND = "npm install -g @earendil-works/pi-coding-agent"


def prepare_launch(target: HarnessTarget, invocation: HarnessInvocation) -> HarnessLaunch:
    """Register the provider in a temporary extension, so that pi keeps its config directory."""
    path = invocation.temporary_directory / "anvil.js"
    provider_json = format_json(_build_pi_provider(target))
    extension = f'export default (pi) => pi.registerProvider("anvil", {provider_json});'
    options = ["--extension", str(path), "--provider", "anvil", "--model", target.main.name]
    return HarnessLaunch(args=[*options, *invocation.args], files={path: extension})


def build_snippets(target: HarnessTarget) -> list[ConfigSnippet]:
    settings = {
        "defaultProvider": "anvil",
        "defaultModel": target.main.name,
        "httpIdleTimeoutMs": REQUEST_TIMEOUT_S * 1000,
        "compaction": {
            "modelOverrides": {
                f"anvil/{model.name}": {
                    "reserveTokens": model.max_output_tokens,
                    # pi's default leaves nothing to compact in a small context.
                    "keepRecentTokens": min(20_000, model.context_limit // 4),
                }
                for model in target.models
            }
        },
    }
    models = {"providers": {"anvil": _build_pi_provider(target)}}
    return [
        ConfigSnippet("~/.pi/agent/models.json", format_json(models)),
        ConfigSnippet("~/.pi/agent/settings.json", format_json(settings)),
    ]


def build_provider(target: HarnessTarget) -> HarnessSettings:
    """Return the provider entry, in the format that pi and OpenClaw share."""
    return {
        "baseUrl": target.base_url,
        "api": "openai-completions",
        "apiKey": target.get_key_reference(f"${{{KEY_VARIABLE}}}"),
        "models": [
            {
                "id": model.name,
                "name": model.id,
                "reasoning": False,  # The alias's `thinking` option applies instead.
                "input": ["text", "image"] if model.supports_images else ["text"],
                "cost": {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0},
                "contextWindow": model.context_limit,
                "maxTokens": model.max_output_tokens,
            }
            for model in target.models
        ],
    }


def _build_pi_provider(target: HarnessTarget) -> HarnessSettings:
    settings = build_provider(target)
    for model in settings["models"]:
        model["compat"] = {"sendSessionAffinityHeaders": True}
    return settings
