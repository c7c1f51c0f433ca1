"""Builds the tokenizer that a GGUF file's metadata describes, with the result of the model's own `tokenizer.json`.

The file has the vocabulary, and only the name of the rules that split a text into words. So those rules are here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from dspark._text.tokenizer_classes import QWEN2_WORD, QWEN3_5_WORD, sentencepiece_decoders
from dspark._text.tokenizer_files import Definition, by_name, put_around
from dspark._text.vocabulary import FastVocabulary
from dspark.errors import Error, InvalidArgument, Unsupported

Metadata = Mapping[str, Any]
Merges = list[tuple[str, str]]

# These are GGUF's numbers for the kinds of token that are cut out of a text before the rest is tokenized.
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_TEMPLATE = "tokenizer.chat_template"
_GEMMA4_TAGS = (
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'
)  # fmt: skip
"""These are special tokens, which the converter calls user-defined so that llama.cpp prints them."""
_LONGEST_PIECE = 512
"""SentencePiece's own limit. It keeps a damaged token from taking time in the square of its length."""


@dataclass(frozen=True)
class _ByteLevelRules:
    """How a family of byte-level BPE tokenizers treats a text."""

    patterns: Sequence[str]
    """Each of these in turn splits the text into words."""
    composes: bool = False
    """Whether the text is first put into Unicode's normal form C."""
    prefers_whole_words: bool = False
    """Whether a word that is in the vocabulary is taken as it is, whatever the merges would make of it."""
    adds_bos: bool = False
    """This applies if the file does not say."""


_GPT2_WORD = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_WORD = QWEN2_WORD.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_WORD = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_RULES = {
    "gpt-2": _ByteLevelRules([_GPT2_WORD]),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _ByteLevelRules([r"\p{N}", _GPT2_WORD])),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _ByteLevelRules([QWEN2_WORD], composes=True)),
    "qwen35": _ByteLevelRules([QWEN3_5_WORD], composes=True),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "lfm2"),
        _ByteLevelRules([_LLAMA3_WORD], prefers_whole_words=True, adds_bos=True),
    ),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _ByteLevelRules([_LLAMA3_WORD])),
    **dict.fromkeys(("tekken", "pixtral"), _ByteLevelRules([_TEKKEN_WORD], prefers_whole_words=True, adds_bos=True)),
    "minicpm5": _ByteLevelRules([r"\p{N}{1,3}", QWEN2_WORD.replace(r"|\p{N}|", r"|\p{N}+|")], prefers_whole_words=True),
    "deepseek-coder": _ByteLevelRules(
        [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}"]
    ),
}
"""The key is the file's `tokenizer.ggml.pre`."""


def read(metadata: Metadata, source: str) -> Definition | None:
    """Returns None if the file has no tokenizer. `source` names the file."""
    try:
        return _read(metadata, source)
    except Error:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower, and a damaged key can be of any type.
        reason = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:200]
        raise InvalidArgument(f"cannot read the tokenizer in {source} ({reason!r}); download it again") from error


def _read(metadata: Metadata, source: str) -> Definition | None:
    settings = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    model, pre = settings.get("model", "none"), settings.get("pre", "default")
    if model in ("none", "no_vocab"):
        return None
    tokens: list[str] = settings["tokens"]
    if model == "llama":
        # The converter respells the tokens that Gemma 3 has for runs of spaces.
        tokens = [token if token.strip(" ") else token.replace(" ", "▁") for token in tokens]
    # The converter fills the rows that a model has beyond its tokenizer with such names.
    ids = {token: index for index, token in enumerate(tokens) if token != f"[PAD{index}]"}
    named = {
        role: tokens[index] for role, key in _ROLES.items() if (index := settings.get(f"{key}_token_id")) is not None
    }
    if model == "llama":
        merges, scheme = _merges_by_score(settings, ids), _prepend_scheme(settings, ids)
        pipeline, adds_bos = _sentencepiece(ids, merges, named.get("unk_token"), scheme), True
    elif model == "gemma4":
        pipeline, adds_bos = _sentencepiece(ids, _listed_merges(settings), named.get("unk_token"), "never"), True
        # The first files of Gemma 4 say that it needs no `<bos>`, which is wrong.
        settings["add_bos_token"] = True
    elif model == "gpt2" and pre in _RULES:
        pipeline, adds_bos = _byte_level(settings, ids, _RULES[pre]), _RULES[pre].adds_bos
    else:
        raise Unsupported(
            f"dspark does not know how the tokenizer in {source} splits text (it is {model!r:.40} with {pre!r:.40}); "
            "pass the id or the folder of the original model as the tokenizer, with tokenizer= or --tokenizer"
        )
    kinds = zip(tokens, settings["token_type"], strict=True) if "token_type" in settings else ()
    special = {*named.values(), *(_GEMMA4_TAGS if model == "gemma4" else ())}
    pipeline.add_tokens(
        [
            AddedToken(token, special=kind != _USER_DEFINED or token in special, normalized=False)
            for token, kind in kinds
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token in ids
        ]
    )
    put_around(pipeline, named, {"add_bos_token": adds_bos} | settings)
    templates = {
        key.removeprefix(_TEMPLATE)[1:] or "default": value
        for key, value in metadata.items()
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
    }
    return Definition(FastVocabulary(pipeline), named, by_name(templates))


def _listed_merges(settings: Metadata) -> Merges:
    return [(left, right) for left, right in (merge.split(" ") for merge in settings["merges"])]


def _byte_level(settings: Metadata, ids: dict[str, int], rules: _ByteLevelRules) -> tokenizers.Tokenizer:
    merges = _listed_merges(settings)
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=rules.prefers_whole_words))
    if settings.get("normalizer.nfc", rules.composes):
        pipeline.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    pipeline.decoder = decoders.ByteLevel()
    return pipeline


def _merges_by_score(settings: Metadata, ids: dict[str, int]) -> Merges:
    """SentencePiece has no list of merges. It joins whichever two neighbours make the token with the best score."""
    scores, kinds = settings["scores"], settings.get("token_type")

    def rank(token: str) -> tuple[bool, float, int]:
        # A user-defined run of whitespace is taken whole before anything is merged, whatever its score.
        is_run = bool(kinds and kinds[ids[token]] == _USER_DEFINED and not token.strip("▁\n\t"))
        return not is_run, 0 if is_run else -scores[ids[token]], -len(token)

    return [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=rank)
        for cut in range(1, min(len(token), _LONGEST_PIECE))
        if token[:cut] in ids and token[cut:] in ids
    ]


def _prepend_scheme(settings: Metadata, ids: dict[str, int]) -> str:
    """Returns where a space is added: "never", "first" (at the start of a text) or "always" (after each tag too)."""
    if "metaspace.prepend_scheme" in settings:
        return str(settings["metaspace.prepend_scheme"])
    if not settings.get("add_space_prefix", True):
        return "never"
    # Mistral's templates write the spaces after their tags themselves.
    is_mistral = "[INST]" in ids or " [INST] " in str(settings.get(_TEMPLATE))
    return "first" if is_mistral else "always"


def _sentencepiece(ids: dict[str, int], merges: Merges, unknown: str | None, scheme: str) -> tokenizers.Tokenizer:
    pipeline = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    if scheme == "always":
        # Unlike Metaspace, this adds a space even before a space, as SentencePiece does.
        pipeline.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    pipeline.decoder = sentencepiece_decoders(strips_space=scheme != "never")
    return pipeline
