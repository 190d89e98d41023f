"""Read the committed files as plain JSON and SQL, without any of anvil's code."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

FIXTURE_DIRECTORY = Path(__file__).with_name("version_1")
EVIDENCE_DATABASE = "state/evidence.sqlite3"
JOB_DATABASE = "state/media/jobs.sqlite"


def read_json(name, directory=FIXTURE_DIRECTORY):
    return json.loads((directory / name).read_bytes())


def read_json_lines(name, directory=FIXTURE_DIRECTORY):
    return [json.loads(line) for line in (directory / name).read_bytes().splitlines()]


def query_database(name, query, *parameters, directory=FIXTURE_DIRECTORY):
    """Return the rows of `query`. `immutable` prevents locks and journal files."""
    uri = f"{(directory / name).as_uri()}?immutable=1"
    with closing(sqlite3.connect(uri, uri=True)) as database:
        return database.execute(query, parameters).fetchall()


def read_evidence(document_type):
    query = "SELECT body FROM documents WHERE kind = ? ORDER BY id"
    return [json.loads(body) for [body] in query_database(EVIDENCE_DATABASE, query, document_type)]


def read_jobs():
    """Return the jobs by idempotency key, which names the job's state unless A2A derived it."""
    rows = query_database(JOB_DATABASE, "SELECT idempotency_key, job FROM jobs ORDER BY rowid")
    return {idempotency_key: json.loads(job) for idempotency_key, job in rows}
