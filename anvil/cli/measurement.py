"""The gateway client, progress bar and cost confirmation of the measurement commands."""

import sys
from collections.abc import Awaitable, Callable

import click
import msgspec
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from anvil.cli.clients import create_operator_client
from anvil.cli.output import convert_to_click_error, echo_json
from anvil.cli.reactor_runner import run_with_reactor
from anvil.config.sections.root import Config
from anvil.evidence.client import EvidenceClient, ProgressCallbacks, format_max_cost
from anvil.evidence.serving_state import EvidenceError
lazy from anvil.clocks import Reactor

yes_option = click.option(
    "--yes",
    "is_cost_accepted",
    is_flag=True,
    help="Accept the cost of metered calls without a prompt.",
)


def run_with_progress[T](
    config: Config,
    operation: Callable[[EvidenceClient, ProgressCallbacks], Awaitable[T]],
    *,
    is_cost_accepted: bool,
) -> T:
    """Run `operation` against the gateway of `config` with a progress bar, and return its result.

    Unless `is_cost_accepted`, metered calls need confirmation on a terminal.
    """
    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("", visible=False)

    def on_progress(description: str, completed: int, total: int) -> None:
        if bar.disable and description != bar.tasks[0].description:
            click.echo(description, err=True)
        bar.update(task, description=description, completed=completed, total=total, visible=True)

    def confirm_cost(purpose: str, max_cost_usd: float) -> bool:
        bar.live.stop()
        cost_text = format_max_cost(max_cost_usd)
        click.echo(f"{purpose} makes metered calls, costing {cost_text} at most.", err=True)
        is_accepted = is_cost_accepted or (
            sys.stdin.isatty() and click.confirm("Continue?", err=True)
        )
        if not is_accepted:
            click.echo("The cost was not accepted, so these calls are not made.", err=True)
        bar.start()
        return is_accepted

    async def run_operation(reactor: Reactor) -> T:
        client = EvidenceClient(create_operator_client(reactor, config))
        return await operation(client, ProgressCallbacks(on_progress, confirm_cost))

    with convert_to_click_error(EvidenceError), bar:
        return run_with_reactor(run_operation)


def echo_document(document: object) -> None:
    echo_json(msgspec.to_builtins(document))
