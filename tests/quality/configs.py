"""Configs for the quality router's tests."""

from anvil.config.loader import parse_config

PRICES = "cost_input_per_mtok = 3\ncost_output_per_mtok = 15\nmax_usd_per_day = 5"


def make_tier_toml(name, url="http://127.0.0.1:1/v1", *, context=8192, extra_toml=""):
    return f"""
[[router.tiers]]
id = "{name}"
base_url = "{url}"
model = "{name}-model"
context_limit = {context}
{extra_toml}
"""


def make_cloud_tier_toml(url="http://127.0.0.1:1/v1", *, context=200_000, extra_toml=PRICES):
    return make_tier_toml(
        "cloud", url, context=context, extra_toml=f'privacy = "cloud"\n{extra_toml}'
    )


ROUTES = """
[router.model_routes]
llm.fast = "fast"
llm.heavy = "heavy"
llm.cloud = "cloud"
"""
LADDER = '[quality]\nladder = ["llm.fast", "llm.heavy", "llm.cloud"]\n'
TIERS = make_tier_toml("fast") + make_tier_toml("heavy", context=32768) + make_cloud_tier_toml()


def make_config(extra_toml="", *, tiers=TIERS, ladder=LADDER):
    return parse_config(tiers + ROUTES + ladder + extra_toml, "anvil.toml")
