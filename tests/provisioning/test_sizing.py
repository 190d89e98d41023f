from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anvil.config.loader import parse_config
from anvil.multiplexer.launch_spec import build_launch_spec
from anvil.provisioning import config_generation, engine_flags
from anvil.provisioning.hardware import parse_gpus
from anvil.provisioning.sizing import (
    PlacementError,
    choose_models,
    make_identifier,
    place_model,
    plan_placements,
)
from tests.models.model_files import make_machine, make_model_card


def summarize_placements(placements):
    return [
        (
            placement.id,
            placement.model_card.name,
            [gpu.index for gpu in placement.gpus],
            placement.context,
            placement.slot_count,
        )
        for placement in placements
    ]


def test_gpus_are_read_from_nvidia_smi():
    listing = (
        "WARNING: infoROM is corrupted\n"
        "0, GPU-aa, 580.65.06, 97887, NVIDIA RTX PRO 6000, Max-Q\r\n"
        "1, GPU-bb, 580.65.06, [N/A], NVIDIA GB10\n"
    )
    assert [
        (gpu.id, gpu.uuid, gpu.memory_mib, gpu.name) for gpu in parse_gpus(listing, 128000)
    ] == [
        ("gpu0", "GPU-aa", 97887, "NVIDIA RTX PRO 6000, Max-Q"),
        ("gpu1", "GPU-bb", 96000, "NVIDIA GB10"),
    ]


def test_unequal_gpus_give_a_heavy_and_a_fast_tier():
    model_cards = [make_model_card("small", 18), make_model_card("big", 45)]
    assert summarize_placements(plan_placements(model_cards, make_machine(32, 96))) == [
        ("heavy", "big", [1], 131072, 2),
        ("fast", "small", [0], 79872, 1),
    ]


@pytest.mark.parametrize(
    ("size_gib", "gpus_gib", "expected_ids"),
    [(18, (96, 32), ["heavy", "fast"]), (45, (96, 32), ["local"]), (18, (32, 32), ["local"])],
)
def test_one_model_runs_on_both_unequal_gpus_if_it_fits(size_gib, gpus_gib, expected_ids):
    placements = plan_placements([make_model_card("m", size_gib)], make_machine(*gpus_gib))
    assert [placement.id for placement in placements] == expected_ids


def test_a_large_model_uses_all_gpus_and_then_ram():
    assert summarize_placements([place_model(make_model_card("m", 30), make_machine(24, 24))]) == [
        ("local", "m", [0, 1], 91136, 1)
    ]
    placement = place_model(make_model_card("m", 30), make_machine(24))
    assert (placement.is_partially_offloaded, placement.context) == (True, 32768)
    assert "-ngl" not in engine_flags.build_arguments(placement, "m", "h", "1")


@pytest.mark.parametrize(
    ("model", "target_machine", "engine", "message"),
    [
        (make_model_card("m", 60), make_machine(), None, "does not fit"),
        (make_model_card("m", 30, "safetensors"), make_machine(24, 16), None, "does not fit"),
        (make_model_card("m", 1, "safetensors"), make_machine(), None, "needs an NVIDIA GPU"),
        (make_model_card("m", 1), make_machine(24), "sglang", "which is for llama.cpp"),
    ],
)
def test_a_model_that_cannot_run_is_rejected(model, target_machine, engine, message):
    with pytest.raises(PlacementError, match=message):
        plan_placements([model], target_machine, engine)


def test_the_largest_tool_capable_model_with_enough_context_is_chosen():
    model_cards = [
        make_model_card("tight", 27),
        make_model_card("toolless", 22, tools=False),
        make_model_card("good", 18),
        make_model_card("embedder", 20, chat=None),
        make_model_card("huge", 70),
    ]
    assert [
        model_card.name for model_card in choose_models(model_cards, make_machine(32, 96), None)
    ] == ["huge", "good"]
    assert choose_models(model_cards, make_machine(ram_gib=8), None) == []


@given(
    sizes_gib=st.lists(st.floats(0.1, 20), min_size=1, max_size=4),
    gpus=st.lists(st.sampled_from([8, 24, 32, 96]), max_size=3),
    kv_bytes_per_token=st.sampled_from([None, 2**12, 2**17, 2**20]),
    trained_context=st.sampled_from([None, 2000, 40960, 2**20]),
)
def test_every_plan_fits_and_gives_a_config_that_agrees_with_it(
    sizes_gib, gpus, kv_bytes_per_token, trained_context
):
    model_cards = [
        make_model_card(
            'a "b".gguf', size_gib, kv_bytes_per_token=kv_bytes_per_token, context=trained_context
        )
        for size_gib in sizes_gib
    ]
    placements = plan_placements(model_cards, make_machine(*gpus))
    config = parse_config(config_generation.generate_recipe_config(placements), Path("anvil.toml"))
    assert config.router.model_routes["llm.primary"] == placements[0].id
    for placement, recipe, tier in zip(placements, config.serves.recipes, config.router.tiers):  # noqa: B905
        options = dict(zip(recipe.command, recipe.command[1:], strict=False))
        assert build_launch_spec(recipe, config).context == placement.context
        assert recipe.context_limit is None
        assert int(options["-np"]) == recipe.max_concurrency
        assert tier.base_url == f"http://{config.serves.listen}/{recipe.id}/v1"
        assert placement.context <= (trained_context or 8192)
        if placement.gpus and not placement.is_partially_offloaded:
            assert placement.memory_mib <= 0.9 * sum(gpu.memory_mib for gpu in placement.gpus) + 1


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ("vllm", "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"),
        ("sglang", "--tool-call-parser qwen --reasoning-parser qwen3"),
    ],
)
def test_parser_flags_depend_on_the_model(engine, expected):
    qwen = make_model_card(
        "q", 8, "safetensors", architecture="qwen3_moe", tool_format="hermes", thinking=True
    )
    assert expected in " ".join(
        engine_flags.build_arguments(place_model(qwen, make_machine(24), engine), "q", "h", "1")
    )
    other = place_model(make_model_card("o", 8, "safetensors"), make_machine(24), engine)
    assert "parser" not in " ".join(engine_flags.build_arguments(other, "o", "h", "1"))
    config = parse_config(config_generation.generate_recipe_config([other]), "a.toml")
    assert not config.router.tiers[0].tool_support


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Qwen/Qwen3-Coder-30B", "qwen3-coder-30b"),
        ("llama3.2:latest", "llama3-2"),
        ("7B.gguf", "model-7b"),
        ("模型", "model"),
        ("taken", "taken-2"),
    ],
)
def test_any_name_gives_an_id(name, expected):
    assert make_identifier(name, {"taken"}) == expected
