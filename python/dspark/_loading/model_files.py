"""Finding a model's files, and reading those that are not weights."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dspark import _core
from dspark._loading import gguf, hub
from dspark._support.files import StrPath, read_json
from dspark._text.tokenizer import Tokenizer
from dspark.errors import Error, InvalidArgument


@dataclass(frozen=True)
class ModelFiles:
    """The local files that a model's name stands for."""

    path: Path
    """This is the model's folder, or its GGUF file."""
    adapter: Path | None
    """This folder holds a PEFT adapter. It may be the same as `path`."""

    @classmethod
    def find(cls, name: StrPath, revision: str | None = None, *, trust_remote_code: bool = False) -> "ModelFiles":
        folder = hub.resolve(name, "model", revision, trust_remote_code=trust_remote_code)
        if not (folder / hub.ADAPTER_CONFIG).exists():
            return cls(folder, None)
        if (folder / "config.json").exists() and hub.has_weights(folder):
            return cls(folder, folder)
        config = read_json(folder / hub.ADAPTER_CONFIG)
        base = config.get("base_model_name_or_path")
        advice = f"set base_model_name_or_path in {folder / hub.ADAPTER_CONFIG} to its folder or id"
        if not isinstance(base, str) or not base:
            raise InvalidArgument(f"the adapter {os.fspath(name)} does not name its base model; {advice}")
        try:
            base_revision = None if os.path.isdir(base) else config.get("revision")
            found = hub.resolve(base, "model", base_revision, trust_remote_code=trust_remote_code)
        except Error as error:
            raise InvalidArgument(f"the adapter's base model cannot be found ({error}); {advice}") from None
        return cls(found, folder)

    @cached_property
    def gguf(self) -> _core.Gguf | None:
        """The header of the GGUF file, if the model is one."""
        return None if self.path.is_dir() else _core.Gguf(self.path)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The keys and values of the GGUF file. A folder has none."""
        return self.gguf.metadata() if self.gguf else {}

    def read_config(self) -> dict[str, Any]:
        return self.gguf.config() if self.gguf else read_json(self.path / "config.json")

    def read_tokenizer(self, trust_remote_code: bool = False) -> Tokenizer | None:
        if self.gguf:
            return Tokenizer.of_gguf(self.metadata, self.path)
        found = (Tokenizer.read(folder, trust_remote_code=trust_remote_code) for folder in self._folders)
        return next((tokenizer for tokenizer in found if tokenizer is not None), None)

    def read_generation_config(self, tokenizer: Tokenizer | None) -> dict[str, Any] | None:
        if self.gguf:
            return gguf.generation_config(self.metadata, tokenizer)
        paths = (folder / "generation_config.json" for folder in self._folders)
        return next((read_json(path) for path in paths if path.exists()), None)

    def read_names(self, config: dict[str, Any]) -> list[str]:
        """Returns the names that the files give the model, and the models that it was made from."""
        if self.gguf:
            names = gguf.names(self.metadata)
        else:
            names = [config.get("_name_or_path"), *_base_models(self.path / "README.md")]
        return [hub.short_name(name) for name in (str(self.path), *names) if isinstance(name, str)]

    @property
    def _folders(self) -> list[Path]:
        """The folders in which to look for a tokenizer or a generation config. An adapter's own comes first."""
        return [self.adapter, self.path] if self.adapter else [self.path]


def _base_models(card: Path) -> list[Any]:
    """Returns the `base_model` of a model card. A model runs without its card, so one that cannot be read has none."""
    if not card.is_file():
        return []
    from huggingface_hub import metadata_load

    try:
        listed = (metadata_load(card) or {}).get("base_model")
    except Exception:  # The errors of the disk, the text's encoding and YAML share no narrower class.
        return []
    return listed if isinstance(listed, list) else [listed]
