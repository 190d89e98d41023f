"""The generated harness settings. tests/real_harnesses checks that the real clients apply them."""

import json
import tomllib

import pytest
import yaml

from anvil.harnesses.base import HarnessInvocation, extract_option
from anvil.harnesses.registry import HARNESSES
from anvil.harnesses.target import HarnessSetupError
from tests.harnesses.factories import KEY, URL, make_list_entry, make_preset_entries, make_target

TARGET = make_target(
    make_list_entry("llm.primary", 77_777), make_list_entry("llm.fast", 8192), small="llm.fast"
)
PARSERS = {"json": json.loads, "toml": tomllib.loads, "yml": yaml.safe_load, "yaml": yaml.safe_load}

for_each_harness = pytest.mark.parametrize("name", HARNESSES)


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))

    def prepare_launch(name, *args, target=TARGET, **environ):
        invocation = HarnessInvocation(
            args=args, environ=environ, temporary_directory=tmp_path / "run"
        )
        return HARNESSES[name].prepare_launch(target, invocation)

    return prepare_launch


def get_only_file(harness_launch):
    [text] = harness_launch.files.values()
    return text


@for_each_harness
def test_launch_has_url_model_context_limit_and_timeout(name, launch, tmp_path):
    harness_launch = launch(name, "last")
    combined_text = " ".join(
        [*harness_launch.args, *harness_launch.env.values(), *harness_launch.files.values()]
    )
    assert all(expected in combined_text for expected in (URL, "llm.primary", "77777"))
    assert "3600" in combined_text or name in ("pi", "continue")
    assert harness_launch.args[-1] == "last"
    assert KEY not in " ".join(harness_launch.args)
    assert all(path.parent == tmp_path / "run" for path in harness_launch.files)


@for_each_harness
@pytest.mark.parametrize("key", [KEY, None])
def test_connect_prints_valid_files_without_the_key(name, key):
    special_entry = make_list_entry('q"uo\\te: #é', 77_777)
    snippets = HARNESSES[name].build_snippets(
        make_target(special_entry, *make_preset_entries(), key=key)
    )
    for snippet in snippets:
        if parser := PARSERS.get(snippet.path.rpartition(".")[2]):
            assert isinstance(parser(snippet.text), dict)
    combined_text = " ".join(snippet.text for snippet in snippets)
    assert URL in combined_text
    assert "77777" in combined_text
    assert KEY not in combined_text
    assert ("ANVIL_KEY" in combined_text or "YOUR_KEY" in combined_text) == bool(key)


def test_claude_code_gets_every_model_slot_and_the_smaller_context_limit(launch):
    harness_target = make_target(
        make_list_entry("a", 90_000),
        make_list_entry("b", 60_000),
        make_list_entry("c"),
        planning="b",
        small="c",
    )
    env = json.loads(get_only_file(launch("claude", target=harness_target)))["env"]
    sizes = ("SONNET", "OPUS", "FABLE", "HAIKU")
    assert [env[f"ANTHROPIC_DEFAULT_{size}_MODEL"] for size in sizes] == ["a", "b", "b", "c"]
    assert (env["ANTHROPIC_MODEL"], env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == ("opusplan", "60000")


@pytest.mark.parametrize("is_inline", [True, False], ids=["inline", "file"])
def test_claude_code_merges_the_settings_option(launch, tmp_path, is_inline):
    user_settings = json.dumps(
        {"env": {"ANTHROPIC_BASE_URL": "x", "A": "1"}, "permissions": {"deny": ["Bash"]}}
    )
    path = tmp_path / "mine.json"
    path.write_text(user_settings, "utf-8-sig")
    harness_launch = launch("claude", "--settings", user_settings if is_inline else str(path), "-p")
    settings = json.loads(get_only_file(harness_launch))
    assert (settings["env"]["A"], settings["env"]["ANTHROPIC_BASE_URL"]) == ("1", URL)
    assert settings["permissions"]["deny"] == ["Bash", "WebSearch"]
    assert harness_launch.args.count("--settings") == 1


def test_codex_gets_overrides_that_are_valid_toml(launch):
    overrides = tomllib.loads("\n".join(launch("codex").args[1::2]))
    assert overrides["model_providers"]["anvil"]["env_key"] == "ANVIL_KEY"
    assert overrides["memories"]["extract_model"] == "llm.fast"


def test_opencode_keeps_inline_settings(launch):
    harness_launch = launch("opencode", OPENCODE_CONFIG_CONTENT='{"theme": "dark", "model": "x/y"}')
    settings = json.loads(harness_launch.env["OPENCODE_CONFIG_CONTENT"])
    assert (settings["theme"], settings["model"]) == ("dark", "anvil/llm.primary")
    assert settings["small_model"] == settings["agent"]["title"]["model"] == "anvil/llm.fast"


@pytest.mark.parametrize("inline", ["{", "[]"])
def test_opencode_rejects_invalid_inline_settings(launch, inline):
    with pytest.raises(HarnessSetupError, match="OPENCODE_CONFIG_CONTENT"):
        launch("opencode", OPENCODE_CONFIG_CONTENT=inline)


def test_openclaw_includes_the_config_of_the_profile_in_use(launch, tmp_path):
    user_settings = tmp_path / ".openclaw-work" / "openclaw.json"
    user_settings.parent.mkdir()
    user_settings.write_text("{}")
    harness_launch = launch("openclaw", "--profile", "work", "chat")
    settings = json.loads(harness_launch.files[tmp_path / "run/openclaw.json"])
    assert settings["$include"][0] == str(user_settings)
    assert harness_launch.env["OPENCLAW_STATE_DIR"] == str(user_settings.parent)


def test_openclaw_runs_without_its_daemon_by_default(launch):
    assert launch("openclaw").args == ["tui", "--local"]


def test_continue_preserves_the_user_config_except_chat_models(launch, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "name: mine\r\nversion: 1.10\r\n"
        "models:\r\n- name: big\r\n- {name: helper, roles: [subagent]}\r\n"
        "mcpServers: [{name: é, args: [on, 010]}]\r\nrules: [{uses: ./rule.md}]\r\n",
        "utf-8-sig",
    )
    harness_launch = launch("continue", "--config", str(tmp_path / "mine.yaml"))
    config = yaml.load(get_only_file(harness_launch), yaml.BaseLoader)
    assert [model["name"] for model in config["models"]] == ["llm.primary", "helper"]
    assert config["mcpServers"] == [{"name": "é", "args": ["on", "010"]}]
    assert (config["version"], config["rules"]) == ("1.10", [{"uses": str(tmp_path / "rule.md")}])


@pytest.mark.parametrize("content", [b"a: [", b"- a list", b"name: \xff"])
def test_continue_reports_the_path_of_an_invalid_config(launch, tmp_path, content):
    (tmp_path / "config.yaml").write_bytes(content)
    with pytest.raises(HarnessSetupError, match=r"config\.yaml"):
        launch("continue", CONTINUE_GLOBAL_DIR=str(tmp_path))


def test_arguments_after_a_double_dash_are_not_options():
    assert extract_option(["-c", "1", "--", "-c", "2"], "-c") == (["1"], ["--", "-c", "2"])
    with pytest.raises(HarnessSetupError, match="-c needs a value"):
        extract_option(["-c"], "-c")
