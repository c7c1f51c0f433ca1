"""The rows of a text, JSON, Parquet or Arrow file, one at a time, each with where it stands."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dspark._support.files import MAX_LINE
from dspark.errors import InvalidArgument

_MAX_DEPTH = 100
"""How far a record's JSON may nest."""
_ARROW_BATCH_ROWS = 256


class Row(NamedTuple):
    where: str
    value: Any
    is_padded: bool = False
    """Whether it comes from Arrow, which gives each object every key that any row has, with None for a value."""
    ambiguity: str | None = None
    """Why the file could be divided into rows in another way here, and what to do about it."""


class Broken(InvalidArgument):
    """A fault in a prompt file. Its message lacks the file's name, which the caller adds."""


def key(name: object) -> str:
    return str(name).strip().lower()


def lines(blocks: Iterable[str]) -> Iterator[str]:
    """Yields the lines of a text that comes in blocks."""
    line, number = "", 1
    for piece in _line_pieces(blocks):
        line += piece
        if len(line) >= MAX_LINE:
            raise Broken(f"line {number}: it has {MAX_LINE} characters or more; put one prompt on each line")
        if line.endswith("\n"):
            yield line
            line, number = "", number + 1
    if line:
        yield line


def _line_pieces(blocks: Iterable[str]) -> Iterator[str]:
    """Cuts each block after its line feeds, so that no piece spans two lines."""
    return itertools.chain.from_iterable(map(io.StringIO, blocks))


def from_text(blocks: Iterable[str]) -> Iterator[Row]:
    return (Row(f"line {number}", line.strip()) for number, line in enumerate(lines(blocks), 1) if line.strip())


def from_json(blocks: Iterable[str]) -> Iterator[Row]:
    """Reads values one after another, which covers JSON Lines and indented objects, or the items of an array."""
    import json_stream

    text = _CountedText(blocks)
    try:
        for value in json_stream.load_many(text):
            if isinstance(value, str) or not isinstance(value, Sequence):
                yield Row(f"line {text.line}", text.read_record(value))
                continue
            where = f"line {text.line}"
            items = (Row(f"line {text.line}, item {n}", text.read_record(item)) for n, item in enumerate(value, 1))
            for first in itertools.islice(items, 1):
                if is_message(first.value):
                    yield Row(where, [first.value, *(item.value for item in items)])
                else:
                    yield from itertools.chain([first], items)
    except Broken:
        raise
    except (ValueError, OSError) as error:
        cause = re.sub(r" at index \d+| \(\d\)$", "", str(error))
        if text.record_line not in (None, text.line):
            cause += f", in the record that starts on line {text.record_line}"
        raise text.failure or Broken(f"line {text.line}: this is not JSON ({cause}); correct or remove it") from None


def is_message(value: object) -> bool:
    """Says whether this is a message in OpenAI's or ShareGPT's form, and not a record that has a column named role."""
    names = set(map(key, value)) if isinstance(value, Mapping) else set()
    return names >= {"from", "value"} or ("role" in names and not names & {"prompt", "instruction", "question"})


class _CountedText:
    """Hands the JSON parser at most one line at a time, and so knows which line the parser has reached."""

    def __init__(self, blocks: Iterable[str]) -> None:
        self._blocks = blocks
        self._record_length = 0
        self.line = 1
        self.record_line: int | None = None
        """The line on which the record that is being read starts."""
        self.failure: BaseException | None = None
        """What went wrong in fetching text. The parser turns that into an OSError of its own."""

    def __iter__(self) -> Iterator[str]:
        line_feeds = 0
        try:
            for piece in _line_pieces(self._blocks):
                if self._record_length > MAX_LINE:
                    raise Broken(f"line {self.line}: a record may have {MAX_LINE} characters; shorten it")
                self.line, self._record_length = line_feeds + 1, self._record_length + len(piece)
                line_feeds += piece.endswith("\n")
                yield piece
        except (InvalidArgument, KeyboardInterrupt) as error:
            self.failure = error
            raise

    def read_record(self, value: Any) -> Any:
        """Reads the rest of a value that the parser has begun, as lists and dicts."""
        self.record_line = self.line
        record = self._read(value, depth=0)
        self.record_line, self._record_length = None, 0
        return record

    def _read(self, value: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise Broken(f"line {self.line}: this JSON is too deep; a record may have {_MAX_DEPTH} levels")
        if isinstance(value, str) or not isinstance(value, Mapping | Sequence):
            return value
        if isinstance(value, Mapping):
            return {name: self._read(item, depth + 1) for name, item in value.items()}
        return [self._read(item, depth + 1) for item in value]


def from_arrow(file: io.BufferedIOBase, form: str) -> Iterator[Row]:
    """Reads a seekable file whose `form` is "Parquet", "Feather", or "Arrow" for Arrow's stream format."""
    import pyarrow
    import pyarrow.parquet

    try:
        if form == "Parquet":
            parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            batches = parquet.iter_batches(_ARROW_BATCH_ROWS, use_threads=False)
        elif form == "Feather":
            feather = pyarrow.ipc.open_file(file)
            batches = map(feather.get_batch, range(feather.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
            yield Row(f"row {number}", record, is_padded=True)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).split())
        raise Broken(f"as {form}: it cannot be read ({cause:.200}); copy or download it again") from None
