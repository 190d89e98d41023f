import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from anvil.storage.sqlite_schema import ensure_schema
from anvil.storage.versioned_files import FormatVersionError

SCHEMA = "CREATE TABLE items (name TEXT);"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "test.sqlite"


def open_database(path, schema, version):
    with closing(sqlite3.connect(path)) as database:
        ensure_schema(database, schema, version)


def read_version_and_tables(path):
    with closing(sqlite3.connect(path)) as database:
        [version] = database.execute("PRAGMA user_version").fetchone()
        return version, [name for [name] in database.execute("SELECT name FROM sqlite_schema")]


def test_a_new_database_gets_the_schema_once(path):
    open_database(path, SCHEMA, 3)
    open_database(path, SCHEMA, 3)
    assert read_version_and_tables(path) == (3, ["items"])


@pytest.mark.parametrize("stored_version", [1, 3])
def test_a_database_with_another_version_is_rejected_and_not_modified(path, stored_version):
    open_database(path, SCHEMA, stored_version)
    original_content = path.read_bytes()
    with pytest.raises(FormatVersionError, match=f"has format {stored_version}, .* format 2"):
        open_database(path, SCHEMA, 2)
    assert path.read_bytes() == original_content


def test_a_failed_schema_script_is_rolled_back(path):
    with closing(sqlite3.connect(path)) as database:
        with pytest.raises(sqlite3.OperationalError):
            ensure_schema(database, SCHEMA + SCHEMA, 1)
        assert not database.in_transaction
    assert read_version_and_tables(path) == (0, [])


def test_concurrent_connections_can_create_an_idempotent_schema(path):
    barrier = threading.Barrier(4)

    def create_schema():
        barrier.wait(30)
        open_database(path, "CREATE TABLE IF NOT EXISTS items (name TEXT);", 1)

    with ThreadPoolExecutor(barrier.parties) as pool:
        futures = [pool.submit(create_schema) for _ in range(barrier.parties)]
    assert [future.exception() for future in futures] == [None] * barrier.parties
    assert read_version_and_tables(path) == (1, ["items"])
