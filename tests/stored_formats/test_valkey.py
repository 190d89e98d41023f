"""During a rolling upgrade, gateways of two releases share one Valkey server."""

import json
import shutil
import socket

import pytest

from anvil.testing.processes import find_free_port
from tests.stored_formats.deployment import CLIENT_KEYS, wait_until
from tests.stored_formats.fixture_files import read_json

VALKEY_PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")
STORED_KEYS = read_json("valkey.json")
TABLE_NAMES = ("keys", "usage", "drains", "budget")

RESTORE_SCRIPT = """
for key, entry in pairs(cjson.decode(ARGV[1])) do
  if entry.type == "hash" then
    for field, value in pairs(entry.value) do redis.call("HSET", key, field, value) end
  elseif entry.type == "string" then
    redis.call("SET", key, entry.value)
  else
    redis.call(entry.type == "set" and "SADD" or "RPUSH", key, unpack(entry.value))
  end
end
return "null"
"""
COMMAND_SCRIPT = "return cjson.encode(redis.call(unpack(ARGV)))"

pytestmark = pytest.mark.skipif(not VALKEY_PROGRAM, reason="needs valkey-server or redis-server")


def run_script(port, script, *arguments):
    """Run a Lua script that returns JSON text, and return the decoded value."""
    words = [word.encode() for word in ("EVAL", script, "0", *arguments)]
    bulk_strings = b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in words)
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(b"*%d\r\n%b" % (len(words), bulk_strings))
        with connection.makefile("rb") as reply:
            header = reply.readline()
            assert header.startswith(b"$"), header
            return json.loads(reply.read(int(header[1:])))


def read_table(port, name):
    items = list(run_script(port, COMMAND_SCRIPT, "HGETALL", f"anvil:1:table:{name}"))
    return dict(zip(items[::2], map(json.loads, items[1::2]), strict=True))


@pytest.fixture
def valkey_port(deployment):
    port = find_free_port()
    command = [VALKEY_PROGRAM, "--bind", "127.0.0.1", "--port", port, "--save", ""]
    process = deployment.start_process(command, port)
    wait_until(lambda: "Ready to accept connections" in process.log_path.read_text())
    deployment.append_config(f'[cluster]\nvalkey_url = "valkey://127.0.0.1:{port}"')
    return port


def test_gateway_writes_the_stored_entries(deployment, valkey_port):
    expected = {
        name: {
            field: json.loads(text)
            for field, text in STORED_KEYS[f"anvil:1:table:{name}"]["value"].items()
        }
        for name in TABLE_NAMES
    }
    deployment.start_gateway()
    wait_until(lambda: read_table(valkey_port, "keys"))
    assert {name: read_table(valkey_port, name) for name in TABLE_NAMES} == expected


def test_gateway_without_state_reads_the_stored_entries(deployment, valkey_port):
    shutil.rmtree(deployment.directory / "state")
    run_script(valkey_port, RESTORE_SCRIPT, json.dumps(STORED_KEYS))
    deployment.start_gateway()
    wait_until(lambda: deployment.send_request("/v1/key", token=CLIENT_KEYS["alice"]).status == 200)
    key = deployment.send_request("/v1/key", token=CLIENT_KEYS["alice"]).json
    assert (key["max_concurrency"], key["usage"]["prompt_tokens"]) == (2, 1104)
    assert deployment.get_tier_status("spare")["drain_reason"] == "Driver upgrade"
    assert deployment.get_tier_status("cloud")["budget"]["spent_usd"] == 0.018186

    # The other gateway's lease holds two requests on tier small, which is alice's limit.
    assert deployment.get_tier_status("small")["active_elsewhere"] == 2
    assert deployment.send_chat("llm.cloud", CLIENT_KEYS["alice"]).status == 429

    assert deployment.send_chat("llm.large", CLIENT_KEYS["bob"]).status == 200
    assert run_script(valkey_port, COMMAND_SCRIPT, "LLEN", "anvil:1:rate:bob") == 1
