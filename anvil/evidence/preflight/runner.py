"""Execution and storage of preflights, which test whether a tier answers correctly."""

from random import Random

import msgspec
from msgspec import Struct

from anvil.evidence.client import EvidenceClient, ProgressCallbacks
from anvil.evidence.preflight.checks import PreflightCheckResult, PreflightTarget, iter_checks
from anvil.evidence.serving_state import TierServingState

DOCUMENT_TYPE = "preflight"
DEFAULT_MAX_TOKENS = 4096


class PreflightResult(Struct, frozen=True):
    tier: str
    member: str | None
    fingerprint: str
    measured_at: str = msgspec.field(name="at")
    checks: tuple[PreflightCheckResult, ...]

    @property
    def failed_check_names(self) -> list[str]:
        return [check.name for check in self.checks if check.has_failed]


def build_document_key(tier: str, member: str | None) -> str:
    return f"{tier}/{member or ''}"


def format_target_name(tier_id: str, member_id: str | None) -> str:
    return f"{tier_id}/{member_id}" if member_id else tier_id


async def find_latest_preflights(
    client: EvidenceClient, tier: TierServingState
) -> dict[str | None, PreflightResult | None]:
    """Return each member's latest preflight with the tier's current fingerprint, or None."""
    latest_by_member = {}
    for member in tier.members or (None,):
        results = await client.find_documents(
            DOCUMENT_TYPE, build_document_key(tier.id, member), PreflightResult
        )
        latest_by_member[member] = next(
            (result for result in reversed(results) if result.fingerprint == tier.fingerprint), None
        )
    return latest_by_member


async def run_preflight(
    client: EvidenceClient,
    tier: TierServingState,
    callbacks: ProgressCallbacks,
    members: tuple[str | None, ...] = (),
    max_tokens: int = DEFAULT_MAX_TOKENS,
    *,
    should_run_all: bool = True,
) -> list[PreflightResult]:
    """Check `members`, or all members if it is empty, and store and return the results.

    Unless `should_run_all`, a member's checks end at its first failure.
    """
    fingerprint = tier.require_measurable()
    members = members or tier.members or (None,)
    if tier.cloud:
        member_cost_usd = tier.compute_cost_usd((tier.context or 0) + 40_000, 20 * max_tokens)
        callbacks.require_approval(f"A preflight of {tier.id}", member_cost_usd * len(members))
    results = []
    for member in members:
        target = PreflightTarget(client, tier, member, max_tokens, Random(fingerprint))
        checks = []
        for step in iter_checks(target, callbacks):
            checks.append(await target.run_check(*step))
            if checks[-1].has_failed and not should_run_all:
                break
        results.append(
            PreflightResult(tier.id, member, fingerprint, client.get_timestamp(), tuple(checks))
        )
        await client.store_document(
            DOCUMENT_TYPE, build_document_key(tier.id, member), results[-1], tier
        )
    return results
