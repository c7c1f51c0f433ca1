"""Reading text as editors save it."""

import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import webencodings

from dspark.errors import InvalidArgument

StrPath = str | os.PathLike[str]

MAX_LINE = 1 << 24
"""The most characters in a line or a record of a prompt file."""
_MAX_FILE_BYTES = 1 << 28
"""The limit for a file that is read whole: a tokenizer, a config or a template."""
_BLOCK_BYTES = 1 << 16


def decode(stream: io.BufferedIOBase, name: StrPath) -> Iterator[str]:
    """Yields the text of a stream in blocks, with every line ending as a line feed.

    The stream holds UTF-8, or UTF-16 with a byte-order mark. Anything else is an error that gives `name` and the line.
    """
    decoder = io.IncrementalNewlineDecoder(webencodings.IncrementalDecoder("utf-8", "surrogateescape"), translate=True)
    line, is_last = 1, False
    while not is_last:
        try:
            block = stream.read1(_BLOCK_BYTES)
        except Exception as error:  # Each decompressor has exceptions of its own.
            raise InvalidArgument(f"cannot read {name} ({error}); copy or download it again") from None
        is_last = not block
        try:
            text = decoder.decode(block, final=is_last)
        except UnicodeError:
            raise InvalidArgument(f"{name} is not whole UTF-16 text; save the file as UTF-8") from None
        valid, fault = _valid_part(text)
        if valid:
            yield valid
        line += valid.count("\n")
        if fault:
            raise InvalidArgument(f"{name}, line {line}: this is {fault}; save the file as UTF-8 text")


def _valid_part(text: str) -> tuple[str, str | None]:
    """Returns what comes before the first character that is not text, and what is wrong with that character."""
    valid, null, _ = text.partition("\0")
    try:
        valid.encode()
    except UnicodeEncodeError as error:
        return valid[: error.start], "binary data, and not UTF-8 text" if null else "not UTF-8 text"
    return valid, "binary, or UTF-16 with no byte-order mark" if null else None


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InvalidArgument(f"{path} has more than the {_MAX_FILE_BYTES} bytes that it may; restore the file")
        with path.open("rb") as file:
            return "".join(decode(file, path))
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidArgument(f"{path}, line {error.lineno}: {error.msg}; restore the file") from None
    except (RecursionError, ValueError):
        value = None
    if not isinstance(value, dict):
        raise InvalidArgument(f"{path} must hold a JSON object; restore the file")
    return value


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
