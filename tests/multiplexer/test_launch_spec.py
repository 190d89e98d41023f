import json

import pytest

from anvil.config.loader import parse_config
from anvil.errors.config import ConfigError
from anvil.multiplexer.launch_spec import build_launch_spec, find_missing_context_issues
from tests.multiplexer.base import build_recipe_toml, build_tier_toml

ENGINE_COMMAND = ["llama-server", "--port", "{port}"]
GPUS_TOML = (
    '[[serves.gpus]]\nid = "gpu0"\nuuid = "GPU-1"\nvram_mib = 100\n[[serves.gpus]]\nid = "gpu1"\n'
)


def make_launch_spec(directory, *flags, settings="", extra_toml="", environ=None):
    config = parse_config(
        extra_toml + build_recipe_toml("red", settings, *flags, command=ENGINE_COMMAND),
        directory / "anvil.toml",
    )
    return build_launch_spec(config.serves.recipes[0], config, environ or {})


@pytest.fixture
def config_directory(tmp_path):
    """Return a directory that contains `model`, whose trained context is 8192."""
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps({"max_position_embeddings": 8192}))
    (tmp_path / "model/model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    return tmp_path


@pytest.mark.parametrize(
    ("flags", "context"),
    [
        ("-m model -c 2048 -np 1", 2048),
        ("-m model -c 2048 -np 4", 512),
        ("-m model -c 2048 -np 4 -kvu", 2048),
        ("-m model -c 2048 -np -1", 2048),
        ("-m model -c 16384 -np 1", 8192),
        ("-m model -c 0", 8192),
        ("serve model", 8192),
        ("serve model --max-model-len=16384", 16384),
        ("-m sglang.launch_server --model-path model", 8192),
        ("-m missing.gguf --ctx-size 4096", 4096),
        ("-hf owner/repo -c", None),
    ],
)
def test_the_context_is_known_before_the_first_load(config_directory, flags, context):
    assert make_launch_spec(config_directory, *flags.split()).context == context


@pytest.mark.parametrize(("settings", "should_warn"), [("", True), ("context_limit = 4096", False)])
def test_a_recipe_with_unknown_context_is_reported(config_directory, settings, should_warn):
    toml = build_recipe_toml("red", settings) + build_tier_toml("red", "http://127.0.0.1:26846")
    config = parse_config(toml, config_directory / "anvil.toml")
    keys = [issue.key for issue in find_missing_context_issues(config)]
    assert keys == ["serves.recipes[0].context_limit"] * should_warn


@pytest.mark.parametrize(
    ("gpu", "is_pinned"), [("GPU-8f6c1c1e-0000-0000-0000-000000000000", True), ("GPU-0", False)]
)
def test_a_gpu_that_is_named_by_its_uuid_needs_no_declaration(config_directory, gpu, is_pinned):
    env = make_launch_spec(config_directory, settings=f'gpu = "{gpu}"').env
    assert env == ({"CUDA_VISIBLE_DEVICES": gpu} if is_pinned else {})


def test_the_digest_depends_only_on_the_command_and_the_weights(config_directory):
    def compute_digest(*extra_flags, settings=""):
        return make_launch_spec(
            config_directory, "-m", "model", "--log", "log", *extra_flags, settings=settings
        ).digest

    original_digest = compute_digest()
    (config_directory / "log").write_text("A line")
    assert compute_digest(settings="idle_unload_s = 5") == original_digest
    changed_digests = [
        compute_digest("-c", "512"),
        compute_digest(settings='env = { LLAMA_ARG_THINK = "none" }'),
    ]
    (config_directory / "model/model.safetensors").write_bytes(b"other")
    assert len({original_digest, *changed_digests, compute_digest()}) == 4


def test_an_engine_is_not_given_anvils_secrets(config_directory):
    extra_toml = """
        [server]
        auth_env = "TOKEN"
        [[router.tiers]]
        id = "cloud"
        base_url = "https://cloud.example/v1"
        model = "large"
        context_limit = 1000
        privacy = "cloud"
        auth_env = "CLOUD_KEY"
    """
    environ = dict.fromkeys(["TOKEN", "CLOUD_KEY", "NOTIFY_SOCKET", "HF_TOKEN"], "a long secret")
    launch_spec = make_launch_spec(config_directory, extra_toml=extra_toml, environ=environ)
    assert list(launch_spec.env) == ["HF_TOKEN"]
    assert launch_spec.collect_secrets() == ["a long secret"]


@pytest.mark.parametrize(
    ("toml", "expected_message"),
    [
        ('[serves]\nlisten = "0.0.0.0:26846"' + build_recipe_toml("red"), "loopback"),
        (
            '[serves]\nlisten = "127.0.0.1:26845"' + build_recipe_toml("red"),
            "same as server.listen",
        ),
        ("[serves]\nmax_wait_s = 600" + build_recipe_toml("red"), "below server.startup_timeout_s"),
        (build_recipe_toml("red") * 2, "is the same as"),
        (build_recipe_toml("v1"), "the multiplexer reserves"),
        (build_recipe_toml("red", command=["llama-server"]), "with {port} in it"),
        (build_recipe_toml("red", command=["llama-server --port {port}"]), "not run by a shell"),
        (
            build_recipe_toml("red", command=["vllm", "serve", "m", "--port", "{port}"]),
            "on all interfaces",
        ),
        (
            build_recipe_toml("red", command=["docker", "run", "-p", "{port}:8000"]),
            "on all interfaces",
        ),
        (
            build_recipe_toml("red", 'env = { "A=B" = "c" }'),
            "variable name that is empty or contains",
        ),
        (GPUS_TOML + build_recipe_toml("red", 'gpu = "gpu00"'), "did you mean gpu0?"),
        (GPUS_TOML + build_recipe_toml("red", 'gpu = "gpu0"\nvram_mib = 101'), "more than the 100"),
        (
            GPUS_TOML + build_recipe_toml("red", 'gpu = "gpu1"\nvram_mib = 1'),
            "needs vram_mib for gpu1",
        ),
        (GPUS_TOML + build_recipe_toml("red", 'gpu = ["gpu0", "gpu1"]'), "with and without a uuid"),
        (
            build_recipe_toml("a") + "preload = true" + build_recipe_toml("b") + "preload = true",
            "do not fit",
        ),
        (
            build_recipe_toml("red") + build_tier_toml("reed", "http://127.0.0.1:26846"),
            "did you mean red?",
        ),
    ],
)
def test_an_invalid_serves_config_error_gives_the_reason(tmp_path, toml, expected_message):
    with pytest.raises(ConfigError) as raised:
        parse_config(toml, tmp_path / "anvil.toml")
    assert expected_message in str(raised.value)
