"""`anvil route`."""

import sys
from pathlib import Path
from typing import Any

import click

from anvil.cli.clients import create_gateway_client
from anvil.cli.options import config_option, json_option, url_option
from anvil.cli.output import echo_json
from anvil.cli.reactor_runner import run_with_reactor
from anvil.cli.tables import echo_table
lazy from anvil.clocks import Reactor


@click.command()
@click.argument("prompt", nargs=-1)
@click.option("-m", "--model", default="anvil/auto", show_default=True, help="A preset or alias.")
@config_option
@url_option
@json_option
def route(
    prompt: tuple[str, ...], model: str, config_path: Path | None, url: str | None, as_json: bool
) -> None:
    """Ask the running gateway where it would send PROMPT, and why. No token is generated.

    A PROMPT of - is read from standard input.
    """
    if not prompt and model == "anvil/auto":
        raise click.UsageError("Give a PROMPT to classify, or name a preset with --model.")
    if prompt == ("-",):
        text = sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    else:
        text = click.format_filename(" ".join(prompt))  # Arguments need not be valid UTF-8.
    body = {"model": model, "messages": [{"role": "user", "content": text}]}

    async def fetch_decision(reactor: Reactor) -> Any:
        service_client = create_gateway_client(reactor, config_path, url)
        return await service_client.request_json("POST", "/v1/route", body)

    decision = run_with_reactor(fetch_decision)
    if as_json:
        echo_json(decision)
    else:
        _print_decision(decision)


def _print_decision(decision: dict[str, Any]) -> None:
    destination = f"{decision['alias']} ({decision['tier']})" if decision["alias"] else "defer"
    click.echo(f"{decision['work_class'] or 'pinned'} -> {destination}\n{decision['reason']}")
    if decision["candidates"]:
        click.echo()
        titles = ("Rung", "Verdict", "Source", "Score", "Passing", "Excluded")
        echo_table(titles, map(_format_cells, decision["candidates"]))


def _format_cells(rung: dict[str, Any]) -> tuple[object, ...]:
    score, live_stats = rung["score"], rung["live"]
    pass_rate_text = None
    if live_stats:
        drift_note = ", drifting" if live_stats["drift"] else ""
        pass_rate_text = f"{live_stats['passed']}/{live_stats['checked']}{drift_note}"
    score_text = None if score is None else f"{score:.2f}"
    return (
        rung["alias"],
        rung["verdict"],
        rung["source"],
        score_text,
        pass_rate_text,
        rung["excluded"],
    )
