"""`anvil rollback`."""

from collections.abc import Awaitable
from pathlib import Path

import click

from anvil.cli.measurement import echo_document, run_with_progress, yes_option
from anvil.cli.options import config_option, json_option, load_cli_config
from anvil.cli.proposal_runner import confirm_option, run_proposal
from anvil.cli.tables import echo_table
from anvil.evidence.client import EvidenceClient, ProgressCallbacks
from anvil.evidence.promotion import proposals
from anvil.evidence.promotion.proposals import PromotionProposal
from anvil.evidence.revisions import Revision


@click.command()
@confirm_option
@click.option(
    "--history",
    "should_list_history",
    is_flag=True,
    help="List every revision, and change nothing.",
)
@click.option("--reason", help="Recorded in the history.")
@yes_option
@config_option
@json_option
def rollback(
    is_confirmed: bool,
    should_list_history: bool,
    reason: str | None,
    is_cost_accepted: bool,
    config_path: Path | None,
    as_json: bool,
) -> None:
    """Undo the last promotion that is still in effect."""
    if should_list_history:
        revisions = run_with_progress(
            load_cli_config(config_path),
            lambda client, _: proposals.fetch_history(client),
            is_cost_accepted=False,
        )
        if as_json:
            echo_document(revisions)
        else:
            titles = ["Revision", "When", "Who", "State", "Change", "Reason"]
            echo_table(titles, map(_format_cells, revisions))
        return

    def build_proposal(
        client: EvidenceClient, callbacks: ProgressCallbacks
    ) -> Awaitable[PromotionProposal]:
        return proposals.propose_rollback(client)

    run_proposal(
        build_proposal,
        config_path,
        as_json,
        is_confirmed=is_confirmed,
        reason=reason,
        is_cost_accepted=is_cost_accepted,
    )


def _format_cells(revision: Revision) -> list[str]:
    descriptions = [
        f"{change.alias}: {change.before or '(new)'} -> {change.after or '(removed)'}"
        for change in revision.change.alias_changes
    ]
    verdict_count = len(revision.change.verdict_changes)
    descriptions += [f"verdicts: {verdict_count}"] if verdict_count else []
    descriptions += [f"undoes {revision.undone_revision}"] if revision.undone_revision else []
    reason = ("forced: " if revision.overridden_objections else "") + (revision.reason or "")
    return [
        str(revision.number),
        revision.created_at,
        revision.user,
        revision.state,
        ", ".join(descriptions),
        reason,
    ]
