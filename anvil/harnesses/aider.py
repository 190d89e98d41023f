"""Launch settings and config snippets for Aider."""

import yaml

from anvil.harnesses.base import (
    ConfigSnippet,
    HarnessInvocation,
    HarnessLaunch,
    HarnessSettings,
    format_json,
)
from anvil.harnesses.target import (
    KEY_VARIABLE,
    PLACEHOLDER_KEY,
    REQUEST_TIMEOUT_S,
    HarnessModel,
    HarnessTarget,
)

PROGRAM = "aider"
INSTALL_COMMAND = "uv tool install --python 3.11 aider-chat"


def prepare_launch(target: HarnessTarget, invocation: HarnessInvocation) -> HarnessLaunch:
    """Pass settings as options: `.env` files override OPENAI_ variables, but not options."""
    metadata_path = invocation.temporary_directory / "metadata.json"
    options = _build_options(target) | {
        "model-metadata-file": metadata_path,
        "set-env": f"OPENAI_BASE_URL={target.base_url}",  # This variable overrides openai-api-base.
    }
    return HarnessLaunch(
        args=[*(f"--{name}={value}" for name, value in options.items()), *invocation.args],
        env={"AIDER_OPENAI_API_KEY": target.key or PLACEHOLDER_KEY},
        files={metadata_path: _build_metadata(target)},
    )


def build_snippets(target: HarnessTarget) -> list[ConfigSnippet]:
    options = _build_options(target) | ({} if target.key else {"openai-api-key": PLACEHOLDER_KEY})
    snippets = [
        ConfigSnippet("~/.aider.conf.yml", yaml.safe_dump(options, sort_keys=False)),
        ConfigSnippet("~/.aider.model.metadata.json", _build_metadata(target)),
    ]
    if target.key:
        snippets.append(ConfigSnippet("~/.env", f"AIDER_OPENAI_API_KEY=${{{KEY_VARIABLE}}}"))
    return snippets


def _build_options(target: HarnessTarget) -> HarnessSettings:
    """Return Aider's options. It has no planning slot: `--architect` plans with the main model."""
    return {
        "openai-api-base": target.base_url,
        "model": _format_model_name(target.main),
        "editor-model": _format_model_name(target.main),
        "weak-model": _format_model_name(target.small),
        "timeout": REQUEST_TIMEOUT_S,
    }


def _build_metadata(target: HarnessTarget) -> str:
    return format_json(
        {
            _format_model_name(model): {
                "litellm_provider": "openai",
                "mode": "chat",
                "max_input_tokens": model.context_limit,
                "max_output_tokens": model.max_output_tokens,
                "max_tokens": model.max_output_tokens,
                "supports_vision": model.supports_images,
            }
            for model in target.models
        }
    )


def _format_model_name(model: HarnessModel) -> str:
    return f"openai/{model.id}"
