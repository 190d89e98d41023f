"""The rules of `[quality]` that involve more than one key."""

import re
from collections.abc import Iterator

from anvil.config.sections.quality import AUTO_PRESET, WORK_CLASSES, PresetConfig, QualityConfig
from anvil.config.sections.root import Config, get_tiers_by_alias
from anvil.config.value_types import find_duplicates, format_suggestion, make_unknown_alias_issue
from anvil.errors.config import ConfigIssue


def find_issues(config: Config) -> Iterator[ConfigIssue]:
    if (quality := config.quality) is None:
        return
    yield from _find_ladder_issues(quality.ladder, "quality.ladder", config)
    for name, preset in quality.presets.items():
        yield from _find_preset_issues(name, preset, config)
    yield from _find_name_conflicts(quality, config)
    yield from _find_verdict_issues(quality, config)
    yield from _find_missing_prices(quality, config)


def _find_ladder_issues(ladder: tuple[str, ...], key: str, config: Config) -> Iterator[ConfigIssue]:
    aliases = config.router.model_routes
    if not ladder:
        yield ConfigIssue(key, "must name at least one alias")
    for index, alias in enumerate(ladder):
        if alias not in aliases:
            yield make_unknown_alias_issue(f"{key}[{index}]", alias, aliases)
    yield from find_duplicates((f"{key}[{index}]", alias) for index, alias in enumerate(ladder))


def _find_preset_issues(name: str, preset: PresetConfig, config: Config) -> Iterator[ConfigIssue]:
    key = f"quality.presets.{name}"
    if name == AUTO_PRESET:
        yield ConfigIssue(key, "takes no settings: it uses the preset of each request's work class")
    elif not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,63}", name):
        yield ConfigIssue(key, "must be named with up to 64 letters, digits, dots, _ or -")
    elif name not in WORK_CLASSES and preset.work_class is None:
        hint = format_suggestion(name, WORK_CLASSES)
        yield ConfigIssue(f"{key}.work_class", f"is required for a custom preset; {hint}")
    elif name in WORK_CLASSES and preset.work_class not in (None, name):
        yield ConfigIssue(f"{key}.work_class", "cannot be changed for a built-in preset")
    if preset.ladder is not None:
        yield from _find_ladder_issues(preset.ladder, f"{key}.ladder", config)


def _find_name_conflicts(quality: QualityConfig, config: Config) -> Iterator[ConfigIssue]:
    preset_names = quality.get_preset_name_map()
    for alias in config.router.model_routes:
        if alias in preset_names:
            yield ConfigIssue(f"router.model_routes.{alias}", "is also a preset's name; rename it")


def _find_verdict_issues(quality: QualityConfig, config: Config) -> Iterator[ConfigIssue]:
    aliases, tiers = config.router.model_routes, get_tiers_by_alias(config)
    for alias, verdicts in quality.verdicts.items():
        key = f"quality.verdicts.{alias}"
        if alias not in aliases:
            yield make_unknown_alias_issue(key, alias, aliases)
        elif alias in tiers and tiers[alias].privacy == "cloud":
            for work_class, verdict in verdicts.items():
                if verdict == "allow-with-verify":
                    message = "must be allow or deny for a cloud tier"
                    yield ConfigIssue(f"{key}.{work_class}", message)


def _find_missing_prices(quality: QualityConfig, config: Config) -> Iterator[ConfigIssue]:
    tiers = get_tiers_by_alias(config)
    metered_tier_ids = {
        tiers[alias].id
        for preset in quality.resolve_presets().values()
        if preset.work_class in quality.metered and preset.privacy is None
        for alias in preset.ladder or ()
        if alias in tiers
    }
    for index, tier in enumerate(config.router.tiers):
        if tier.privacy == "cloud" and tier.id in metered_tier_ids and not tier.direct:
            for key in tier.missing_prices:
                message = "is required, because quality.metered lets a preset use this cloud tier"
                yield ConfigIssue(f"router.tiers[{index}].{key}", message)
