"""`anvil check`."""

from collections.abc import Iterator
from pathlib import Path

import click
from attrs import asdict

from anvil.cli.options import config_option, json_option, load_cli_config
from anvil.cli.output import echo_json
from anvil.config.sections.root import Config
from anvil.config.validation.environment import get_warnings
from anvil.errors.config import ConfigError, ConfigIssue
lazy from anvil.evidence.preflight.qualification import find_unqualified_members
lazy from anvil.multiplexer.launch_spec import find_missing_context_issues
lazy from anvil.quality.presets import PresetRegistry


@click.command()
@config_option
@json_option
@click.pass_context
def check(context: click.Context, config_path: Path | None, as_json: bool) -> None:
    """Validate a config, and list its errors and warnings. Nothing is started or contacted.

    The exit status is 78 if there are errors, and 0 if there are only warnings.
    """
    try:
        config = load_cli_config(config_path)
    except ConfigError as error:
        if not as_json:
            raise
        errors = [asdict(issue) for issue in error.issues]
        echo_json({"path": error.path, "valid": False, "errors": errors, "warnings": []})
        context.exit(error.exit_status)
    warnings = list(collect_warnings(config))
    if as_json:
        warning_fields = [asdict(issue) for issue in warnings]
        echo_json({"path": config.path, "valid": True, "errors": [], "warnings": warning_fields})
        return
    for issue in warnings:
        click.echo(f"warning: {issue}", err=True)
    router = config.router
    click.echo(f"{config.path} is valid. Aliases: {', '.join(router.model_routes) or 'none'}.")


def collect_warnings(config: Config) -> Iterator[ConfigIssue]:
    yield from get_warnings(config)
    if config.quality is not None:
        try:
            yield from PresetRegistry.from_config(config).find_presets_without_rungs()
        except ConfigError as error:  # Only the service's user may be able to read the profile.
            yield from error.issues
    if config.serves is not None:
        yield from find_missing_context_issues(config)
    if any(tier.replicas for tier in config.router.tiers):
        yield from find_unqualified_members(config)
