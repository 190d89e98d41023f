"""Receiving a child service's readiness notification."""

import tempfile
from pathlib import Path

import pytest
from pytest_twisted import ensureDeferred
from twisted.internet import reactor
from twisted.internet.defer import Deferred

from anvil.service import systemd
from anvil.service.readiness import listen_for_readiness


@pytest.mark.parametrize("directory_name", ["", "x" * 120], ids=["ordinary", "long"])
@ensureDeferred
async def test_only_a_ready_notification_is_reported(tmp_path, monkeypatch, directory_name):
    (tmp_path / directory_name).mkdir(exist_ok=True)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / directory_name))
    ready = Deferred().addTimeout(30, reactor)
    async with listen_for_readiness(reactor, ready.callback) as path:
        assert Path(path).parent.stat().st_mode & 0o777 == 0o700
        monkeypatch.setenv("NOTIFY_SOCKET", path)
        systemd.send_notification("X_ANVIL_URLS=http://127.0.0.1:1")
        systemd.send_notification("READY=1", "X_ANVIL_URLS=http://127.0.0.1:2")
        assert await ready == "http://127.0.0.1:2"
    assert not Path(path).parent.exists()
