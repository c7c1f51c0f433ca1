"""What turns text into token ids and back: a `tokenizers` pipeline, or a tokenizer that is written in Python."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import tokenizers

from dspark.errors import InvalidArgument

MAX_VOCABULARY = 1 << 22


class Vocabulary(Protocol):
    ids: Mapping[str, int]
    """The id of every token, by its name."""
    added_tokens: Mapping[int, tokenizers.AddedToken]
    """The tokens that are cut out of a text before the rest is tokenized, by their ids."""

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]: ...

    def encode_as_text(self, text: str) -> list[int]:
        """Encodes without recognising added tokens."""

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str: ...

    def pieces(self) -> list[bytes]:
        """Returns the bytes that each token adds in the middle of a text."""


class FastVocabulary:
    """A `tokenizers` pipeline, which this object then owns."""

    ids: Mapping[str, int]
    added_tokens: Mapping[int, tokenizers.AddedToken]

    def __init__(self, pipeline: tokenizers.Tokenizer, *, clean_up_spaces: bool = False) -> None:
        pipeline.no_truncation()
        pipeline.no_padding()
        self._pipeline = pipeline
        # transformers skips this step for BPE, where the spaces are real.
        self._clean_up_spaces = clean_up_spaces and not isinstance(pipeline.model, tokenizers.models.BPE)
        self.ids = checked_ids(pipeline.get_vocab())
        self.added_tokens = pipeline.get_added_tokens_decoder()

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        try:
            return list(self._pipeline.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:  # `tokenizers` raises nothing narrower.
            if type(error) is not Exception and not isinstance(error, TypeError | ValueError):
                raise  # It is from a signal's handler.
            raise InvalidArgument(f"the tokenizer cannot encode this text: {error}") from None

    def encode_as_text(self, text: str) -> list[int]:
        normalizer, pre_tokenizer = self._pipeline.normalizer, self._pipeline.pre_tokenizer
        if normalizer is not None:
            text = normalizer.normalize_str(text)
        words = [text] if pre_tokenizer is None else [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]
        return [token.id for word in words for token in self._pipeline.model.tokenize(word)]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text: str = self._pipeline.decode(ids, skip_special_tokens=skip_special_tokens)
        if self._clean_up_spaces:
            for spaced in (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"):
                text = text.replace(spaced, spaced.strip())
        return text

    def pieces(self) -> list[bytes]:
        decoder = self._pipeline.decoder
        steps = set() if decoder is None else set(re.findall(r'"type":"(\w+)"', decoder.__getstate__().decode()))
        anchor = self.encode("a")[-1:]
        skipped = len(self._pipeline.decode(anchor, skip_special_tokens=False))

        def piece(token: str, index: int) -> bytes:
            if "ByteLevel" in steps and _BYTE_CHARACTERS.issuperset(token):
                return token.translate(_BYTE_OF).encode("latin-1")
            if "ByteFallback" in steps and _BYTE_TOKEN.fullmatch(token):
                return bytes.fromhex(token[3:5])
            if isinstance(decoder, tokenizers.decoders.BPEDecoder):
                return token.replace(decoder.suffix, " ").encode()
            # A decoder treats the first token differently, so another goes before this one.
            text: str = self._pipeline.decode([*anchor, index], skip_special_tokens=False)
            return text[skipped:].encode()

        return _by_id({index: piece(token, index) for token, index in self.ids.items()})


class PythonVocabulary:
    """A transformers tokenizer with no `tokenizers` pipeline. Most that come as a model's own code are of this kind."""

    ids: Mapping[str, int]
    added_tokens: Mapping[int, tokenizers.AddedToken]

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.ids = checked_ids(tokenizer.get_vocab())
        # Such a tokenizer goes by its own list of special tokens, and not by each token's flag.
        special = set(tokenizer.all_special_ids)
        self.added_tokens = {
            index: tokenizers.AddedToken(**token.__getstate__() | {"special": index in special})
            for index, token in tokenizer.added_tokens_decoder.items()
        }
        self._known = set(self.ids.values())

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def encode_as_text(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        known = [index for index in ids if index in self._known]
        return str(self._tokenizer.decode(known, skip_special_tokens=skip_special_tokens))

    def pieces(self) -> list[bytes]:
        anchor = self._tokenizer.tokenize("a")[-1:]
        skipped = len(self._tokenizer.convert_tokens_to_string(anchor))

        def piece(token: str | bytes, index: int) -> bytes:
            if isinstance(token, bytes):
                return token
            if index in self.added_tokens:
                return token.encode()
            if _BYTE_TOKEN.fullmatch(token):
                return bytes.fromhex(token[3:5])
            if hasattr(self._tokenizer, "byte_decoder") and _BYTE_CHARACTERS.issuperset(token):
                return token.translate(_BYTE_OF).encode("latin-1")
            text: str = self._tokenizer.convert_tokens_to_string([*anchor, token])[skipped:]
            # In a vocabulary of plain bytes, such as ByT5's, half a character decodes to nothing.
            is_byte = len(token) == 1 and "\x80" <= token <= "\xff" and not text.strip("\ufffd")
            return token.encode("latin-1") if is_byte else text.encode()

        return _by_id({index: piece(token, index) for token, index in self.ids.items()})


def encode_within(vocabulary: Vocabulary, text: str, *, as_text: bool) -> list[int]:
    """Encodes a piece from the middle of a text. A newline goes first, to take the space that SentencePiece adds."""
    encode = vocabulary.encode_as_text if as_text else vocabulary.encode
    newline, ids = vocabulary.encode("\n"), encode("\n" + text)
    return ids[len(newline) :] if ids[: len(newline)] == newline else encode(text)


def checked_ids(ids: Mapping[str, int]) -> Mapping[str, int]:
    """Refuses ids so large that a table with a row for each would fill the memory."""
    if (largest := max(ids.values(), default=0)) >= MAX_VOCABULARY:
        raise InvalidArgument(
            f"the tokenizer has the token id {largest}, and the limit is {MAX_VOCABULARY} tokens; restore its files"
        )
    return ids


def byte_level_name(piece: bytes) -> str:
    """Returns the name that a byte-level tokenizer has for the token of some bytes."""
    return piece.decode("latin-1").translate(_CHARACTER_OF)


def _by_id(pieces: Mapping[int, bytes]) -> list[bytes]:
    return [pieces.get(index, b"") for index in range(max(pieces, default=-1) + 1)]


_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
# Byte-level tokenizers spell a printable byte as itself, and the others, in order, from U+0100 up.
_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_BYTE_OF = {byte: byte for byte in _PRINTABLE} | dict(enumerate(sorted({*range(256)} - _PRINTABLE), 256))
_CHARACTER_OF = {byte: character for character, byte in _BYTE_OF.items()}
_BYTE_CHARACTERS = frozenset(map(chr, _BYTE_OF))
