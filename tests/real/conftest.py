"""Fixtures that start real servers, and stop them when the test or the module ends."""

from contextlib import ExitStack, contextmanager

import pytest

from anvil.testing.processes import start_anvil
from tests.real.servers import start_llama


@contextmanager
def manage_servers(start_server, directory):
    """Yield `start_server` with `directory` bound, and stop the started servers on exit."""
    with ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(start_server(directory, *args, **kwargs))


@pytest.fixture
def llama(tmp_path):
    """Return `start_llama` with its directory bound."""
    with manage_servers(start_llama, tmp_path / "llama") as start:
        yield start


@pytest.fixture(scope="module")
def module_llama(tmp_path_factory):
    """Return `start_llama` with its directory bound, for module-scoped fixtures."""
    with manage_servers(start_llama, tmp_path_factory.mktemp("llama")) as start:
        yield start


@pytest.fixture
def anvil(tmp_path):
    """Return `start_anvil` with its directory bound. The config is `tmp_path / "anvil.toml"`."""
    with manage_servers(start_anvil, tmp_path) as start:
        yield start
