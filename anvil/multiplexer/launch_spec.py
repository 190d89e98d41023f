"""A recipe's launch parameters: its environment, and the metadata known without running it."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from pathlib import Path

from attrs import frozen

from anvil.config.addresses import get_root_url
from anvil.config.capabilities import identify_command_engine
from anvil.config.secrets import read_secret
from anvil.config.sections.root import Config
from anvil.config.sections.serves import PORT_PLACEHOLDER, RecipeConfig
from anvil.errors.config import ConfigIssue
from anvil.models.cards import list_model_files, read_model_card
from anvil.models.gguf import InvalidModelError
from anvil.multiplexer.process import ProcessCommand

MODEL_SUFFIXES = (".gguf", ".safetensors", ".jinja")
# systemd sets these for this process only, so child processes must not inherit them.
SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES")
_SECRET_NAME_PATTERN = re.compile(r"KEY|TOKEN|SECRET|PASSWORD")
_GPU_UUID_PATTERN = re.compile(r"(GPU|MIG)-[0-9a-f]{8}-")  # Does not match a name like GPU-0.
_SECRET_FLAGS = ("--api-key", "--admin-api-key", "--hf-token", "-hft")

FileSignature = tuple[str, int, int]  # A file's name, size and modification time.


@frozen(kw_only=True)
class LaunchSpec:
    recipe: RecipeConfig
    working_directory: Path
    env: Mapping[str, str]
    digest: str  # Covers the command and the weights, which determine the model's output.
    engine: str  # The value of `owned_by` in /v1/models.
    model_names: tuple[str, ...]  # The accepted model names. /v1/models lists the first.
    context: int | None

    def is_equivalent_launch(self, other: LaunchSpec) -> bool:
        return (self.digest, self.env) == (other.digest, other.env)

    def build_command(self, port: int) -> ProcessCommand:
        def substitute_port(text: str) -> str:
            return text.replace(PORT_PLACEHOLDER, str(port))

        return ProcessCommand(
            arguments=list(map(substitute_port, self.recipe.command)),
            env={**self.env, **{name: substitute_port(self.env[name]) for name in self.recipe.env}},
            working_directory=self.working_directory,
            stop_arguments=list(map(substitute_port, self.recipe.stop_command)),
            stop_timeout_s=self.recipe.stop_timeout_s,
        )

    def collect_secrets(self) -> list[str]:
        """Return the secrets that the engine may receive, longest first, to redact from its log."""
        env_secrets = (
            value for name, value in self.env.items() if _SECRET_NAME_PATTERN.search(name)
        )
        flag_secrets = (
            key for flag in _SECRET_FLAGS for key in (self.recipe.get_option(flag) or "").split(",")
        )
        secrets = {
            *flag_secrets,
            read_secret(self.recipe.auth_env),
            *(value for value in env_secrets if len(value) >= 8),
        }
        return sorted(filter(None, secrets), key=len, reverse=True)


def build_launch_spec(
    recipe: RecipeConfig, config: Config, environ: Mapping[str, str] = os.environ
) -> LaunchSpec:
    """Build the spec of `recipe`. Stat its model files, and read their header if they changed."""
    working_directory, command = config.path.parent, recipe.command
    model_files = dict(_iter_model_files(command, working_directory))
    identity = json.dumps([command, sorted(recipe.env.items()), list(model_files.values())])
    engine = identify_command_engine(command) or "anvil"
    weights_path = working_directory / (recipe.weights or "")
    trained_context = (
        _read_trained_context(weights_path, model_files[weights_path])
        if weights_path in model_files
        else None
    )
    aliases = (recipe.get_option("-a", "--alias", "--served-model-name") or "").split(",")
    model_names = (recipe.model, *map(str.strip, aliases), recipe.id)
    contexts = (recipe.context_limit, _infer_context(recipe, trained_context))
    return LaunchSpec(
        recipe=recipe,
        working_directory=working_directory,
        env=_build_environment(recipe, config, environ),
        digest=sha256(identity.encode()).hexdigest()[:32],
        engine=engine,
        model_names=tuple(dict.fromkeys(filter(None, model_names))),
        context=min(filter(None, contexts), default=None),
    )


def find_missing_context_issues(config: Config) -> Iterator[ConfigIssue]:
    """Yield an issue for each recipe whose context is unknown but is needed by its tier.

    A tier with upstream metadata sends no request until it has a context limit, so nothing would
    ever load the recipe.
    """
    if config.serves is None:
        return
    upstream_urls = {
        get_root_url(tier.base_url)
        for tier in config.router.tiers
        if tier.base_url and tier.metadata_source == "upstream"
    }
    for index, recipe in enumerate(config.serves.recipes):
        if (
            f"{config.serves.url}/{recipe.id}" in upstream_urls
            and not build_launch_spec(recipe, config).context
        ):
            message = "is required: the context cannot be read from the command or the model files"
            yield ConfigIssue(f"serves.recipes[{index}].context_limit", message)


def _build_environment(
    recipe: RecipeConfig, config: Config, environ: Mapping[str, str]
) -> dict[str, str]:
    excluded_variables = {
        *SYSTEMD_VARIABLES,
        "ANVIL_KEY",
        config.server.auth_env,
        config.server.admin_auth_env,
        config.cluster.auth_env if config.cluster else None,
        *(tier.auth_env for tier in config.router.tiers if tier.privacy == "cloud"),
    }
    env = {name: value for name, value in environ.items() if name not in excluded_variables}
    uuids = {name: name for name in recipe.gpus if _GPU_UUID_PATTERN.match(name)}
    if config.serves:
        uuids |= {gpu.id: gpu.uuid for gpu in config.serves.gpus if gpu.uuid}
    if visible_uuids := [uuid for name in recipe.gpus if (uuid := uuids.get(name))]:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(visible_uuids)
    return {**env, **recipe.env}


def _iter_model_files(
    command: Sequence[str], working_directory: Path
) -> Iterator[tuple[Path, tuple[FileSignature, ...]]]:
    """Yield each model path in `command`, with the signatures of its files.

    Other files in the command are ignored: a log file, for example, changes when the model does
    not.
    """
    for argument in command[1:]:
        path = working_directory / (
            argument.partition("=")[2] if argument.startswith("-") else argument
        )
        with suppress(OSError):
            if path.suffix.lower() in MODEL_SUFFIXES or (path / "config.json").exists():
                stats = ((file.name, file.stat()) for file in list_model_files(path))
                yield path, tuple((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats)


@lru_cache(maxsize=1024)
def _read_trained_context(path: Path, file_signatures: tuple[FileSignature, ...]) -> int | None:
    """Return the model's trained context, or None. `file_signatures` is only a cache key."""
    try:
        context: int | None = read_model_card(path).get_fact("context")
    except InvalidModelError:  # The engine reports the error when it starts.
        return None
    return context


def _infer_context(recipe: RecipeConfig, trained_context: int | None) -> int | None:
    """Return the context of one request, or None if the command does not determine it."""
    if explicit_context := _get_integer_option(recipe, "--max-model-len", "--context-length"):
        return explicit_context
    pool_tokens = _get_integer_option(recipe, "-c", "--ctx-size") or trained_context
    if pool_tokens is None:
        return None
    is_pool_shared = not {"-kvu", "--kv-unified"}.isdisjoint(recipe.command)
    slot_count = 1 if is_pool_shared else _get_integer_option(recipe, "-np", "--parallel") or 1
    return min(pool_tokens // slot_count, trained_context or pool_tokens)


def _get_integer_option(recipe: RecipeConfig, *flags: str) -> int | None:
    text = recipe.get_option(*flags) or ""
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None
