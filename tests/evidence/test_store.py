"""The SQLite store of evidence documents."""

import sqlite3
import stat
from contextlib import closing

import pytest

from anvil.evidence.store import EvidenceStore, EvidenceStoreError


def test_documents_are_returned_in_order_from_a_private_file(tmp_path):
    store = EvidenceStore(tmp_path)
    assert (store.find_documents("eval", ""), list(tmp_path.iterdir())) == ([], [])
    for key, body in [("a", b"2"), ("b", b"3"), ("a", b"1")]:
        store.add_document("answer", key, body)
    store.delete_documents("answer", "b")
    assert [store.find_documents("answer", key) for key in "ab"] == [[b"2", b"1"], []]
    assert stat.S_IMODE(store.path.stat().st_mode) == 0o600


def test_a_newer_format_or_a_corrupt_file_is_reported_and_not_modified(tmp_path):
    store = EvidenceStore(tmp_path)
    with closing(sqlite3.connect(store.path)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(EvidenceStoreError, match="has format 2"):
        store.add_document("eval", "", b"{}")
    store.path.write_bytes(b"not a database" * 100)
    with pytest.raises(EvidenceStoreError, match="cannot be used"):
        store.add_document("eval", "", b"{}")
    assert store.path.read_bytes() == b"not a database" * 100
