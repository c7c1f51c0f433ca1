"""llama.cpp through its C interface, so that a timing holds `llama_decode` alone, with no sampling and no server."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from llama_cpp._logger import set_verbose
from numpy.typing import NDArray

MOST_ROWS = 512


class Row(NamedTuple):
    token: int
    position: int
    sequence: int = 0
    needs_logits: bool = True


class Context:
    """A KV cache for one model, with llama.cpp's default settings but for flash attention."""

    def __init__(self, handle: Any, vocab: int) -> None:
        self._handle, self._vocab = handle, vocab
        self.batch = llama_cpp.llama_batch_init(MOST_ROWS, 0, 1)

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._handle), False)

    def prepare(self, rows: Sequence[Row]) -> None:
        """Sets the rows of the next step."""
        batch = self.batch
        batch.n_tokens = len(rows)
        for index, row in enumerate(rows):
            batch.token[index], batch.pos[index], batch.logits[index] = row.token, row.position, row.needs_logits
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, row.sequence

    def decode(self) -> None:
        if status := llama_cpp.llama_decode(self._handle, self.batch):
            raise RuntimeError(f"llama_decode returned {status}")
        llama_cpp.llama_synchronize(self._handle)

    def logits(self, row: int) -> NDArray[np.float32]:
        """Returns a row of the last step. It is valid until the next."""
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._handle, row), (self._vocab,))


class Model:
    def __init__(self, handle: Any, threads: int) -> None:
        self._handle, self._threads = handle, threads

    @classmethod
    @contextmanager
    def open(cls, file: Path, threads: int) -> Iterator["Model"]:
        set_verbose(False)
        llama_cpp.llama_backend_init()
        handle = llama_cpp.llama_model_load_from_file(bytes(file), llama_cpp.llama_model_default_params())
        if not handle:
            raise RuntimeError(f"llama.cpp cannot load {file}")
        try:
            yield cls(handle, threads)
        finally:
            llama_cpp.llama_model_free(handle)

    @contextmanager
    def context(self, *, flash: bool, users: int = 1, tokens: int = MOST_ROWS) -> Iterator[Context]:
        """Yields a context with room for `tokens` of each user."""
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.flash_attn_type = users * tokens, users, int(flash)
        params.n_threads = params.n_threads_batch = self._threads
        handle = llama_cpp.llama_init_from_model(self._handle, params)
        context = Context(handle, llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._handle)))
        try:
            yield context
        finally:
            llama_cpp.llama_batch_free(context.batch)
            llama_cpp.llama_free(handle)
