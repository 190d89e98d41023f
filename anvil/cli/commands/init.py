"""`anvil init`."""

from collections.abc import Sequence
from pathlib import Path

import click

from anvil.cli import engine_discovery, model_placement
from anvil.cli.options import config_option
from anvil.cli.progress import show_progress_bars
from anvil.config.editor import create_config, require_file_absent
from anvil.config.loader import get_default_config_path
from anvil.models.cache import InstallError
from anvil.provisioning import config_generation, engine_flags
from anvil.provisioning.runtimes import RUNTIMES
from anvil.provisioning.sizing import EngineName
lazy from anvil.provisioning.engine_install import install_engine


@click.command()
@config_option
@engine_discovery.engine_option
@engine_discovery.auth_option
@engine_discovery.search_option
@model_placement.model_option
@model_placement.runtime_option
@model_placement.force_option
def init(
    config_path: Path | None,
    urls: tuple[str, ...],
    engine_auth_env: str | None,
    search_urls: tuple[str, ...],
    models: tuple[str, ...],
    runtime: EngineName | None,
    should_overwrite: bool,
) -> None:
    """Write a config for the engines that are running, or else for this machine's models."""
    if urls and (models or runtime):
        raise click.UsageError(
            "Give either --engine for a running engine, or --model to start one."
        )
    path = config_path or get_default_config_path()
    if not should_overwrite:
        require_file_absent(path)
    text = None
    if not (models or runtime):
        text = engine_discovery.generate_discovered_config(urls, engine_auth_env, search_urls)
    text = text or _generate_models_config(models, runtime)
    config = create_config(path, text, overwrite=should_overwrite)
    click.echo(f"Wrote {config.path}. Aliases: {', '.join(config.router.model_routes)}.")
    click.echo("`anvil doctor` checks it against this machine, and `anvil up` runs it.")


def _generate_models_config(models: Sequence[str], runtime: EngineName | None) -> str:
    placements = model_placement.resolve_placements(models, runtime)
    for placement in placements:
        click.echo(model_placement.format_placement(placement))
    missing_engines = {
        placement.engine
        for placement in placements
        if not engine_flags.find_program(placement.engine)
    }
    programs = {
        engine: _install_embedded_engine()
        for engine in missing_engines
        if RUNTIMES[engine].is_embedded
    }
    for engine in sorted(missing_engines):
        if not programs.get(engine):
            program = RUNTIMES[engine].program[0]
            click.echo(f"warning: {program} is not on the PATH; install it.", err=True)
    return config_generation.generate_recipe_config(placements, programs=programs)


def _install_embedded_engine() -> list[str]:
    """Install llama.cpp and return its command, or warn and return an empty list on failure."""
    try:
        with show_progress_bars() as on_progress:
            return [str(install_engine(on_progress).server_path)]
    except InstallError as error:
        click.echo(f"warning: {error}", err=True)
        return []
