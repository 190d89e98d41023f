"""The promotion transaction: lock, write, reload and verify; on failure, restore and reload.

If this process exits, the lock's connection closes, and the gateway sets the revision's state from
the files on disk (see `EvidenceService`).
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from twisted.internet.defer import CancelledError, Deferred

from anvil.config.editor import edit_config, set_alias
from anvil.config.loader import load_config
from anvil.errors.api import ApiError
from anvil.errors.config import ConfigError
from anvil.evidence.client import EvidenceClient, ProgressCallbacks, make_user_messages
from anvil.evidence.promotion.proposals import PromotionProposal
from anvil.evidence.revisions import AliasChange, PromotionChange, Revision, RevisionState
from anvil.evidence.serving_state import EvidenceError, ServingState
from anvil.quality.profile import QualityProfile

REVISIONS_PATH = "/v1/admin/revisions"
LOCK_TIMEOUT_S = 86400
PROBE_TOKENS = 16
PROBE_PROMPT_TOKENS = 100  # An upper bound that includes the chat template.
_UNCHECKED_MESSAGE = "It is in effect as `unchecked`, and `anvil rollback` undoes it."


async def apply_proposal(
    client: EvidenceClient,
    config_path: Path,
    proposal: PromotionProposal,
    *,
    operator: str,
    reason: str | None = None,
    is_forced: bool = False,
    callbacks: ProgressCallbacks,
) -> int:
    """Apply `proposal`, and return its revision number.

    Raise `EvidenceError` on failure. If the change was written, the message states whether it was
    undone.
    """
    if proposal.objections and not (is_forced and reason):
        raise EvidenceError(proposal.refusal_message)
    change = proposal.change
    _require_targets_available(change, proposal.serving_state, callbacks)
    revision = Revision(
        change=change,
        user=operator,
        evidence=tuple(proposal.evidence),
        overridden_objections=tuple(proposal.objections),
        reason=reason,
        undone_revision=proposal.undone_revision,
    )
    async with _hold_promotion_lock(client, revision) as revision_number:
        callbacks.on_progress("writing", 0, 4)
        await _write_change(client, config_path, change)
        callbacks.on_progress("reloading", 1, 4)
        try:
            await client.send_admin_request("POST", "/v1/admin/reload")
            callbacks.on_progress("checking", 2, 4)
            await _verify_change(client, change, proposal.serving_state)
        except (EvidenceError, CancelledError) as error:
            status_message = await _undo_change(
                client, config_path, change, revision_number, callbacks
            )
            cause = "Interrupted." if isinstance(error, CancelledError) else error
            raise EvidenceError(f"{cause} {status_message}") from None
        callbacks.on_progress("recording", 3, 4)
        try:
            await _close_revision(client, revision_number, "applied")
        except EvidenceError as error:
            raise EvidenceError(
                f"{error} The change passed its check. {_UNCHECKED_MESSAGE}"
            ) from None
    return revision_number


def _require_targets_available(
    change: PromotionChange, serving_state: ServingState, callbacks: ProgressCallbacks
) -> None:
    """Reject a target that would fail verification, since callers follow an alias immediately."""
    targets = [
        serving_state.get_tier(alias_change.after)
        for alias_change in change.alias_changes
        if alias_change.after is not None
    ]
    for tier in targets:
        tier.require_in_service()
    if metered_tiers := [tier for tier in targets if tier.cloud]:
        max_cost_usd = sum(
            tier.compute_cost_usd(PROBE_PROMPT_TOKENS, PROBE_TOKENS) for tier in metered_tiers
        )
        callbacks.require_approval(f"Checking the move to {metered_tiers[0].id}", max_cost_usd)


@asynccontextmanager
async def _hold_promotion_lock(client: EvidenceClient, revision: Revision) -> AsyncIterator[int]:
    """Yield the revision number. The lock is held while the gateway's response stays open."""
    lock_granted: Deferred[bytes] = Deferred()
    lock_request = Deferred.fromCoroutine(
        client.send_admin_request(
            "POST", REVISIONS_PATH, revision, on_chunk=lock_granted.callback, timeout=LOCK_TIMEOUT_S
        )
    )
    lock_request.addErrback(
        lambda failure: None if lock_granted.called else lock_granted.errback(failure)
    )
    try:
        yield int(await lock_granted)
    finally:
        lock_request.cancel()


async def _write_change(client: EvidenceClient, config_path: Path, change: PromotionChange) -> None:
    if change.verdict_changes:
        await client.send_admin_request("PATCH", "/v1/admin/profile", change)
        return
    try:
        with edit_config(config_path) as document:
            routes = load_config(config_path).router.model_routes
            if not change.build_inverse().is_applied(routes, QualityProfile()):
                raise EvidenceError(
                    f"The aliases in {config_path} differ from those of the running gateway."
                )
            for alias_change in change.alias_changes:
                set_alias(document, alias_change.alias, alias_change.after)
    except ConfigError as error:
        raise EvidenceError(f"The config was not changed.\n{error}") from None


async def _undo_change(
    client: EvidenceClient,
    config_path: Path,
    change: PromotionChange,
    revision_number: int,
    callbacks: ProgressCallbacks,
) -> str:
    """Try to undo `change`, and return a message that describes the resulting state."""
    status_message = f"The change could not be undone. {_UNCHECKED_MESSAGE}"
    with suppress(EvidenceError):
        callbacks.on_progress("writing back", 2, 4)
        await _write_change(client, config_path, change.build_inverse())
        status_message = (
            "The file was restored, and takes effect when the gateway next starts or reloads."
        )
        callbacks.on_progress("reloading again", 3, 4)
        await client.send_admin_request("POST", "/v1/admin/reload")
        status_message = "The change was undone."
        await _close_revision(client, revision_number, "undone")
    return status_message


async def _close_revision(
    client: EvidenceClient, revision_number: int, state: RevisionState
) -> None:
    await client.send_admin_request("PATCH", f"{REVISIONS_PATH}/{revision_number}", state)


async def _verify_change(
    client: EvidenceClient, change: PromotionChange, previous_state: ServingState
) -> None:
    for alias_change in change.alias_changes:
        if alias_change.after is not None:
            await _probe_alias(client, alias_change)
    current_state = await client.fetch_serving_state()
    for alias_change in change.alias_changes:
        alias = current_state.aliases.get(alias_change.alias)
        if (alias and alias.tier.id) != alias_change.after:
            raise EvidenceError(
                f"The gateway did not move {alias_change.alias}. Does it run on this config?"
            )
        if alias is None:
            continue
        previous_identity = _get_tier_identity(previous_state, alias.tier.id)
        if _get_tier_identity(current_state, alias.tier.id) != previous_identity:
            raise EvidenceError(f"Tier {alias.tier.id} no longer serves what was measured.")
    for verdict_change in change.verdict_changes:
        alias = current_state.aliases.get(verdict_change.alias)
        if alias and alias.verdicts[verdict_change.work_class].measurement != verdict_change.after:
            raise EvidenceError(
                f"The gateway did not apply the verdicts for {verdict_change.alias}."
            )


def _get_tier_identity(serving_state: ServingState, tier_id: str) -> object:
    tier = serving_state.get_tier(tier_id)
    return tier.fingerprint, tier.model, tier.tools, tier.images


async def _probe_alias(client: EvidenceClient, alias_change: AliasChange) -> None:
    body = {
        "model": alias_change.alias,
        "messages": make_user_messages("Say hello."),
        "max_tokens": PROBE_TOKENS,
    }
    try:
        response = await client.send_chat(body)
    except ApiError as error:
        raise EvidenceError(f"{alias_change.alias} failed a real request: {error}") from None
    # A model with hidden reasoning may use all `PROBE_TOKENS` without any output.
    if not response.event_count and response.reply.ending != "length":
        raise EvidenceError(f"{alias_change.alias} gave an empty reply.")
