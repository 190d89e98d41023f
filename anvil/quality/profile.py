"""The quality profile: the verdict of each alias for each work class, and its source."""

from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from attrs import asdict, frozen
from msgspec import Meta, Struct

from anvil.config.sections.quality import Verdict, WorkClass
from anvil.config.sections.root import Config, get_tiers_by_alias
from anvil.config.sections.router import AliasOptionsConfig
from anvil.storage.atomic_files import write_file_atomically
from anvil.storage.versioned_files import FormatVersionError, VersionedFile, decode_versioned_file

FORMAT_VERSION = 1
FILE_NAME = "profile.json"
# Ordered from least to most trusted.
VERDICTS_BY_TRUST: tuple[Verdict, ...] = ("deny", "allow-with-verify", "allow")

VerdictSource = Literal["seeded", "measured", "stale", "operator"]
Proportion = Annotated[float, Meta(ge=0, le=1)]

# The verdict of the first of several local rungs, and the verdict of every other local rung.
_SEED_VERDICTS: dict[WorkClass, tuple[Verdict, Verdict]] = {
    "planning": ("deny", "deny"),
    "multi-file-refactor": ("deny", "allow-with-verify"),
    "long-context": ("deny", "allow"),
    "review": ("allow-with-verify", "allow"),
    "quick-edit": ("allow", "allow"),
    "chat": ("allow", "allow"),
}


class ProfileError(Exception):
    """A profile file is unreadable or invalid. `str()` returns the complete message."""


class Measurement(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A verdict from an eval. It is valid while `fingerprint` and `options_digest` match."""

    alias: str
    work_class: WorkClass
    verdict: Verdict
    fingerprint: str
    options_digest: str = msgspec.field(name="options")  # See `compute_options_digest`.
    score: Proportion
    sample_count: Annotated[int, Meta(ge=1)] = msgspec.field(name="samples")
    measured_at: str  # ISO 8601.
    interval: tuple[Proportion, Proportion] | None = None
    validity: Proportion | None = None  # The proportion of replies that were well-formed.
    evaluation_id: str | None = msgspec.field(name="evidence", default=None)  # The source eval.


@frozen
class EffectiveVerdict:
    """The verdict that routing applies, with its source."""

    verdict: Verdict
    source: VerdictSource
    measurement: Measurement | None = None

    @property
    def score(self) -> float | None:
        """The measured score, or None unless it was measured on the currently served model."""
        return self.measurement.score if self.measurement and self.source == "measured" else None


class QualityProfile:
    """Measurements that override the seed verdicts. For an alias and work class, the last wins."""

    def __init__(self, measurements: Iterable[Measurement] = ()) -> None:
        self._measurements = {
            (measurement.alias, measurement.work_class): measurement for measurement in measurements
        }

    @property
    def measurements(self) -> tuple[Measurement, ...]:
        return tuple(self._measurements[key] for key in sorted(self._measurements))

    def get_effective_verdict(
        self, config: Config, alias: str, work_class: WorkClass, fingerprint: str | None
    ) -> EffectiveVerdict:
        """Return the operator's verdict, or else the measured one, or else the seed verdict.

        `fingerprint` is the current fingerprint of the alias's tier, or None if it is unknown.
        """
        measurement = self._measurements.get((alias, work_class))
        overrides = config.quality.verdicts.get(alias, {}) if config.quality else {}
        if work_class in overrides:
            return EffectiveVerdict(overrides[work_class], "operator", measurement)
        if measurement is None:
            return EffectiveVerdict(get_seed_verdict(config, alias, work_class), "seeded")
        if (
            measurement.fingerprint == fingerprint
            and measurement.options_digest == compute_options_digest(config, alias)
        ):
            return EffectiveVerdict(measurement.verdict, "measured", measurement)
        return EffectiveVerdict(
            "deny" if measurement.verdict == "deny" else "allow-with-verify", "stale", measurement
        )


def get_seed_verdict(config: Config, alias: str, work_class: WorkClass) -> Verdict:
    """Return the verdict of an unmeasured `alias`, from its privacy and its ladder position."""
    tiers = get_tiers_by_alias(config)
    if alias in tiers and tiers[alias].privacy == "cloud":
        return "allow"
    ladder = config.quality.ladder if config.quality else ()
    local_rungs = [rung for rung in ladder if tiers[rung].privacy == "local"]
    first_rung_verdict, default_verdict = _SEED_VERDICTS[work_class]
    is_first_of_several = len(local_rungs) > 1 and alias == local_rungs[0]
    return first_rung_verdict if is_first_of_several else default_verdict


def compute_options_digest(config: Config, alias: str) -> str:
    """Return a hash of the options, such as `thinking`, that `alias` adds to those of its tier."""
    options = asdict(config.router.alias_options.get(alias, AliasOptionsConfig()))
    return sha256(msgspec.json.encode(options, order="sorted")).hexdigest()[:16]


class _ProfileFile(VersionedFile, forbid_unknown_fields=True):
    measurements: tuple[Measurement, ...]


def get_profile_path(state_dir: Path) -> Path:
    """Return the path of the active profile."""
    return state_dir / FILE_NAME


def encode_profile(profile: QualityProfile) -> bytes:
    profile_file = _ProfileFile(FORMAT_VERSION, profile.measurements)
    return msgspec.json.format(msgspec.json.encode(profile_file)) + b"\n"


def decode_profile(content: bytes, origin: object = "the profile") -> QualityProfile:
    """Parse `content`. Raise `ProfileError`, prefixed with `origin`, if it is invalid."""
    try:
        text = content.decode("utf-8-sig")
        profile_file = decode_versioned_file(text, _ProfileFile, FORMAT_VERSION)
        return QualityProfile(profile_file.measurements)
    except FormatVersionError as error:
        raise ProfileError(f"{origin}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ProfileError(f"{origin}: is not a quality profile: {error}") from None


def load_profile(path: Path) -> QualityProfile:
    """Read the profile at `path`, or return an empty one if there is no file. This call blocks."""
    try:
        return decode_profile(path.read_bytes(), path)
    except FileNotFoundError:
        return QualityProfile()
    except OSError as error:
        raise ProfileError(f"{path}: cannot be read: {error.strerror}") from None


def save_profile(profile: QualityProfile, path: Path) -> None:
    write_file_atomically(path, encode_profile(profile))
