"""Evaluation of a real model, and routing by the measured verdict."""

import json
import subprocess
import sys
from urllib.request import Request, urlopen

from anvil.evidence.evaluation.statistics import MIN_SAMPLE_SIZE


def fetch_planning_verdict(gateway):
    body = json.dumps({"model": "planning", "messages": [{"role": "user", "content": "Plan it"}]})
    request = Request(
        f"{gateway.url}/v1/route", body.encode(), {"Content-Type": "application/json"}
    )
    with urlopen(request) as reply:
        [candidate] = json.load(reply)["candidates"]
    return candidate["verdict"], candidate["source"]


def test_a_measured_denial_becomes_stale_when_the_model_is_swapped(llama, anvil, tmp_path):
    def run_anvil(*arguments):
        process = subprocess.run(
            [sys.executable, "-m", "anvil", *arguments, "--json", "-c", "anvil.toml"],
            cwd=tmp_path,
            env={"HOME": str(tmp_path)},
            capture_output=True,
        )
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    small_engine = llama("135M")
    gateway = anvil(f"""
        [[router.tiers]]
        id = "local"
        base_url = "{small_engine.base_url}"
        metadata_source = "upstream"
        [router]
        availability_probe_timeout = 5
        model_routes.llm.primary = "local"
        [quality]
        ladder = ["llm.primary"]
    """)
    evaluation = run_anvil(
        "eval", "--class=planning", f"--samples={MIN_SAMPLE_SIZE}", "--max-tokens=120"
    )
    assert [(row["verdict"], row["samples"]) for row in evaluation["candidate"]] == [
        ("deny", MIN_SAMPLE_SIZE)
    ]
    assert fetch_planning_verdict(gateway) == ("deny", "seeded")

    assert run_anvil("promote", "--profile", "--confirm")["revision"] == 1
    assert fetch_planning_verdict(gateway) == ("deny", "measured")

    small_engine.stop_process()
    llama("360M", port=small_engine.port)
    # Without --confirm this changes nothing, but like each of these commands it probes again.
    run_anvil("rollback")
    assert fetch_planning_verdict(gateway) == ("deny", "stale")
