"""Compiling the grammars of structured output, for one model."""

import functools
import weakref
from collections.abc import Sequence

from dspark import _core
from dspark._generation.params import SamplingParams
from dspark._support.locks import fork_safe_lock
from dspark._text.answers.layout import AnswerLayout
from dspark._text.tokenizer import Tokenizer
from dspark.errors import InvalidArgument

_REMEMBERED_GRAMMARS = 32
_building = fork_safe_lock()


class Grammars:
    """Indexing the vocabulary takes a moment, so it is put off until the first grammar."""

    def __init__(self, tokenizer: Tokenizer | None, end_tokens: Sequence[int], vocab_size: int) -> None:
        self._tokenizer, self._end_tokens, self._vocab_size = tokenizer, end_tokens, vocab_size
        self._compile: functools._lru_cache_wrapper[_core.Grammar] | None = None

    def compile(self, params: SamplingParams, layout: AnswerLayout) -> _core.Grammar | None:
        """Returns the grammar that an answer must obey, or None if anything may be written."""
        source = layout.grammar(params.structured_outputs, self._tokenizer.tags if self._tokenizer else {})
        if source is None:
            return None
        with _building:
            self._compile = self._compile or functools.lru_cache(_REMEMBERED_GRAMMARS)(self._new_compiler().compile)
        return self._compile(source)

    def _new_compiler(self) -> _core.GrammarCompiler:
        if (tokenizer := self._tokenizer) is None:
            raise InvalidArgument("structured_outputs needs a tokenizer; pass one to LLM")
        # The core holds Python's objects only by weak references.
        self._encode = tokenizer.encode_within
        tags, encode = list(tokenizer.tags.values()), weakref.proxy(self._encode)
        return _core.GrammarCompiler(tokenizer.pieces, tags, self._end_tokens, self._vocab_size, encode)
