"""A gateway imports an optional feature only when its config has that feature."""

import subprocess
import sys

import pytest

from tests.quality.configs import LADDER, PRICES, ROUTES, make_cloud_tier_toml, make_tier_toml

LIST_MODULES = """
import sys
from anvil.service.gateway_tap import makeService
makeService({"config": "anvil.toml"})
print(*sys.modules)
"""
OPTIONAL_PREFIXES = (
    *("anvil.quality.", "anvil.media", "anvil.evidence", "anvil.multiplexer"),
    *("anvil.models", "anvil.provisioning"),
    *("prometheus_client", "txredisapi"),
)
BASE_URL = "http://127.0.0.1:1/v1"  # The service is constructed but not started, so never probed.
TIERS = (
    make_tier_toml("fast", BASE_URL)
    + make_tier_toml("heavy", BASE_URL)
    + make_cloud_tier_toml(BASE_URL, extra_toml=PRICES)
    + ROUTES
)


def list_optional_modules(directory, config_text):
    server_table = '[server]\nlisten = "127.0.0.1:0"\nstate_dir = "state"\n'
    (directory / "anvil.toml").write_text(server_table + TIERS + config_text)
    command, env = [sys.executable, "-c", LIST_MODULES], {"HOME": str(directory)}
    output = subprocess.check_output(command, cwd=directory, env=env, text=True)
    return {name for name in output.split() if name.startswith(OPTIONAL_PREFIXES)}


def test_a_plain_gateway_imports_only_the_profile_reader(tmp_path):
    assert list_optional_modules(tmp_path, "") == {"anvil.quality.profile"}


@pytest.mark.parametrize(
    ("config_text", "expected", "unexpected"),
    [
        (LADDER, "anvil.quality.router", "anvil.media.jobs.service"),
        ("[media]", "anvil.media.jobs.service", "anvil.quality.router"),
    ],
    ids=["quality", "media"],
)
def test_a_configured_feature_is_imported_at_start(tmp_path, config_text, expected, unexpected):
    modules = list_optional_modules(tmp_path, config_text)
    assert expected in modules
    assert unexpected not in modules
