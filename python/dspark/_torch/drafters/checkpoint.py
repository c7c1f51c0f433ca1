"""The files that a target was loaded from, which also hold tensors that transformers left out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from dspark._support.files import read_json
from dspark.errors import InvalidArgument

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    files: dict[str, str]
    """The file that holds each tensor, by the tensor's name."""

    @classmethod
    def of(cls, model: Any) -> "Checkpoint":
        """Finds a transformers model's files, in its folder or in the hub's cache. Nothing is downloaded."""
        folder = _folder_of(model)
        if folder is None:
            raise InvalidArgument(
                f"a model's own drafter is read from its safetensors files, and none were found for "
                f"{model.name_or_path or 'this model'}; load it with from_pretrained, or pass its folder or id"
            )
        if (folder / _SINGLE_FILE).is_file():
            with _opened(folder / _SINGLE_FILE) as file:
                return cls(folder, dict.fromkeys(file.keys(), _SINGLE_FILE))
        listed = read_json(folder / _INDEX).get("weight_map")
        if not isinstance(listed, dict):
            raise InvalidArgument(f"{folder / _INDEX} has no weight_map; restore the file")
        # A drafter often has shards of its own, which people delete to save space.
        present = {file for file in set(map(str, listed.values())) if (folder / file).is_file()}
        return cls(folder, {name: str(file) for name, file in listed.items() if str(file) in present})

    def require(self, name: str, what: str) -> None:
        if name not in self.files:
            raise InvalidArgument(
                f"{self.folder} holds no {what}, since it lacks the tensor {name}; fine-tunes and quantised copies "
                "often leave it out, so use the original model, or another drafter"
            )

    def read(self, *prefixes: str) -> dict[str, Tensor]:
        """Returns the tensors whose names begin with one of the prefixes. They may be mapped from their files."""
        wanted: dict[str, list[str]] = {}
        for name, file_name in self.files.items():
            if name.startswith(prefixes):
                wanted.setdefault(file_name, []).append(name)
        tensors: dict[str, Tensor] = {}
        for file_name, names in wanted.items():
            with _opened(self.folder / file_name) as file:
                tensors |= {name: file.get_tensor(name) for name in names}
        return tensors


def _folder_of(model: Any) -> Path | None:
    from huggingface_hub import errors, try_to_load_from_cache

    source = str(model.name_or_path or "")
    if not source:
        return None
    for file in (_SINGLE_FILE, _INDEX):
        if (Path(source) / file).is_file():
            return Path(source)
        try:
            cached = try_to_load_from_cache(source, file)
        except errors.HFValidationError:  # It is a path, and no id.
            continue
        if isinstance(cached, str):
            return Path(cached).parent
    return None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise InvalidArgument(f"{path} cannot be read ({error}); restore the file") from error
