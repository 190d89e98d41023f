import json
import time

import pytest
from pytest_twisted import ensureDeferred
from twisted.internet import reactor
from twisted.internet.defer import CancelledError, gatherResults

from anvil.storage.replicated_table import ReplicatedTable


@pytest.fixture
def table(tmp_path):
    return ReplicatedTable("budget", tmp_path / "budget.json", int, reactor, time.time)


def read_total(directory):
    return json.loads((directory / "budget.json").read_text())["entries"]["total"]["value"]


@ensureDeferred
async def test_every_save_completes_when_many_share_one_write(table, tmp_path):
    saves = []
    for total in range(2000):
        table.set_value("total", total)
        saves.append(table.schedule_save())
    assert all(await gatherResults(saves).addTimeout(30, reactor))
    assert read_total(tmp_path) == 1999


@ensureDeferred
async def test_a_cancelled_save_does_not_overwrite_a_later_one(table, tmp_path):
    table.set_value("total", 1)
    cancelled = table.schedule_save()
    cancelled.cancel()
    with pytest.raises(CancelledError):
        await cancelled
    table.set_value("total", 2)
    await table.save_changes()
    assert read_total(tmp_path) == 2
