import pytest

from tests.stored_formats.deployment import StoredDeployment


@pytest.fixture
def deployment(tmp_path):
    """Yield a private copy of the fixture, with no process started."""
    with StoredDeployment(tmp_path) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """Yield a running deployment, for tests that change nothing that another test reads."""
    with StoredDeployment(tmp_path_factory.mktemp("gateway")) as deployment:
        deployment.start_gateway()
        yield deployment
