"""Conversion of the MiniLM embedding and rerank models to GGUF."""

import gguf
import numpy as np

from anvil.models.downloads.convert import open_gguf_writer

RERANK_TENSOR_NAMES = {"pooler.dense": "cls", "classifier": "cls.output"}
FULL_PRECISION_PREFIXES = ("position_embd", "token_types", "cls")


def convert_minilm(checkpoint, output_path, on_progress):
    config = checkpoint.read_json("config.json")
    is_reranker = config["architectures"] == ["BertForSequenceClassification"]
    tensor_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    with open_gguf_writer(checkpoint, output_path) as writer:
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        writer.add_causal_attention(False)
        writer.add_layer_norm_eps(config["layer_norm_eps"])
        writer.add_token_type_count(config["type_vocab_size"])
        writer.add_pooling_type(gguf.PoolingType.RANK if is_reranker else gguf.PoolingType.MEAN)
        add_wordpiece(writer, *checkpoint.read_vocabulary())
        for source_name, values in checkpoint.iter_tensors(on_progress):
            layer, _, parameter_type = source_name.removeprefix("bert.").rpartition(".")
            if is_reranker or layer not in RERANK_TENSOR_NAMES:
                name = RERANK_TENSOR_NAMES.get(layer) or tensor_names[layer]
                needs_full_precision = values.ndim == 1 or name.startswith(FULL_PRECISION_PREFIXES)
                writer.add_tensor(
                    f"{name}.{parameter_type}",
                    values if needs_full_precision else values.astype(np.float16),
                )


def add_wordpiece(writer, tokens, special_tokens):
    def convert_token(token):
        """Convert the marker: WordPiece marks continuation tokens, and llama.cpp word starts."""
        return token[2:] if token.startswith("##") else f"\N{LOWER ONE EIGHTH BLOCK}{token}"

    writer.add_tokenizer_model("bert")
    writer.add_token_list(
        [token if token in special_tokens else convert_token(token) for token in tokens]
    )
    writer.add_bos_token_id(tokens.index("[CLS]"))
    writer.add_eos_token_id(tokens.index("[SEP]"))
    writer.add_sep_token_id(tokens.index("[SEP]"))
    writer.add_unk_token_id(tokens.index("[UNK]"))
    writer.add_pad_token_id(tokens.index("[PAD]"))
