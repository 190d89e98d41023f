"""Resolving a model's name to a complete, verified file, including after failures."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from huggingface_hub import constants

from anvil.models.cache import InstallError, ignore_progress
from anvil.models.downloads.weights import STARTER_MODEL, resolve_model
from tests.models.fake_hub import COMMIT, FakeHub

MODEL_FILENAME = "coder-Q4_K_M.gguf"
CONTENT = b"GGUF" + bytes(range(256)) * 2000


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    hub = FakeHub()
    hub.files = {MODEL_FILENAME: CONTENT, "coder-Q8_0.gguf": b"GGUF eight", "README.md": b"Hello"}
    yield hub
    hub.stop_server()


@pytest.fixture
def resolve(hub, tmp_path):
    def resolve_with_fake_hub(model="acme/coder", on_progress=ignore_progress):
        return resolve_model(
            model, on_progress, cache_directory=tmp_path / "cache", endpoint=hub.url
        )

    return resolve_with_fake_hub


def test_a_model_is_downloaded_once_and_then_needs_no_network(hub, resolve):
    reports = []
    path = resolve(on_progress=lambda *report: reports.append(report))
    assert (path.name, path.read_bytes()) == (MODEL_FILENAME, CONTENT)
    assert (f"Downloading {MODEL_FILENAME}", len(CONTENT), len(CONTENT)) in reports
    assert resolve("acme/coder:Q4_K_M") == path
    hub.stop_server()
    assert resolve() == resolve("acme/coder:q4_k_m") == path
    assert hub.downloads == [(MODEL_FILENAME, 0)]


@pytest.mark.parametrize("prefix", ["hf.co/", "https://huggingface.co/", " "])
def test_a_name_may_have_a_hub_url_prefix_or_whitespace(resolve, prefix):
    assert resolve(f"{prefix}acme/coder:Q8_0").read_bytes() == b"GGUF eight"


def test_an_interrupted_download_resumes(hub, resolve, tmp_path):
    def raise_keyboard_interrupt(task, completed, total):
        raise KeyboardInterrupt

    hub.truncation_offsets = [1000]
    with pytest.raises(KeyboardInterrupt):
        resolve(on_progress=raise_keyboard_interrupt)
    assert not list(tmp_path.rglob("*.gguf"))
    assert resolve().read_bytes() == CONTENT
    assert hub.downloads == [(MODEL_FILENAME, 0), (MODEL_FILENAME, 1000)]


def test_dropped_connections_are_retried_while_bytes_arrive(hub, resolve):
    hub.truncation_offsets = [10, 20, 0]
    with pytest.raises(InstallError, match="Try again to resume"):
        resolve()
    assert resolve().read_bytes() == CONTENT
    assert [offset for _, offset in hub.downloads] == [0, 10, 30, 30]


def test_a_mirror_that_ignores_ranges_gives_the_correct_file(hub, resolve):
    hub.truncation_offsets, hub.has_range_support = [1000], False
    assert resolve().read_bytes() == CONTENT


def test_a_corrupt_download_is_never_used(hub, resolve):
    hub.should_corrupt = True
    with pytest.raises(InstallError, match="wrong size or checksum"):
        resolve()
    hub.should_corrupt = False
    assert resolve().read_bytes() == CONTENT


def test_concurrent_callers_share_one_download(hub, resolve):
    with ThreadPoolExecutor(4) as executor:
        [path] = set(executor.map(resolve, ["acme/coder"] * 4))
    assert (path.read_bytes(), hub.downloads) == (CONTENT, [(MODEL_FILENAME, 0)])


def test_all_shards_are_downloaded_to_one_directory(hub, resolve):
    hub.files = {
        f"Q6_K/big-Q6_K-0000{shard_number}-of-00002.gguf": b"GGUF%d" % shard_number
        for shard_number in (2, 1)
    }
    first_shard = resolve()
    assert first_shard.name == "big-Q6_K-00001-of-00002.gguf"
    assert first_shard.with_name("big-Q6_K-00002-of-00002.gguf").read_bytes() == b"GGUF2"


def test_a_copy_in_the_hub_cache_is_used_while_it_exists(hub, resolve, tmp_path):
    cached_path = tmp_path / "hub/models--acme--coder/snapshots" / COMMIT / MODEL_FILENAME
    cached_path.parent.mkdir(parents=True)
    cached_path.write_bytes(CONTENT)
    assert (resolve(), hub.downloads) == (cached_path, [])
    cached_path.unlink()
    assert resolve().read_bytes() == CONTENT


def test_a_model_too_big_for_the_disk_is_refused_before_the_download(hub, resolve):
    hub.size_overrides[MODEL_FILENAME] = 2**60
    with pytest.raises(InstallError, match=r"needs .* GiB, and .* free"):
        resolve()
    assert hub.downloads == []


def test_a_listing_cannot_name_a_file_outside_the_cache(hub, resolve):
    hub.files = {"../../outside.gguf": CONTENT}
    with pytest.raises(InstallError, match="outside the repository"):
        resolve()


@pytest.mark.parametrize(
    ("error_response", "expected_message"),
    [
        ((401, "RepoNotFound"), "has no model acme/coder"),
        ((403, "GatedRepo"), "Accept its terms"),
        ((403, "Other"), "refused acme/coder: 403"),
    ],
)
def test_a_hub_error_includes_a_remedy(hub, resolve, error_response, expected_message):
    hub.error_response = error_response
    with pytest.raises(InstallError, match=expected_message):
        resolve()


def test_an_unreachable_hub_is_reported(hub, resolve):
    hub.stop_server()
    with pytest.raises(InstallError, match="Cannot reach Hugging Face"):
        resolve()


def test_an_unwritable_cache_is_reported(resolve, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(InstallError, match=r"Cannot write in .*XDG_CACHE_HOME"):
        resolve()


def test_a_local_file_is_not_copied(resolve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    (tmp_path / "models/blob").write_bytes(CONTENT)
    assert resolve("models/blob") == tmp_path / "models/blob"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("models/typo.gguf", "Cannot read models/typo.gguf: No such file"),
        ("llama3", "A model is FILE.gguf or OWNER/REPO"),
        (".", "Is a directory"),
        ("~nobody-at-all/a.gguf", "Cannot read"),
        ("pointer.gguf", "Git LFS pointer"),
        ("acme/a..b", "not a valid repository name"),
        ("acme/" + "x" * 300, "not a valid repository name"),
        (f"{STARTER_MODEL}:Q4_0", "only as Q8_0"),
    ],
)
def test_an_invalid_name_error_gives_the_reason(resolve, tmp_path, monkeypatch, model, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InstallError, match=message):
        resolve(model)


def test_a_missing_dependency_error_names_the_engine_extra():
    code = "import sys; sys.modules['rattler'] = None; import anvil.provisioning.engine_install"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False
    )
    assert "InstallError: rattler is not installed" in result.stderr
    assert "[engine]" in result.stderr


def build_tiny_checkpoint():
    """Return the files of a checkpoint with one head of four rows, each filled with its index."""
    rows = np.repeat(np.arange(4, dtype="<f4"), 32)
    data = (rows.view("<u4") >> 16).astype("<u2").tobytes()
    tensor = {"dtype": "BF16", "shape": [4, 32], "data_offsets": [0, len(data)]}
    names = [f"model.layers.0.self_attn.{projection}_proj.weight" for projection in "qv"]
    index = json.dumps({"__metadata__": {"format": "pt"}} | dict.fromkeys(names, tensor)).encode()
    config = {"model_type": "llama", "rms_norm_eps": 1e-5, "rope_theta": 1e5} | dict.fromkeys(
        [
            *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "hidden_size"),
            *("intermediate_size", "max_position_embeddings", "bos_token_id", "eos_token_id"),
        ],
        1,
    )
    tokenizer = {
        "model": {"vocab": {"b": 2, "a": 1, "<s>": 0}, "merges": [["a", "b"]]},
        "added_tokens": [{"content": "<s>", "special": True}],
    }
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "tokenizer_config.json": b'{"chat_template": "{{ messages }}"}',
        "model.safetensors": len(index).to_bytes(8, "little") + index + data,
    }


def test_a_starter_is_converted_and_its_sources_are_deleted(hub, resolve):
    def interrupt_conversion(task, completed, total):
        if task.startswith("Converting"):
            raise KeyboardInterrupt

    hub.files = build_tiny_checkpoint()
    with pytest.raises(KeyboardInterrupt):
        resolve(STARTER_MODEL, interrupt_conversion)
    path = resolve(STARTER_MODEL.lower())
    assert len(hub.downloads) == len(hub.files)
    assert {file.name for file in path.parent.iterdir()} == {".lock", path.name}

    reader = gguf.GGUFReader(path)
    assert reader.fields["tokenizer.ggml.tokens"].contents() == ["<s>", "a", "b"]
    assert reader.fields["tokenizer.ggml.merges"].contents() == ["a b"]
    rows = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type)[:, 0].round()
        for tensor in reader.tensors
    }
    assert list(rows["blk.0.attn_q.weight"]) == [0, 2, 1, 3]
    assert list(rows["blk.0.attn_v.weight"]) == [0, 1, 2, 3]
