"""Where prompts come from. A source can be read again and again, and is never held in memory."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dspark import _extras, _prompts
from dspark._chat import Conversation
from dspark.errors import InvalidArgument

Source = Callable[[], Iterator[Conversation]]


def open_source(prompts: Any, *, split: str | None, config: str | None, keep_answers: bool, seed: int) -> Source:
    """`prompts` is a file, a dataset's folder or name, or a collection of strings, conversations or records."""
    is_named = isinstance(prompts, str | os.PathLike)
    if is_named and _is_dataset(prompts):
        return _dataset(os.fspath(prompts), split or "train", config, keep_answers, seed)
    if split or config:
        raise InvalidArgument("dataset_split and dataset_config need a dataset's name or folder as the prompts")
    if is_named:
        return lambda: _prompts.stream_prompts(prompts, keep_answers=keep_answers)
    if isinstance(prompts, Mapping) or not isinstance(prompts, Iterable):
        raise InvalidArgument(f"prompts must be a file, a dataset or a list, got {prompts!r:.100}")
    rows = list(prompts) if isinstance(prompts, Iterator) else prompts
    return lambda: (_prompts.conversation(f"prompt {number}", row, keep_answers) for number, row in enumerate(rows, 1))


def _is_dataset(name: str | os.PathLike[str]) -> bool:
    path = Path(name)
    could_be_id = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None
    return path.is_dir() or (could_be_id and not path.exists() and path.suffix.lower() not in _prompts.SUFFIXES)


def _dataset(name: str, split: str, config: str | None, keep_answers: bool, seed: int) -> Source:
    _extras.require("train", "datasets", what=f"reading {name} as a dataset needs")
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

    def read() -> Iterator[Conversation]:
        """Someone else's data cannot be corrected, so a few bad rows are passed over."""
        bad = 0
        for number, row in enumerate(rows, 1):
            try:
                yield _prompts.conversation(f"most rows of {name} are unusable, such as this", row, keep_answers)
            except InvalidArgument:
                bad += 1
                if bad > max(number, min(len(rows), 200)) / 2:
                    raise

    return read
