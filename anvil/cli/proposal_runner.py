"""Prints and applies the proposals of `anvil promote` and `anvil rollback`."""

import getpass
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

import click

from anvil.cli.measurement import echo_document, run_with_progress
from anvil.cli.options import load_cli_config
from anvil.evidence.client import EvidenceClient, ProgressCallbacks
from anvil.evidence.promotion import transaction
from anvil.evidence.promotion.proposals import PromotionProposal

confirm_option = click.option(
    "--confirm", "is_confirmed", is_flag=True, help="Apply the change. Default: only show it."
)


def run_proposal(
    build_proposal: Callable[[EvidenceClient, ProgressCallbacks], Awaitable[PromotionProposal]],
    config_path: Path | None,
    as_json: bool,
    *,
    is_confirmed: bool,
    reason: str | None,
    is_forced: bool = False,
    is_cost_accepted: bool,
) -> None:
    """Build and print a proposal, and apply it if `is_confirmed` and no objection blocks it."""
    config = load_cli_config(config_path)
    operator = os.environ.get("SUDO_USER") or getpass.getuser()

    async def propose_and_apply(
        client: EvidenceClient, callbacks: ProgressCallbacks
    ) -> tuple[PromotionProposal, int | None]:
        proposal = await build_proposal(client, callbacks)
        if not (is_confirmed and proposal.differences and (is_forced or not proposal.objections)):
            return proposal, None
        return proposal, await transaction.apply_proposal(
            client,
            config.path,
            proposal,
            operator=operator,
            reason=reason,
            is_forced=is_forced,
            callbacks=callbacks,
        )

    proposal, revision_number = run_with_progress(
        config, propose_and_apply, is_cost_accepted=is_cost_accepted
    )
    if as_json:
        report = {
            "change": proposal.change,
            "evidence": proposal.evidence,
            "objections": proposal.objections,
            "revision": revision_number,
        }
        echo_document(report)
    else:
        _print_proposal(proposal, revision_number, is_forced)
    if proposal.objections and not is_forced:
        raise click.ClickException(proposal.refusal_message)


def _print_proposal(
    proposal: PromotionProposal, revision_number: int | None, is_forced: bool
) -> None:
    if not proposal.differences:
        click.echo("There is nothing to change.")
        return
    click.echo("\n".join(proposal.differences) + "\n")
    for line in proposal.evidence:
        click.echo(f"Evidence: {line}")
    for line in proposal.objections if is_forced else ():
        click.echo(f"Overruled: {line}")
    if revision_number is not None:
        click.echo(f"In service as revision {revision_number}.")
    elif is_forced or not proposal.objections:
        click.echo("Nothing was changed. Add --confirm to apply the change.")
