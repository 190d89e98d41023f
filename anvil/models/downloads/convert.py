"""Conversion of a SmolLM2 checkpoint to GGUF, without torch or llama.cpp's scripts."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from attrs import frozen

from anvil.models.cache import ProgressCallback, require_engine_extra

with require_engine_extra():
    import gguf
    import numpy as np
    from numpy.typing import NDArray

CHECKPOINT_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
_Q8 = gguf.GGMLQuantizationType.Q8_0


@frozen
class ModelCheckpoint:
    name: str
    files: Mapping[str, Path]  # The local path of each name in CHECKPOINT_FILES.

    def read_json(self, filename: str) -> Any:
        return json.loads(self.files[filename].read_bytes())

    def read_vocabulary(self) -> tuple[list[str], set[str]]:
        """Return all tokens in order of id, and the set of special tokens."""
        tokenizer = self.read_json("tokenizer.json")
        token_ids = tokenizer["model"]["vocab"]
        special_tokens = {
            token["content"] for token in tokenizer["added_tokens"] if token["special"]
        }
        return sorted(token_ids, key=token_ids.get), special_tokens

    def iter_tensors(
        self, on_progress: ProgressCallback
    ) -> Iterator[tuple[str, NDArray[np.float32]]]:
        """Yield the name and the values of each weight tensor.

        A safetensors file consists of the index length, a JSON index, and the tensor data.
        """
        file = np.memmap(self.files["model.safetensors"], np.uint8, "r")
        index_end = 8 + int.from_bytes(file[:8].tobytes(), "little")
        index, data, converted_bytes = json.loads(file[8:index_end].tobytes()), file[index_end:], 0
        for name, entry in index.items():
            tensor_bytes = data[slice(*entry.get("data_offsets", (0, 0)))]
            if entry.get("dtype") in ("F32", "BF16"):  # Skip metadata and position ids.
                values = gguf.dequantize(tensor_bytes, gguf.GGMLQuantizationType[entry["dtype"]])
                yield name, np.asarray(values).reshape(entry["shape"])
            converted_bytes += len(tensor_bytes)
            on_progress(f"Converting {self.name}", converted_bytes, len(data))


@contextmanager
def open_gguf_writer(checkpoint: ModelCheckpoint, output_path: Path) -> Iterator[gguf.GGUFWriter]:
    """Yield a writer that already has the metadata common to all architectures.

    `output_path` is created atomically, after the file is complete.
    """
    config = checkpoint.read_json("config.json")
    tokens, special_tokens = checkpoint.read_vocabulary()
    partial_path = output_path.with_suffix(".partial")
    with closing(gguf.GGUFWriter(partial_path, config["model_type"])) as writer:
        writer.add_name(checkpoint.name)
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        token_types = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.NORMAL}
        writer.add_token_types([token_types[token in special_tokens] for token in tokens])
        yield writer
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    with partial_path.open("rb") as partial_file:
        os.fsync(partial_file.fileno())
    partial_path.replace(output_path)


def convert_smollm2(
    checkpoint: ModelCheckpoint, output_path: Path, on_progress: ProgressCallback
) -> None:
    config = checkpoint.read_json("config.json")
    tensor_name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotary_head_counts = {
        "q_proj": config["num_attention_heads"],
        "k_proj": config["num_key_value_heads"],
    }
    with open_gguf_writer(checkpoint, output_path) as writer:
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config["rope_theta"])
        _add_tokenizer(writer, checkpoint)
        for source_name, values in checkpoint.iter_tensors(on_progress):
            name = f"{tensor_name_map[source_name.removesuffix('.weight')]}.weight"
            if head_count := rotary_head_counts.get(source_name.split(".")[-2]):
                values = _interleave_rows(values, head_count)
            if values.ndim == 1:
                writer.add_tensor(name, values)
            else:
                writer.add_tensor(name, gguf.quantize(values, _Q8), raw_dtype=_Q8)


def _add_tokenizer(writer: gguf.GGUFWriter, checkpoint: ModelCheckpoint) -> None:
    config = checkpoint.read_json("config.json")
    merges = checkpoint.read_json("tokenizer.json")["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(checkpoint.read_vocabulary()[0])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(checkpoint.read_json("tokenizer_config.json")["chat_template"])


def _interleave_rows(rows: NDArray[np.float32], head_count: int) -> NDArray[np.float32]:
    """Reorder each head's rows for llama.cpp's rotary embedding.

    transformers pairs the first half of a head with the second half; llama.cpp pairs adjacent rows.
    """
    halves = rows.reshape(head_count, 2, -1, rows.shape[1])
    return halves.swapaxes(1, 2).reshape(rows.shape)
