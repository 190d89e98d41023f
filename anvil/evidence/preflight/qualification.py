"""Warnings of `anvil check` about replicas, read from the state directory without a gateway."""

from collections.abc import Iterator

import msgspec

from anvil.config.sections.root import Config
from anvil.config.sections.router import TierConfig
from anvil.errors.config import ConfigIssue
from anvil.evidence.preflight import runner
from anvil.evidence.store import EvidenceStore, EvidenceStoreError


def find_unqualified_members(config: Config) -> Iterator[ConfigIssue]:
    """Yield an issue for each replica that has not passed a preflight of the latest fingerprint."""
    store = EvidenceStore(config.server.state_dir)
    for index, tier in enumerate(config.router.tiers):
        key_path = f"router.tiers[{index}].replicas"
        try:
            yield from _check_tier_members(store, tier, key_path)
        except EvidenceStoreError as error:
            yield ConfigIssue(key_path, f"the preflight results cannot be read: {error}")


def _check_tier_members(
    store: EvidenceStore, tier: TierConfig, key_path: str
) -> Iterator[ConfigIssue]:
    latest_by_member = {
        member.id: msgspec.json.decode(body, type=runner.PreflightResult)
        for member in tier.replicas
        for body in store.find_documents(
            runner.DOCUMENT_TYPE, runner.build_document_key(tier.id, member.id)
        )[-1:]
    }
    newest = max(latest_by_member.values(), key=lambda run: run.measured_at, default=None)
    for index, member in enumerate(tier.replicas):
        run = latest_by_member.get(member.id)
        if not (
            run and newest and run.fingerprint == newest.fingerprint and not run.failed_check_names
        ):
            advice = f"run `anvil preflight {tier.id}`"
            yield ConfigIssue(
                f"{key_path}[{index}]", f"{member.id} has not passed a preflight; {advice}"
            )
