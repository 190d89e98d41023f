"""Launch settings and config snippets for Continue's command-line agent."""

from pathlib import Path

import yaml

from anvil.harnesses.base import (
    ConfigSnippet,
    HarnessInvocation,
    HarnessLaunch,
    HarnessSettings,
    extract_option,
)
from anvil.harnesses.target import KEY_VARIABLE, HarnessModel, HarnessSetupError, HarnessTarget

PROGRAM = "cn"
INSTALL_COMMAND = "npm install -g @continuedev/cli"

_CONFIG_HEADER = {"name": "anvil", "version": "1.0.0", "schema": "v1"}


def prepare_launch(target: HarnessTarget, invocation: HarnessInvocation) -> HarnessLaunch:
    """Copy the user's config with `target.main` as the only chat model: Continue reads one file.

    With several chat models, Continue would restore the one that the user last selected.
    """
    config_paths, args = extract_option(invocation.args, "--config")
    config_directory = invocation.environ.get("CONTINUE_GLOBAL_DIR") or Path.home() / ".continue"
    source = (
        Path(config_paths[-1]).expanduser()
        if config_paths
        else Path(config_directory, "config.yaml")
    )
    sections = _load_sections(source) if config_paths or source.exists() else {}
    models = _to_yaml_node([_build_model_entry(target, target.main)])
    if isinstance(user_models := sections.get("models"), yaml.SequenceNode):
        models.value += [model for model in user_models.value if not _has_chat_role(model)]
    header = {name: _to_yaml_node(value) for name, value in _CONFIG_HEADER.items()}
    sections = header | sections | {"models": models}
    pairs = [(_to_yaml_node(name), section) for name, section in sections.items()]
    config = yaml.MappingNode(yaml.resolver.Resolver.DEFAULT_MAPPING_TAG, pairs)
    path = invocation.temporary_directory / "config.yaml"
    return HarnessLaunch(args=["--config", str(path), *args], files={path: yaml.serialize(config)})


def build_snippets(target: HarnessTarget) -> list[ConfigSnippet]:
    models = [_build_model_entry(target, model) for model in target.models]
    config = _CONFIG_HEADER | {"models": models}
    return [ConfigSnippet("~/.continue/config.yaml", yaml.safe_dump(config, sort_keys=False))]


def _build_model_entry(target: HarnessTarget, model: HarnessModel) -> HarnessSettings:
    """Return the entry of `models` for `model`.

    It omits `timeout`, which Continue reads as both seconds and milliseconds. The default is long
    enough.
    """
    return {
        "name": model.id,
        "provider": "openai",
        "model": model.id,
        "apiBase": target.base_url,
        "apiKey": target.get_key_reference(f"${{{{ secrets.{KEY_VARIABLE} }}}}"),
        "roles": ["chat", "edit", "apply", "summarize"],
        "capabilities": ["tool_use", *["image_input"] * model.supports_images],
        "defaultCompletionOptions": {
            "contextLength": model.context_limit,
            "maxTokens": model.max_output_tokens,
        },
    }


def _load_sections(source: Path) -> dict[str, yaml.Node]:
    """Return the top-level sections of the YAML file `source` as nodes.

    Loading values would change them: PyYAML parses `on` as true, and Continue does not.
    """
    try:
        root = yaml.compose(source.read_bytes(), yaml.SafeLoader) or _to_yaml_node({})
    except yaml.YAMLError as error:
        raise HarnessSetupError(f"{source} is not valid YAML: {error}") from None
    if not isinstance(root, yaml.MappingNode):
        raise HarnessSetupError(f"{source} must be a YAML mapping.")
    sections = _get_mapping_fields(root)
    for section in sections.values():
        for block in section.value if isinstance(section, yaml.SequenceNode) else ():
            if (uses := _get_mapping_fields(block).get("uses")) and str(uses.value).startswith("."):
                # Make the path absolute, because the copy is in another directory.
                uses.value = str(source.absolute().parent / uses.value)
    return sections


def _has_chat_role(model: yaml.Node) -> bool:
    roles = _get_mapping_fields(model).get("roles")
    if not isinstance(roles, yaml.SequenceNode):
        return True
    return any(role.value == "chat" for role in roles.value)


def _get_mapping_fields(node: yaml.Node) -> dict[str, yaml.Node]:
    pairs = node.value if isinstance(node, yaml.MappingNode) else ()
    return {str(name.value): value for name, value in pairs}


def _to_yaml_node(value: object) -> yaml.Node:
    return yaml.representer.SafeRepresenter(sort_keys=False).represent_data(value)
