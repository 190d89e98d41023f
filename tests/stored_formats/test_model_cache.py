"""The model cache and the generated config, which later commands reuse."""

import sys

import pytest

from anvil.models.downloads.weights import resolve_model
from anvil.provisioning.engine_install import install_engine
from tests.models.fake_hub import FakeHub
from tests.stored_formats.fixture_files import read_json


@pytest.fixture
def hub(deployment, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", deployment.environment["XDG_CACHE_HOME"])
    hub = FakeHub()
    yield hub
    hub.stop_server()


def test_sync_scans_the_stored_directories(deployment):
    expected = read_json("cache/anvil/catalog.json", deployment.directory)
    actual = deployment.run_cli("models", "sync")
    assert actual == {"models": expected["cards"], "skipped": expected["skipped"]}


def test_downloaded_model_is_reused(deployment, hub):
    [expected] = read_json("symlinks.json").values()
    path = resolve_model("example/tiny:Q4_K_M", endpoint=hub.url)
    assert str(path) == deployment.relocate_text(expected)


def test_partial_download_is_resumed(hub):
    hub.files = {"tiny-Q8_0.gguf": b"GGUF" + b"0123456789" * 4}
    resolve_model("example/tiny:Q8_0", endpoint=hub.url)
    assert hub.downloads == [("tiny-Q8_0.gguf", 20)]


def test_converted_model_is_reused(deployment, hub):
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    expected = deployment.directory / f"cache/anvil/models/{name}/SmolLM2-360M-Instruct-Q8_0.gguf"
    expected.parent.mkdir(parents=True)
    expected.touch()
    assert resolve_model(name, endpoint=hub.url) == expected


def test_installed_engine_is_reused(deployment, hub):
    variant = "macos" if sys.platform == "darwin" else "cpu"
    prefix = deployment.directory / f"cache/anvil/engines/llama.cpp-{variant}"
    (prefix / "conda-meta").mkdir(parents=True)
    (prefix / "conda-meta/llama.cpp-100-cpu_0.json").touch()
    (prefix / ".complete").touch()
    engine = install_engine(should_use_gpu=False, channel=hub.url)
    assert engine.server_path == prefix / "bin/llama-server"


def test_up_replaces_an_unedited_generated_config(deployment):
    path = deployment.directory / "generated.toml"
    engine_url = f"http://{deployment.upstream.address}/large/v1"
    options = ["-c", path, "--engine", engine_url, "--listen", f"127.0.0.1:{deployment.port}"]
    command = [sys.executable, "-P", "-m", "anvil", "up", *options]
    deployment.start_process(command, deployment.port).wait_until_ready("/healthz")
    assert engine_url in path.read_text()
