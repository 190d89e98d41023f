"""Tests of the relay benchmark: reply validation, ratios between gateways, and the command."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from benchmarks import process_stats, relay, report
from benchmarks.chart import render_chart
from benchmarks.client import InvalidReplyError
from benchmarks.engine import BenchmarkEngine
from benchmarks.traffic import CHAT, END_MARKER, MESSAGES, RESPONSES, build_agent_turn
from benchmarks.workloads import WORKLOADS, BenchmarkTarget, OpenStreamsWorkload

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Requires Linux's /proc")

FEW_STREAMS = OpenStreamsWorkload(stream_count=3, tokens_per_second=200, duration_s=1)
ROUNDS = {
    "agent": {
        "anvil": [{"cpu_us": 100}, {"cpu_us": 900}, {"cpu_us": 200}],
        "vllm-router": [{"cpu_us": 1000}],
        "sglang-router": [{"cpu_us": 800}],
        "litellm": [{"cpu_us": 30000}],
    },
    "agent-messages": {"anvil": [{"cpu_us": 400}]},
}


class CorruptingEngine(BenchmarkEngine):
    """Simulates a gateway that replaces bytes in the request or in the reply."""

    def __init__(self, request_replacement=(b"", b""), reply_replacement=(b"", b"")):
        super().__init__()
        self.request_replacement, self.reply_replacement = request_replacement, reply_replacement

    def handle_request(self, path, body):
        writes = super().handle_request(path, body.replace(*self.request_replacement, 1))
        return ((data.replace(*self.reply_replacement), delay_s) for data, delay_s in writes)


async def run_workload(workload, engine):
    await engine.start_server()
    try:
        return await workload.run_round(BenchmarkTarget(engine.port, None, engine), scale=0.05)
    finally:
        engine.stop_server()


@pytest.mark.parametrize(
    ("workload", "replacements", "message"),
    [
        (
            WORKLOADS["agent"],
            {"request_replacement": (END_MARKER.encode(), b"")},
            "texts reached the engine",
        ),
        (WORKLOADS["small"], {"reply_replacement": (b"word3", b"wordX")}, "changed the reply"),
        (WORKLOADS["bursts"], {"reply_replacement": (b"word777", b"word778")}, "changed the reply"),
        (WORKLOADS["bursts"], {"reply_replacement": (b"[DONE]", b"      ")}, "changed the reply"),
        (FEW_STREAMS, {"reply_replacement": (b" 2@", b" 3@")}, "token 3 in place of token 2"),
        (FEW_STREAMS, {"reply_replacement": (b" end", b"    ")}, "lost the end"),
    ],
)
def test_a_changed_request_or_reply_is_detected(workload, replacements, message):
    with pytest.raises(InvalidReplyError, match=message):
        asyncio.run(run_workload(workload, CorruptingEngine(**replacements)))


def test_the_agent_turn_is_the_same_250_kb_in_every_dialect():
    bodies = [
        dialect.encode_request(build_agent_turn(), stream=True)
        for dialect in (CHAT, MESSAGES, RESPONSES)
    ]
    assert all(250_000 <= len(body) < 255_000 for body in bodies)
    assert len({body.count(END_MARKER.encode()) for body in bodies}) == 1


def test_cpu_seconds_match_os_times():
    assert process_stats.read_cpu_seconds(os.getpid()) == pytest.approx(
        sum(os.times()[:2]), abs=0.1
    )


def test_translation_is_compared_with_the_best_routers_passthrough_cost():
    passthrough, translated = report.build_rows(ROUNDS)
    assert (passthrough.anvil_to_rust, passthrough.litellm_to_anvil) == (0.25, 150)
    assert (translated.anvil_to_rust, translated.litellm_to_anvil) == (0.5, None)
    svg = ElementTree.fromstring(render_chart([passthrough, translated], list(ROUNDS["agent"])))
    assert {"200", "30,000", "800", "800*"} <= set(svg.itertext())


def test_the_table_has_a_ratio_column_only_with_a_baseline():
    rounds = {"agent-messages": {"anvil": [{"cpu_us": 300}], "baseline": [{"cpu_us": 400}]}}
    rows = list(report.build_rows(rounds))

    def get_columns(gateways):
        table = report.build_table(rows, gateways)
        return {column.header: list(column.cells) for column in table.columns}

    assert get_columns(["anvil", "baseline"])["anvil/baseline"] == ["0.75"]
    assert "anvil/baseline" not in get_columns(["anvil"])


def test_a_baseline_without_anvil_is_a_usage_error(tmp_path):
    result = CliRunner().invoke(relay.main, ["--baseline", str(tmp_path)])
    assert result.exit_code == 2
    assert "has no bin/anvil" in result.output


def run_relay_command(output_directory, *options):
    """Run one round against anvil, and return the rows of the `--json` output."""
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("Requires two cores")
    json_path = output_directory / "metrics.json"
    command = [sys.executable, "-m", "benchmarks.relay", "--gateways", "anvil", "--rounds", "1"]
    command += [*options, "--json", json_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return json.loads(json_path.read_text())["rows"]


def test_the_command_measures_anvil(tmp_path):
    rows = run_relay_command(tmp_path, "--only", "agent,paced")
    measured = [row["workload"] for row in rows if row["medians"]["anvil"] > 0]
    assert measured == ["agent", "paced", "idle"]


def test_the_baseline_is_started_from_its_virtual_environment(tmp_path):
    bin_directory, marker_path = tmp_path / "venv/bin", tmp_path / "started"
    bin_directory.mkdir(parents=True)
    (bin_directory / "anvil").touch()
    twistd_path = bin_directory / "twistd"
    twistd_path.write_text(f'#!/bin/sh\n: > "{marker_path}"\nexec "{sys.prefix}/bin/twistd" "$@"\n')
    twistd_path.chmod(0o755)
    options = ["--only", "agent-messages", "--baseline", bin_directory.parent]
    row, _ = run_relay_command(tmp_path, *options)
    assert marker_path.exists()
    assert list(row["medians"]) == ["anvil", "baseline"]
    assert row["passed_through"] == []
