"""`anvil drain`."""

from pathlib import Path
from typing import Any

import click

from anvil.cli.clients import create_operator_client
from anvil.cli.options import config_option, json_option, load_cli_config
from anvil.cli.output import echo_json
from anvil.cli.reactor_runner import run_with_reactor
from anvil.cli.transitions import TRANSITION_PATH, build_transition_body, target_argument
lazy from anvil.clocks import Reactor

TIMEOUT_MARGIN_S = 30


@click.command()
@target_argument
@click.option("--reason", default="operator", help="Shown by `anvil status`.")
@click.option(
    "--wait",
    "wait_s",
    type=click.FloatRange(0, 86400, min_open=True),
    metavar="SECONDS",
    help="Wait for its open requests to end, and fail after SECONDS.",
)
@config_option
@json_option
def drain(
    target: str, reason: str, wait_s: float | None, config_path: Path | None, as_json: bool
) -> None:
    """Stop sending new requests to a tier or member, even after a restart. Open ones finish."""
    config = load_cli_config(config_path)

    async def request_drain(reactor: Reactor) -> Any:
        service_client = create_operator_client(reactor, config)
        response = await service_client.request_json(
            "POST", TRANSITION_PATH, build_transition_body("quiesce", target, reason=reason)
        )
        if wait_s is None:
            return response
        click.echo(f"{target} takes no new requests. Waiting for its open ones to end.", err=True)
        body = build_transition_body("drain", target, timeout=wait_s)
        return await service_client.request_json(
            "POST", TRANSITION_PATH, body, timeout=wait_s + TIMEOUT_MARGIN_S
        )

    response = run_with_reactor(request_drain)
    result, member_id = response["result"], response["member_id"]
    row = result.get("snapshot", result)
    active_count = row["member_active_requests"][member_id] if member_id else row["active_requests"]
    if as_json:
        echo_json(response)
    if result.get("timed_out"):
        detail = (
            f"open requests: {active_count}"
            if active_count
            else "the other gateways' request counts are unavailable"
        )
        raise click.ClickException(
            f"{target} is drained, but not idle after {wait_s:g} s ({detail})."
        )
    if not as_json:
        click.echo(f"{target} is drained. Requests still open: {active_count}.")
        click.echo(f"`anvil readmit {target}` puts it back in service.")
