"""Helpers that run `anvil up` in a separate process group with a fresh HOME."""

import json
import subprocess
import sys
import time
from urllib.request import ProxyHandler, Request, build_opener

from anvil.testing.processes import ServerProcess, find_free_port
from tests.multiplexer.base import build_chat_body, build_tier_toml

ANVIL_COMMAND = [sys.executable, "-m", "anvil"]


def start_anvil_up(home_directory, port, *options, env=None):
    up_process = ServerProcess([*ANVIL_COMMAND, "up", *options], port, home_directory, env)
    up_process.wait_until_ready("/healthz")
    wait_until(lambda: "Ctrl-C stops it" in up_process.log_path.read_text())
    return up_process


def write_config(home_directory, recipes, names):
    """Write a tier and an alias for each of `names`.

    Return the gateway's port and the multiplexer's URL.
    """
    port, listen = find_free_port(), f"127.0.0.1:{find_free_port()}"
    tiers = "".join(build_tier_toml(name, f"http://{listen}") for name in names)
    routes = "".join(f'llm.{name} = "{name}"\n' for name in names)
    path = home_directory / ".config/anvil/anvil.toml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f'[server]\nlisten = "127.0.0.1:{port}"\n{tiers}\n[router.model_routes]\n{routes}'
        f'[serves]\nlisten = "{listen}"\n{recipes}'
    )
    return port, f"http://{listen}"


def run_command(home_directory, *arguments):
    env = {"HOME": str(home_directory)}
    return subprocess.run(
        [*ANVIL_COMMAND, *arguments], env=env, capture_output=True, text=True, timeout=90
    )


def open_url(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = Request(url, data, {"Content-Type": "application/json"})
    return build_opener(ProxyHandler({})).open(request, timeout=300)


def fetch_json(url, body=None):
    with open_url(url, body) as response:
        return json.load(response)


def send_chat(up_process, alias, **fields):
    response = fetch_json(
        f"{up_process.base_url}/chat/completions", build_chat_body(alias, **fields)
    )
    return response["choices"][0]["message"]["content"]


def list_descendants(pid):
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True)
    parents = dict(map(int, line.split()) for line in listing.splitlines())
    pids = [pid]
    for ancestor in pids:
        pids.extend(child for child, parent in parents.items() if parent == ancestor)
    return pids[1:]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
