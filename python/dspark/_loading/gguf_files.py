"""Choosing among the GGUF files of a repository or a folder, by a tag such as `Q4_K_M`."""

import re
from collections.abc import Iterable
from pathlib import Path

from dspark.errors import InvalidArgument

_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
"""The files of a split model differ only in this ending."""
_TYPE = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d\w*|B?F(?:16|32))$", re.IGNORECASE)
_COMPANIONS = re.compile(r"mmproj|imatrix|^\._", re.IGNORECASE)
"""These have the same ending, and are no models: an image encoder, a quantiser's statistics, and macOS's side files."""


class NoChoice(InvalidArgument):
    """A name stands for no GGUF model, or for several."""


def list_folder(folder: Path) -> list[str]:
    """Returns the GGUF files in a folder, and in the folders directly below it, where split models are often kept."""
    found = (*folder.glob("*.gguf"), *folder.glob("*/*.gguf"))
    return [file.relative_to(folder).as_posix() for file in found]


def models(files: Iterable[str]) -> dict[str, list[str]]:
    """Returns each model's files, in order, under their name without its ending."""
    found: dict[str, list[str]] = {}
    for file in sorted(files):
        if _ENDING.search(file) and not _COMPANIONS.search(file.rpartition("/")[2]):
            found.setdefault(_ENDING.sub("", file), []).append(file)
    return found


def choose(files: Iterable[str], tag: str | None, source: str) -> list[str]:
    """Returns the files of the one model that `tag` names. It is a type, or a file's name. None will do for one model.

    Args:
        files: The names of the files in a repository or a folder.
        tag: What followed the colon in the model's name.
        source: The repository or the folder, as the user named it.
    """
    available = models(files)
    if not available:
        raise NoChoice(
            f"{source} has no GGUF files; leave out {':' + str(tag)!r}, or name a repository or a folder that has them"
        )
    matching = list(available) if tag is None else _matching(available, _ENDING.sub("", tag))
    if len(matching) == 1:
        return available[matching[0]]
    tags = [_shortest_tag(available, name) for name in matching or available]
    problem = f"{len(matching)} GGUF models" if matching else "no GGUF model"
    qualified = "" if tag is None else f" for {tag!r}"
    example = "Q4_K_M" if "Q4_K_M" in tags else tags[0]
    raise NoChoice(
        f"{source} has {problem}{qualified}; choose one of {', '.join(tags)}, as in {f'{source}:{example}'!r}"
    )


def _matching(names: Iterable[str], tag: str) -> list[str]:
    """Returns the names that fit the tag best: as a whole, else as their whole type, else as a word in them."""
    wanted, word = tag.lower(), re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
    return (
        [name for name in names if wanted in (name.lower(), name.lower().rpartition("/")[2])]
        or [name for name in names if (kind := _TYPE.search(name)) and kind[0].lower() == wanted]
        or [name for name in names if word.search(name)]
    )


def _shortest_tag(names: Iterable[str], name: str) -> str:
    kind = _TYPE.search(name)
    return kind[0] if kind and _matching(names, kind[0]) == [name] else name
