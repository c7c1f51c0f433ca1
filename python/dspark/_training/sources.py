"""Where prompts come from. A source can be read again and again, and is never held in memory."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dspark._support import extras
from dspark._text import records
from dspark._text.prompt_files import SUFFIXES, PromptFile
from dspark._text.prompts import rows_of, stream_prompts
from dspark._text.records import Prompt
from dspark._text.rows import Row
from dspark.errors import InvalidArgument

Reader = Callable[[Row], Prompt]


@dataclass(frozen=True)
class PromptSource:
    """A source of prompts. Each call yields them again, from the first on."""

    stream: Callable[[Reader], Iterator[Prompt]]
    """Passes each row to a reader, and yields the results."""
    keep_answers: bool
    read: Callable[[Row, bool], Prompt] = records.read

    def __call__(self) -> Iterator[Prompt]:
        return self.stream(lambda row: self.read(row, self.keep_answers))


def open_source(prompts: Any, *, split: str | None, config: str | None, keep_answers: bool, seed: int) -> PromptSource:
    """Opens a file, a dataset's folder or name, or a collection of strings, conversations or records."""
    is_named = isinstance(prompts, str | os.PathLike)
    if is_named and _is_dataset(prompts):
        return PromptSource(_dataset(os.path.expanduser(prompts), split or "train", config, seed), keep_answers)
    if split or config:
        raise InvalidArgument("dataset_split and dataset_config need a dataset's name or folder as the prompts")
    if is_named:
        file = _rereadable(PromptFile(prompts))
        return PromptSource(lambda read: stream_prompts(file, read), keep_answers)
    if isinstance(prompts, Mapping) or not isinstance(prompts, Iterable):
        raise InvalidArgument(f"prompts must be a file, a dataset or a list, got {prompts!r:.100}")
    collection = list(prompts) if isinstance(prompts, Iterator) else prompts
    return PromptSource(lambda read: map(read, rows_of(collection)), keep_answers)


def _rereadable(file: PromptFile) -> PromptFile:
    if file.is_pipe:
        if os.environ.get("WORLD_SIZE", "1") != "1":
            raise InvalidArgument(f"several processes cannot each read {file.name}; save the prompts in a file")
        file.keep_copy()
    return file


def _is_dataset(name: str | os.PathLike[str]) -> bool:
    path = Path(os.path.expanduser(name))
    could_be_id = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None
    return path.is_dir() or (could_be_id and not path.exists() and path.suffix.lower() not in SUFFIXES)


def _dataset(name: str, split: str, config: str | None, seed: int) -> Callable[[Reader], Iterator[Prompt]]:
    extras.require("train", "datasets", what=f"reading {name} as a dataset needs")
    import datasets

    try:
        if any(Path(name, file).exists() for file in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(name)
            rows = saved[split] if isinstance(saved, datasets.DatasetDict) else saved
        else:
            rows = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # `datasets` passes on the exceptions of every library under it.
        raise InvalidArgument(
            f"{name} is no file, and its split {split!r} cannot be read as a dataset ({type(error).__name__}: "
            f"{' '.join(str(error).split()):.300}); check the name, dataset_config and dataset_split"
        ) from None
    rows = rows.shuffle(seed=seed, keep_in_memory=True)

    def stream(read: Reader) -> Iterator[Prompt]:
        """Yields the prompts. Someone else's data cannot be corrected, so a few bad rows are passed over."""
        bad = 0
        for number, row in enumerate(rows, 1):
            try:
                yield read(Row(f"most rows of {name} are unusable, such as this", row, is_padded=True))
            except InvalidArgument:
                bad += 1
                if bad > max(number, min(len(rows), 200)) / 2:
                    raise

    return stream
