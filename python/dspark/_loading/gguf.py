"""What a GGUF file's metadata says about generating: its sampling defaults, end tokens, type and names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dspark._text.tokenizer import Tokenizer, share_in_common
from dspark.errors import InvalidArgument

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
_END_TEXTS |= {"<eos>", "<turn|>", "<|tool_response>"}
"""The converter keeps only one of a model's end tokens. As in llama.cpp, the others are known by their text."""

_FILE_TYPES = {2: "q4_0", 3: "q4_1", 7: "q8_0", 8: "q5_0", 9: "q5_1", 10: "q2_k", 11: "q3_k_s", 12: "q3_k_m"}
_FILE_TYPES |= {13: "q3_k_l", 14: "q4_k_s", 15: "q4_k_m", 16: "q5_k_s", 17: "q5_k_m", 18: "q6_k", 21: "q2_k_s"}
"""These are the mixtures that llama.cpp's quantiser makes, by their `general.file_type`."""


def file_type(metadata: Mapping[str, Any]) -> str | None:
    """Returns the type that a quantised file is known by, if it says."""
    number = metadata.get("general.file_type")
    return _FILE_TYPES.get(number) if isinstance(number, int) else None


def names(metadata: Mapping[str, Any]) -> list[Any]:
    """Returns what the file calls its model, and then where that came from."""
    parts = "-".join(str(metadata.get(f"general.{part}", "")) for part in ("basename", "size_label"))
    origins = ("general.source.", "general.base_model.")
    return [metadata.get("general.name"), parts, *(metadata[key] for key in metadata if key.startswith(origins))]


def check_tokenizer(metadata: Mapping[str, Any], tokenizer: Tokenizer, file: Path) -> None:
    """Refuses a tokenizer of another model. The converter respells a few tokens, so not all need be the same."""
    tokens = metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and tokens and (share := share_in_common(tokenizer, tokens)) < 0.9:
        raise InvalidArgument(
            f"the tokenizer is another model's: only {share:.0%} of the tokens in {file} have the same id in it; "
            "pass that of the model from which the file was made"
        )


def generation_config(metadata: Mapping[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Returns the `generation_config.json` that the metadata amounts to."""
    ends = [metadata[key] for key in _END_KEYS if key in metadata]
    if tokenizer:
        ends += [token for token in tokenizer.special_tokens if tokenizer.decode(token) in _END_TEXTS]
    return {name: metadata[key] for key, name in _DEFAULTS.items() if key in metadata} | {"eos_token_id": ends}
