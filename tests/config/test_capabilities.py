"""The table of engine capabilities, and a tier's overrides of it."""

from pathlib import Path

import pytest
from attrs import evolve, fields_dict

from anvil.config.capabilities import (
    GENERIC_CAPABILITIES,
    EngineCapabilities,
    get_engine_profile,
    identify_command_engine,
    identify_engine,
)
from anvil.config.loader import parse_config
from anvil.engines.metadata import EngineMetadata
from anvil.errors.config import ConfigError
from anvil.gateway.tiers.served_model import resolve_served_model

TIER = '[[router.tiers]]\nid = "local"\nbase_url = "http://127.0.0.1:8080/v1"\ncontext_limit = 8\n'


def load_tier(settings=""):
    return parse_config(TIER + settings, "anvil.toml").router.tiers[0]


@pytest.mark.parametrize(
    ("reported_name", "label", "expected"),
    [
        ("vllm", None, "vllm"),
        ("vllm", "ollama", "vllm"),
        ("proxy", "Llama.cpp", "llamacpp"),
        ("organization_owner", "llama-cpp", "llamacpp"),
        ("proxy", None, "proxy"),
        (None, None, None),
    ],
)
def test_a_label_applies_unless_a_known_engine_reports_its_name(reported_name, label, expected):
    assert identify_engine(reported_name, label) == expected


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["/opt/bin/llama-server", "-m", "a.gguf"], "llamacpp"),
        (["docker", "run", "ghcr.io/ggml-org/llama.cpp:server"], "llamacpp"),
        (["python", "-m", "sglang.launch_server"], "sglang"),
        (["./start.sh"], None),
    ],
)
def test_a_command_identifies_its_engine(command, expected):
    assert identify_command_engine(command) == expected


def test_an_unknown_engine_has_the_generic_capabilities():
    served_model = resolve_served_model(load_tier(), [EngineMetadata(model="m", engine="other")])
    assert served_model.capabilities == GENERIC_CAPABILITIES


def test_a_tier_overrides_only_the_capabilities_that_it_sets():
    tier = load_tier("capabilities = { echoes_prefill = false, reasoning_field = 'Reasoning' }")
    served_model = resolve_served_model(tier, [EngineMetadata(model="m", engine="llamacpp")])
    assert served_model.capabilities == evolve(
        get_engine_profile("llamacpp").capabilities,
        echoes_prefill=False,
        reasoning_field="reasoning",
    )


@pytest.mark.parametrize(
    ("reported", "settings", "expected"),
    [
        (None, "", False),
        (frozenset({"completion"}), "", False),
        (frozenset({"thinking"}), "", True),
        (frozenset({"thinking"}), "capabilities.accepts_effort = false", False),
    ],
)
def test_a_report_refines_the_table_and_the_tier_overrides_both(reported, settings, expected):
    report = EngineMetadata(model="m", engine="ollama", capabilities=reported)
    served_model = resolve_served_model(load_tier(settings), [report])
    assert served_model.capabilities.accepts_effort is expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("capabilities = true", "capabilities: must be a table"),
        ("capabilities.truncate_prompt = true", "did you mean truncates_prompt?"),
        ("capabilities.truncates_prompt = 1", "truncates_prompt: must be true or false"),
        ("capabilities.reasoning_field = 'x'", 'reasoning_field: must be "unknown" or'),
    ],
)
def test_an_invalid_override_is_reported_with_its_key(settings, expected):
    with pytest.raises(ConfigError) as raised:
        load_tier(settings)
    (issue,) = raised.value.issues
    assert issue.key.startswith("router.tiers[0].capabilities")
    assert expected in str(issue)


@pytest.mark.parametrize(
    ("settings", "is_changed"),
    [
        ("capabilities = {}", False),
        ("capabilities = { tokenizer_input = 'text', loads_on_demand = true }", False),
        ("capabilities.ignores_named_tool_choice = true", True),
        ("capabilities.ignores_named_tool_choice = false", True),
        ("capabilities.reasoning_field = 'reasoning'", True),
    ],
)
def test_only_an_override_that_can_change_a_reply_changes_the_fingerprint(settings, is_changed):
    fingerprint = resolve_served_model(load_tier(settings), ()).fingerprint
    assert (fingerprint != resolve_served_model(load_tier(), ()).fingerprint) is is_changed


@pytest.mark.parametrize("name", fields_dict(EngineCapabilities))
def test_each_capability_is_documented(name):
    assert f"`{name}`" in (Path(__file__).parents[2] / "docs/configuration.md").read_text()
