"""Choosing a runtime for a model, and loading it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from dspark import _core, _devices, _extras, _hub
from dspark._checks import INT_MAX, integer
from dspark._files import read_json
from dspark._text import Tokenizer
from dspark.errors import InvalidArgument, Unsupported

_TORCH = ("torch", "transformers")

Segment = tuple[int, int, list[int], int]
"""(request, position of the first token, tokens, how many of the last rows need logits)."""


@runtime_checkable
class Target(Protocol):
    """A model that the engine calls back into."""

    vocab_size: int
    hidden_size: int
    num_layers: int
    max_positions: int
    token_bytes: int

    def forward(self, segments: Sequence[Segment], layer_ids: Sequence[int]) -> tuple[Any, Any]:
        """Forgets what each request has cached from its position on, and returns logits and features."""

    def release(self, requests: Sequence[int]) -> None: ...

    def tables(self, device: _core.Device) -> _core.Tables: ...


@dataclass
class Loaded:
    target: "_core.NativeModel | Target"
    name: str
    runtime: str
    device: str
    dtype: str
    tokenizer: Tokenizer | None
    end_tokens: list[int]
    backend: _core.Device
    """Where the drafter and the verifier run."""


def load(model: Any, tokenizer: Any, *, runtime: str, device: str, dtype: str, threads: int | None) -> Loaded:
    text = None if tokenizer is None else _load_tokenizer(tokenizer)
    if isinstance(model, Target):
        backend = _devices.open_backend("cpu" if device == "auto" else device, dtype, threads)
        return Loaded(model, type(model).__name__, "torch", backend.name, backend.dtype, text, [], backend)
    if not isinstance(model, str | os.PathLike):
        if not hasattr(model, "config") or not callable(model):
            raise InvalidArgument(f"model must be a hub id, a folder or a transformers causal LM, got {model!r:.100}")
        if runtime == "native":
            raise InvalidArgument("a loaded model runs on the torch runtime; pass its folder or id for the native one")
        from dspark._torch import adopt

        return adopt(model, text, device=device, dtype=dtype, threads=threads)

    folder = _hub.resolve(model, "model")
    text = text or Tokenizer.read(folder)
    reason = "runtime='torch' was asked for"
    if runtime != "torch":
        try:
            backend = _devices.open_backend(device, dtype, threads)
            native, ends = _core.NativeModel(backend, folder), _end_tokens(folder, text)
            return Loaded(native, os.fspath(model), "native", backend.name, backend.dtype, text, ends, backend)
        except Unsupported as error:
            if runtime == "native":
                raise
            reason = str(error)
    _extras.require("torch", *_TORCH, what=f"{reason}; the torch runtime needs")
    from dspark._torch import load_pretrained

    loaded = load_pretrained(folder, text, device=device, dtype=dtype, threads=threads)
    loaded.name = os.fspath(model)
    return loaded


def _load_tokenizer(tokenizer: Any) -> Tokenizer:
    if not isinstance(tokenizer, str | os.PathLike):
        return Tokenizer.wrap(tokenizer)
    text = Tokenizer.read(Path(tokenizer) if Path(tokenizer).is_dir() else _hub.resolve(tokenizer, "model"))
    if text is None:
        raise InvalidArgument(f"{tokenizer} has no tokenizer.json; pass AutoTokenizer.from_pretrained(...) instead")
    return text


def _end_tokens(folder: Path, text: Tokenizer | None) -> list[int]:
    configs = (folder / name for name in ("generation_config.json", "config.json"))
    listed = (read_json(path).get("eos_token_id") for path in configs if path.exists())
    return end_tokens(next((ids for ids in listed if ids is not None), None), text)


def end_tokens(listed: int | Sequence[int] | None, text: Tokenizer | None) -> list[int]:
    """The model's end tokens, and the tokenizer's."""
    given = listed if isinstance(listed, list | tuple) else [] if listed is None else [listed]
    # Some configs say "none" with a negative id.
    ids = [integer("the model's eos_token_id", token, -INT_MAX) for token in given]
    return sorted(token for token in {*ids, *(text.end_tokens if text else [])} if token >= 0)
