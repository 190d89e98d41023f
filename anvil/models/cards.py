"""Model cards: facts read from a model's files. Each records its source, and none is guessed."""

import json
import math
import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from attrs import frozen

from anvil.engines.metadata import coerce_to_dict
from anvil.models import gguf
from anvil.models.gguf import InvalidModelError

MAX_JSON_BYTES = 32 * 2**20
# Tool call formats by their marker in a chat template, from the most specific to the least.
TOOL_FORMATS = frozendict(
    {
        "<|channel|>commentary": "harmony",
        "<arg_key>": "glm",
        "<parameter=": "qwen-xml",
        "[TOOL_CALLS]": "mistral",
        "<tool_call>": "hermes",
        "Environment: ipython": "llama3",
    }
)
THINKING_PATTERN = re.compile(
    r"<think>|\[THINK\]|enable_thinking|reasoning_effort|reasoning_content"
)
# The suffix of the GGUF key for each sampling parameter.
GGUF_SAMPLING_KEYS = frozendict(
    {
        "temperature": "temp",
        "top_p": "top_p",
        "top_k": "top_k",
        "min_p": "min_p",
        "repetition_penalty": "penalty_repeat",
    }
)
KV_VALUE_BYTES = 2  # Every engine's default KV cache has 16-bit values.

Json = Mapping[str, Any]
FactCandidates = Iterator[tuple[str, Any, str]]  # A fact's name, its value or None, and its source.


@frozen
class ModelFact:
    value: Any
    source: str


@frozen(kw_only=True)
class ModelCard:
    name: str
    path: Path  # The GGUF file (or its first shard), or the safetensors directory.
    format: Literal["gguf", "safetensors"]
    size_bytes: int
    facts: Mapping[str, ModelFact]  # Unknown facts are omitted.

    def get_fact(self, fact_name: str) -> Any:
        """Return the value of `fact_name`, or None if it is unknown."""
        return self.facts[fact_name].value if fact_name in self.facts else None


def read_model_card(path: Path, name: str | None = None) -> ModelCard:
    """Read the card of a GGUF file or a safetensors directory, with blocking I/O.

    Raise `InvalidModelError` if the files are unreadable or malformed.
    """
    path = path.absolute()
    try:
        return _read_safetensors_card(path, name) if path.is_dir() else _read_gguf_card(path, name)
    except OSError as error:
        filename = Path(error.filename or path).name
        raise InvalidModelError(f"cannot be read: {filename}: {error.strerror}") from None


def list_model_files(path: Path) -> list[Path]:
    """Return the files that an engine needs in order to load the model at `path`."""
    if not path.is_dir():
        return gguf.list_shards(path)
    excluded_suffixes = (".gguf", ".bin", ".pt", ".pth", ".onnx", ".h5", ".msgpack", ".ot")
    return sorted(
        file
        for file in path.iterdir()
        if not file.is_dir() and file.suffix not in excluded_suffixes
    )


def _collect_known_facts(candidates: FactCandidates) -> dict[str, ModelFact]:
    return {
        name: ModelFact(value, source) for name, value, source in candidates if value is not None
    }


def _read_gguf_card(path: Path, name: str | None) -> ModelCard:
    files = gguf.list_shards(path)
    headers = [gguf.read_header(file) for file in files]
    return ModelCard(
        name=name or gguf.get_model_name(path),
        path=files[0],
        format="gguf",
        size_bytes=sum(file.stat().st_size for file in files),
        facts=_collect_known_facts(
            _extract_gguf_facts(headers[0], sum(header.parameter_count for header in headers))
        ),
    )


def _extract_gguf_facts(header: gguf.GgufHeader, parameter_count: int) -> FactCandidates:
    metadata = header.metadata
    architecture = _parse_printable_text(metadata.get("general.architecture"))
    file_type = metadata.get("general.file_type")
    quantization = gguf.FILE_TYPES.get(file_type) if isinstance(file_type, int) else None
    context = _parse_count(header.get_architecture_value("context_length"))
    sampling = {
        name: metadata.get(f"general.sampling.{gguf_key}")
        for name, gguf_key in GGUF_SAMPLING_KEYS.items()
    }
    yield "architecture", architecture, "GGUF general.architecture"
    yield "quantization", quantization, "GGUF general.file_type"
    yield "parameters", parameter_count or None, "GGUF tensor shapes"
    yield "context", context, f"GGUF {architecture}.context_length"
    yield (
        "kv_bytes_per_token",
        _compute_gguf_kv_bytes(header),
        f"GGUF {architecture}.attention.*, at 16 bits",
    )
    yield "sampling", _filter_numbers(sampling), "GGUF general.sampling.*"
    template_keys = ("tokenizer.chat_template.tool_use", "tokenizer.chat_template")
    if key := next(filter(metadata.get, template_keys), None):
        yield from _extract_template_facts(str(metadata[key]), f"GGUF {key}")


def _compute_gguf_kv_bytes(header: gguf.GgufHeader) -> int | None:
    def get_count(key: str) -> int:
        return _parse_count(header.get_architecture_value(key)) or 0

    layer_count = get_count("block_count") // (get_count("full_attention_interval") or 1)
    if lora_rank := get_count("attention.kv_lora_rank"):
        latent_width = lora_rank + get_count("rope.dimension_count")
        return layer_count * latent_width * KV_VALUE_BYTES or None
    head_count = get_count("attention.head_count")
    default_head_size = get_count("embedding_length") // head_count if head_count else 0
    key_width = get_count("attention.key_length") or default_head_size
    value_width = get_count("attention.value_length") or default_head_size
    kv_head_counts = header.get_architecture_value("attention.head_count_kv")
    if isinstance(kv_head_counts, list):
        total_kv_head_count = sum(_parse_count(count) or 0 for count in kv_head_counts)
    else:
        total_kv_head_count = layer_count * (_parse_count(kv_head_counts) or head_count)
    return total_kv_head_count * (key_width + value_width) * KV_VALUE_BYTES or None


def _read_safetensors_card(directory: Path, name: str | None) -> ModelCard:
    config = _read_json_object(directory / "config.json")
    weight_map = coerce_to_dict(
        _read_json_object(directory / "model.safetensors.index.json").get("weight_map")
    )
    # The index omits any second copy of the weights, such as Mistral's consolidated file.
    indexed_files = {directory / str(file) for file in weight_map.values()}
    weight_files = indexed_files or set(directory.glob("*.safetensors"))
    if not (config and weight_files):
        raise InvalidModelError(
            "has no config.json with safetensors files; for GGUF, give the path of the file"
        )
    parameter_count = sum(map(_count_safetensors_parameters, weight_files))
    return ModelCard(
        name=name or directory.name,
        path=directory,
        format="safetensors",
        size_bytes=sum(file.stat().st_size for file in weight_files),
        facts=_collect_known_facts(_extract_safetensors_facts(directory, config, parameter_count)),
    )


def _extract_safetensors_facts(
    directory: Path, config: Json, parameter_count: int
) -> FactCandidates:
    text_config = {**config, **coerce_to_dict(config.get("text_config"))}
    context = _parse_count(
        text_config.get("max_position_embeddings") or text_config.get("n_positions")
    )
    yield "architecture", _parse_printable_text(config.get("model_type")), "config.json model_type"
    yield "context", context, "config.json"
    yield "kv_bytes_per_token", _compute_config_kv_bytes(text_config), "config.json, at 16 bits"
    quantization_config = coerce_to_dict(text_config.get("quantization_config"))
    if quantization_method := _parse_printable_text(quantization_config.get("quant_method")):
        yield "quantization", quantization_method, "config.json quantization_config"
    else:  # A quantized tensor packs several weights per element, so it gives no parameter count.
        dtype = text_config.get("dtype") or text_config.get("torch_dtype")
        yield "quantization", _parse_printable_text(dtype), "config.json"
        yield "parameters", parameter_count or None, "safetensors tensor shapes"
    generation_config = _read_json_object(directory / "generation_config.json")
    sampling = _filter_numbers({key: generation_config.get(key) for key in GGUF_SAMPLING_KEYS})
    yield "sampling", sampling, "generation_config.json"
    if (template_path := directory / "chat_template.jinja").exists():
        yield from _extract_template_facts(
            _read_bounded_file(template_path).decode(errors="replace"), template_path.name
        )
        return
    for filename in ("chat_template.json", "tokenizer_config.json"):
        if template := _read_json_object(directory / filename).get("chat_template"):
            yield from _extract_template_facts(str(template), f"{filename} chat_template")
            return


def _compute_config_kv_bytes(config: Json) -> int | None:
    def get_count(key: str) -> int:
        return _parse_count(config.get(key)) or 0

    layer_count = get_count("num_hidden_layers") // (get_count("full_attention_interval") or 1)
    if isinstance(layer_types := config.get("layer_types"), list):
        layer_count = sum(
            layer_type not in ("linear_attention", "mamba", "conv") for layer_type in layer_types
        )
    if lora_rank := get_count("kv_lora_rank"):
        return layer_count * (lora_rank + get_count("qk_rope_head_dim")) * KV_VALUE_BYTES or None
    head_count = get_count("num_attention_heads")
    default_head_size = get_count("hidden_size") // head_count if head_count else 0
    head_size = get_count("head_dim") or default_head_size
    kv_head_count = get_count("num_key_value_heads") or head_count
    return layer_count * kv_head_count * 2 * head_size * KV_VALUE_BYTES or None


def _extract_template_facts(template: str, source: str) -> FactCandidates:
    has_tools = re.search(r"\{[{%][^}]{0,400}\b(tools|tool_calls)\b", template) is not None
    tool_formats = (name for marker, name in TOOL_FORMATS.items() if marker in template)
    yield "chat", True, source
    yield "tools", has_tools, source
    yield "tool_format", next(tool_formats, None) if has_tools else None, source
    yield "thinking", THINKING_PATTERN.search(template) is not None, source


def _count_safetensors_parameters(path: Path) -> int:
    with path.open("rb") as file:
        try:
            (header_length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(min(header_length, MAX_JSON_BYTES)))
            tensors = [tensor for name, tensor in header.items() if name != "__metadata__"]
            data_length = max((tensor["data_offsets"][1] for tensor in tensors), default=0)
            data_end = 8 + header_length + data_length
            parameter_count = sum(math.prod(map(int, tensor["shape"])) for tensor in tensors)
        except (
            struct.error,
            ValueError,
            OverflowError,
            RecursionError,
            LookupError,
            TypeError,
            AttributeError,
        ):
            raise InvalidModelError(f"has a corrupt header in {path.name}") from None
    if data_end > path.stat().st_size:
        raise InvalidModelError(f"has a truncated {path.name}; download it again")
    return parameter_count


def _read_bounded_file(path: Path) -> bytes:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InvalidModelError(f"has a {path.name} of over 32 MiB")
    return path.read_bytes()


def _read_json_object(path: Path) -> Json:
    """Return the JSON object in `path`, or an empty one if the file does not exist."""
    try:
        content = _read_bounded_file(path)
    except FileNotFoundError:
        return {}
    try:
        return coerce_to_dict(json.loads(content))
    except (ValueError, RecursionError) as error:
        raise InvalidModelError(f"has a {path.name} that is not JSON: {error}") from None


def _parse_printable_text(value: object) -> str | None:
    return value if isinstance(value, str) and value and value.isprintable() else None


def _parse_count(value: object) -> int | None:
    return value if type(value) is int and 0 < value < 2**40 else None


def _filter_numbers(table: Json) -> Json | None:
    numbers = {key: value for key, value in table.items() if type(value) in (int, float)}
    return {key: round(value, 6) for key, value in numbers.items() if abs(value) < 2**32} or None
