"""Decode each format with anvil's type, encode it again, and compare the two as plain JSON.

A decoder ignores an unknown field and fills in a default, so only the encoded form shows that a
field was renamed.
"""

import json
from functools import partial

import msgspec
import pytest

from anvil.auth.client_keys import ClientKey
from anvil.evidence.benchmark import BenchmarkResult
from anvil.evidence.client import TimedReply
from anvil.evidence.evaluation.results import EvaluationResult
from anvil.evidence.evaluation.workload import WorkloadEntry
from anvil.evidence.preflight.runner import PreflightResult
from anvil.evidence.revisions import Revision
from anvil.evidence.serving_state import ServingState
from anvil.limits.usage import ClientUsage
from anvil.media.jobs.model import Job
from anvil.models import catalog
from anvil.quality.profile import Measurement
from anvil.storage.replicated_table import TableEntry
from anvil.telemetry.records import DecisionRecord
from anvil.telemetry.request_log import format_log_line
from tests.stored_formats.fixture_files import read_evidence, read_jobs, read_json, read_json_lines


def read_table_entries(name):
    return list(read_json(f"state/{name}.json")["entries"].values())


FORMATS = {
    "keys": (TableEntry[ClientKey], read_table_entries("keys")),
    "usage": (TableEntry[ClientUsage], read_table_entries("usage")),
    "drains": (TableEntry[str | None], read_table_entries("drains")),
    "budget": (TableEntry[int], read_table_entries("budget")),
    "profile": (Measurement, read_json("state/profile.json")["measurements"]),
    "preflight": (PreflightResult, read_evidence("preflight")),
    "benchmark": (BenchmarkResult, read_evidence("benchmark")),
    "evaluation": (EvaluationResult, read_evidence("eval")),
    "revision": (Revision, read_evidence("revision")),
    "response_cache": (tuple[str, TimedReply], read_evidence("answer")),
    "survey": (ServingState, [read_json("survey.json")]),
    "job": (Job, list(read_jobs().values())),
    "decision": (
        DecisionRecord,
        [line["record"] for line in read_json_lines("state/decisions.jsonl")],
    ),
    "capture": (WorkloadEntry, read_json_lines("state/capture.jsonl")),
    "workload": (WorkloadEntry, read_json_lines("workload.jsonl")),
}


@pytest.mark.parametrize(
    ("document_type", "document"),
    [
        pytest.param(document_type, document, id=f"{name}-{index}")
        for name, (document_type, documents) in FORMATS.items()
        for index, document in enumerate(documents)
    ],
)
def test_document_round_trips(document_type, document):
    decoded = msgspec.json.decode(json.dumps(document), type=document_type)
    assert json.loads(msgspec.json.encode(decoded)) == document


def test_catalog_round_trips(deployment, monkeypatch):
    read_catalog = partial(read_json, "cache/anvil/catalog.json", deployment.directory)
    expected = read_catalog()
    monkeypatch.setenv("XDG_CACHE_HOME", deployment.environment["XDG_CACHE_HOME"])
    decoded = catalog.load_catalog()
    (deployment.directory / "cache/anvil/catalog.json").unlink()
    catalog.save_catalog(decoded)
    assert read_catalog() == expected


def test_request_log_line_is_decoded():
    line = read_json_lines("requests.log")[0]
    assert format_log_line(json.dumps(line)).startswith("alice -> anvil/chat -> large: 200 served")
