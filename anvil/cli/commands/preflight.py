"""`anvil preflight`."""

from pathlib import Path

import click

from anvil.cli.measurement import echo_document, run_with_progress, yes_option
from anvil.cli.options import config_option, json_option, load_cli_config
from anvil.cli.tables import echo_table
from anvil.config.value_types import format_suggestion
from anvil.evidence.client import EvidenceClient, ProgressCallbacks
from anvil.evidence.preflight import runner
from anvil.evidence.serving_state import EvidenceError


@click.command("preflight")
@click.argument("tier")
@click.option("--member", "members", multiple=True, help="Check only this replica.")
@click.option(
    "--max-tokens",
    type=click.IntRange(16, 65536),
    default=runner.DEFAULT_MAX_TOKENS,
    show_default=True,
    help="The token limit for each reply, including reasoning.",
)
@yes_option
@config_option
@json_option
def preflight_command(
    tier: str,
    members: tuple[str, ...],
    max_tokens: int,
    is_cost_accepted: bool,
    config_path: Path | None,
    as_json: bool,
) -> None:
    """Check that TIER answers correctly, through the running gateway.

    The exit status is 1 if any check fails.
    """

    async def run_measurement(
        client: EvidenceClient, callbacks: ProgressCallbacks
    ) -> list[runner.PreflightResult]:
        tier_state = (await client.fetch_serving_state()).get_tier(tier)
        for member in set(members) - set(tier_state.members):
            suggestion = format_suggestion(member, tier_state.members)
            raise EvidenceError(f"{tier} has no member {member}; {suggestion}")
        return await runner.run_preflight(client, tier_state, callbacks, members, max_tokens)

    config = load_cli_config(config_path)
    runs = run_with_progress(config, run_measurement, is_cost_accepted=is_cost_accepted)
    has_failed = any(run.failed_check_names for run in runs)
    if as_json:
        echo_document({"passed": not has_failed, "runs": runs})
    else:
        for run in runs:
            _print_result(run)
    if has_failed:
        raise click.exceptions.Exit(1)


def _print_result(run: runner.PreflightResult) -> None:
    rows = [
        (check.name, check.outcome, f"{check.duration_s:.1f} s", check.detail)
        for check in run.checks
    ]
    echo_table(["Check", "Result", "Time", "Detail"], rows)
    name = runner.format_target_name(run.tier, run.member)
    click.echo(f"{name} {'failed' if run.failed_check_names else 'passed'} its preflight.\n")
