"""`anvil readmit`."""

from pathlib import Path

import click

from anvil.cli.clients import create_operator_client
from anvil.cli.options import config_option, json_option, load_cli_config
from anvil.cli.output import echo_json, sanitize_text
from anvil.cli.reactor_runner import run_with_reactor
from anvil.cli.transitions import TRANSITION_PATH, build_transition_body, target_argument


@click.command()
@target_argument
@config_option
@json_option
def readmit(target: str, config_path: Path | None, as_json: bool) -> None:
    """Put a drained tier or member back in service, if it passes a fresh probe."""
    config, body = load_cli_config(config_path), build_transition_body("readmit", target)
    response = run_with_reactor(
        lambda reactor: create_operator_client(reactor, config).request_json(
            "POST", TRANSITION_PATH, body
        )
    )
    result = response["result"]
    if as_json:
        echo_json(response)
    if not result["readmitted"]:
        detail = f"{sanitize_text(result['message'])} ({result['reason']})"
        raise click.ClickException(f"{target} failed its probe, so nothing changed: {detail}")
    if not as_json:
        click.echo(f"{target} passed its probe and is readmitted.")
        for tier in result["status"]["tiers"]:
            for row in (tier, *tier.get("members", ())):
                if row["state"] == "quiesced":
                    name = "/".join(filter(None, (tier["tier_id"], row.get("member_id"))))
                    click.echo(f"{name} was drained separately, and is still drained.")
