"""The rules of `[serves]` that involve more than one key."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from anvil.config.capabilities import get_program_profile
from anvil.config.sections.root import Config, get_max_wait_s
from anvil.config.sections.serves import PORT_PLACEHOLDER, GpuConfig, RecipeConfig, ServesConfig
from anvil.config.value_types import find_duplicates, format_suggestion
from anvil.errors.config import ConfigIssue

RESERVED_IDS = ("v1", "health")  # Path segments that the multiplexer handles itself.


def find_issues(config: Config) -> Iterator[ConfigIssue]:
    if (serves := config.serves) is None:
        return
    recipes = {f"serves.recipes[{index}]": recipe for index, recipe in enumerate(serves.recipes)}
    gpus = {f"serves.gpus[{index}]": gpu for index, gpu in enumerate(serves.gpus)}
    yield from find_duplicates((f"{key}.id", recipe.id) for key, recipe in recipes.items())
    yield from find_duplicates((f"{key}.id", gpu.id) for key, gpu in gpus.items())
    yield from find_duplicates((f"{key}.uuid", gpu.uuid) for key, gpu in gpus.items() if gpu.uuid)
    for key, recipe in recipes.items():
        if recipe.id in RESERVED_IDS:
            yield ConfigIssue(
                f"{key}.id", "is a path that the multiplexer reserves; choose another"
            )
        yield from _find_command_issues(key, recipe)
        yield from _find_gpu_issues(key, recipe, {gpu.id: gpu for gpu in serves.gpus})
    if not serves.can_run_together(recipe for recipe in serves.recipes if recipe.preload):
        yield ConfigIssue("serves.recipes", "the preloaded recipes do not fit in VRAM together")
    if get_max_wait_s(config) >= config.server.startup_timeout_s:
        yield ConfigIssue("serves.max_wait_s", "must be below server.startup_timeout_s")
    if serves.listen == config.server.listen and not serves.listen.endswith(":0"):
        yield ConfigIssue("serves.listen", "is the same as server.listen")
    yield from _find_tier_issues(config, serves)


def _find_command_issues(key: str, recipe: RecipeConfig) -> Iterator[ConfigIssue]:
    command = recipe.command
    has_host = any(argument.startswith("--host") for argument in command)
    has_port = any(PORT_PLACEHOLDER in text for text in (*command, *recipe.env.values()))
    if not command or not has_port:
        example = f'["llama-server", "--port", "{PORT_PLACEHOLDER}"]'
        message = f"must be a list such as {example}, with {PORT_PLACEHOLDER} in it"
        yield ConfigIssue(f"{key}.command", message)
    elif PORT_PLACEHOLDER in command[0]:
        message = "is not run by a shell; give each argument as a separate list item"
        yield ConfigIssue(f"{key}.command", message)
    elif get_program_profile(command[0]).binds_all_interfaces and not has_host:
        message = 'needs "--host", "127.0.0.1", or the engine listens on all interfaces'
        yield ConfigIssue(f"{key}.command", message)
    elif any(re.fullmatch(r"(-p|--publish=)?\{port\}:\d+", argument) for argument in command):
        message = f"publishes the port on all interfaces; write 127.0.0.1:{PORT_PLACEHOLDER}:..."
        yield ConfigIssue(f"{key}.command", message)
    if not all(re.fullmatch(r"[^=\0]+", name) for name in recipe.env):
        yield ConfigIssue(f"{key}.env", "has a variable name that is empty or contains = or NUL")


def _find_gpu_issues(
    key: str, recipe: RecipeConfig, gpus_by_id: Mapping[str, GpuConfig]
) -> Iterator[ConfigIssue]:
    for name in recipe.gpus:
        capacity_mib = gpus_by_id[name].vram_mib if name in gpus_by_id else None
        if gpus_by_id and name not in gpus_by_id:
            hint = format_suggestion(name, gpus_by_id)
            yield ConfigIssue(f"{key}.gpu", f"is not in serves.gpus; {hint}")
        elif recipe.vram_mib and capacity_mib is None:
            yield ConfigIssue(f"{key}.vram_mib", f"needs vram_mib for {name} in [[serves.gpus]]")
        elif recipe.vram_mib and capacity_mib and recipe.vram_mib > capacity_mib:
            yield ConfigIssue(f"{key}.vram_mib", f"is more than the {capacity_mib} that {name} has")
    if len({gpus_by_id[name].uuid is None for name in recipe.gpus if name in gpus_by_id}) > 1:
        yield ConfigIssue(f"{key}.gpu", "names GPUs with and without a uuid; give each of them one")


def _find_tier_issues(config: Config, serves: ServesConfig) -> Iterator[ConfigIssue]:
    recipe_ids = [recipe.id for recipe in serves.recipes]
    for index, tier in enumerate(config.router.tiers):
        parts = urlsplit(tier.base_url or "")
        recipe_id = parts.path.strip("/").partition("/")[0]
        if parts.netloc == serves.listen and recipe_id not in recipe_ids:
            message = f"must be {serves.url}/RECIPE/v1; {format_suggestion(recipe_id, recipe_ids)}"
            yield ConfigIssue(f"router.tiers[{index}].base_url", message)
