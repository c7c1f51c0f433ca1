"""Text to tokens, and each token's bytes."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from dspark._chat import ChatTemplate, Conversation, as_messages
from dspark._files import MAX_LINE, read_json, read_text
from dspark.errors import InvalidArgument


class Tokenizer:
    """A `tokenizers` tokenizer with its chat template."""

    def __init__(self, definition: str, template: Any, special_tokens: Mapping[str, str]) -> None:
        self._inner = tokenizers.Tokenizer.from_str(definition)
        self._inner.no_truncation()
        self._inner.no_padding()
        self.template = ChatTemplate(template, special_tokens) if template else None
        end = self._inner.token_to_id(special_tokens.get("eos_token", ""))
        self.end_tokens: list[int] = [] if end is None else [end]

    @classmethod
    def read(cls, folder: Path) -> "Tokenizer | None":
        """None if the folder has no `tokenizer.json`."""
        definition = folder / "tokenizer.json"
        if not definition.exists():
            return None
        config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "chat_template.json", "tokenizer_config.json"):
            if (folder / name).exists():
                config |= {key: value for key, value in read_json(folder / name).items() if value is not None}
        if (folder / "chat_template.jinja").exists():
            config["chat_template"] = read_text(folder / "chat_template.jinja")
        special = {
            key: value.get("content", "") if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        try:
            return cls(read_text(definition), config.get("chat_template"), special)
        except Exception as error:  # `tokenizers` raises nothing narrower.
            raise InvalidArgument(f"cannot read {definition} ({error}); download or copy it again") from None

    @classmethod
    def wrap(cls, tokenizer: Any) -> "Tokenizer":
        """Copies a transformers or `tokenizers` tokenizer."""
        inner = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if not isinstance(inner, tokenizers.Tokenizer):
            raise InvalidArgument("tokenizer must be a folder, a hub id, or a fast tokenizer from AutoTokenizer")
        return cls(
            inner.to_str(),
            getattr(tokenizer, "chat_template", None),
            getattr(tokenizer, "special_tokens_map", {}),
        )

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if len(text) > MAX_LINE:
            raise InvalidArgument(f"the prompt has {len(text)} characters, and the limit is {MAX_LINE}; shorten it")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgument(f"the prompt is not valid Unicode at character {error.start}; use UTF-8") from None
        return list(self._inner.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(
        self, conversation: Conversation, tools: Any = None, options: Mapping[str, Any] | None = None
    ) -> list[int]:
        if self.template is None:
            raise InvalidArgument("this model has no chat template; give it plain text, through generate()")
        text = self.template.render(as_messages(conversation), tools, options or {})
        return self.encode(text, add_special_tokens=False)

    def encode_prompt(self, prompt: Conversation, options: Mapping[str, Any] | None = None) -> list[int]:
        """Through the chat template, unless the prompt is a string and the model has none."""
        if isinstance(prompt, str) and self.template is None:
            return self.encode(prompt)
        return self.encode_chat(prompt, None, options)

    @property
    def special_tokens(self) -> list[int]:
        return [index for index, token in self._inner.get_added_tokens_decoder().items() if token.special]

    @cached_property
    def pieces(self) -> list[bytes]:
        """What each token adds to the text in the middle of a sequence."""
        vocabulary = self._inner.get_vocab()
        pieces = [b""] * (max(vocabulary.values(), default=-1) + 1)
        decoder = json.loads(self._inner.decoder.__getstate__()) if self._inner.decoder else {}
        steps = {step.get("type") for step in decoder.get("decoders", [decoder])}
        anchor = self.encode("a", add_special_tokens=False)[-1:]
        skipped = len(self._inner.decode(anchor, skip_special_tokens=False))
        for token, index in vocabulary.items():
            if "ByteLevel" in steps and _BYTE_CHARACTERS.issuperset(token):
                pieces[index] = token.translate(_BYTE_OF).encode("latin-1")
            elif "ByteFallback" in steps and re.fullmatch("<0x[0-9A-F]{2}>", token):
                pieces[index] = bytes.fromhex(token[3:5])
            else:
                pieces[index] = self._inner.decode([*anchor, index], skip_special_tokens=False)[skipped:].encode()
        return pieces


# Byte-level tokenizers spell a printable byte as itself, and the others, in order, from U+0100 up.
_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_BYTE_OF = {byte: byte for byte in _PRINTABLE} | dict(enumerate(sorted({*range(256)} - _PRINTABLE), 256))
_BYTE_CHARACTERS = frozenset(map(chr, _BYTE_OF))
