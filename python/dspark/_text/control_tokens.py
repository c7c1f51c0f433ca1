"""Keeps control tokens as text where users wrote them, so that a message cannot open a turn of its own.

This gives the ids of transformers' `sanitize_control_tokens=True`. Before a template runs, each control token in its
input is put between two private-use characters. Afterwards, whatever stands between those is encoded as plain text.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any

from dspark._text.length import check_count
from dspark._text.vocabulary import Vocabulary, encode_within
from dspark.errors import InvalidArgument

_OPEN, _CLOSE = "\U000f0000", "\U000f0001"
# The marks come out like this from a template that prints its input as ASCII JSON, or as a Python repr.
_ESCAPED = re.compile(r"(?:\\udb80\\udc00|\\U000f0000)(.{1,256}?)(?:\\udb80\\udc01|\\U000f0001)")


class ControlTokens:
    """The control tokens of one chat template."""

    def __init__(self, vocabulary: Vocabulary, template_text: str, listed: Collection[str] | None) -> None:
        """Collects the special tokens, and the added ones that the model lists, or else that its template writes."""

        def controls(text: str) -> bool:
            return text in listed if listed is not None else text in template_text and not text.isspace()

        added = vocabulary.added_tokens.values()
        tokens = _any_of(token.content for token in added if token.special or controls(token.content))
        self._vocabulary = vocabulary
        self._token = re.compile(tokens)
        self._marked = re.compile(f"{_OPEN}({tokens}){_CLOSE}|[{_OPEN}{_CLOSE}]")

    def mark(self, value: Any) -> Any:
        """Returns a copy of plain data, with the control tokens in its strings marked."""
        if isinstance(value, str):
            return self._token.sub(f"{_OPEN}\\g<0>{_CLOSE}", without_marks(value))
        if isinstance(value, dict):
            return {self.mark(key): self.mark(item) for key, item in value.items()}
        if isinstance(value, list):
            return self._keep_parts_apart([self.mark(item) for item in value])
        return value

    def encode(self, text: str, max_context: int | None) -> list[int]:
        """Encodes a rendered chat. A template can part a mark from its token; such a mark still divides the text."""
        first, *rest = self._marked.split(text)
        ids = self._vocabulary.encode(first)
        for token, following in zip(rest[::2], rest[1::2], strict=True):
            if token:
                ids += self._spell(token)
            if following:
                ids += encode_within(self._vocabulary, following, as_text=False)
            check_count(len(ids), max_context)  # Spelled out, control tokens take far more room than they seemed to.
        return ids

    def _keep_parts_apart(self, items: list[Any]) -> list[Any]:
        """Keeps text parts apart.

        A template may join a message's text parts, and so make a control token of its halves.
        """
        mappings = [item for item in items if isinstance(item, dict)]
        fields = [(each, "thinking" if each.get("type") == "thinking" else "text") for each in mappings]
        parts = [(part, field) for part, field in fields if isinstance(part.get(field), str)]
        joined = "".join(part[field].strip() for part, field in parts)
        if len(parts) > 1 and self._token.search(self._marked.sub("\0", joined)):
            for part, field in parts:
                part[field] += _CLOSE
        return items

    def _spell(self, token: str) -> list[int]:
        """Returns ordinary tokens that spell a control token."""
        index = self._vocabulary.ids[token]
        ids = encode_within(self._vocabulary, token, as_text=True)
        if index in ids:  # The model's own merges lead to it.
            ids = [each for character in token for each in encode_within(self._vocabulary, character, as_text=True)]
        if index in ids:
            raise InvalidArgument(
                f"this tokenizer cannot write the control token {token!r} as text; remove it from the conversation, "
                "or pass chat_template_kwargs={'sanitize_control_tokens': False}"
            )
        return ids


def has_marks(text: str) -> bool:
    return _OPEN in text


def without_marks(text: str) -> str:
    return text.replace(_OPEN, "").replace(_CLOSE, "")


def restore_marks(text: str) -> str:
    """Puts back the marks that a template has escaped."""
    return _ESCAPED.sub(f"{_OPEN}\\1{_CLOSE}", text)


def _any_of(tokens: Iterable[str]) -> str:
    """Returns a pattern that takes the longest token that matches, and never matches if there are none."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"
