"""Session-wide test setup: the reactor, Hypothesis profiles, signals and test order."""

import os
import signal
import unittest

from hypothesis import HealthCheck, settings

from anvil.wire.twisted_internals import install_reactor

# Use the services' reactor, so that code that reads its monotonic clock as a date fails its tests.
install_reactor()

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), derandomize=False, max_examples=20_000
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# A background job or nohup ignores these signals, and child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_collection_modifyitems(items):
    """Run trial cases first: they report a dirty reactor once pytest-twisted has started it."""
    items.sort(key=lambda item: not issubclass(item.cls or object, unittest.TestCase))
