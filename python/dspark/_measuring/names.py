"""Short names for the rows and columns of a table, no two of which are the same."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from dspark._loading.drafters import LoadedDrafter
from dspark._measuring.table import MEAN
from dspark._support.files import StrPath
from dspark._text.prompt_files import SUFFIXES, PromptFile
from dspark.errors import InvalidArgument


def of_files(files: Sequence[StrPath]) -> list[str]:
    """Names prompt files without their folders and suffixes, as far as that tells them apart."""
    paths = [PromptFile(file).name for file in files]
    places = [os.path.realpath(path) for path in paths]
    for path, place in zip(paths, places, strict=True):
        if places.count(place) > 1:
            raise InvalidArgument(f"{path} is given twice, and would count twice in the mean; give it once")
    # A file's name may hold bytes that are not text.
    texts = [path.encode(errors="backslashreplace").decode() for path in paths]
    return _distinct(
        [[name for name in (_stem(text), *_endings(text)) if name != MEAN] or [f"./{MEAN}"] for text in texts]
    )


def of_drafters(given: Sequence[Any], loaded: Sequence[LoadedDrafter | None]) -> list[str]:
    """Names drafters as they call themselves. A folder or an id is cut to as much of its end as tells them apart."""

    def candidates(argument: Any, drafter: LoadedDrafter | None) -> list[str]:
        name = "none" if drafter is None else drafter.name or "drafter"
        return _endings(name) if isinstance(argument, str | os.PathLike) else [name]

    return _distinct([candidates(*pair) for pair in zip(given, loaded, strict=True)])


def _stem(file: str) -> str:
    path = PurePath(file)
    while path.suffix.lower() in SUFFIXES:
        path = PurePath(path.stem)
    return path.name


def _endings(path: str) -> list[str]:
    """Returns the last part of a path, then the last two, and so on."""
    parts = PurePath(path).parts
    return [str(PurePath(*parts[start:])) for start in reversed(range(len(parts)))] or [path]


def _distinct(candidates: Sequence[Sequence[str]]) -> list[str]:
    """Gives each item the first of its candidates that no other item has. Where there is none, a number is added."""
    names = [each[0] for each in candidates]
    for step in range(1, max(map(len, candidates))):
        counts = Counter(names)
        names = [
            each[min(step, len(each) - 1)] if counts[name] > 1 else name
            for name, each in zip(names, candidates, strict=True)
        ]
    numbered: list[str] = []
    for name in names:
        unused, number = name, 1
        while unused in numbered:
            number += 1
            unused = f"{name} ({number})"
        numbered.append(unused)
    return numbered
