"""The one reader of prompt files: JSON Lines, JSON, CSV, TSV, or text with a prompt on each line."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dspark import _rows
from dspark._chat import Conversation, Message
from dspark._files import StrPath, read_lines
from dspark._rows import Broken, key
from dspark.errors import InvalidArgument

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt")

SAMPLE_PROMPTS = [
    "Explain how a hash table works, and when it is slow.",
    "Write a Python function that merges two sorted lists.",
    "A train travels 180 km in 2.5 hours. How far does it go in 4 hours? Reason step by step.",
    "Write a short letter thanking a neighbour for watering your plants.",
    "What are the main causes of inflation?",
    "Write a Python class for a bank account with deposits and withdrawals.",
    "A shop sells pens at 3 for $2. How much do 18 pens cost? Reason step by step.",
    "Suggest a three-day plan for a first visit to Lisbon.",
]
"""For commands that measure, and were given no prompts."""

_COLUMNS = ("prompt", "instruction", "question")
_PROMPT_KEYS = ("messages", "conversations", "conversation", "prompt", "turns", "instruction", "question")
_ANSWER_KEYS = ("output", "response", "completion", "answer")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}


def read_prompts(file: StrPath) -> list[Conversation]:
    return list(stream_prompts(file))


def listed(prompts: Any) -> list[Any]:
    """Those of a file or a list, or for None, our own."""
    if isinstance(prompts, str | os.PathLike):
        return read_prompts(prompts)
    given = SAMPLE_PROMPTS if prompts is None else list(prompts) if isinstance(prompts, Iterable) else []
    if not given or not all(isinstance(each, str | list | tuple) for each in given):
        raise InvalidArgument(f"prompts must be a file, or a list of strings or conversations; got {prompts!r:.100}")
    return given


def stream_prompts(file: StrPath, *, keep_answers: bool = False) -> Iterator[Conversation]:
    path, is_empty = Path(file), True
    try:
        for where, row in _read_rows(path):
            yield conversation(where, row, keep_answers)
            is_empty = False
    except Broken as error:
        raise InvalidArgument(f"{path}, {error}") from None
    if is_empty:
        raise InvalidArgument(f"{path} holds no prompts; put one on each line")


def _read_rows(path: Path) -> _rows.Rows:
    lines, suffix = read_lines(path), path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _rows.from_table(lines, _COLUMNS)
    is_json = suffix in (".json", ".jsonl", ".ndjson")
    if suffix not in SUFFIXES:
        opening = list(itertools.islice(lines, 3))
        is_json, lines = "".join(opening).lstrip().startswith(("{", "[")), itertools.chain(opening, lines)
    return _rows.from_json(lines) if is_json else _rows.from_text(lines)


def conversation(where: str, row: Any, keep_answer: bool) -> Conversation:
    """A record's prompt. It ends with a user's turn, or if `keep_answer`, with any answer to that."""
    answer = None
    if isinstance(row, Mapping):
        fields = {key(name): value for name, value in row.items()}
        found = next((name for name in _PROMPT_KEYS if fields.get(name) is not None), None)
        if found is None:
            wanted = ", ".join(_PROMPT_KEYS)
            raise Broken(f"{where}: expected one of the keys {wanted}, with a value; found {list(row)!s:.200}")
        row, answer = fields[found], next(filter(None, map(fields.get, _ANSWER_KEYS)), None)
        if found == "turns" and isinstance(row, list) and row:
            row = row[0]
        if found == "instruction" and isinstance(row, str) and fields.get("input"):
            row = f"{row}\n\n{fields['input']}"
    if isinstance(row, list | tuple) and all(isinstance(message, Mapping) for message in row):
        row, answer = _messages(where, row, answer)
    elif not isinstance(row, str) or not row.strip():
        raise Broken(f"{where}: a prompt must be some text or a list of messages, got {row!r:.60}")
    prompt: Conversation = row
    if not keep_answer or not isinstance(answer, str) or not answer.strip():
        return prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return [*messages, {"role": "assistant", "content": answer}]


def _messages(where: str, turns: Sequence[Message], answer: Any) -> tuple[list[Message], Any]:
    """OpenAI's or ShareGPT's messages up to the last user turn, and the answer to that."""
    messages: list[Message] = []
    for turn in turns:
        fields = {key(name): value for name, value in turn.items()}
        role = key(fields.pop("role", None) or fields.pop("from", None) or "")
        if not role:
            raise Broken(f'{where}: each message needs a "role" (or ShareGPT\'s "from")')
        messages.append({"content": fields.pop("value", None), **fields, "role": _ROLES.get(role, role)})
    while messages and messages[-1]["role"] != "user":
        last = messages.pop()
        answer = last["content"] if last["role"] == "assistant" else None
    if not messages or not messages[-1]["content"]:
        raise Broken(f"{where}: the conversation has no user message with content")
    return messages, answer
