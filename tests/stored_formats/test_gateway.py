"""A gateway that starts on version 1 state, checked only through HTTP, the CLI and its files."""

import re
from hashlib import sha256

import pytest

from tests.stored_formats.deployment import CLIENT_KEYS, OPERATOR_TOKEN, wait_until
from tests.stored_formats.fixture_files import (
    EVIDENCE_DATABASE,
    FIXTURE_DIRECTORY,
    JOB_DATABASE,
    query_database,
    read_evidence,
    read_jobs,
    read_json,
    read_json_lines,
)

ALICE_KEY = CLIENT_KEYS["alice"]
JOBS = read_jobs()
RECORDS = {
    line["record"]["request_id"]: line["record"]
    for line in read_json_lines("state/decisions.jsonl")
}


def select_fields(actual, expected):
    """Return `actual` with only the fields of `expected`, since the API may add derived fields."""
    if isinstance(expected, dict):
        return {name: select_fields(actual[name], value) for name, value in expected.items()}
    if isinstance(expected, list):
        return [select_fields(*pair) for pair in zip(actual, expected, strict=True)]
    return actual


def call_rpc(gateway, path, method, parameters):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": parameters}
    return gateway.send_request(path, body, ALICE_KEY, {"A2A-Version": "1.0"}).json["result"]


def call_tool(gateway, name, **arguments):
    result = call_rpc(gateway, "/mcp", "tools/call", {"name": name, "arguments": arguments})
    return result["structuredContent"]


def test_key_has_its_permissions_limits_and_usage(gateway):
    expected = {
        "name": "alice",
        "models": ["chat", "image.blank", "llm.cloud", "llm.small"],
        "cloud": True,
        "capture": True,
        "max_concurrency": 2,
        "requests_per_minute": 30,
        "expires_at": 4102444800,
        "usage": {
            "requests": 3,
            "prompt_tokens": 1104,
            "cached_tokens": 116,
            "completion_tokens": 214,
            "cost_usd": 0.006,
            "last_used_at": RECORDS["tools"]["started_at"],
        },
    }
    actual = gateway.send_request("/v1/key", token=ALICE_KEY).json
    assert select_fields(actual, expected) == expected


@pytest.mark.parametrize(("name", "expected_status"), [("bob", 200), ("carol", 401), ("dave", 401)])
def test_only_active_keys_authenticate(gateway, name, expected_status):
    assert gateway.send_request("/v1/key", token=CLIENT_KEYS[name]).status == expected_status


def test_cli_lists_key_states(gateway):
    states = {key["name"]: key["state"] for key in gateway.run_cli("keys", "list")}
    assert states == {"alice": "active", "bob": "active", "carol": "revoked", "dave": "expired"}


def test_key_limits_are_enforced(deployment):
    deployment.start_gateway()
    assert deployment.send_chat("llm.large", ALICE_KEY).status == 403
    statuses = [deployment.send_chat("llm.large", CLIENT_KEYS["bob"]).status for _ in range(3)]
    assert statuses == [200, 200, 429]


@pytest.mark.parametrize(
    ("tier_id", "expected"),
    [
        ("small", {"state": "up", "drain_reason": None}),
        ("spare", {"state": "drained", "drain_reason": "Driver upgrade"}),
        ("pool", {"members": [{"drain_reason": None}, {"drain_reason": "Failed preflight"}]}),
        ("cloud", {"budget": {"spent_usd": 0.018186, "max_usd_per_day": 5}}),
    ],
)
def test_status_shows_drains_and_spending(gateway, tier_id, expected):
    assert select_fields(gateway.get_tier_status(tier_id), expected) == expected


@pytest.mark.parametrize(
    ("preset", "expected_alias", "verdict", "score"),
    [("chat", "llm.small", "allow", 1), ("review", "llm.large", "deny", 0.0625)],
)
def test_route_uses_measured_verdicts(gateway, preset, expected_alias, verdict, score):
    expected = [
        {"alias": "llm.small", "source": "measured", "verdict": verdict, "score": score},
        {"alias": "llm.large", "source": "measured", "verdict": "allow", "score": 1},
    ]
    body = {"model": preset, "messages": [{"role": "user", "content": "Hello"}]}
    decision = gateway.send_request("/v1/route", body).json
    assert decision["alias"] == expected_alias
    assert select_fields(decision["candidates"][:2], expected) == expected


@pytest.mark.parametrize("request_id", RECORDS)
def test_request_is_found_in_decision_log(gateway, request_id):
    expected = RECORDS[request_id]
    actual = gateway.send_request(f"/v1/requests/{expected['gateway_request_id']}").json["record"]
    assert select_fields(actual, expected) == expected


def test_capture_is_served(gateway):
    response = gateway.send_request("/v1/admin/capture", token=OPERATOR_TOKEN)
    assert response.body == (FIXTURE_DIRECTORY / "state/capture.jsonl").read_bytes()


def test_rotated_files_are_read(deployment):
    state_directory = deployment.directory / "state"
    (state_directory / "decisions.jsonl").rename(state_directory / "decisions.jsonl.1")
    capture_path = (state_directory / "capture.jsonl").rename(state_directory / "capture.old.jsonl")
    deployment.start_gateway()
    request_path = f"/v1/requests/{RECORDS['failed']['gateway_request_id']}"
    assert deployment.send_request(request_path).status == 200
    response = deployment.send_request("/v1/admin/capture", token=OPERATOR_TOKEN)
    assert response.body == capture_path.read_bytes()


def test_new_lines_have_the_stored_fields(deployment):
    expected = read_json_lines("state/capture.jsonl")[2]
    fields = {name: expected[name] for name in expected.keys() - {"version", "work_class"}}
    with deployment.start_gateway() as process:
        deployment.send_chat("llm.small", ALICE_KEY, **fields)
    assert read_json_lines("state/capture.jsonl", deployment.directory)[-1] == expected
    record = read_json_lines("state/decisions.jsonl", deployment.directory)[-1]["record"]
    assert record.keys() == RECORDS["tools"].keys()
    [log_line] = re.findall(r'\{"id":.*', process.log_path.read_text())
    assert re.findall(r'"(\w+)":', log_line) == list(read_json_lines("requests.log")[0])


def test_cli_lists_revision_history(gateway):
    expected = [
        revision for revision in read_evidence("revision") if revision["state"] == "applied"
    ]
    assert [revision["number"] for revision in expected] == [1, 2, 3, 4, 5]
    assert gateway.run_cli("rollback", "--history") == expected


def test_rollback_undoes_stored_verdict_changes_and_alias_move(deployment):
    deployment.start_gateway()
    deployment.run_cli("rollback", "--confirm")
    measurements = read_json("state/profile.json", deployment.directory)["measurements"]
    assert [measurement["samples"] for measurement in measurements] == [16, 16, 16, 16]
    deployment.run_cli("rollback", "--confirm")
    assert read_json("state/profile.json", deployment.directory)["measurements"] == []
    moves = deployment.run_cli("rollback", "--confirm")["change"]["moves"]
    assert moves == [{"alias": "llm.primary", "before": "large", "after": "small"}]
    assert "llm.primary" in deployment.get_tier_status("small")["aliases"]


def test_promotion_cites_stored_preflight_and_benchmark(gateway):
    proposal = gateway.run_cli("promote", "llm.small", "--to", "large")
    preflight_line, benchmark_line = proposal["evidence"]
    assert read_evidence("preflight")[-1]["at"] in preflight_line
    assert read_evidence("benchmark")[0]["at"] in benchmark_line


def test_check_warns_only_about_the_member_that_failed_preflight(deployment):
    warnings = str(deployment.run_cli("check")["warnings"])
    assert re.findall(r"router\.tiers\[2]\.replicas\[(\d)]", warnings) == ["1"]


def test_cli_shows_last_evaluation(gateway):
    assert gateway.run_cli("eval", "--last")["eval"] == read_evidence("eval")[-1]


def test_interrupted_evaluation_requests_only_the_missing_response(deployment):
    deployment.start_gateway()
    deployment.run_cli("eval", "llm.large", "--class", "chat", "--samples", "3", "--seed", "5")
    assert len(deployment.upstream.inference_requests) == 1


@pytest.mark.parametrize("state", ["completed", "failed", "canceled"])
def test_ended_job_has_its_state_and_error(gateway, state):
    job = call_tool(gateway, "media_job_status", job_id=JOBS[state]["id"])
    assert (job["state"], job["error"]) == (state, JOBS[state]["error"])


@pytest.mark.parametrize("state", ["queued", "running", "collecting"])
def test_open_job_is_resumed(gateway, state):
    def get_job():
        return call_tool(gateway, "media_job_status", job_id=JOBS[state]["id"])

    wait_until(lambda: get_job()["expires_at"])
    assert get_job()["state"] == "completed"
    prompt_ids = [prompt["prompt_id"] for prompt in gateway.upstream.submitted_prompts]
    assert prompt_ids.count(JOBS[state]["prompt_id"]) == (1 if state == "queued" else 0)


def test_artifact_is_downloaded_from_its_original_url(gateway):
    [stored] = JOBS["completed"]["artifacts"]
    path = f"/artifacts/{stored['id']}"
    [artifact] = call_tool(gateway, "media_job_status", job_id=JOBS["completed"]["id"])["artifacts"]
    assert artifact["url"] == f"http://127.0.0.1:{gateway.port}{path}"
    assert sha256(gateway.send_request(path, token=ALICE_KEY).body).hexdigest() == stored["sha256"]


def test_repeated_mcp_call_returns_the_stored_job(gateway):
    arguments = {"parameters": {"color": 0xFF8800}, "idempotency_key": "completed"}
    job = call_tool(gateway, "media_workflow_run", workflow_id="image.blank", **arguments)
    assert job["job_id"] == JOBS["completed"]["id"]


def test_repeated_a2a_message_returns_the_stored_job(gateway):
    """Without an idempotency key, the key is a hash of the message's field names and values."""
    [expected_id] = (job["id"] for job in JOBS.values() if job["context_id"] == "context-1")
    data = {"workflowId": "image.blank", "version": "v1", "parameters": {"color": 255}}
    message = {"messageId": "message-1", "contextId": "context-1", "parts": [{"data": data}]}
    result = call_rpc(gateway, "/a2a", "SendMessage", {"message": message})
    assert result["task"]["id"] == expected_id


@pytest.mark.parametrize("name", [EVIDENCE_DATABASE, JOB_DATABASE])
def test_new_database_has_the_stored_columns(deployment, name):
    (deployment.directory / name).unlink()
    with deployment.start_gateway():
        deployment.send_request("/v1/admin/evidence/eval", {"document": {}}, OPERATOR_TOKEN)
        deployment.send_request("/v1/media/jobs")
    query = """
        SELECT user_version, tables.name, columns.name, columns.type
        FROM pragma_user_version, sqlite_master AS tables, pragma_table_info(tables.name) AS columns
        ORDER BY tables.name, columns.cid
    """
    expected = query_database(name, query)
    assert query_database(name, query, directory=deployment.directory) == expected
