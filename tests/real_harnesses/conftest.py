"""A guard that exits pytest if there is any route other than loopback."""

from pathlib import Path

import pytest


@pytest.fixture(autouse=True, scope="session")
def require_loopback_only():
    ipv4 = Path("/proc/net/route").read_text().splitlines()[1:]
    ipv6 = Path("/proc/net/ipv6_route").read_text().splitlines()
    if ipv4 or any(route.split()[-1] != "lo" for route in ipv6):
        pytest.exit("These clients must have no network. Run `make test-harnesses`.", 1)
