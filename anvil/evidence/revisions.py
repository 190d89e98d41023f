"""The changes that promotions make, and their revision history. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from anvil.config.sections.quality import WorkClass
from anvil.evidence.serving_state import EvidenceError
from anvil.quality.profile import Measurement, QualityProfile

DOCUMENT_TYPE = "revision"

type RevisionState = Literal[
    "pending",
    "applied",
    "undone",  # Its check failed.
    "abandoned",  # Interrupted, with the old state on disk.
    "unchecked",  # Interrupted, with the new state on disk. It is in effect.
]


class AliasChange(Struct, frozen=True):
    alias: str
    before: str | None  # A tier id, or None if the alias does not exist.
    after: str | None


class VerdictChange(Struct, frozen=True):
    alias: str
    work_class: WorkClass
    before: Measurement | None
    after: Measurement | None


class PromotionChange(Struct, frozen=True):
    """Alias changes or verdict changes, never both, so that one atomic file write applies it."""

    alias_changes: tuple[AliasChange, ...] = msgspec.field(name="moves", default=())
    verdict_changes: tuple[VerdictChange, ...] = msgspec.field(name="rulings", default=())

    def build_inverse(self) -> PromotionChange:
        return PromotionChange(
            tuple(
                AliasChange(change.alias, change.after, change.before)
                for change in self.alias_changes
            ),
            tuple(
                VerdictChange(change.alias, change.work_class, change.after, change.before)
                for change in self.verdict_changes
            ),
        )

    def is_applied(self, routes: Mapping[str, str], profile: QualityProfile) -> bool:
        measurements = _index_measurements(profile)
        return all(
            routes.get(change.alias) == change.after for change in self.alias_changes
        ) and all(
            measurements.get((change.alias, change.work_class)) == change.after
            for change in self.verdict_changes
        )

    def apply_to_profile(self, profile: QualityProfile) -> QualityProfile:
        """Return `profile` with `verdict_changes` applied, and its other rows unchanged."""
        changed = {
            (change.alias, change.work_class): change.after for change in self.verdict_changes
        }
        return QualityProfile(filter(None, (_index_measurements(profile) | changed).values()))


class Revision(Struct, frozen=True, kw_only=True):
    number: int = 0
    created_at: str = msgspec.field(name="at", default="")
    state: RevisionState = "pending"
    change: PromotionChange
    user: str
    evidence: tuple[str, ...] = ()
    # The objections that --force overrode.
    overridden_objections: tuple[str, ...] = msgspec.field(name="overruled", default=())
    reason: str | None = None
    undone_revision: int | None = msgspec.field(name="undoes", default=None)  # For a rollback.


def build_history(entries: Iterable[Revision]) -> list[Revision]:
    """Return the last entry of each revision, which is stored again on every state change."""
    return list({entry.number: entry for entry in entries}.values())


def find_last_active_revision(revisions: Sequence[Revision]) -> Revision:
    """Return the latest promotion that is in effect, or raise `EvidenceError` if there is none.

    Rollbacks are skipped, so each successive rollback undoes an earlier promotion.
    """
    applied = [revision for revision in revisions if revision.state in ("applied", "unchecked")]
    undone_numbers = {revision.undone_revision for revision in applied}
    for revision in reversed(applied):
        if revision.undone_revision is None and revision.number not in undone_numbers:
            return revision
    raise EvidenceError("There is no promotion to roll back.")


def _index_measurements(profile: QualityProfile) -> dict[tuple[str, WorkClass], Measurement]:
    return {
        (measurement.alias, measurement.work_class): measurement
        for measurement in profile.measurements
    }
