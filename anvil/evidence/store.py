"""The evidence database: JSON documents, indexed by type and key and returned in insertion order.

Every method blocks on the disk.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from anvil.storage.sqlite_schema import ensure_schema
from anvil.storage.versioned_files import FormatVersionError

FORMAT_VERSION = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS documents (id INTEGER PRIMARY KEY, kind TEXT, key TEXT, body BLOB);
CREATE INDEX IF NOT EXISTS by_key ON documents (kind, key);
"""


class EvidenceStoreError(Exception):
    """The database cannot be used. The message includes its path and the reason."""


class EvidenceStore:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "evidence.sqlite3"

    def add_document(self, document_type: str, key: str, body: bytes) -> None:
        with self._open_database(should_create=True) as database:
            database.execute(
                "INSERT INTO documents VALUES (NULL, ?, ?, ?)", (document_type, key, body)
            )

    def find_documents(self, document_type: str, key: str) -> list[bytes]:
        with self._open_database() as database:
            query = "SELECT body FROM documents WHERE kind = ? AND key = ? ORDER BY id"
            return [body for (body,) in database.execute(query, (document_type, key))]

    def delete_documents(self, document_type: str, key: str) -> None:
        with self._open_database() as database:
            database.execute("PRAGMA secure_delete = ON")  # Cached responses hold reply text.
            database.execute(
                "DELETE FROM documents WHERE kind = ? AND key = ?", (document_type, key)
            )

    @contextmanager
    def _open_database(self, *, should_create: bool = False) -> Iterator[sqlite3.Connection]:
        """Yield a connection, and commit on success. Raise `EvidenceStoreError` on failure.

        Without `should_create`, a missing file is replaced by an empty in-memory database. A
        reader may run as a different user than the service, and would own any file it created.
        """
        try:
            if should_create:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.path.touch(0o600)
            database_path = self.path if self.path.exists() else ":memory:"
            with closing(sqlite3.connect(database_path)) as database, database:
                ensure_schema(database, _SCHEMA, FORMAT_VERSION)
                yield database
        except FormatVersionError as error:
            raise EvidenceStoreError(f"{self.path} {error}") from None
        except (OSError, sqlite3.Error) as error:
            raise EvidenceStoreError(f"{self.path} cannot be used: {error}") from None
