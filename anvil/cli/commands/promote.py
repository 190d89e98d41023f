"""`anvil promote`."""

from collections.abc import Awaitable
from pathlib import Path

import click

from anvil.cli.measurement import yes_option
from anvil.cli.options import config_option, json_option
from anvil.cli.proposal_runner import confirm_option, run_proposal
from anvil.evidence.client import EvidenceClient, ProgressCallbacks
from anvil.evidence.promotion import proposals
from anvil.evidence.promotion.proposals import PromotionProposal


@click.command()
@click.argument("alias", required=False)
@click.option("--to", "target", metavar="TIER", help="The tier to move to.")
@click.option("--from", "source", metavar="TIER", help="Move all of this tier's aliases.")
@click.option(
    "--profile",
    metavar="[EVAL]",
    is_flag=False,
    flag_value="",
    help="Apply an eval's candidate profile; by default the last.",
)
@confirm_option
@click.option("--force", "is_forced", is_flag=True, help="Promote without a passing preflight.")
@click.option("--reason", help="Recorded in the history. Required with --force.")
@yes_option
@config_option
@json_option
def promote(
    alias: str | None,
    target: str | None,
    source: str | None,
    profile: str | None,
    is_confirmed: bool,
    is_forced: bool,
    reason: str | None,
    is_cost_accepted: bool,
    config_path: Path | None,
    as_json: bool,
) -> None:
    """Move ALIAS to another tier, or apply measured verdicts.

    A move, or a raised verdict, needs a passing preflight, which is run if there is none.
    """
    selectors = [selector for selector in (alias, source, profile) if selector is not None]
    if len(selectors) != 1 or (target is None) != (profile is not None):
        raise click.UsageError("Give ALIAS --to TIER, or --from TIER --to TIER, or --profile.")
    if is_forced and not (reason or "").strip():
        raise click.UsageError("--force needs --reason, which is recorded in the history.")

    def build_proposal(
        client: EvidenceClient, callbacks: ProgressCallbacks
    ) -> Awaitable[PromotionProposal]:
        if target is None:
            return proposals.propose_verdict_change(
                client, callbacks, profile or None, is_forced=is_forced
            )
        return proposals.propose_alias_change(
            client, callbacks, target, alias=alias, source=source, is_forced=is_forced
        )

    run_proposal(
        build_proposal,
        config_path,
        as_json,
        is_confirmed=is_confirmed,
        is_forced=is_forced,
        reason=reason,
        is_cost_accepted=is_cost_accepted,
    )
