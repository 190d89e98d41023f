"""Two real llama-server recipes on one GPU, behind the gateway."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

from anvil.config.loader import load_config
from anvil.models.cache import get_cache_directory
from anvil.provisioning.engine_install import install_engine
from anvil.testing.processes import find_free_port
from tests.cli.up_process import (
    fetch_json,
    list_descendants,
    open_url,
    send_chat,
    start_anvil_up,
    wait_until,
    write_config,
)
from tests.multiplexer.base import build_chat_body, build_recipe_toml
from tests.multiplexer.test_process import is_running
from tests.real.servers import get_model_path

MODELS = {"small": "135M", "large": "360M"}
# Records each engine's start and exit in the file `history`.
WRAPPER_SCRIPT = 'echo +$0 >> history; trap : TERM; "$@"; echo -$0 >> history'


def start_two_recipes(directory, settings=""):
    server_path = install_engine(should_use_gpu=False).server_path
    recipes = settings
    for name, model in MODELS.items():
        server = [server_path, "-m", get_model_path(model), "--port", "{port}"]
        # The grammar makes each engine reply with its name, which identifies it.
        flags = ["-c", 2048, "-np", 4, "-t", 1, "--offline", "--grammar", f'root ::= "{name}"']
        recipes += build_recipe_toml(
            name, command=["/bin/sh", "-c", WRAPPER_SCRIPT, name, *map(str, server + flags)]
        )
    port, _ = write_config(directory, recipes, MODELS)
    return start_anvil_up(directory, port)


def fetch_streamed_text(gateway, name):
    body = build_chat_body(f"llm.{name}", stream=True, max_tokens=8)
    with open_url(f"{gateway.base_url}/chat/completions", body) as reply:
        *events, last_event = reply.read().decode().strip().split("\n\n")
    assert last_event == "data: [DONE]"
    choices = [choice for event in events for choice in json.loads(event[6:])["choices"]]
    return "".join(choice["delta"].get("content") or "" for choice in choices)


def send_alternating_requests(directory, concurrency, settings=""):
    """Send 24 requests, starting with no model loaded, and return the number of loads."""
    names = list(MODELS) * 12
    with (
        start_two_recipes(directory, settings) as gateway,
        ThreadPoolExecutor(concurrency) as executor,
    ):
        start_time = time.monotonic()
        assert list(executor.map(lambda name: fetch_streamed_text(gateway, name), names)) == names
        duration_s = time.monotonic() - start_time
    history = (directory / ".config/anvil/history").read_text().split()
    assert [f"-{event[1:]}" for event in history[::2]] == history[1::2]  # Never both running.
    print(f"{concurrency} at once: {duration_s:.1f} s, {len(history) // 2} loads")
    return len(history) // 2


def test_alternating_requests_share_loads(tmp_path):
    assert send_alternating_requests(tmp_path, concurrency=24) <= 4


def test_a_swap_for_each_request_truncates_no_reply(tmp_path):
    assert send_alternating_requests(tmp_path, concurrency=1, settings="turn_s = 0") == 24


def test_a_cold_recipe_knows_its_context_and_no_engine_outlives_a_sigkill(tmp_path):
    with start_two_recipes(tmp_path) as gateway:
        serves = load_config(tmp_path / ".config/anvil/anvil.toml").serves
        [cold] = fetch_json(f"{serves.url}/small/v1/models")["data"]
        assert not (tmp_path / ".config/anvil/history").exists()
        assert send_chat(gateway, "llm.small", max_tokens=8) == "small"
        [warm] = fetch_json(f"{serves.url}/small/v1/models")["data"]
        assert warm["meta"]["n_params"] and warm["meta"].items() >= cold["meta"].items()
        assert cold["meta"]["n_ctx"] == 512
        process_tree = list_descendants(gateway.process.pid)
        [multiplexer] = [pid for pid in process_tree if len(list_descendants(pid)) == 3]
        os.kill(multiplexer, signal.SIGKILL)
        assert gateway.process.wait(60) == 1
    wait_until(lambda: not any(map(is_running, process_tree)))


def test_up_serves_a_gguf_file(tmp_path):
    port, env = find_free_port(), {"XDG_CACHE_HOME": str(get_cache_directory().parent)}
    addresses = (
        "--listen",
        f"127.0.0.1:{port}",
        "--serves-listen",
        f"127.0.0.1:{find_free_port()}",
    )
    with start_anvil_up(
        tmp_path, port, "--model", get_model_path("135M"), *addresses, env=env
    ) as gateway:
        assert send_chat(gateway, "llm.primary", max_tokens=4)
