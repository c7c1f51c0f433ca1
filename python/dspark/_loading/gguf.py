"""What a GGUF file's metadata says about generating: its sampling defaults and its end tokens."""

from collections.abc import Mapping
from typing import Any

from dspark._text.tokenizer import Tokenizer

_DEFAULTS = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
    "general.sampling.mirostat": "mirostat",
    "general.sampling.xtc_probability": "xtc_probability",
    "tokenizer.ggml.suppress_tokens": "suppress_tokens",
}
"""This maps a key of the metadata to that of a generation config."""

_END_KEYS = ("tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")
_END_TEXTS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"}
"""The converter keeps only one of a model's end tokens. As in llama.cpp, the others are known by their text."""


def generation_config(metadata: Mapping[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Returns the `generation_config.json` that the metadata amounts to."""
    ends = [metadata[key] for key in _END_KEYS if key in metadata]
    if tokenizer:
        ends += [token for token in tokenizer.special_tokens if tokenizer.decode(token) in _END_TEXTS]
    return {name: metadata[key] for key, name in _DEFAULTS.items() if key in metadata} | {"eos_token_id": ends}
