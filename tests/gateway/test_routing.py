from types import SimpleNamespace

import pytest

from anvil.auth.caller import Caller, CallerRole
from anvil.config.loader import parse_config
from anvil.errors.api import ApiError
from anvil.gateway.tiers.routing import RoutingTable, iter_tier_configs

EMBEDDER_CONFIG = """
[[router.purpose_models]]
id = "embedder"
kind = "embedding"
model = "minilm"
base_url = "%s/v1"
"""


def resolve_alias(url, *, can_use_cloud):
    """Resolve the embedder's name with stub tiers, so that `url` is never contacted."""
    config = parse_config(EMBEDDER_CONFIG % url, "anvil.toml")
    tiers = {
        tier.id: SimpleNamespace(config=tier, is_cloud=tier.privacy == "cloud")
        for tier in iter_tier_configs(config.router)
    }
    caller = Caller("ana", CallerRole.CLIENT, can_use_cloud=can_use_cloud)
    routing = RoutingTable.from_config(config, tiers)
    return routing.resolve_route("embedding", "minilm", caller).alias


def test_a_purpose_model_at_a_public_address_requires_cloud_permission():
    assert resolve_alias("http://127.0.0.1:1", can_use_cloud=False) == "minilm"
    assert resolve_alias("https://api.example.com", can_use_cloud=True) == "minilm"
    with pytest.raises(ApiError, match="no cloud grant"):
        resolve_alias("https://api.example.com", can_use_cloud=False)
