"""Validation of the `[quality]` table."""

import pytest

from anvil.errors.config import ConfigError
from tests.quality.configs import make_cloud_tier_toml, make_config, make_tier_toml

UNPRICED_TIERS = (
    make_tier_toml("fast") + make_tier_toml("heavy") + make_cloud_tier_toml(extra_toml="")
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[quality.presets.review]\nladder = []", "ladder: must name at least one"),
        ('[quality.presets.review]\nladder = ["llm.fsat"]', "did you mean llm.fast"),
        ('[quality.presets.review]\nladder = ["llm.fast", "LLM.fast"]', "is the same as"),
        ('[quality.presets.reveiw]\nrank = "best"', "did you mean review"),
        ('[quality.presets.review]\nwork_class = "chat"', "cannot be changed"),
        ('[quality.presets.auto]\nrank = "best"', "takes no settings"),
        ('[quality.presets."a b"]\nwork_class = "chat"', "must be named with"),
        ('[quality.presets."llm.fast"]\nwork_class = "chat"', "also a preset's name"),
        ('[quality.verdicts."llm.hevy"]\nchat = "deny"', "did you mean llm.heavy"),
        ('[quality.verdicts."llm.cloud"]\nchat = "allow-with-verify"', "allow or deny"),
        ('metered = ["bounded-edit"]', "quality.metered"),
    ],
)
def test_an_invalid_setting_is_reported(text, message):
    with pytest.raises(ConfigError, match=message):
        make_config(text)


def test_prices_are_required_only_if_a_metered_preset_can_use_the_tier():
    make_config(tiers=UNPRICED_TIERS)
    local_preset = 'metered = ["review"]\n[quality.presets.review]\nprivacy = "local"'
    make_config(local_preset, tiers=UNPRICED_TIERS)
    with pytest.raises(ConfigError, match=r"tiers\[2\].max_usd_per_day: is required"):
        make_config('metered = ["review"]', tiers=UNPRICED_TIERS)
