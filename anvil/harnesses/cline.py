"""Launch settings and config snippets for Cline's command-line agent."""

from anvil.harnesses.base import ConfigSnippet, HarnessInvocation, HarnessLaunch, format_json
from anvil.harnesses.target import PLACEHOLDER_KEY, REQUEST_TIMEOUT_S, HarnessTarget

PROGRAM = "cline"
INSTALL_COMMAND = "npm install -g cline"

_KEY_PLACEHOLDER = "YOUR_KEY"


def prepare_launch(target: HarnessTarget, invocation: HarnessInvocation) -> HarnessLaunch:
    """Use a temporary providers file, because Cline saves its options in the user's settings."""
    providers_path = invocation.temporary_directory / "providers.json"
    return HarnessLaunch(
        args=invocation.args,
        env={
            "CLINE_PROVIDER_SETTINGS_PATH": str(providers_path),
            "CLINE_SESSION_BACKEND_MODE": "local",  # Its shared daemon reads the user's file.
        },
        files={
            providers_path: _build_providers_file(target, target.key or PLACEHOLDER_KEY),
            invocation.temporary_directory / "models.json": _build_models_file(target),
        },
    )


def build_snippets(target: HarnessTarget) -> list[ConfigSnippet]:
    note = f"Cline does not read the key from a variable: replace {_KEY_PLACEHOLDER} with it."
    providers = _build_providers_file(target, target.get_key_reference(_KEY_PLACEHOLDER))
    return [
        ConfigSnippet(
            "~/.cline/data/settings/providers.json", providers, note if target.key else ""
        ),
        ConfigSnippet("~/.cline/data/settings/models.json", _build_models_file(target)),
    ]


def _build_providers_file(target: HarnessTarget, key: str) -> str:
    settings = {
        "provider": "anvil",
        "baseUrl": target.base_url,
        "apiKey": key,
        "model": target.main.id,
        "timeout": REQUEST_TIMEOUT_S * 1000,
    }
    entry = {"settings": settings, "updatedAt": "1970-01-01T00:00:00Z", "tokenSource": "manual"}
    return format_json({"version": 1, "lastUsedProvider": "anvil", "providers": {"anvil": entry}})


def _build_models_file(target: HarnessTarget) -> str:
    provider = {
        "name": "anvil",
        "baseUrl": target.base_url,
        "defaultModelId": target.main.id,
        "capabilities": ["tools", "streaming"],
    }
    models = {
        model.id: {
            "id": model.id,
            "name": model.id,
            "contextWindow": model.context_limit,
            "maxTokens": model.max_output_tokens,
            "capabilities": ["tools", "streaming", *["images"] * model.supports_images],
        }
        for model in target.models
    }
    return format_json(
        {"version": 1, "providers": {"anvil": {"provider": provider, "models": models}}}
    )
