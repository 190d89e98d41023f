"""Builders of small model files, model cards and hardware descriptions."""

import json
import struct
from pathlib import Path

import gguf
import numpy

from anvil.models.cards import ModelCard, ModelFact
from anvil.provisioning.hardware import DetectedGpu, MachineHardware

HERMES_TEMPLATE = (
    "{% if tools %}<tool_call>{{ tools }}</tool_call>{% endif %}"
    "{% if enable_thinking %}<think>{% endif %}"
)
LLAMA_METADATA = {
    "llama.block_count": 30,
    "llama.context_length": 8192,
    "llama.embedding_length": 576,
    "llama.attention.head_count": 9,
    "llama.attention.head_count_kv": 3,
    "general.file_type": 15,
    "tokenizer.chat_template": HERMES_TEMPLATE,
}
QWEN_CONFIG = {
    "model_type": "qwen3",
    "torch_dtype": "bfloat16",
    "max_position_embeddings": 40960,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


def write_gguf(path, metadata=LLAMA_METADATA, architecture="llama"):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.add_tensor("weight", numpy.zeros((64, 32), numpy.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_safetensors_model(directory, config=QWEN_CONFIG, template=HERMES_TEMPLATE):
    directory.mkdir(parents=True, exist_ok=True)
    header = json.dumps({"w": {"dtype": "F16", "shape": [8, 4], "data_offsets": [0, 64]}}).encode()
    (directory / "model.safetensors").write_bytes(
        struct.pack("<Q", len(header)) + header + bytes(64)
    )
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    (directory / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20}')
    return directory


def move_to_hub_cache(cache_directory, repository, source_directory, revision="abc"):
    """Move the files in `source_directory` into a Hugging Face cache, and return the snapshot.

    The files become blobs, and the snapshot directory holds symbolic links to them.
    """
    repository_directory = cache_directory / f"models--{repository.replace('/', '--')}"
    snapshot = repository_directory / "snapshots" / revision
    for directory in (snapshot, repository_directory / "blobs", repository_directory / "refs"):
        directory.mkdir(parents=True, exist_ok=True)
    (repository_directory / "refs" / "main").write_text(revision)
    for index, file in enumerate(sorted(source_directory.iterdir())):
        file.rename(repository_directory / "blobs" / f"{revision}{index}")
        (snapshot / file.name).symlink_to(f"../../blobs/{revision}{index}")
    return snapshot


def make_model_card(name, size_gib, model_format="gguf", **facts):
    default_facts = {"context": 131072, "kv_bytes_per_token": 2**17, "chat": True, "tools": True}
    return ModelCard(
        name=name,
        path=Path("/models", name),
        format=model_format,
        size_bytes=int(size_gib * 2**30),
        facts={key: ModelFact(value, "test") for key, value in (default_facts | facts).items()},
    )


def make_machine(*gpus_gib, ram_gib=64):
    gpus = (
        DetectedGpu(index=index, uuid=f"GPU-{index}0ab", name="Test GPU", memory_mib=gib * 1024)
        for index, gib in enumerate(gpus_gib)
    )
    return MachineHardware(ram_mib=ram_gib * 1024, gpus=tuple(gpus))
