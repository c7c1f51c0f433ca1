"""Opening a prompt file, which may be compressed or a pipe, and choosing the reader for its format."""

import io
import itertools
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import cast

from dspark._support import extras
from dspark._support.files import StrPath, decode
from dspark._text import records, rows, tables
from dspark._text.rows import Row
from dspark.errors import InvalidArgument

STANDARD_INPUT = "-"

_JSON = (".json", ".jsonl", ".ndjson")
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_ARROW = {".parquet": "Parquet", ".feather": "Feather", ".arrow": "Arrow"}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
SUFFIXES = (*_JSON, *_DELIMITERS, ".txt", *_ARROW, *_COMPRESSED)

_ARROW_SIGNATURES = {b"PAR1\x15": "Parquet", b"ARROW1\0": "Feather", b"\xff\xff\xff\xff": "Arrow"}
_NOT_READ = {
    "an Excel workbook; save it as CSV UTF-8": (".xlsx", ".xlsm", ".xlsb", ".xls"),
    "a spreadsheet; export it as CSV": (".ods", ".numbers"),
    "a formatted document; save it as plain text": (".docx", ".doc", ".odt", ".rtf", ".pages", ".pdf"),
    "an archive; unpack it, and name the file inside": (".zip", ".tar", ".tgz", ".7z", ".rar"),
    "a pickle, which could run code; save the prompts as JSON Lines": (".pkl", ".pickle"),
}
_MARKUP = (".yaml", ".yml", ".xml")
_JSON_OPENING = re.compile(r'\s*(\{|\[\s*([\[\]{"]|$)|("([^"\\\n]|\\.)*"\s*(\n|$)\s*)+$)')
"""JSON opens with an object, an array, or a string on each line. Text such as "[INST] Hello" is none of these."""


class PromptFile:
    """A file of prompts, or standard input if the name is "-"."""

    def __init__(self, name: StrPath) -> None:
        self._path = None if name == STANDARD_INPUT else Path(os.path.expanduser(name))
        self._copy: io.BufferedRandom | None = None
        self.name = str(self._path or "standard input")
        path = Path(self.name.lower())
        self._suffix = Path(path.stem).suffix if path.suffix in _COMPRESSED else path.suffix
        for advice, suffixes in _NOT_READ.items():
            if self._suffix in suffixes:
                raise InvalidArgument(f"{self.name} is {advice}")

    @property
    def is_pipe(self) -> bool:
        """Whether reading it uses it up."""
        return self._path is None or (self._path.exists() and not self._path.is_file())

    def keep_copy(self) -> None:
        """Copies a pipe's content to a temporary file, so that it can be read again."""
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, copy.close)
        with self._open() as file:
            shutil.copyfileobj(file, copy)
        self._copy = copy

    def rows(self) -> Iterator[Row]:
        with self._open() as file:
            opening = file.peek(8)
            forms = [form for signature, form in _ARROW_SIGNATURES.items() if opening.startswith(signature)]
            if opening.startswith(b"version https://git-lfs"):
                raise InvalidArgument(f"{self.name} is a Git LFS pointer; fetch its content with `git lfs pull`")
            if form := forms[0] if forms else _ARROW.get(self._suffix):
                yield from self._arrow_rows(file, form)
            elif self._suffix in _MARKUP:
                ambiguity = "a line of YAML or XML need not be a whole prompt; save the prompts as JSON Lines"
                yield from (row._replace(ambiguity=ambiguity) for row in self._text_rows(file))
            else:
                yield from self._text_rows(file)

    @contextmanager
    def _open(self) -> Iterator[io.BufferedReader]:
        with ExitStack() as stack:
            try:
                if self._copy:
                    self._copy.seek(0)
                    file = cast(io.BufferedReader, self._copy)
                elif self._path:
                    file = stack.enter_context(self._path.open("rb"))
                elif sys.stdin and isinstance(sys.stdin.buffer, io.BufferedReader):
                    file = sys.stdin.buffer
                else:
                    file = io.BufferedReader(cast(io.RawIOBase, sys.stdin.buffer if sys.stdin else io.BytesIO()))
                    stack.callback(file.detach)
            except (OSError, ValueError) as error:
                raise InvalidArgument(f"cannot read {self.name}: {getattr(error, 'strerror', error)}") from None
            yield file

    def _arrow_rows(self, file: io.BufferedReader, form: str) -> Iterator[Row]:
        extras.require("parquet", "pyarrow", what=f"{self.name} is a {form} file, and reading it needs")
        if file.seekable():
            yield from rows.from_arrow(file, form)
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield from rows.from_arrow(copy, form)

    def _text_rows(self, file: io.BufferedReader) -> Iterator[Row]:
        from xopen import xopen

        blocks = decode(cast(io.BufferedIOBase, xopen(file, "rb", threads=0)), self.name)
        suffix = self._suffix
        if suffix not in SUFFIXES:
            suffix, blocks = _recognize(blocks, least_columns=2 if suffix else 1)
        if suffix in _DELIMITERS:
            return tables.read(blocks, records.PROMPT_KEYS, _DELIMITERS[suffix])
        return rows.from_json(blocks) if suffix in _JSON else rows.from_text(blocks)


def _recognize(blocks: Iterator[str], least_columns: int) -> tuple[str, Iterator[str]]:
    """Returns the suffix that fits the first lines of a text whose name says nothing, and the text again.

    A header needs `least_columns`, since the first line of a file such as `list.md` may be the one word "Question".
    """
    opening = ""
    for block in blocks:
        opening += block
        if opening.lstrip().count("\n") >= 3 or len(opening) > 1 << 20:
            break
    first_lines = opening.lstrip().split("\n")[:3]
    if _JSON_OPENING.match("\n".join(first_lines)):
        suffix = ".json"
    else:
        suffix = ".tsv" if len(tables.plain_header(first_lines[0], records.PROMPT_KEYS)) >= least_columns else ".txt"
    return suffix, itertools.chain([opening], blocks)
