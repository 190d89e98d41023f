"""`anvil up` as a process: config generation, readiness, and shutdown of its children."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from anvil.testing.processes import ServerProcess, find_free_port
from tests.cli.up_process import (
    fetch_json,
    list_descendants,
    open_url,
    run_command,
    send_chat,
    start_anvil_up,
    wait_until,
    write_config,
)
from tests.multiplexer.base import build_chat_body, build_recipe_toml
from tests.multiplexer.test_process import is_running

GETTING_STARTED = Path(__file__).parents[2] / "docs/getting-started.md"
RED_RECIPE_TOML = build_recipe_toml("red", 'gpu = "gpu0"\ncontext_limit = 2000')


@pytest.fixture
def engine(tmp_path):
    port = find_free_port()
    arguments = [sys.executable, "-m", "anvil.testing", "--port", port, "--text", "Paris."]
    with ServerProcess(arguments, port, tmp_path / "engine").wait_until_ready("/health") as process:
        yield process


def add_second_tier(text, url):
    """Return the config `text` with the second tier from getting-started.md, served at `url`."""
    section = GETTING_STARTED.read_text().partition("## Add a second tier")[2]
    tier, routes = re.findall(r"```toml\n(.*?)```", section, re.DOTALL)[0].split("\n\n")
    heading, *_, alias = routes.splitlines()
    return text.replace(heading, f"{heading}\n{alias}") + tier.replace("http://127.0.0.1:8081", url)


def test_a_first_run_finds_an_engine_and_an_edited_config_is_never_replaced(tmp_path, engine):
    port, config = find_free_port(), tmp_path / ".config/anvil/anvil.toml"
    listen = ("--listen", f"127.0.0.1:{port}")
    with start_anvil_up(tmp_path, port, *listen, env={"ANVIL_SEARCH": engine.url}) as up_process:
        assert send_chat(up_process, "llm.primary") == "Paris."
        assert f"curl {up_process.base_url}/chat/completions" in up_process.log_path.read_text()
        wait_until(
            lambda: "owner -> llm.primary -> local: 200 served" in up_process.log_path.read_text()
        )
    up_process.log_path.unlink()
    with start_anvil_up(tmp_path, port, *listen, "--engine", engine.url) as up_process:
        config.write_text(edited_text := add_second_tier(config.read_text(), engine.url))
        assert run_command(tmp_path, "reload").stdout == "Reloaded the gateway.\n"
        assert send_chat(up_process, "llm.primary") == "Paris."
        assert send_chat(up_process, "llm.heavy") == "Paris."
    result = run_command(tmp_path, "up", *listen, "--engine", engine.url)
    assert result.returncode == 1 and "--force" in result.stderr
    assert config.read_text() == edited_text


def test_a_log_line_does_not_signal_readiness(tmp_path):
    port, _ = write_config(tmp_path, RED_RECIPE_TOML, ["red"])
    log_line = "2027-01-01T00:00:00+0000 [plugin#info] Listening on http://127.0.0.1:1"
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nif '--pidfile=' in sys.argv:\n    print({log_line!r}, flush=True)\n"
    )
    with start_anvil_up(tmp_path, port, env={"PYTHONPATH": str(tmp_path)}) as up_process:
        output = up_process.log_path.read_text()
    assert f"anvil is listening on http://127.0.0.1:{port}," in output
    assert "00:00:00 Listening on http://127.0.0.1:1\n" in output
    assert f"Listening on http://127.0.0.1:{port}" not in output


def test_readiness_is_reported_to_the_supervisor(tmp_path):
    port, _ = write_config(tmp_path, RED_RECIPE_TOML, ["red"])
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as supervisor:
        supervisor.bind(notify_path := str(tmp_path / "notify"))
        with start_anvil_up(tmp_path, port, env={"NOTIFY_SOCKET": notify_path}):
            assert supervisor.recv(4096, socket.MSG_DONTWAIT) == b"READY=1"


def test_no_config_is_written_for_an_unreachable_engine(tmp_path):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        result = run_command(
            tmp_path, "up", "--engine", f"127.0.0.1:{bound_socket.getsockname()[1]}"
        )
    assert result.returncode == 1 and "the connection failed" in result.stderr
    assert not (tmp_path / ".config/anvil/anvil.toml").exists()


def test_a_port_in_use_is_named_and_the_multiplexer_is_stopped(tmp_path):
    port, _ = write_config(tmp_path, RED_RECIPE_TOML + "preload = true", ["red"])
    with socket.create_server(("127.0.0.1", port)):
        result = run_command(tmp_path, "up")
    assert result.returncode == 1 and f"cannot listen on 127.0.0.1:{port}" in result.stderr
    assert "red is unloaded" in result.stderr and "Traceback" not in result.stderr


def test_model_commands_work_and_sigint_drains_and_stops_all_processes(tmp_path):
    port, _ = write_config(tmp_path, RED_RECIPE_TOML, ["red"])
    config_directory = tmp_path / ".config/anvil"
    with start_anvil_up(tmp_path, port) as up_process:
        assert "red is loaded" in run_command(tmp_path, "models", "load", "red").stdout
        assert "arguments: --alias red" in run_command(tmp_path, "models", "logs", "red").stdout
        reload_output = run_command(tmp_path, "reload").stdout
        assert reload_output == "Reloaded the multiplexer and the gateway.\n"
        assert run_command(tmp_path, "models", "list").stdout.split()[-6:-4] == ["red", "ready"]
        unload_result = run_command(tmp_path, "models", "unload", "red", "--json")
        assert json.loads(unload_result.stdout)["state"] == "unloaded"
        held_body = build_chat_body("llm.red", stream=True, hold=True)
        with open_url(f"{up_process.base_url}/chat/completions", held_body) as stream:
            descendant_pids = list_descendants(up_process.process.pid)
            os.killpg(up_process.process.pid, signal.SIGINT)
            wait_until(lambda: up_process.get_status("/healthz") is None)
            (config_directory / "released").touch()
            assert stream.read().endswith(b"[DONE]\n\n")
        assert up_process.process.wait(60) == 0
    assert len(descendant_pids) == 6 and not any(map(is_running, descendant_pids))
    reload_result = run_command(tmp_path, "reload")
    assert reload_result.returncode == 1 and "The gateway was not reloaded" in reload_result.stderr


def test_a_second_sigint_aborts_open_requests(tmp_path):
    port, _ = write_config(tmp_path, RED_RECIPE_TOML, ["red"])
    held_body = build_chat_body("llm.red", stream=True, hold=True)
    with (
        start_anvil_up(tmp_path, port) as up_process,
        open_url(f"{up_process.base_url}/chat/completions", held_body),
    ):
        descendant_pids = list_descendants(up_process.process.pid)
        os.killpg(up_process.process.pid, signal.SIGINT)
        wait_until(lambda: up_process.get_status("/healthz") is None)
        os.killpg(up_process.process.pid, signal.SIGINT)
        assert up_process.process.wait(45) == 0
    assert not any(map(is_running, descendant_pids))


def test_no_process_outlives_a_sigkill_of_the_command(tmp_path):
    port, _ = write_config(tmp_path, RED_RECIPE_TOML, ["red"])
    with start_anvil_up(tmp_path, port) as up_process:
        assert send_chat(up_process, "llm.red") == "red"
        descendant_pids = list_descendants(up_process.process.pid)
        up_process.stop_process(signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, descendant_pids)))


def test_no_engine_outlives_a_sigkill_of_the_multiplexer(tmp_path):
    _, url = write_config(
        tmp_path, RED_RECIPE_TOML + 'stop_command = ["/bin/sh", "-c", ": > stopped"]', ["red"]
    )
    twistd = [Path(sys.executable).with_name("twistd"), "-n", "--pidfile=", "anvil-serves"]
    port = int(url.rpartition(":")[2])
    with ServerProcess(twistd, port, tmp_path).wait_until_ready("/health") as multiplexer:
        fetch_json(f"{url}/red/v1/chat/completions", build_chat_body())
        engine_pid = fetch_json(f"{url}/red/self")["pid"]
        multiplexer.stop_process(signal.SIGKILL)
    wait_until(lambda: not is_running(engine_pid))
    assert (tmp_path / ".config/anvil/stopped").exists()


def test_a_missing_engine_extra_is_reported_before_the_model_is_resolved(tmp_path):
    code = "import sys; sys.modules['rattler'] = None; from anvil.cli.main import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", code, "up", "--model", str(tmp_path / "missing.gguf")],
        env={"HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: rattler is not installed")
