"""Generation of the config that `anvil up` writes, and download of its model and engine."""

from hashlib import sha256
from pathlib import Path

import click
from attrs import frozen

from anvil.cli import engine_discovery, model_placement
from anvil.cli.output import convert_to_click_error
from anvil.cli.progress import show_progress_bars
from anvil.config.editor import create_config
from anvil.config.loader import read_config_text
from anvil.models.cache import InstallError
from anvil.models.cards import read_model_card
from anvil.models.downloads.weights import STARTER_MODEL, resolve_model
from anvil.models.gguf import InvalidModelError
from anvil.provisioning import config_generation, hardware, sizing
lazy from anvil.provisioning import engine_install

CHECKSUM_COMMENT = (
    "# Until you edit this file, `anvil up --model` or `--engine` may replace it. ({})\n"
)


@frozen(kw_only=True)
class InitialConfigOptions:
    urls: tuple[str, ...]
    engine_auth_env: str | None
    model: str | None
    search_urls: tuple[str, ...]
    listen: str | None
    serves_listen: str | None


def write_config(path: Path, options: InitialConfigOptions, *, should_overwrite: bool) -> None:
    if options.urls and options.model:
        raise click.UsageError(
            "Give either --engine for a running engine, or --model to start one."
        )
    if path.exists() and not should_overwrite:
        _require_replaceable(path, options)
    text = None
    if not options.model:
        text = engine_discovery.generate_discovered_config(
            options.urls, options.engine_auth_env, options.search_urls, options.listen
        )
    with convert_to_click_error(InstallError, sizing.PlacementError, hardware.SystemCommandError):
        text = text or _generate_model_config(options)
        create_config(path, _add_checksum_comment(text), overwrite=True)
    click.echo(f"Wrote {path}")


def _require_replaceable(path: Path, options: InitialConfigOptions) -> None:
    """Raise unless the file is an unedited generated config and an engine or model is named."""
    text = read_config_text(path)
    is_edited = text != _add_checksum_comment(text.partition("\n")[2])
    if is_edited or not (options.urls or options.model):
        raise click.ClickException(
            f"{path} exists, and these options are for writing a new config. Leave them out to run "
            "it, name another file with -c, or replace it with --force."
        )


def _add_checksum_comment(text: str) -> str:
    return CHECKSUM_COMMENT.format(sha256(text.encode()).hexdigest()[:8]) + text


def _generate_model_config(options: InitialConfigOptions) -> str:
    # Resolve the lazy import now, so that a missing [engine] extra fails before a large download.
    install_engine = engine_install.install_engine
    model = options.model or STARTER_MODEL
    click.echo(f"Getting {model} and llama.cpp. An interrupted download resumes.")
    with show_progress_bars() as on_progress:
        try:
            model_card = read_model_card(resolve_model(model, on_progress))
        except InvalidModelError as error:
            raise click.ClickException(f"{model} {error}") from None
        # The starter model does not justify the much larger download of a GPU build.
        engine = install_engine(on_progress, should_use_gpu=options.model is not None)
    machine = (
        hardware.detect_hardware()
        if engine.is_gpu_build
        else hardware.MachineHardware(ram_mib=hardware.get_ram_mib())
    )
    placement = sizing.place_model(model_card, machine)
    click.echo(model_placement.format_placement(placement))
    return config_generation.generate_recipe_config(
        [placement],
        programs={placement.engine: [str(engine.server_path)]},
        listen=options.listen,
        serves_listen=options.serves_listen,
        should_preload=True,
    )
