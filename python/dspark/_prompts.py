"""The one reader of prompt files: JSON Lines, JSON, CSV, TSV, or text with a prompt on each line."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dspark._chat import Conversation
from dspark._files import StrPath, read_text
from dspark.errors import InvalidArgument

_PROMPT_KEYS = ("messages", "conversations", "prompt", "turns", "instruction", "question")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}

Rows = Iterator[tuple[str, Any]]
"""Each record, with where it stands."""


def read_prompts(file: StrPath) -> list[Conversation]:
    path = Path(file)
    text = read_text(path)
    suffix = path.suffix.lower()
    try:
        if suffix in (".csv", ".tsv"):
            rows = _table(text)
        elif suffix in (".json", ".jsonl", ".ndjson") or (suffix != ".txt" and text.lstrip().startswith(("{", "["))):
            rows = _json(text)
        else:
            rows = _lines(text)
        prompts = [_conversation(where, row) for where, row in rows]
    except InvalidArgument as error:
        raise InvalidArgument(f"{path}, {error}") from None
    if not prompts:
        raise InvalidArgument(f"{path} holds no prompts; put one on each line")
    return prompts


def _lines(text: str) -> Rows:
    return ((f"line {number}", line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _json(text: str) -> Rows:
    """Values one after another, which covers JSON Lines, one array, and indented objects."""
    decoder, at, line = json.JSONDecoder(), 0, 1
    while True:
        start = at
        while at < len(text) and text[at].isspace():
            at += 1
        if at == len(text):
            return
        line += text.count("\n", start, at)
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise InvalidArgument(
                f"line {error.lineno}: this is not JSON ({error.msg}); correct or remove it"
            ) from None
        except (RecursionError, ValueError):
            raise InvalidArgument(f"line {line}: this JSON is too deep, or has a number too long, to read") from None
        if isinstance(value, list) and not any(isinstance(item, dict) and "role" in item for item in value):
            yield from ((f"item {index} of the array at line {line}", item) for index, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line, at = line + text.count("\n", at, end), end


def _table(text: str) -> Rows:
    """The header is the first row that names a prompt column. That also settles the delimiter."""
    lines = text.split("\n")
    for index, line in enumerate(lines[:50]):
        splits = [(next(csv.reader([line[:10_000]], delimiter=each), []), each) for each in ",;\t|"]
        splits = [([_key(name) for name in header], each) for header, each in splits]
        if found := [split for split in splits if {"prompt", "instruction", "question"} & set(split[0])]:
            header, delimiter = max(found, key=lambda split: len(split[0]))
            return _records(header, "\n".join(lines[index + 1 :]), delimiter, index + 1)
    raise InvalidArgument("line 1: no column is named prompt; add a header row that names one")


def _records(header: list[str], body: str, delimiter: str, offset: int) -> Rows:
    if twice := [name for name in _PROMPT_KEYS if header.count(name) > 1]:
        raise InvalidArgument(f"line {offset}: two columns are named {twice[0]}; rename one")
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        for cells in reader:
            where = f"line {offset + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InvalidArgument(
                    f'{where}: there are more cells than columns; put "quotes" around a prompt with {delimiter!r}'
                )
            if any(cell.strip() for cell in cells) and list(map(_key, cells)) != header:
                yield where, dict(zip(header, map(str.strip, cells), strict=False))
    except csv.Error as error:
        raise InvalidArgument(
            f"line {offset + reader.line_num}: {error}; check the quotes, or use JSON Lines"
        ) from None


def _key(name: str) -> str:
    return name.strip().lower()


def _conversation(where: str, row: Any) -> Conversation:
    if isinstance(row, dict):
        fields = {_key(name): value for name, value in row.items()}
        key = next((key for key in _PROMPT_KEYS if fields.get(key) is not None), None)
        if key is None:
            raise InvalidArgument(f"{where}: expected one of the keys {', '.join(_PROMPT_KEYS)}; found {list(row)}")
        row = fields[key]
        if key == "turns" and isinstance(row, list) and row:
            row = row[0]
        if key == "instruction" and isinstance(row, str) and fields.get("input"):
            row = f"{row}\n\n{fields['input']}"
    if isinstance(row, list) and all(isinstance(message, dict) for message in row):
        return _messages(where, row)
    if not isinstance(row, str) or not row.strip():
        raise InvalidArgument(f"{where}: a prompt must be some text or a list of messages, got {row!r:.60}")
    return row


def _messages(where: str, turns: list[dict[str, Any]]) -> Conversation:
    """OpenAI's or ShareGPT's messages, cut back to the last user turn."""
    messages = []
    for turn in turns:
        fields = {_key(name): value for name, value in turn.items()}
        role = _key(str(fields.pop("role", None) or fields.pop("from", "")))
        if not role:
            raise InvalidArgument(f'{where}: each message needs a "role" (or ShareGPT\'s "from")')
        messages.append({"content": fields.pop("value", None), **fields, "role": _ROLES.get(role, role)})
    while messages and messages[-1]["role"] != "user":
        messages.pop()
    if not messages or not messages[-1]["content"]:
        raise InvalidArgument(f"{where}: the conversation has no user message with content")
    return messages
