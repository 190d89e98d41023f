"""`anvil deploy`."""

import shlex
from ipaddress import ip_address
from pathlib import Path

import click

from anvil.cli import model_placement
from anvil.cli.output import convert_to_click_error
from anvil.config.addresses import parse_host_and_port
from anvil.config.loader import load_config
from anvil.provisioning import compose
from anvil.provisioning.compose import Deployment, DeploymentError
from anvil.provisioning.sizing import EngineName, PlacementError


@click.command()
@click.argument(
    "output_directory",
    metavar="[FOLDER]",
    default="anvil-deploy",
    type=click.Path(file_okay=False, path_type=Path),
)
@click.option(
    "-c",
    "--config",
    "config_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Deploy the models that this config's recipes run. Its other settings are ignored.",
)
@model_placement.model_option
@model_placement.runtime_option
@click.option(
    "--publish",
    "publish_address",
    default=f"127.0.0.1:{compose.GATEWAY_PORT}",
    show_default=True,
    metavar="IP:PORT",
    help="The gateway's published address. 0.0.0.0 exposes it to the network.",
)
@click.option(
    "--source",
    help="anvil's checkout or git URL, to build the gateway. Default: this installation's.",
)
@model_placement.force_option
def deploy(
    output_directory: Path,
    config_path: Path | None,
    models: tuple[str, ...],
    runtime: EngineName | None,
    publish_address: str,
    source: str | None,
    should_overwrite: bool,
) -> None:
    """Write a Docker Compose deployment for this machine into FOLDER. Nothing is started."""
    host, port = _parse_publish_address(publish_address)
    if source and Path(source).is_dir():
        source = str(Path(source).absolute())
    if not (source := source or compose.find_installed_source()):
        raise click.UsageError("anvil was installed from a package, so give --source.")
    placements = model_placement.resolve_placements(
        [*_list_recipe_models(config_path), *models], runtime
    )
    deployment = Deployment(placements=placements, source=source, host=host, port=port)
    with convert_to_click_error(DeploymentError, PlacementError):
        compose.write_deployment(deployment, output_directory, should_overwrite=should_overwrite)
    for placement in placements:
        click.echo(model_placement.format_placement(placement))
    click.echo(
        f"Wrote {output_directory}. Callers send ANVIL_TOKEN, from its {compose.TOKEN_FILE}."
    )
    click.echo(f"To start: cd {shlex.quote(str(output_directory))} && docker compose up -d")


def _list_recipe_models(config_path: Path | None) -> list[str]:
    """Return the models of the recipes in `config_path`, or an empty list if it is None.

    The default config is not used, since it may run only the starter model.
    """
    if config_path is None:
        return []
    config = load_config(config_path)
    recipes = config.serves.recipes if config.serves else ()
    if not recipes:
        raise click.ClickException(f"{config.path} has no [[serves.recipes]]; use --model.")
    if ids_without_weights := [recipe.id for recipe in recipes if not recipe.weights]:
        raise click.ClickException(
            f"The recipe {ids_without_weights[0]} names no model file; use --model."
        )
    weight_paths = {
        name: config.path.parent / name for recipe in recipes if (name := recipe.weights)
    }
    return [str(path) if path.exists() else name for name, path in weight_paths.items()]


def _parse_publish_address(publish_address: str) -> tuple[str, int]:
    host, port = parse_host_and_port(publish_address) or ("", 0)
    try:
        return str(ip_address("127.0.0.1" if host == "localhost" else host)), port
    except ValueError:
        raise click.BadParameter(
            "must be IP:PORT, such as 0.0.0.0:26845", param_hint="--publish"
        ) from None
