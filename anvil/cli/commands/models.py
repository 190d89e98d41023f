"""`anvil models`: the model catalog, and manual control of the multiplexer."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

import click
from rich.console import Console

from anvil.cli.clients import create_multiplexer_client
from anvil.cli.commands.sync import sync
from anvil.cli.options import config_option, json_option, load_cli_config
from anvil.cli.output import echo_json
from anvil.cli.reactor_runner import run_with_reactor
from anvil.cli.tables import echo_table
lazy from anvil.clocks import Reactor


@click.group(commands=[sync])
def models() -> None:
    """Catalog models; load and unload recipes."""


@models.command("list")
@config_option
@json_option
def list_recipes(config_path: Path | None, as_json: bool) -> None:
    """Show each recipe, and whether it is loaded."""
    rows = _call_multiplexer(config_path, "GET", "/v1/serves")["data"]
    if as_json:
        return echo_json(rows)
    titles = ("Recipe", "State", "GPU", "In flight", "Waiting", "Loads")
    return echo_table(titles, map(_format_cells, rows))


@models.command("load")
@click.argument("recipe")
@config_option
@json_option
def load_recipe(recipe: str, config_path: Path | None, as_json: bool) -> None:
    """Load RECIPE now. It queues for the GPU as a request does."""
    with Console(stderr=True).status("Loading"):
        state = _call_multiplexer(config_path, "POST", _build_recipe_path(recipe, "load"))
    if as_json:
        return echo_json(state)
    return click.echo(f"{recipe} is loaded; loading took {state['load_s']:.1f} s.")


@models.command("unload")
@click.argument("recipe")
@config_option
@json_option
def unload_recipe(recipe: str, config_path: Path | None, as_json: bool) -> None:
    """Stop RECIPE once its requests in flight have ended. The next request loads it again."""
    with Console(stderr=True).status("Draining and stopping"):
        state = _call_multiplexer(config_path, "POST", _build_recipe_path(recipe, "unload"))
    if as_json:
        return echo_json(state)
    reload_notice = ", but requests are waiting to load it again" if state["waiting"] else ""
    return click.echo(f"{recipe} is unloaded{reload_notice}.")


@models.command("logs")
@click.argument("recipe")
@click.option(
    "-n",
    "--lines",
    "line_count",
    type=click.IntRange(1),
    help="Print only this many lines from the end.",
)
@config_option
@json_option
def show_logs(recipe: str, line_count: int | None, config_path: Path | None, as_json: bool) -> None:
    """Print the output of the latest run of RECIPE's engine."""
    response = _call_multiplexer(config_path, "GET", _build_recipe_path(recipe, "logs"))
    lines = response["lines"][-(line_count or 0) :]
    if as_json:
        return echo_json(response | {"lines": lines})
    if lines:
        click.echo("\n".join(lines))
    if response["failure"] or not lines:
        click.echo(f"The engine {response['failure'] or 'has written nothing yet'}.", err=True)
    return None


def _format_cells(row: Any) -> tuple[object, ...]:
    state = "failed" if row["failed"] else row["state"]
    return row["id"], state, ", ".join(row["gpus"]), row["in_flight"], row["waiting"], row["loads"]


def _call_multiplexer(config_path: Path | None, method: str, path: str) -> Any:
    config = load_cli_config(config_path)
    # A load or unload may wait for a request to start a model and then run to its timeout.
    timeout_s = config.server.startup_timeout_s + config.server.total_timeout_s

    async def send_request(reactor: Reactor) -> Any:
        service_client = create_multiplexer_client(reactor, config)
        return await service_client.request_json(
            method, path, timeout=timeout_s if method == "POST" else 30
        )

    return run_with_reactor(send_request)


def _build_recipe_path(recipe: str, action: str) -> str:
    return f"/v1/admin/recipes/{quote(recipe, safe='')}/{action}"
