"""Reading text as editors save it, and writing files so that a failure loses nothing."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dspark.errors import InvalidArgument

StrPath = str | os.PathLike[str]


MAX_LINE = 1 << 24
"""Characters in a line or a record of a prompt file."""
_MAX_FILE_BYTES = 1 << 28
"""Of a file that is read whole: a tokenizer, a config or a template."""
_UNDECODED = re.compile("[\0\udc80-\udcff]")


def read_lines(path: Path) -> Iterator[str]:
    """UTF-8, or UTF-16 with a byte-order mark, with any line ending. A line beyond `MAX_LINE` comes in pieces."""
    number = 1
    try:
        with path.open("rb") as raw:
            is_wide = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            with io.TextIOWrapper(raw, "utf-16" if is_wide else "utf-8-sig", "surrogateescape") as text:
                while line := text.readline(MAX_LINE):
                    if found := _UNDECODED.search(line):
                        what = "binary, or UTF-16 with no byte-order mark" if found[0] == "\0" else "not UTF-8 text"
                        raise InvalidArgument(f"{path}, line {number}: this is {what}; save the file as UTF-8")
                    yield line
                    number += line.endswith("\n")
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidArgument(f"{path} is not whole UTF-16 text; save the file as UTF-8") from None


def read_text(path: Path) -> str:
    if path.exists() and path.stat().st_size > _MAX_FILE_BYTES:
        raise InvalidArgument(f"{path} has more than the {_MAX_FILE_BYTES} bytes that it may; restore the file")
    # A tokenizer has a hundred thousand lines, and is nearly always plain UTF-8.
    with suppress(OSError, UnicodeError):
        if "\0" not in (text := path.read_text("utf-8-sig")):
            return text
    return "".join(read_lines(path))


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


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary name, which takes the place of `path` once it is written and on disk."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # safetensors leaves its files readable by their owner alone.
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
