"""The records of a JSON, CSV or text file, one at a time, each with where it stands."""

import csv
import itertools
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from dspark._files import MAX_LINE
from dspark.errors import InvalidArgument

Rows = Iterator[tuple[str, Any]]

_HEADER_LINES = 50
"""How far down a table's header may stand."""


class Broken(InvalidArgument):
    """Its message starts with the place in a file, and lacks the file's name."""


def key(name: object) -> str:
    return str(name).strip().lower()


def from_text(lines: Iterable[str]) -> Rows:
    return ((f"line {number}", line.strip()) for number, line in enumerate(_whole(lines), 1) if line.strip())


def from_json(lines: Iterable[str]) -> Rows:
    """Values one after another, which covers JSON Lines and indented objects, or the items of an array."""
    reader = _JsonReader(iter(lines))
    while reader.peek():
        where = f"line {reader.line}"
        if reader.peek() != "[":
            yield where, reader.value()
            continue
        items = reader.items()
        for first in itertools.islice(items, 1):
            if isinstance(first[1], dict) and "role" in map(key, first[1]):
                yield where, [first[1], *(item for _, item in items)]
            else:
                yield from itertools.chain([first], items)


def from_table(lines: Iterable[str], wanted: Collection[str]) -> Rows:
    """The header is the first row that names a wanted column. That also settles the delimiter."""
    lines = _whole(lines)
    for number, line in enumerate(itertools.islice(lines, _HEADER_LINES), 1):
        splits = [
            (next(csv.reader([line[:10_000]], delimiter=each, skipinitialspace=True), []), each) for each in ",;\t|"
        ]
        splits = [(list(map(key, header)), each) for header, each in splits]
        if found := [split for split in splits if set(wanted) & set(split[0])]:
            header, delimiter = max(found, key=lambda split: len(split[0]))
            if twice := [name for name in wanted if header.count(name) > 1]:
                raise Broken(f"line {number}: two columns are named {twice[0]}; rename one")
            return _records(header, lines, delimiter, number)
    raise Broken("line 1: no column is named prompt; add a header row that names one")


def _records(header: list[str], lines: Iterable[str], delimiter: str, offset: int) -> Rows:
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        for cells in reader:
            where = f"line {offset + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise Broken(
                    f'{where}: there are more cells than columns; put "quotes" around a prompt with {delimiter!r}'
                )
            if any(cell.strip() for cell in cells) and list(map(key, cells)) != header:
                yield where, dict(zip(header, map(str.strip, cells), strict=False))
    except csv.Error as error:
        raise Broken(f"line {offset + reader.line_num}: {error}; check the quotes, or use JSON Lines") from None


def _whole(lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if len(line) >= MAX_LINE:
            raise Broken(f"line {number}: it has {MAX_LINE} characters or more; put one prompt on each line")
        yield line


class _JsonReader:
    """Holds only as much of the text as the next value needs."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines, self._text, self._at, self.line = lines, "", 0, 1
        self._decoder = json.JSONDecoder()

    def peek(self) -> str:
        """The next character that is no space; none at the end."""
        while self._at < len(self._text) or self._read_more():
            if not (character := self._text[self._at]).isspace():
                return character
            self._move_to(self._at + 1)
        return ""

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._at, min(error.pos, len(self._text) - 1))
                # No token spans lines, so an error before the last line is not for want of text.
                is_certain = "\n" in self._text[error.pos :]
                self._check_length(error.pos if is_certain else len(self._text))
                if is_certain or not self._read_more():
                    raise Broken(f"line {line}: this is not JSON ({error.msg}); correct or remove it") from None
            except (RecursionError, ValueError):
                raise Broken(f"line {self.line}: this JSON is too deep, or has a number too long, to read") from None
            else:
                self._check_length(end)
                self._move_to(end)
                return value

    def items(self) -> Rows:
        """Those of the array that starts here."""
        self._at += 1
        for index in itertools.count(1):
            if self.peek() == "]":
                self._at += 1
                return
            yield f"line {self.line}, item {index}", self.value()
            if self.peek() == ",":
                self._at += 1
            elif self.peek() != "]":
                raise Broken(f"line {self.line}: this is not JSON (expected ',' or ']'); correct or remove it")

    def _check_length(self, end: int) -> None:
        if end - self._at > MAX_LINE:
            raise Broken(f"line {self.line}: a record may have {MAX_LINE} characters; shorten it") from None

    def _move_to(self, end: int) -> None:
        self.line, self._at = self.line + self._text.count("\n", self._at, end), end

    def _read_more(self) -> bool:
        """At least doubles the unread text, so that a value of many lines is parsed only a few times."""
        parts, added = [self._text[self._at :]], 0
        for line in self._lines:
            parts.append(line)
            if (added := added + len(line)) > len(parts[0]):
                break
        self._text, self._at = "".join(parts), 0
        return added > 0
