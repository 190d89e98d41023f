import json
import struct
from contextlib import suppress

import gguf as reference
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anvil.models import gguf
from anvil.models.cards import read_model_card
from anvil.models.gguf import InvalidModelError
from tests.models.model_files import (
    LLAMA_METADATA,
    QWEN_CONFIG,
    write_gguf,
    write_safetensors_model,
)


def get_fact_values(model_card):
    return {name: fact.value for name, fact in model_card.facts.items()}


def test_a_gguf_card_has_the_header_facts(tmp_path):
    model_card = read_model_card(
        write_gguf(tmp_path / "smol.gguf", LLAMA_METADATA | {"general.sampling.temp": 0.7})
    )
    assert (model_card.name, model_card.size_bytes) == ("smol", model_card.path.stat().st_size)
    assert get_fact_values(model_card) == {
        "architecture": "llama",
        "quantization": "Q4_K_M",
        "parameters": 2048,
        "context": 8192,
        "kv_bytes_per_token": 23040,
        "sampling": {"temperature": 0.7},
        "chat": True,
        "tools": True,
        "tool_format": "hermes",
        "thinking": True,
    }
    assert model_card.facts["context"].source == "GGUF llama.context_length"


def test_a_safetensors_card_has_the_config_facts(tmp_path):
    model_card = read_model_card(
        write_safetensors_model(tmp_path / "qwen", template="Use no tools. {{ messages }}")
    )
    assert get_fact_values(model_card) == {
        "architecture": "qwen3",
        "quantization": "bfloat16",
        "parameters": 32,
        "context": 40960,
        "kv_bytes_per_token": 147456,
        "sampling": {"temperature": 0.6, "top_k": 20},
        "chat": True,
        "tools": False,
        "thinking": False,
    }
    assert model_card.facts["tools"].source == "tokenizer_config.json chat_template"


def test_missing_or_invalid_metadata_yields_no_fact(tmp_path):
    model_card = read_model_card(
        write_gguf(tmp_path / "bare.gguf", {"llama.context_length": "long"})
    )
    assert get_fact_values(model_card) == {"architecture": "llama", "parameters": 2048}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"attention.key_length": 128, "attention.value_length": 64}, 30 * 3 * 192 * 2),
        ({"attention.head_count_kv": [0, 3, 0, 3]}, 6 * 128 * 2),
        ({"full_attention_interval": 3}, 10 * 3 * 128 * 2),
        ({"attention.kv_lora_rank": 512, "rope.dimension_count": 64}, 30 * 576 * 2),
    ],
)
def test_gguf_kv_cache_size_depends_on_the_attention_type(tmp_path, keys, expected):
    metadata = LLAMA_METADATA | {f"llama.{key}": value for key, value in keys.items()}
    model_card = read_model_card(write_gguf(tmp_path / "m.gguf", metadata))
    assert model_card.get_fact("kv_bytes_per_token") == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "seeing", "text_config": QWEN_CONFIG}, 147456),
        (QWEN_CONFIG | {"layer_types": ["linear_attention", "full_attention"]}, 4096),
        (QWEN_CONFIG | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 36 * 576 * 2),
    ],
)
def test_safetensors_kv_cache_size_depends_on_the_attention_type(tmp_path, config, expected):
    model_card = read_model_card(write_safetensors_model(tmp_path, config))
    assert model_card.get_fact("kv_bytes_per_token") == expected


def test_packed_weights_are_not_counted_as_parameters(tmp_path):
    model_card = read_model_card(
        write_safetensors_model(
            tmp_path, QWEN_CONFIG | {"quantization_config": {"quant_method": "awq"}}
        )
    )
    assert (model_card.get_fact("quantization"), model_card.get_fact("parameters")) == ("awq", None)


def test_a_template_file_takes_precedence_and_json_with_a_bom_is_read(tmp_path):
    write_safetensors_model(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{% for t in tools %}<function=f><parameter=x>")
    (tmp_path / "config.json").write_text(
        json.dumps(QWEN_CONFIG, indent=1), "utf-8-sig", newline="\r\n"
    )
    assert read_model_card(tmp_path).get_fact("tool_format") == "qwen-xml"


def test_any_shard_gives_the_card_of_all_shards(tmp_path):
    first_shard = write_gguf(tmp_path / "big-00001-of-00002.gguf")
    with pytest.raises(InvalidModelError, match=r"big-00002-of-00002\.gguf: No such file"):
        read_model_card(first_shard)
    model_card = read_model_card(write_gguf(tmp_path / "big-00002-of-00002.gguf", {}))
    assert (model_card.name, model_card.path) == ("big", first_shard)
    assert model_card.get_fact("parameters") == 4096


def test_keys_after_a_vocabulary_are_found(tmp_path):
    tokens = ["é\n\0" * (index % 9) + "x" * (300 if index == 700 else 1) for index in range(2000)]
    vocabulary = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": [1] * 2000}
    header = gguf.read_header(write_gguf(tmp_path / "m.gguf", vocabulary | LLAMA_METADATA))
    assert header.metadata == {"general.architecture": "llama", **LLAMA_METADATA}


def test_quantizations_are_named_as_llama_cpp_names_them():
    reference_names = {
        file_type.value: file_type.name.partition("_")[2] for file_type in reference.LlamaFileType
    }
    assert {
        type_id: name
        for type_id, name in gguf.FILE_TYPES.items()
        if reference_names.get(type_id, name) != name
    } == {}


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs", "not a GGUF file"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-8100], "truncated"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "little-endian"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "keys or tensors"),
    ],
)
def test_a_corrupt_gguf_error_gives_the_reason(tmp_path, corrupt, message):
    path = write_gguf(tmp_path / "m.gguf")
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InvalidModelError, match=message):
        read_model_card(path)


@pytest.mark.parametrize(
    ("name", "truncation_offset", "message"),
    [
        ("config.json", 9, "config.json that is not JSON"),
        ("model.safetensors", 20, "corrupt header"),
        ("model.safetensors", -1, "truncated"),
    ],
)
def test_a_truncated_safetensors_model_error_gives_the_reason(
    tmp_path, name, truncation_offset, message
):
    file = write_safetensors_model(tmp_path) / name
    file.write_bytes(file.read_bytes()[:truncation_offset])
    with pytest.raises(InvalidModelError, match=message):
        read_model_card(tmp_path)


def test_an_infinite_tensor_dimension_is_a_corrupt_header(tmp_path):
    header = b'{"weight": {"shape": [Infinity], "data_offsets": [0, 0]}}'
    file = write_safetensors_model(tmp_path) / "model.safetensors"
    file.write_bytes(struct.pack("<Q", len(header)) + header)
    with pytest.raises(InvalidModelError, match="corrupt header"):
        read_model_card(tmp_path)


@pytest.fixture(scope="module")
def sample_gguf(tmp_path_factory):
    path = write_gguf(
        tmp_path_factory.mktemp("fuzz") / "m.gguf", LLAMA_METADATA | {"list": ["a", "b"]}
    )
    return path, path.read_bytes()


@given(changes=st.dictionaries(st.integers(4, 520), st.integers(0, 255), max_size=4))
def test_any_corruption_gives_a_card_or_an_invalid_model_error(sample_gguf, changes):
    path, content = sample_gguf
    path.write_bytes(bytes(changes.get(offset, byte) for offset, byte in enumerate(content)))
    with suppress(InvalidModelError):
        assert json.dumps(get_fact_values(read_model_card(path)), allow_nan=False)
