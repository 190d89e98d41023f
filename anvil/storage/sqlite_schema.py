"""Schema creation and the format version check for SQLite databases."""

import sqlite3

from anvil.storage.versioned_files import check_format_version


def ensure_schema(database: sqlite3.Connection, schema: str, expected_version: int) -> None:
    """Run the SQL script `schema` on a new database, or check the version of an existing one.

    The version is `PRAGMA user_version`, which is set in the same transaction as the schema. If it
    is not `expected_version`, raise `FormatVersionError` and write nothing.
    """
    [actual_version] = database.execute("PRAGMA user_version").fetchone()
    if actual_version == 0:
        # IMMEDIATE waits for another writer. A deferred transaction would fail with SQLITE_BUSY.
        with database:
            database.executescript(
                f"BEGIN IMMEDIATE; {schema}; PRAGMA user_version = {expected_version};"
            )
    else:
        check_format_version(actual_version, expected_version)
