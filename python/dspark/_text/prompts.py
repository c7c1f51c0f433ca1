"""The prompts that a command or a function is given: a file, a list, or our own samples."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from dspark._support.files import StrPath
from dspark._text import records
from dspark._text.chat import ChatWithTools
from dspark._text.prompt_files import PromptFile
from dspark._text.records import Prompt
from dspark._text.rows import Broken, Row
from dspark.errors import InvalidArgument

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
"""Commands that measure use these if they are given no prompts."""


def read_prompts(file: StrPath) -> list[Prompt]:
    return list(stream_prompts(PromptFile(file)))


def reader_for(template_options: Mapping[str, Any] | None) -> Callable[[Row], Prompt]:
    """Returns a reader of records. A record's answer is left out, unless it is there to be continued."""
    return partial(records.read, keep_answer=bool((template_options or {}).get("continue_final_message")))


def stream_prompts(file: PromptFile, read: Callable[[Row], Prompt] = records.read) -> Iterator[Prompt]:
    """Yields a file's prompts, holding one at a time."""
    is_empty = True
    try:
        for row in file.rows():
            yield read(row)
            is_empty = False
    except Broken as error:
        raise InvalidArgument(f"{file.name}, {error}") from None
    if is_empty:
        raise InvalidArgument(f"{file.name} holds no prompts; put one on each line")


def rows_of(collection: Iterable[Any]) -> Iterator[Row]:
    """Yields the rows of a list, a Hugging Face dataset or a pandas DataFrame."""
    is_arrow = hasattr(collection, "features") and hasattr(collection, "column_names")
    if hasattr(collection, "iterrows"):
        # Iterating over a DataFrame itself gives the names of its columns.
        collection = (_as_lists(row.to_dict()) for _, row in collection.iterrows())
        is_arrow = True
    return (Row(f"prompt {number}", row, is_padded=is_arrow) for number, row in enumerate(collection, 1))


def _as_lists(value: Any) -> Any:
    """Turns the NumPy arrays in which pandas keeps Parquet's lists back into lists."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {name: _as_lists(item) for name, item in value.items()}
    return [_as_lists(item) for item in value] if isinstance(value, list) else value


def listed(prompts: Any, template_options: Mapping[str, Any] | None = None) -> list[Any]:
    """Returns the prompts of a file or a list, or the sample prompts if given None."""
    if prompts is None:
        return SAMPLE_PROMPTS
    read = reader_for(template_options)
    if isinstance(prompts, str | os.PathLike):
        return list(stream_prompts(PromptFile(prompts), read))
    rows = rows_of(prompts) if isinstance(prompts, Iterable) and not isinstance(prompts, Mapping) else ()
    given = [read(row) if isinstance(row.value, Mapping) else row.value for row in rows]
    if not given or not all(isinstance(each, str | list | tuple | ChatWithTools) for each in given):
        raise InvalidArgument(
            f"prompts must be a file, or a list of strings, conversations or records; got {prompts!r:.100}"
        )
    return given
