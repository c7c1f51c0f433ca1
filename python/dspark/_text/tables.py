"""The rows of a CSV or TSV file."""

import csv
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from dspark._support.files import MAX_LINE
from dspark._text import rows
from dspark._text.rows import Broken, Row, key

_HEADER_LINES = 50
"""How far down a table's header may stand."""


class Header(NamedTuple):
    columns: list[str]
    delimiter: str


def read(blocks: Iterable[str], wanted: Collection[str], delimiter: str) -> Iterator[Row]:
    """Reads a table whose header is the first row that names a wanted column.

    The header also settles the delimiter. A header of one column shows none, and then `delimiter` applies.
    """
    lines = rows.lines(blocks)
    opening = list(itertools.islice(lines, _HEADER_LINES))
    filled = [(number, line) for number, line in enumerate(opening, 1) if line.strip()]
    for (number, line), (_, following) in itertools.pairwise([*filled, (0, "")]):
        header = _header(line, wanted, delimiter)
        is_title = header and sum(map(bool, header.columns)) == 1 and len(plain_header(following, wanted)) > 1
        if header and not is_title:
            return _rows(header, itertools.chain(opening[number:], lines), number + 1)
    raise Broken("line 1: no column is named prompt; add a header row that names one")


def plain_header(line: str, wanted: Collection[str]) -> list[str]:
    """Returns the columns of a line that is surely a header, and none for a sentence such as "Question, please"."""
    header = _header(line, wanted, "\t")
    if header is None or f"{header.delimiter} " in line or line.rstrip().endswith((".", "?", "!")):
        return []
    return header.columns


def _header(line: str, wanted: Collection[str], default_delimiter: str) -> Header | None:
    readings = []
    for delimiter in (default_delimiter, *",;\t|"):
        cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
        readings.append(Header(list(map(key, cells)), delimiter))
    fitting = [header for header in readings if set(wanted) & set(header.columns)]
    return max(fitting, key=lambda header: len(header.columns), default=None)


def _rows(header: Header, lines: Iterable[str], number: int) -> Iterator[Row]:
    """Reads the lines below the header, of which the first has this `number`."""
    columns, delimiter = header
    for cells, spanned in _split(header, lines, number):
        where, number = f"line {number}", number + len(spanned)
        if any(cell.strip() for cell in cells[len(columns) :]):
            # Where semicolons part the cells, spreadsheets put no quotes around a comma.
            if len(columns) > 1 or delimiter != "," or spanned[0].lstrip().startswith('"'):
                raise Broken(
                    f'{where}: there are more cells than columns; put "quotes" around a prompt with {delimiter!r}'
                )
            cells = ["".join(spanned)]
        if any(cell.strip() for cell in cells) and list(map(key, cells)) != columns:
            yield Row(where, _record(columns, cells), ambiguity=_stray_quote(header, spanned, number - 1))


def _split(header: Header, lines: Iterable[str], number: int) -> Iterator[tuple[list[str], list[str]]]:
    """Yields each row's cells, and the lines that it spans."""
    spanned: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            spanned.append(line)
            yield line

    # By default, the csv module refuses a cell of over 131,072 characters.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    reader = csv.reader(recorded(), delimiter=header.delimiter, strict=True, skipinitialspace=True)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Most TSV files quote nothing, so a cell such as `"Hi," she said` is as it stands.
            if header.delimiter != "\t" or len(spanned) > 1 or spanned[0].count('"') < 2:
                raise Broken(
                    f"line {number}: a quote in this row does not close at the end of its cell ({error}); "
                    "check the quotes, or use JSON Lines"
                ) from None
            cells = spanned[0].split("\t")
        yield cells, spanned.copy()
        number += len(spanned)
        spanned.clear()


def _record(columns: list[str], cells: list[str]) -> dict[str, str]:
    """Makes a record of a row.

    A repeated column's name gains a space, so that the record's reader sees both cells and can object.
    """
    record: dict[str, str] = {}
    for name, cell in zip(columns, cells, strict=False):
        record[f"{name} " if name in record else name] = cell.strip()
    return record


def _stray_quote(header: Header, spanned: list[str], last_line: int) -> str | None:
    """Describes the ambiguity of a quoted TSV cell whose lines could each be a row of their own."""
    if header.delimiter != "\t" or len(spanned) == 1:
        return None
    if not all(line.count("\t") == len(header.columns) - 1 and not line[0].isspace() for line in spanned[1:]):
        return None
    if spanned[0].count("\t") != len(header.columns) - 1:
        return None
    return (
        f"a quote joins the lines from here to line {last_line}, which also look like rows of their own; "
        "remove the quote if they are, and otherwise save the file as CSV or JSON Lines"
    )
