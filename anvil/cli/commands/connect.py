"""`anvil connect`."""

import os
from pathlib import Path
from typing import Any

import click
from attrs import asdict

from anvil.cli.harness_target import (
    add_harness_options,
    find_target,
    load_local_server_config,
    resolve_reachable_target,
)
from anvil.cli.options import json_option
from anvil.cli.output import echo_json, sanitize_text
from anvil.harnesses import openclaw
from anvil.harnesses.base import ConfigSnippet
from anvil.harnesses.registry import HARNESSES
from anvil.harnesses.target import KEY_VARIABLE, HarnessSetupError, ModelPreferences


@click.command(epilog=f"HARNESS is one of: {', '.join(HARNESSES)}.")
@add_harness_options
@json_option
def connect(
    harness_name: str, config_path: Path | None, url: str | None, as_json: bool, **preferences: Any
) -> None:
    """Print what to add to a harness's settings, so that it always uses the gateway.

    For OpenClaw and a gateway with presets, this also installs the adapter plugin.
    """
    try:
        target = find_target(config_path, url, ModelPreferences(**preferences))
        server = load_local_server_config(config_path, url)
        target = resolve_reachable_target(target, server, should_prefer_public_url=True)
    except HarnessSetupError as error:
        raise click.ClickException(sanitize_text(str(error))) from None
    if harness_name == "openclaw" and openclaw.has_adapter(target):
        click.echo(f"Installed the adapter in {openclaw.install_adapter(os.environ)}", err=True)
    snippets = HARNESSES[harness_name].build_snippets(target)
    if as_json:
        echo_json([asdict(snippet) for snippet in snippets])
    else:
        click.echo("\n\n".join(map(_format_snippet, snippets)))
    if target.key:
        click.echo(f"\nThe key is not shown. Keep it in {KEY_VARIABLE}.", err=True)


def _format_snippet(snippet: ConfigSnippet) -> str:
    heading = click.style(f"# Add to {snippet.path}", bold=True)
    note = snippet.note and f"# {snippet.note}"
    return "\n".join(filter(None, (heading, note, snippet.text.strip())))
