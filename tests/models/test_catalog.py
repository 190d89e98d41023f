import pytest

from anvil.models import catalog
from anvil.models.catalog import ModelCatalog, scan_models
from anvil.models.gguf import InvalidModelError
from tests.models.model_files import (
    LLAMA_METADATA,
    QWEN_CONFIG,
    move_to_hub_cache,
    write_gguf,
    write_safetensors_model,
)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


def list_model_names(model_catalog):
    return [model_card.name for model_card in model_catalog.cards]


def test_the_hub_cache_gives_each_repository_once_at_its_current_revision(tmp_path, hub):
    move_to_hub_cache(
        hub,
        "Qwen/Q3",
        write_safetensors_model(tmp_path / "a", QWEN_CONFIG | {"model_type": "old"}),
        "aaa",
    )
    snapshot = move_to_hub_cache(hub, "Qwen/Q3", write_safetensors_model(tmp_path / "b"), "bbb")
    (model_card,) = scan_models(ModelCatalog()).cards
    assert (model_card.name, model_card.path) == ("Qwen/Q3", snapshot)
    assert model_card.get_fact("architecture") == "qwen3"


def test_each_quantization_has_a_card_and_is_found_by_name(tmp_path, hub):
    for name in ("m-Q4_K_M", "m-Q8_0-00001-of-00002", "m-Q8_0-00002-of-00002", "mmproj-F16"):
        write_gguf(tmp_path / "new" / f"{name}.gguf")
    move_to_hub_cache(hub, "o/m-GGUF", tmp_path / "new")
    model_catalog = scan_models(ModelCatalog())
    assert list_model_names(model_catalog) == ["o/m-GGUF/m-Q4_K_M", "o/m-GGUF/m-Q8_0"]
    assert model_catalog.find_model_card("O/m-gguf:q8_0").path.name == "m-Q8_0-00001-of-00002.gguf"
    with pytest.raises(InvalidModelError, match="matches several models"):
        model_catalog.find_model_card("o/m-GGUF")
    with pytest.raises(InvalidModelError, match="not a file, a directory or a downloaded model"):
        model_catalog.find_model_card("o/other")


def test_a_downloaded_model_is_named_by_its_repository(tmp_path):
    for quantization in ("BF16", "Q2_K", "Q2_K_L"):
        write_gguf(tmp_path / f"cache/anvil/models/o/m-GGUF/0123abc/m-{quantization}.gguf")
    model_catalog = scan_models(ModelCatalog())
    assert model_catalog.find_model_card("o/m-GGUF:Q2_K").name == "o/m-GGUF/m-Q2_K"
    with pytest.raises(InvalidModelError):
        model_catalog.find_model_card("o/m-GGUF:F16")


def test_symlinks_and_symlink_cycles_do_not_duplicate_a_model(tmp_path):
    directory = write_gguf(tmp_path / "models" / "a.GGUF").parent
    (directory / "b.gguf").symlink_to("a.GGUF")
    (directory / "loop").symlink_to(directory)
    (directory / "._a.gguf").write_text("Left by a Mac.")
    model_catalog = scan_models(ModelCatalog(), [directory, directory])
    assert (list_model_names(model_catalog), model_catalog.skipped) == (["a"], [])


def test_an_invalid_model_is_skipped_and_the_others_are_read(tmp_path):
    directory = write_gguf(tmp_path / "models" / "good.gguf").parent
    (directory / "bad.gguf").write_text("<html>")
    (directory / "gone.gguf").symlink_to("nowhere")
    model_catalog = scan_models(ModelCatalog(), [directory, tmp_path / "unplugged"])
    assert list_model_names(model_catalog) == ["good"]
    assert sorted(skipped_model.path.name for skipped_model in model_catalog.skipped) == [
        "bad.gguf",
        "gone.gguf",
        "unplugged",
    ]


def test_directories_persist_and_only_changed_models_are_read_again(tmp_path):
    directory = write_gguf(tmp_path / "models" / "a.gguf").parent
    write_gguf(directory / "b.gguf")
    catalog.save_catalog(first := scan_models(ModelCatalog(), [directory]))
    saved = catalog.load_catalog()
    assert saved == first
    write_gguf(
        directory / "b.gguf",
        LLAMA_METADATA | {"llama.context_length": 64, "general.name": "b" * 64},
    )
    unchanged, changed = scan_models(saved).cards
    assert unchanged is saved.cards[0]
    assert changed.get_fact("context") == 64


@pytest.mark.parametrize("text", ["", "[]", "null", '{"version": 99, "folders": ["/a"]}'])
def test_an_invalid_catalog_file_loads_as_empty(text):
    catalog.save_catalog(ModelCatalog())
    catalog.get_catalog_path().write_text(text)
    assert catalog.load_catalog() == ModelCatalog()
