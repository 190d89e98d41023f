"""`anvil check`, `models sync`, `init` and `deploy`, run in this process without a network."""

import json
import os
import shutil
import socket
import stat
import subprocess

import pytest
import yaml
from click.testing import CliRunner

from anvil.cli.commands.sync import sync
from anvil.cli.main import main
from anvil.config.loader import load_config
from anvil.provisioning import compose
from tests.cli.user_environment import UserEnvironment
from tests.models.model_files import (
    LLAMA_METADATA,
    move_to_hub_cache,
    write_gguf,
    write_safetensors_model,
)

SHELL, SYSTEM_PATH = shutil.which("sh"), os.environ["PATH"]
DOCKER_COMPOSE = shutil.which("docker-compose")
TIER_TOML = '[[router.tiers]]\nid = "a"\nbase_url = "http://127.0.0.1:1"\ncontext_limit = 8\n'


@pytest.fixture
def user_environment(tmp_path, monkeypatch):
    environment = UserEnvironment(tmp_path)
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "XDG_"))]:
        monkeypatch.delenv(name)
    variables = environment.variables | {"ANVIL_CONFIG": str(environment.config_path)}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    return environment


def invoke_cli(*arguments, expected_status=0, command=main):
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result


def write_sparse_gguf(path, size_gib):
    """Write a GGUF file of `size_gib` as a sparse file, which uses no disk space."""
    write_gguf(path, LLAMA_METADATA | {"llama.context_length": 131072})
    os.truncate(path, int(size_gib * 2**30))
    return path


def test_check_shows_every_error_with_its_file(user_environment):
    user_environment.config_path.write_text(TIER_TOML + "modle = 'm'\n[server]\nlisten = 1")
    lines = invoke_cli("check", expected_status=78).stderr.splitlines()
    assert [line.split(": ")[:2] for line in lines] == [
        [str(user_environment.config_path), "server.listen"],
        [str(user_environment.config_path), "router.tiers[0].modle"],
    ]
    report = json.loads(invoke_cli("check", "--json", expected_status=78).stdout)
    assert (report["valid"], len(report["errors"])) == (False, 2)


def test_check_only_warns_of_an_unset_secret(user_environment):
    user_environment.config_path.write_text(
        TIER_TOML + "auth_env = 'NO_SUCH_KEY'\n[router.model_routes]\nx = 'a'"
    )
    assert "warning: router.tiers[0].auth_env: NO_SUCH_KEY is not set" in invoke_cli("check").stderr
    assert len(json.loads(invoke_cli("check", "--json").stdout)["warnings"]) == 1


def test_sync_lists_models_and_marks_new_ones(user_environment, tmp_path):
    model = write_safetensors_model(tmp_path / "q")
    move_to_hub_cache(tmp_path / ".cache/huggingface/hub", "Qwen/Q3", model)
    directory = write_gguf(tmp_path / "models" / "smol.gguf", {}).parent
    (directory / "bad.gguf").write_text("?")
    invoke_cli(command=sync)
    result = invoke_cli(directory, command=sync)
    assert [line.split() for line in result.stdout.splitlines()[1:3]] == [
        ["Qwen/Q3", "qwen3", "bfloat16", "0.0", "40960", "144.0", "yes", "yes"],
        ["smol", "llama", "?", "0.0", "?", "?", "?", "?", "new"],
    ]
    assert "bad.gguf' is not a GGUF file" in result.stderr
    (qwen,) = json.loads(invoke_cli("--forget", "--json", command=sync).stdout)["models"]
    assert qwen["facts"]["context"] == {"value": 40960, "source": "config.json"}


def test_init_puts_the_largest_models_on_unequal_gpus(user_environment, tmp_path):
    user_environment.simulate_gpus(32, 96)
    program = user_environment.install_program("llama-server")
    for name, gib in (("tiny", 1), ("mid", 18), ("large", 60), ("vast", 200)):
        write_sparse_gguf(tmp_path / ".cache/anvil/models" / f"{name}.gguf", gib)
    invoke_cli("init", "--runtime", "llama.cpp")
    config = load_config(user_environment.config_path)
    assert config.router.model_routes == {
        "llm.primary": "heavy",
        "llm.heavy": "heavy",
        "llm.fast": "fast",
    }
    assert [
        (recipe.id, recipe.gpu, recipe.command[0], recipe.command[2][-10:])
        for recipe in config.serves.recipes
    ] == [
        ("heavy", "gpu1", str(program), "large.gguf"),
        ("fast", "gpu0", str(program), "s/mid.gguf"),
    ]
    assert [gpu.uuid for gpu in config.serves.gpus] == ["GPU-00ab", "GPU-10ab"]
    assert invoke_cli("check").stderr == ""


def test_init_replaces_a_config_only_with_force(user_environment, tmp_path):
    user_environment.simulate_gpus(24)
    user_environment.config_path.write_text("# Mine.")
    model = write_safetensors_model(tmp_path / "qwen")
    assert "--force" in invoke_cli("init", "--model", model, expected_status=78).stderr
    assert user_environment.config_path.read_text() == "# Mine."
    assert "vllm is not on the PATH" in invoke_cli("init", "--model", model, "--force").stderr
    recipe = load_config(user_environment.config_path).serves.recipes[0]
    assert recipe.command[:3] == ("vllm", "serve", str(model))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["init", "--runtime", "vllm"], "No chat model on this machine"),
        (["init", "--model", "o/r"], "o/r is not a file, a directory or a downloaded model"),
        (["init", "--model", "bin"], "bin has no config.json"),
        (["deploy", "--model", "a.gguf", "--model", "b.gguf"], "would share the CPU"),
    ],
)
def test_a_failed_command_reports_the_error_and_writes_nothing(
    user_environment, tmp_path, arguments, message
):
    for name in ("a.gguf", "b.gguf"):
        write_gguf(tmp_path / name)
    assert message in invoke_cli(*arguments, expected_status=1).stderr
    assert not user_environment.config_path.exists()
    assert not (tmp_path / "anvil-deploy").exists()


def test_a_broken_gpu_driver_is_an_error(user_environment):
    user_environment.install_program(
        "nvidia-smi", "echo 'Driver/library version mismatch'; exit 18"
    )
    assert "version mismatch" in invoke_cli("deploy", "--model", "m", expected_status=1).stderr


@pytest.fixture(
    params=[
        ((), "llama.cpp", ["local"]),
        *(((24,), runtime, ["local"]) for runtime in ("llama.cpp", "vllm", "sglang")),
        *(((96, 32), runtime, ["heavy", "fast"]) for runtime in ("llama.cpp", "vllm", "sglang")),
    ],
    ids=lambda param: "-".join(map(str, (*param[0], param[1]))),
)
def compose_deployment(user_environment, tmp_path, request):
    gpus, runtime, tiers = request.param
    user_environment.simulate_gpus(*gpus)
    if runtime == "llama.cpp":
        model = write_sparse_gguf(tmp_path / "my $HOME: 'models'" / "$m.gguf", 0.01)
    else:
        model = move_to_hub_cache(tmp_path / "hub", "o/r", write_safetensors_model(tmp_path / "q"))
    invoke_cli("deploy", "out", "--model", model, "--runtime", runtime)
    return tmp_path / "out", gpus, tiers


def test_the_compose_file_matches_the_gateway_config(compose_deployment):
    directory, gpus, tiers = compose_deployment
    services = yaml.safe_load((directory / "compose.yaml").read_text())["services"]
    config = load_config(directory / "config/anvil.toml")
    invoke_cli("check", "-c", config.path)
    assert [tier.id for tier in config.router.tiers] == tiers
    assert [name for name, service in services.items() if "ports" in service] == ["gateway"]
    assert services["gateway"]["ports"][0]["host_ip"] == "127.0.0.1"
    assert all(any(map(str.isdigit, entry["image"].split(":")[1])) for entry in services.values())
    for index, tier in enumerate(config.router.tiers):
        engine = services[f"engine-{tier.id}"]
        assert tier.base_url == f"http://engine-{tier.id}:{engine['command'][-1]}/v1"
        assert engine["volumes"] == ["weights:/weights:ro"]
        devices = engine["deploy"]["resources"]["reservations"]["devices"] if gpus else []
        assert [entry["device_ids"] for entry in devices] == [[f"GPU-{index}0ab"]] * bool(gpus)


@pytest.mark.skipif(not DOCKER_COMPOSE, reason="docker-compose is not installed")
def test_compose_accepts_a_deployment_and_finds_its_files(compose_deployment):
    directory = compose_deployment[0]
    command = [DOCKER_COMPOSE, "config", "--format", "json"]
    result = subprocess.run(
        command, cwd=directory, env={"HOME": str(directory)}, capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")
    services = json.loads(result.stdout.replace(b"$$", b"$"))["services"]
    assert len(services["gateway"]["environment"]["ANVIL_TOKEN"]) == 64
    binds = [
        volume["source"]
        for service in services.values()
        for volume in service["volumes"]
        if volume["type"] == "bind"
    ]
    assert all(map(os.path.exists, binds))


def test_deploying_again_needs_force_and_keeps_the_tokens(user_environment, tmp_path):
    arguments = ("deploy", "out", "--model", write_gguf(tmp_path / "m.gguf"))
    invoke_cli(*arguments)
    token_path = tmp_path / "out/.env"
    original_tokens = token_path.read_text()
    assert stat.S_IMODE(token_path.stat().st_mode) == 0o600
    assert len({line.split("=")[1] for line in original_tokens.splitlines()}) == 2
    assert "--force" in invoke_cli(*arguments, expected_status=1).stderr
    invoke_cli(*arguments, "--force", "--publish", "0.0.0.0:9")
    assert token_path.read_text() == original_tokens
    assert "host_ip: 0.0.0.0" in (tmp_path / "out/compose.yaml").read_text()


def test_a_configs_models_can_be_deployed(user_environment, tmp_path):
    user_environment.install_program("llama-server")
    invoke_cli("init", "--model", write_gguf(tmp_path / "m.gguf"))
    invoke_cli("deploy", "out", "-c", user_environment.config_path)
    assert f"source: {tmp_path}/m.gguf" in (tmp_path / "out/compose.yaml").read_text()
    user_environment.config_path.write_text(TIER_TOML)
    result = invoke_cli("deploy", "-c", user_environment.config_path, expected_status=1)
    assert "no [[serves.recipes]]" in result.stderr


def test_an_engines_key_needs_the_engine_to_be_named(user_environment):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        search = ("--search", f"127.0.0.1:{listener.getsockname()[1]}")
        result = invoke_cli("init", *search, "--engine-auth-env", "KEY", expected_status=2)
    assert "needs --engine" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--workload", "w.jsonl"], "--workload requires --reference ALIAS."),
        (["--captured"], "--captured requires --reference ALIAS."),
        (["--workload", "w.jsonl", "--captured", "--reference", "a"], "cannot be used together"),
        (["--reference", "a"], "require --workload or --captured"),
        (["--judge", "a"], "require --workload or --captured"),
    ],
)
def test_eval_rejects_inconsistent_workload_options(user_environment, arguments, expected_message):
    assert expected_message in invoke_cli("eval", *arguments, expected_status=2).stderr


def test_weights_are_copied_once_and_an_interrupted_copy_restarts(tmp_path):
    source, target = write_gguf(tmp_path / "source" / "m.gguf"), tmp_path / "weights"
    write_gguf(tmp_path / "weights.part" / "half.gguf")
    command = [SHELL, "-c", compose.COPY_ONCE_SCRIPT.replace("/source", "source"), "sh", target]
    subprocess.run(command, cwd=tmp_path, env={"PATH": SYSTEM_PATH}, check=True)
    source.unlink()
    subprocess.run(command, cwd=tmp_path, env={"PATH": SYSTEM_PATH}, check=True)
    assert [file.name for file in target.iterdir()] == ["m.gguf"]
