"""Reads a folder's tokenizer, with the result that transformers' `AutoTokenizer` gives."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tokenizers

from dspark._support import extras
from dspark._support.files import optional_json, read_text
from dspark._text import tekken, tokenizer_classes
from dspark._text.added_tokens import ListedTokens
from dspark._text.tokenizer_classes import GPT2, QWEN2, QWEN3_5, STORED, TokenizerClass
from dspark._text.vocabulary import FastVocabulary, PythonVocabulary, Vocabulary, checked_ids
from dspark.errors import Error, InvalidArgument

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "*.model", "*.model.v*", "*.tiktoken")


@dataclass(frozen=True)
class Definition:
    """All that a `Tokenizer` is made of."""

    vocabulary: Vocabulary
    named_tokens: Mapping[str, str]
    """The special tokens by role, such as `{"eos_token": "</s>"}`."""
    templates: Mapping[str, str]
    """The chat templates, by name."""
    control_tokens: Collection[str] | None = None
    """The model's own list of the added tokens that control a chat, if it has one."""


def read(folder: Path, *, trust_remote_code: bool) -> Definition | None:
    """Returns None if the folder has no tokenizer."""
    try:
        return _read(folder, trust_remote_code)
    except Error:
        raise
    except Exception as error:  # Neither `tokenizers` nor transformers raises anything narrower.
        reason = " ".join(str(error).split())[:500]
        raise InvalidArgument(
            f"cannot read the tokenizer in {folder} ({reason}); download or copy tokenizer.json and its configs again"
        ) from error


def copy_of(tokenizer: Any) -> Definition:
    """Returns the definition of a transformers or `tokenizers` tokenizer. Its pipeline is copied."""
    vocabulary: Vocabulary
    pipeline = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if isinstance(pipeline, tokenizers.Tokenizer):
        checked_ids(pipeline.get_vocab())  # Copying takes time and memory for every id up to the largest.
        copy = tokenizers.Tokenizer.from_str(pipeline.to_str())
        copy.encode_special_tokens = getattr(tokenizer, "split_special_tokens", pipeline.encode_special_tokens)
        vocabulary = FastVocabulary(copy, clean_up_spaces=getattr(tokenizer, "clean_up_tokenization_spaces", False))
    elif type(tokenizer).__name__ == "MistralCommonBackend":
        raise InvalidArgument(
            "dspark cannot use mistral-common's tokenizer; pass the model's folder or id as the tokenizer, "
            "or give mistral_format=False to AutoTokenizer"
        )
    elif hasattr(tokenizer, "convert_tokens_to_string"):
        vocabulary = PythonVocabulary(tokenizer)
    else:
        raise InvalidArgument(
            f"tokenizer must be a folder, a hub id, or a tokenizer from AutoTokenizer; got {tokenizer!r:.100}"
        )
    return Definition(
        vocabulary,
        getattr(tokenizer, "special_tokens_map", {}),
        by_name(getattr(tokenizer, "chat_template", None)),
        getattr(tokenizer, "chat_control_tokens", None),
    )


def _read(folder: Path, trust_remote_code: bool) -> Definition | None:
    config = optional_json(folder / "tokenizer_config.json")
    has_vocabulary = any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES)
    if not has_vocabulary and not config:
        return None
    stored = read_text(folder / "tokenizer.json") if (folder / "tokenizer.json").exists() else None
    model = optional_json(folder / "config.json")
    name = config.get("tokenizer_class") or model.get("tokenizer_class") or ""
    kind = tokenizer_classes.choose(
        str(model.get("model_type") or ""), name, is_byte_level='"ByteLevel"' in (stored or "")
    )
    has_code = "auto_map" in config
    if (has_code and trust_remote_code) or config.get("fix_mistral_regex"):
        kind = None

    if stored is not None:
        if kind is None and extras.has("transformers") and (trust_remote_code or not has_code):
            return _ask_transformers(folder, trust_remote_code)
        # With no class to change it, the file says all that is needed. Its post-processor adds any special tokens.
        config |= {"add_bos_token": False, "add_eos_token": False}
        return _build(folder, tokenizers.Tokenizer.from_str(stored), kind or STORED, config)
    if (folder / "tekken.json").exists():
        return _build(folder, tekken.pipeline(optional_json(folder / "tekken.json")), STORED, config | tekken.CONFIG)
    vocab, merges = folder / "vocab.json", folder / "merges.txt"
    if kind is not None and kind in (GPT2, QWEN2, QWEN3_5) and vocab.exists() and merges.exists():
        bare = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocab), str(merges)))
        return _build(folder, bare, kind, config)
    if has_code and not trust_remote_code and name.removesuffix("Fast") not in tokenizer_classes.BY_NAME:
        raise InvalidArgument(f"the tokenizer in {folder} is the model's own code; to run it, set trust_remote_code")
    if not has_vocabulary and not has_code and (kind is not None or not extras.has("transformers")):
        return None
    readers = ("sentencepiece", "google", "google.protobuf") if any(folder.glob("*.model")) else ()
    extras.require(
        "sentencepiece", "transformers", *readers, what=f"{folder} has no tokenizer.json, so its tokenizer needs"
    )
    return _ask_transformers(folder, trust_remote_code)


def _ask_transformers(folder: Path, trust_remote_code: bool) -> Definition | None:
    import transformers

    # Where mistral-common is installed, transformers would take `tekken.json` before `tokenizer.json`.
    options = {"mistral_format": False} if (folder / "tekken.json").exists() else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)
    definition = copy_of(tokenizer)
    # A class whose files are missing makes up a vocabulary that has only its special tokens.
    if len(definition.vocabulary.ids) <= len(definition.vocabulary.added_tokens):
        return None
    return replace(definition, templates=definition.templates or _read_templates(folder, {}))


def _build(folder: Path, stored: tokenizers.Tokenizer, kind: TokenizerClass, config: dict[str, Any]) -> Definition:
    tokens = ListedTokens.read(folder, config, stored, kind.default_tokens)
    pipeline = stored
    if kind.set_steps and isinstance(stored.model, tokenizers.models.BPE):
        pipeline = tokenizers.Tokenizer(stored.model)
        if stored.post_processor is not None:
            pipeline.post_processor = stored.post_processor
        kind.set_steps(pipeline, {**config, "unk_token": tokens.named.get("unk_token")})
    tokens.add_to(pipeline)
    if kind.resets_special_tokens:
        pipeline.add_tokens([tokenizers.AddedToken(str(token), special=True) for token in tokens.special])
    named = {key: str(token) for key, token in tokens.named.items()}
    put_around(pipeline, named, config)
    pipeline.encode_special_tokens = bool(config.get("split_special_tokens"))
    vocabulary = FastVocabulary(pipeline, clean_up_spaces=bool(config.get("clean_up_tokenization_spaces")))
    return Definition(vocabulary, named, _read_templates(folder, config), config.get("chat_control_tokens"))


def put_around(pipeline: tokenizers.Tokenizer, named: Mapping[str, str], config: Mapping[str, Any]) -> None:
    """Makes the pipeline put around a text the tokens that `add_bos_token` and `add_eos_token` ask for."""
    first, last = (
        [named[key]] if config.get(f"add_{key}") and key in named else [] for key in ("bos_token", "eos_token")
    )
    if first or last:
        pipeline.post_processor = tokenizers.processors.TemplateProcessing(
            single=[*first, "$A", *last], special_tokens=[(each, pipeline.token_to_id(each)) for each in first + last]
        )


def _read_templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """Files of their own win over the configs. `chat_template.json` is where multimodal models once kept theirs."""
    listed = config.get("chat_template") or optional_json(folder / "chat_template.json").get("chat_template")
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        listed, files["default"] = None, folder / "chat_template.jinja"
    return by_name(by_name(listed) | {name: read_text(path) for name, path in files.items()})


def by_name(templates: Any) -> dict[str, str]:
    """Takes one template, a mapping of them, or the list of named ones that `tokenizer_config.json` may hold."""
    if isinstance(templates, list):
        templates = {entry["name"]: entry["template"] for entry in templates}
    named = templates if isinstance(templates, Mapping) else {"default": templates}
    if not all(isinstance(source, str | None) for source in named.values()):
        raise InvalidArgument(f"the tokenizer's chat_template must be text, got {templates!r:.100}")
    return {name: source for name, source in named.items() if source}
