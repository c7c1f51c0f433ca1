"""Reading text as editors save it, and writing files so that a failure loses nothing."""

import codecs
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dspark.errors import InvalidArgument

StrPath = str | os.PathLike[str]


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte-order mark, with any line ending."""
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidArgument(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise InvalidArgument(f"{path} is binary, or UTF-16 with no byte-order mark; save it as UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InvalidArgument(f"{path}, line {error.lineno}: {error.msg}; restore the file") from None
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
