"""Generation of an initial config's text, which `create_config` then validates and saves."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tomlkit

from anvil.config.addresses import get_host, is_private
from anvil.config.sections.serves import ServesConfig
from anvil.engines.metadata import EngineMetadata
from anvil.provisioning import engine_flags
from anvil.provisioning.discovery import DiscoveredEngine, EngineNotFoundError
from anvil.provisioning.runtimes import RUNTIMES
from anvil.provisioning.sizing import EngineName, Placement, make_identifier

HEADER_COMMENT = "# anvil's config. `anvil check` validates it, and `anvil reload` applies it.\n"
ASSUMED_CONTEXT = 4096  # The smallest default context of Ollama or LM Studio.
ASSUMED_CONTEXT_COMMENT = "The engine did not report its context. Raise this to what it serves."

TomlTable = dict[str, Any]


def generate_engine_config(
    engines: Sequence[DiscoveredEngine], *, listen: str | None = None
) -> str:
    """Return a config with a tier for each model of `engines`. The first is `llm.primary`.

    Raise `EngineNotFoundError` if an engine's address is not private.
    """
    tiers: list[TomlTable] = []
    for engine in engines:
        if not is_private(get_host(engine.url)):
            raise EngineNotFoundError(
                f"{engine.url} is outside your own network; add it to a config by hand, "
                'with privacy = "local" or "cloud"'
            )
        for model in engine.models:
            tier_id = make_identifier(model.model, {"primary", *(tier["id"] for tier in tiers)})
            tiers.append(
                {"id": tier_id, "base_url": engine.url, **_build_model_settings(engine, model)}
            )
    if len(tiers) == 1:  # As for a single recipe: the id should stay valid if the model changes.
        tiers[0]["id"] = "local"
    return render_config({"listen": listen} if listen else {}, tiers)


def generate_recipe_config(
    placements: Sequence[Placement],
    *,
    programs: Mapping[EngineName, Sequence[str]] | None = None,
    listen: str | None = None,
    serves_listen: str | None = None,
    should_preload: bool = False,
) -> str:
    """Return a config with a recipe and a tier for each of `placements`.

    The program of an engine that is not in `programs` is looked up on the PATH.
    """
    address = serves_listen or ServesConfig().listen
    gpus = sorted(
        {gpu for placement in placements for gpu in placement.gpus}, key=lambda gpu: gpu.index
    )
    serves: TomlTable = {"listen": address}
    if gpus:
        serves["gpus"] = [
            {"id": gpu.id, "uuid": gpu.uuid, "vram_mib": gpu.memory_mib} for gpu in gpus
        ]
    serves["recipes"] = [
        _build_recipe(placement, (programs or {}).get(placement.engine)) for placement in placements
    ]
    if should_preload:
        serves["recipes"][0]["preload"] = True
    tiers = [
        build_placement_tier(placement, f"http://{address}/{placement.id}/v1")
        for placement in placements
    ]
    return render_config({"listen": listen} if listen else {}, tiers, serves)


def build_placement_tier(placement: Placement, url: str) -> TomlTable:
    tier: TomlTable = {"id": placement.id, "base_url": url, "metadata_source": "upstream"}
    if not engine_flags.has_tool_support(placement):
        tier["tool_support"] = _attach_comment(
            False, "No tool format that the engine parses was found."
        )
    return tier


def render_config(
    server: TomlTable, tiers: Sequence[TomlTable], serves: TomlTable | None = None
) -> str:
    """Return the config as TOML. If there are several `tiers`, each gets an alias `llm.ID`."""
    routes = {"llm.primary": tiers[0]["id"]}
    if len(tiers) > 1:
        routes |= {f"llm.{tier['id']}": tier["id"] for tier in tiers}
    sections = {
        "server": server,
        "router": {"tiers": tiers, "model_routes": routes},
        "serves": serves,
    }
    section_texts = (tomlkit.dumps({name: table}) for name, table in sections.items() if table)
    return "\n".join([HEADER_COMMENT, *section_texts])


def _build_model_settings(engine: DiscoveredEngine, model: EngineMetadata) -> Mapping[str, Any]:
    auth_settings = {"auth_env": engine.auth_env} if engine.auth_env else {}
    if engine.has_upstream_metadata:
        concurrency_settings = {"max_concurrency": "auto"} if model.slot_count else {}
        return {**auth_settings, "metadata_source": "upstream", **concurrency_settings}
    context = model.context_limit or _attach_comment(ASSUMED_CONTEXT, ASSUMED_CONTEXT_COMMENT)
    return {**auth_settings, "model": model.model, "model_identity": True, "context_limit": context}


def _build_recipe(placement: Placement, program: Sequence[str] | None) -> TomlTable:
    arguments = engine_flags.build_arguments(
        placement, str(placement.model_card.path), "127.0.0.1", "{port}"
    )
    program = (
        program or engine_flags.find_program(placement.engine) or RUNTIMES[placement.engine].program
    )
    command = tomlkit.array()
    for line in _group_by_flag([*program, *arguments]):
        command.add_line(*line, indent="  ")
    command.add_line(indent="")
    recipe: TomlTable = {"id": placement.id, "command": command}
    if len(placement.gpus) == 1 and not placement.is_partially_offloaded:
        recipe |= {"gpu": placement.gpus[0].id, "vram_mib": placement.memory_mib}
    else:  # Without vram_mib, the recipe has exclusive use of its GPUs or the CPU while loaded.
        recipe["gpu"] = [gpu.id for gpu in placement.gpus] or "cpu"
    # context_limit is omitted: the context is read from the command, and the key would still cap
    # it after the user raised it there.
    return recipe | {"max_concurrency": placement.slot_count}


def _group_by_flag(arguments: Sequence[str]) -> Iterator[Sequence[str]]:
    start_indexes = [
        0,
        *(index for index, argument in enumerate(arguments) if index and argument.startswith("-")),
    ]
    for start, end in zip(start_indexes, [*start_indexes[1:], len(arguments)], strict=True):
        yield arguments[start:end]


def _attach_comment(value: Any, comment: str) -> Any:
    return tomlkit.item(value).comment(comment)
