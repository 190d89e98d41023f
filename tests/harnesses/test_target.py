"""Selection of the models for a harness's slots."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anvil.config.sections.quality import WORK_CLASSES
from anvil.harnesses.target import HarnessSetupError
from tests.harnesses.factories import KEY, make_list_entry, make_preset_entries, make_target


def get_slot_ids(target):
    return target.main.id, target.small.id, target.planning.id


def test_every_slot_gets_the_primary_alias_even_if_unavailable():
    target = make_target(
        make_list_entry("llm.fast"),
        make_list_entry("llm.primary", available=False),
        *make_preset_entries(),
    )
    assert get_slot_ids(target) == ("llm.primary",) * 3
    assert [model.id for model in target.models][:2] == ["llm.primary", "llm.fast"]


def test_first_local_alias_with_tools_is_used_without_a_primary():
    listing = (
        make_list_entry("paid", cloud=True),
        make_list_entry("plain", tools=False),
        make_list_entry("a"),
        make_list_entry("b"),
    )
    assert make_target(*listing).main.id == "a"


def test_a_cloud_alias_is_used_only_when_named():
    with pytest.raises(HarnessSetupError, match="--model"):
        make_target(make_list_entry("llm.primary", cloud=True))
    target = make_target(make_list_entry("llm.primary", cloud=True), main=" LLM.Primary")
    assert target.main.id == "llm.primary"


def test_unknown_model_error_lists_the_allowed_models():
    with pytest.raises(HarnessSetupError, match=r"no model 'c'\. This key may use: a, b"):
        make_target(make_list_entry("a"), make_list_entry("b"), small="c")


@pytest.mark.parametrize(
    "unusable_entry", [make_list_entry("x", None), make_list_entry("{file:x}")]
)
def test_model_with_unknown_context_or_braces_is_excluded(unusable_entry):
    with pytest.raises(HarnessSetupError):
        make_target(unusable_entry)
    assert [model.id for model in make_target(make_list_entry("a"), unusable_entry).models] == ["a"]


@pytest.mark.parametrize(
    ("context", "limit", "expected"),
    [(8192, 8192, 2048), (65536, 4096, 4096), (10**6, None, 32000)],
)
def test_the_output_limit_reserves_context_for_the_prompt(context, limit, expected):
    target = make_target(make_list_entry("a", context, max_output_tokens=limit))
    assert target.main.max_output_tokens == expected


def test_presets_fill_the_three_slots():
    target = make_target(make_list_entry("a"), *make_preset_entries(), presets=True)
    assert get_slot_ids(target) == ("anvil/auto", "anvil/chat", "anvil/planning")


def test_auto_is_not_used_if_a_work_class_has_no_rung():
    target = make_target(
        make_list_entry("a"), *make_preset_entries(without=["planning"]), presets=True
    )
    assert get_slot_ids(target) == (
        "anvil/multi-file-refactor",
        "anvil/chat",
        "anvil/multi-file-refactor",
    )


@given(st.sets(st.sampled_from(WORK_CLASSES), max_size=len(WORK_CLASSES) - 1))
def test_no_preset_without_a_rung_is_used_or_offered(without):
    target = make_target(make_list_entry("a"), *make_preset_entries(without=without), presets=True)
    model_names = {
        model.name for model in (target.main, target.small, target.planning, *target.models)
    }
    assert not model_names & without


def test_requested_preset_without_a_rung_is_rejected():
    with pytest.raises(HarnessSetupError, match="anvil/planning has no rung"):
        make_target(*make_preset_entries(without=["planning"]), planning="planning")


@pytest.mark.parametrize(
    "listing", [[make_list_entry("a")], make_preset_entries(without=[*WORK_CLASSES, "auto"])]
)
def test_presets_option_fails_without_a_routable_preset(listing):
    with pytest.raises(HarnessSetupError):
        make_target(*listing, presets=True)


def test_a_key_with_only_presets_needs_no_flag():
    assert make_target(*make_preset_entries()).main.id == "anvil/auto"


def test_the_key_is_not_in_a_targets_repr():
    assert KEY not in repr(make_target(make_list_entry("a")))
