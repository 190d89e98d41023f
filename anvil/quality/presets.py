"""The presets of one config and profile: name resolution, and the rungs that policy excludes."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Self

from attrs import frozen

from anvil.config.sections.quality import AUTO_PRESET, PIN_PREFIX, PresetConfig, WorkClass
from anvil.config.sections.root import Config, get_tiers_by_alias
from anvil.config.sections.router import TierConfig, normalize_name
from anvil.errors.config import ConfigError, ConfigIssue
from anvil.quality.profile import (
    EffectiveVerdict,
    ProfileError,
    QualityProfile,
    get_profile_path,
    load_profile,
)


@frozen
class Ladder:
    """A preset with all of its defaults resolved."""

    name: str
    work_class: WorkClass
    aliases: tuple[str, ...]
    settings: PresetConfig


class PresetRegistry:
    def __init__(self, config: Config, profile: QualityProfile) -> None:
        assert config.quality is not None
        self.config = config
        self.quality = config.quality
        self.profile = profile
        self.ladders = {
            name: Ladder(name, preset.work_class, preset.ladder, preset)
            for name, preset in self.quality.resolve_presets().items()
            if preset.work_class and preset.ladder
        }
        self._tiers_by_alias = get_tiers_by_alias(config)
        self._names_by_spelling = self.quality.get_preset_name_map()
        self.get_effective_verdict = lru_cache(maxsize=4096)(self._compute_effective_verdict)

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Build a registry from `config` and the profile in its state directory.

        Raise `ConfigError` if the profile is invalid, because falling back to the seed verdicts
        would drop its `deny` verdicts.
        """
        try:
            return cls(config, load_profile(get_profile_path(config.server.state_dir)))
        except ProfileError as error:
            raise ConfigError(config.path, [ConfigIssue("quality", str(error))]) from None

    def resolve_name(self, model: str) -> str | None:
        """Return the unprefixed name of the preset that `model` selects, or None."""
        name = normalize_name(model)
        if name in self._names_by_spelling:
            return self._names_by_spelling[name]
        # A typo in a name with an anvil prefix must be an error, and never select another route.
        is_reserved_name = name in self._tiers_by_alias or name.startswith(("anvil/", PIN_PREFIX))
        if self.quality.unlisted_models == "classify" and not is_reserved_name:
            return AUTO_PRESET
        return None

    def iter_exclusion_reasons(
        self, ladder: Ladder, alias: str, *, has_cloud_grant: bool = True
    ) -> Iterator[str]:
        """Yield the reasons why policy excludes `alias` from `ladder`, for any request.

        `has_cloud_grant` is whether the caller's key may use cloud tiers.
        """
        tier, settings = self._tiers_by_alias[alias], ladder.settings
        if tier.privacy == "cloud":
            if settings.privacy == "local":
                yield "it is a cloud tier, and the preset is local only"
            elif ladder.work_class not in self.quality.metered:
                yield f"it is a cloud tier, and {ladder.work_class} is not metered"
            elif not has_cloud_grant:
                yield "it is a cloud tier, and this key has no cloud grant"
        if (
            settings.max_usd_per_mtok is not None
            and _get_max_price(tier) > settings.max_usd_per_mtok
        ):
            yield "its price is above the preset's max_usd_per_mtok"
        # A `deny` verdict applies to every fingerprint, so none is needed to detect it.
        if self.get_effective_verdict(alias, ladder.work_class, None).verdict == "deny":
            yield f"its verdict for {ladder.work_class} is deny"

    def find_presets_without_rungs(self) -> Iterator[ConfigIssue]:
        """Yield an issue for each preset whose rungs are all excluded, without probing engines."""
        for name, ladder in self.ladders.items():
            min_context = ladder.settings.min_context or 0
            if not any(
                (self._tiers_by_alias[alias].context_limit or min_context) >= min_context
                and not any(self.iter_exclusion_reasons(ladder, alias))
                for alias in ladder.aliases
            ):
                yield ConfigIssue(
                    "quality", f"the preset {name} has no rung. {format_remedy(ladder)}"
                )

    def _compute_effective_verdict(
        self, alias: str, work_class: WorkClass, fingerprint: str | None
    ) -> EffectiveVerdict:
        return self.profile.get_effective_verdict(self.config, alias, work_class, fingerprint)


def format_remedy(ladder: Ladder) -> str:
    """Return the steps with which an operator can make a rung of `ladder` eligible."""
    work_class = ladder.work_class
    return (
        "Measure a local rung with `anvil eval` and `anvil promote --profile`, "
        f'meter a cloud rung with quality.metered = ["{work_class}"], '
        f'or override the verdict with {work_class} = "allow-with-verify" '
        'under [quality.verdicts."ALIAS"].'
    )


def _get_max_price(tier: TierConfig) -> float:
    return max(tier.cost_input_per_mtok or 0, tier.cost_output_per_mtok or 0)
