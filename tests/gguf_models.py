"""Writes transformers models as GGUF files with llama.cpp's own `gguf` package, in the way that its converter does."""

import json
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "initializer_range": 0.05}
"""Every row of a model of this shape is whole blocks of every type."""

# The package cannot quantise to these, so their blocks are random. This is where their f16 scales are, and how large.
RANDOM_BLOCKS = {
    Type.Q2_K: {80: 3e-3, 82: 4.5e-3},
    Type.Q3_K: {108: 1e-3},
    Type.Q4_K: {0: 2e-4, 2: 1.5e-3},
    Type.Q5_K: {0: 1e-4, 2: 1.55e-3},
    Type.Q6_K: {208: 4e-5},
    Type.IQ4_NL: {0: 1e-3},
}


def quantized(values, kind, random):
    if kind not in RANDOM_BLOCKS:
        return gguf.quantize(values, kind)
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(values.size // length, size), dtype=np.uint8)
    for place, scale in RANDOM_BLOCKS[kind].items():
        blocks[:, place : place + 2] = np.float16(scale * random.uniform(0.5, 1, (len(blocks), 1))).view(np.uint8)
    return blocks.reshape(len(values), -1)


def interleaved(rows, head_dim):
    """Llama's files hold the two rows of each rotary pair side by side."""
    return rows.reshape(-1, 2, head_dim // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def describe(writer, config):
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if head_dim := getattr(config, "head_dim", None):
        writer.add_key_length(head_dim)
        writer.add_value_length(head_dim)
    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def write(model, path, kind=Type.F32, *, metadata=None, tensors=None, **options):
    """Saves a model, whose weights then become those that the file stands for. Returns the first file.

    `kind` is a type, or a function from the name of a matrix to its type. `metadata` and `tensors` add to the file or
    replace what it has, and None removes. `options` are those of `GGUFWriter`.
    """
    config, random = model.config, np.random.default_rng(0)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer = gguf.GGUFWriter(path, config.model_type, **options)
    describe(writer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    stored = {}
    for own_name, parameter in model.named_parameters():
        name = names.get_name(own_name, (".weight", ".bias"))
        own = Type.F32 if parameter.ndim == 1 else kind(name) if callable(kind) else kind
        data = quantized(parameter.detach().numpy(), own, random)
        parameter.data = torch.from_numpy(gguf.dequantize(data, own).copy())
        is_rotated = config.model_type == "llama" and name.split(".")[-2] in ("attn_q", "attn_k")
        stored[name] = (interleaved(data, head_dim) if is_rotated else data, own)
    if config.rope_parameters["rope_type"] == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
        stored["rope_freqs.weight"] = (np.float32(plain / model.model.rotary_emb.inv_freq.numpy()), Type.F32)
    stored |= {name: None if data is None else (data, Type.F32) for name, data in (tensors or {}).items()}
    for name, entry in stored.items():
        if entry:
            writer.add_tensor(name, np.ascontiguousarray(entry[0]), raw_dtype=entry[1])
    return finish(writer, metadata or {})


def finish(writer, metadata):
    for key, value in metadata.items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    files = writer.format_shard_names(Path(writer.path))
    writer.close()
    return files[0]


def byte_level_metadata(raw, pre, **more):
    """Returns the metadata for a `tokenizers` byte-level BPE."""
    added, ids = raw.get_added_tokens_decoder(), range(raw.get_vocab_size())
    kinds = {
        index: gguf.TokenType.CONTROL if each.special else gguf.TokenType.USER_DEFINED for index, each in added.items()
    }
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [raw.id_to_token(index) for index in ids],
        "token_type": [int(kinds.get(index, gguf.TokenType.NORMAL)) for index in ids],
        "merges": [" ".join(pair) for pair in json.loads(raw.to_str())["model"]["merges"]],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | more).items()}


def write_tokenizer(path, metadata):
    """Saves a file with a tokenizer and no model."""
    return finish(gguf.GGUFWriter(path, "llama"), metadata)
