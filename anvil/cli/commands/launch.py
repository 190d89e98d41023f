"""`anvil launch`."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import click

from anvil.cli.harness_target import (
    add_harness_options,
    find_target,
    load_local_server_config,
    resolve_reachable_target,
)
from anvil.cli.output import sanitize_text
from anvil.harnesses.registry import HARNESSES
from anvil.harnesses.runner import run_harness
from anvil.harnesses.target import HarnessSetupError, HarnessTarget, ModelPreferences


class LaunchCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            example = f"anvil launch HARNESS -- {error.option_name} ..."
            hint = f"The harness's own options go after `--`: {example}"
            raise click.UsageError(f"{error.format_message()}\n{hint}", ctx) from None


@click.command(cls=LaunchCommand, epilog=f"HARNESS is one of: {', '.join(HARNESSES)}.")
@add_harness_options
@click.argument("args", metavar="[-- ARGS]", nargs=-1, type=click.UNPROCESSED)
def launch(
    harness_name: str,
    args: tuple[str, ...],
    config_path: Path | None,
    url: str | None,
    **preferences: Any,
) -> None:
    """Start an installed harness against the gateway, without changing its settings files.

    ARGS go to the harness.
    """
    harness = HARNESSES[harness_name]
    if not shutil.which(harness.PROGRAM):
        raise click.ClickException(
            f"There is no `{harness.PROGRAM}` on PATH. `{harness.INSTALL_COMMAND}` installs it."
        )
    server = load_local_server_config(config_path, url)
    admin_token_variable = server and server.admin_auth_env
    environ = {name: value for name, value in os.environ.items() if name != admin_token_variable}
    try:
        target = find_target(config_path, url, ModelPreferences(**preferences))
        target = resolve_reachable_target(target, server, should_prefer_public_url=False)
        click.echo(sanitize_text(_format_summary(target)), err=True)
        sys.exit(run_harness(harness, target, args, environ))
    except HarnessSetupError as error:
        raise click.ClickException(sanitize_text(str(error))) from None


def _format_summary(target: HarnessTarget) -> str:
    main_model = target.main
    availability_note = "" if main_model.is_available else ", not ready now"
    parts = [f"{main_model.id} ({main_model.context_limit:,} tokens{availability_note})"]
    for role, model in (("small", target.small), ("planning", target.planning)):
        if model != main_model:
            parts.append(f"{role}: {model.id}")
    return f"anvil at {target.url}: {', '.join(parts)}"
