"""The tokenizer classes of transformers that we can stand in for, so that the common models load without it.

`AutoTokenizer` does not always use `tokenizer.json` as it is stored. It chooses a class, from the model's type and
from `tokenizer_class`. Most classes then keep only the file's vocabulary, merges and post-processor, and put their own
steps around them. `tests/test_tokenizers.py` holds every entry here to transformers' result.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

Config = Mapping[str, Any]


@dataclass(frozen=True)
class TokenizerClass:
    set_steps: Callable[[Tokenizer, Config], None] | None = None
    """Gives a bare BPE model the class's own steps. None means that the stored pipeline is used."""
    default_tokens: Mapping[str, str] = field(default_factory=dict)
    """The named tokens, such as `eos_token`, that apply where the config has no such key."""
    resets_special_tokens: bool = False
    """Whether the named and extra tokens become special, and lose any options such as `lstrip`."""


def _set_model(pipeline: Tokenizer, *, byte_fallback: bool, unknown: str | None = None) -> None:
    model = pipeline.model
    model.dropout = model.continuing_subword_prefix = model.end_of_word_suffix = None
    model.byte_fallback = model.fuse_unk = byte_fallback
    model.unk_token, model.ignore_merges = unknown, False


def _gpt2_steps(pipeline: Tokenizer, config: Config) -> None:
    _set_model(pipeline, byte_fallback=False)
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    pipeline.decoder = decoders.ByteLevel()


QWEN2_WORD = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN3_5_WORD = QWEN2_WORD.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
"""Combining marks, such as the vowel signs of Hindi and Thai, count as letters."""


def _qwen_steps(word: str, pipeline: Tokenizer, config: Config) -> None:
    _set_model(pipeline, byte_fallback=False)
    pipeline.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")), use_regex=False)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(word), "isolated"), to_bytes])
    pipeline.decoder = decoders.ByteLevel()


def sentencepiece_decoders(*, strips_space: bool) -> decoders.Decoder:
    """`strips_space` says whether to take off the space that encoding puts before a text."""
    strip = [decoders.Strip(" ", left=1)] if strips_space else []
    return decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip])


def _llama_steps(pipeline: Tokenizer, config: Config) -> None:
    _set_model(pipeline, byte_fallback=True)
    adds_space = config.get("add_prefix_space") in (None, True)
    # The legacy layout puts a space after every added token, and not only at the start of the text.
    scheme = "never" if not adds_space else "always" if config.get("legacy") else "first"
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    pipeline.decoder = sentencepiece_decoders(strips_space=adds_space)


def _gemma_steps(pipeline: Tokenizer, config: Config) -> None:
    _set_model(pipeline, byte_fallback=True, unknown=str(config["unk_token"]))
    pipeline.normalizer = normalizers.Replace(" ", "▁")
    pipeline.decoder = sentencepiece_decoders(strips_space=False)


STORED = TokenizerClass()
GPT2 = TokenizerClass(_gpt2_steps, dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"))
_QWEN_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
QWEN2 = TokenizerClass(partial(_qwen_steps, QWEN2_WORD), _QWEN_TOKENS, resets_special_tokens=True)
QWEN3_5 = TokenizerClass(partial(_qwen_steps, QWEN3_5_WORD), _QWEN_TOKENS)
LLAMA = TokenizerClass(_llama_steps, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"})
GEMMA = TokenizerClass(_gemma_steps, {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")})

BY_NAME = {
    "TokenizersBackend": STORED,
    "PreTrainedTokenizer": STORED,
    "GPT2Tokenizer": GPT2,
    "Qwen2Tokenizer": QWEN2,
    "Qwen3_5Tokenizer": QWEN3_5,
    "LlamaTokenizer": LLAMA,
    "GemmaTokenizer": GEMMA,
}
"""The key is `tokenizer_class`, less any "Fast" at its end."""

DEFAULT_FOR_MODEL = {
    **dict.fromkeys(("", "llama", "smollm3", "lfm2", "lfm2_moe"), STORED),
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"), STORED),
    **dict.fromkeys(("qwen2_moe", "qwen3", "qwen3_moe"), QWEN2),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), GEMMA),
    "gpt2": GPT2,
    "qwen3_5_text": QWEN3_5,
}
"""The key is `model_type`. These apply to a folder that names no class."""

FIXED_FOR_MODEL = {
    **dict.fromkeys(("mistral", "mistral3", "ministral", "ministral3", "mixtral", "phi3"), STORED),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), QWEN3_5),
    "qwen2": QWEN2,
}
"""The key is `model_type`. These apply whichever class the folder names."""


def choose(model_type: str, name: str, *, is_byte_level: bool) -> TokenizerClass | None:
    """Returns the class that `AutoTokenizer` takes, or None if only transformers can tell."""
    if model_type in FIXED_FOR_MODEL:
        return FIXED_FOR_MODEL[model_type]
    if model_type not in DEFAULT_FOR_MODEL:
        return None
    chosen = BY_NAME.get(name.removesuffix("Fast")) if name else DEFAULT_FOR_MODEL[model_type]
    # Some byte-level tokenizers, such as DeepSeek's, name Llama's class, which would lose their spaces.
    return STORED if chosen is LLAMA and is_byte_level else chosen
