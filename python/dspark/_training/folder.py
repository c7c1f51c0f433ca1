"""The files of a run's working folder (`docs/formats.md`). Only files with these names are ever deleted from it."""

import re
from pathlib import Path
from typing import Any

from dspark._support.files import read_json
from dspark._support.outputs import remove_if_empty
from dspark.errors import InvalidArgument

FORMAT_VERSION = 3
DRAFTER_FILES = ("model.safetensors", "calibration.json", "metrics.jsonl", "README.md", "config.json")
"""A run ends in these files. `config.json` is last, because a folder that has it counts as a finished drafter."""

_OLDEST_VERSION = 2
_RUN_NAME = "[0-9a-f]{8}"
_SHARD_NAME = r"\d{8}\.safetensors"

Identity = dict[str, Any]
"""The contents of `run.json`."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, path / "lock.partial"
        self.identity, self.checkpoint = path / "run.json", path / "checkpoint.safetensors"
        self.metrics, self.own_prompts = path / "metrics.jsonl", path / "prompts.json"

    def init(self, identity: Identity) -> Path:
        """Returns the run's own copy of the drafter that it started from."""
        return self.path / f"init-{identity['name']}.safetensors"

    def staging(self, identity: Identity) -> Path:
        """Returns the folder in which the drafter is put together."""
        return self.path / ("drafter" if identity["format_version"] == 2 else f"drafter-{identity['name']}")

    def answers(self, rank: int, name: str, chunk: int) -> Path:
        return self.path / f"answers-{rank}" / f"{name}-{chunk}"

    def read_identity(self) -> Identity | None:
        """Returns the identity of the run here, or None if there is none yet. It fails if the folder is not ours."""
        foreign = InvalidArgument(f"{self.path} exists and is not a training run; move it, or choose another folder")
        if not self.identity.is_file():
            if self.path.exists() and not (self.path.is_dir() and all(map(self._precedes_a_run, self.path.iterdir()))):
                raise foreign
            return None
        try:
            stored = read_json(self.identity)
        except InvalidArgument:
            raise foreign from None
        version, is_named = stored.get("format_version"), re.fullmatch(_RUN_NAME, str(stored.get("name")))
        if not isinstance(version, int) or not is_named or not {"model", "prompts", "init"} <= stored.keys():
            raise foreign
        if not _OLDEST_VERSION <= version <= FORMAT_VERSION:
            advice = "upgrade dspark" if version > FORMAT_VERSION else "it cannot be resumed, so choose another folder"
            raise InvalidArgument(f"{self.identity} has format version {version}; {advice}")
        return stored

    def holds_work(self, identity: Identity) -> bool:
        """Says whether the run has stored anything that would be lost if it began again."""
        has_answers = any(shards(chunk) for chunk in self._chunks())
        return has_answers or self.checkpoint.exists() or (identity["prompts"] is None and self.own_prompts.exists())

    def delete_answers(self, rank: int, keep: Path | None = None) -> None:
        """Deletes one process's answers, except for the chunk in `keep`."""
        for chunk in self._chunks(str(rank)):
            if chunk != keep:
                _delete(chunk, _SHARD_NAME)
        remove_if_empty(self.path / f"answers-{rank}")

    def delete_staging(self, identity: Identity) -> None:
        _delete(self.staging(identity), _any_of(*DRAFTER_FILES))

    def delete_temporaries(self, identity: Identity) -> None:
        """Deletes what a killed process was in the middle of writing."""
        _delete(self.path, _any_of(self.identity.name, *self._contents(identity)), only_temporaries=True)

    def delete_contents(self, identity: Identity) -> None:
        """Deletes all of the run's files but `run.json` and the lock."""
        for chunk in self._chunks():
            _delete(chunk, _SHARD_NAME)
            remove_if_empty(chunk.parent)
        self.delete_staging(identity)
        self.delete_temporaries(identity)
        _delete(self.path, _any_of(*self._contents(identity)))

    def _contents(self, identity: Identity) -> list[str]:
        own_prompts = [self.own_prompts] if identity["prompts"] is None else []
        return [file.name for file in (self.checkpoint, self.metrics, self.init(identity), *own_prompts)]

    def _chunks(self, rank: str = r"\d+") -> list[Path]:
        ranks = _matching(self.path, f"answers-{rank}")
        return [chunk for folder in ranks for chunk in _matching(folder, rf"{_RUN_NAME}-\d+")]

    def _precedes_a_run(self, file: Path) -> bool:
        """Says whether this is something that a run makes before it has written `run.json`."""
        if file == self.lock:
            return file.stat().st_size == 0
        return re.fullmatch(_temporary(_any_of(self.identity.name)), file.name) is not None


def shards(chunk: Path) -> list[Path]:
    """Returns the files of answers in a chunk's folder, in the order in which they were written."""
    return _matching(chunk, _SHARD_NAME)


def _delete(folder: Path, names: str, *, only_temporaries: bool = False) -> None:
    """Deletes the files whose names match a pattern and their temporary files, and then the folder if that is all."""
    # safetensors writes under a temporary name of its own.
    temporaries = rf"{_temporary(names)}|\.tmp[0-9A-Za-z]{{6}}"
    for file in _matching(folder, temporaries if only_temporaries else f"{names}|{temporaries}"):
        if file.is_file():
            file.unlink(missing_ok=True)
    remove_if_empty(folder)


def _temporary(names: str) -> str:
    """Returns a pattern for the names that these files have while they are written, today and in version 2."""
    return rf"\.(?:{names})\.\w+\.partial|(?:{names})\.partial"


def _any_of(*names: str) -> str:
    return "|".join(map(re.escape, names))


def _matching(folder: Path, pattern: str) -> list[Path]:
    return sorted(file for file in folder.glob("*") if re.fullmatch(pattern, file.name))
