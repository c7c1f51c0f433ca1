"""Choosing a runtime for a model, and loading it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from dspark import _core
from dspark._loading import devices, hub
from dspark._support import extras
from dspark._support.checks import INT_MAX, integer
from dspark._support.files import StrPath, read_json
from dspark._text.tokenizer import Tokenizer
from dspark.errors import Error, InvalidArgument, Unsupported

_TORCH = ("torch", "transformers")


class Segment(NamedTuple):
    """One request's rows in a pass."""

    request: int
    start: int
    """The position of the first token."""
    tokens: list[int]
    logits: int
    """How many of the last rows need logits."""


PlainSegment = tuple[int, int, list[int], int]
"""The fields of a `Segment`, as the engine passes them."""


@runtime_checkable
class Target(Protocol):
    """A model that the engine calls back into.

    If it has a `context_limit_reason`, that says why `max_positions` is below the model's own limit.
    """

    vocab_size: int
    hidden_size: int
    num_layers: int
    max_positions: int
    token_bytes: int

    def forward(self, segments: Sequence[PlainSegment], layer_ids: Sequence[int]) -> tuple[Any, Any]:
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
    folder: Path | None = None
    """Where its weights were read from. For an adapter, that is the base model's folder."""
    generation_config: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Source:
    """The local files that a model's name stands for."""

    folder: Path
    adapter: Path | None
    """A PEFT adapter, which may be in the same folder."""

    @classmethod
    def find(cls, name: StrPath, revision: str | None = None, *, trust_remote_code: bool = False) -> "Source":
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

    @property
    def folders(self) -> list[Path]:
        """Where to look for a tokenizer or a generation config. An adapter's own come first."""
        return [self.adapter, self.folder] if self.adapter else [self.folder]

    def read_tokenizer(self, trust_remote_code: bool = False) -> Tokenizer | None:
        found = (Tokenizer.read(folder, trust_remote_code=trust_remote_code) for folder in self.folders)
        return next((text for text in found if text is not None), None)

    def read_generation_config(self) -> dict[str, Any] | None:
        paths = (folder / "generation_config.json" for folder in self.folders)
        return next((read_json(path) for path in paths if path.exists()), None)


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The arguments of `LLM` that say how its model is loaded."""

    runtime: str
    device: str
    dtype: str
    threads: int | None
    revision: str | None
    trust_remote_code: bool


def load(model: Any, tokenizer: Any, options: LoadOptions) -> Loaded:
    text = None if tokenizer is None else _load_tokenizer(tokenizer, model, options)
    if not isinstance(model, str | os.PathLike):
        return _adopt(model, text, options)
    source = Source.find(model, options.revision, trust_remote_code=options.trust_remote_code)
    # A broken file is found before the weights are read.
    generation_config = source.read_generation_config()
    loaded = _load_source(source, text or source.read_tokenizer(options.trust_remote_code), options)
    loaded.name, loaded.folder = os.fspath(model), source.folder
    if generation_config is not None:
        loaded.generation_config = generation_config
        loaded.end_tokens = end_tokens(generation_config.get("eos_token_id"), loaded.tokenizer)
    return loaded


def _adopt(model: Any, text: Tokenizer | None, options: LoadOptions) -> Loaded:
    """Uses a model that is loaded already."""
    if options.revision is not None:
        raise InvalidArgument("a loaded model has no revisions; pass revision to from_pretrained, or give a hub id")
    if isinstance(model, Target):
        device = "cpu" if options.device == "auto" else options.device
        backend = devices.open_backend(device, options.dtype, options.threads)
        return Loaded(model, type(model).__name__, "torch", backend.name, backend.dtype, text, [], backend)
    if not hasattr(model, "config") or not callable(model):
        raise InvalidArgument(f"model must be a hub id, a folder or a transformers causal LM, got {model!r:.100}")
    if options.runtime == "native":
        raise InvalidArgument("a loaded model runs on the torch runtime; pass its folder or id for the native one")
    from dspark._torch import adopt

    return adopt(model, text, device=options.device, dtype=options.dtype, threads=options.threads)


def _load_source(source: Source, text: Tokenizer | None, options: LoadOptions) -> Loaded:
    """Under "auto", whatever the native runtime cannot load goes to transformers."""
    config = read_json(source.folder / "config.json")
    classes = str(config.get("architectures"))
    if "DSpark" in classes or "DFlash" in classes:
        raise InvalidArgument(f"{source.folder} is a drafter; pass it as the drafter, and its target as the model")
    if options.runtime == "torch":
        return _load_with_torch(source, text, options, "runtime='torch' was asked for")
    try:
        return _load_natively(source, config, text, options)
    except Unsupported as error:
        if options.runtime == "native":
            raise
        return _load_with_torch(source, text, options, str(error))
    except InvalidArgument as error:
        if options.runtime == "native" or not extras.has(*_TORCH):
            raise
        try:
            return _load_with_torch(source, text, options, str(error))
        except InvalidArgument:
            # The files are broken, and the native runtime's message says where.
            raise error from None


def _load_natively(source: Source, config: dict[str, Any], text: Tokenizer | None, options: LoadOptions) -> Loaded:
    if source.adapter:
        raise Unsupported(f"{source.adapter} holds a PEFT adapter, which the native runtime does not apply")
    if options.trust_remote_code and any(
        name.startswith(("AutoModel", "AutoConfig")) for name in config.get("auto_map") or ()
    ):
        raise Unsupported(f"{source.folder} brings its own code for the model, which the native runtime does not run")
    backend = devices.open_backend(options.device, options.dtype, options.threads)
    native = _core.NativeModel(backend, source.folder)
    ends = end_tokens(config.get("eos_token_id"), text)
    # Older releases of transformers kept the generation config inside the model's own.
    return Loaded(native, "", "native", backend.name, backend.dtype, text, ends, backend, generation_config=config)


def _load_with_torch(source: Source, text: Tokenizer | None, options: LoadOptions, reason: str) -> Loaded:
    extras.require("torch", *_TORCH, what=f"{reason}; the torch runtime needs")
    from dspark._torch import load_pretrained

    return load_pretrained(
        source.folder,
        text,
        adapter=source.adapter,
        trust_remote_code=options.trust_remote_code,
        device=options.device,
        dtype=options.dtype,
        threads=options.threads,
    )


def _load_tokenizer(tokenizer: Any, model: Any, options: LoadOptions) -> Tokenizer:
    if not isinstance(tokenizer, str | os.PathLike):
        return Tokenizer.wrap(tokenizer)
    revision = options.revision if tokenizer == model else None
    trusted = options.trust_remote_code
    folder = hub.resolve(tokenizer, "tokenizer", revision, trust_remote_code=trusted)
    text = Tokenizer.read(folder, trust_remote_code=trusted)
    if text is None:
        raise InvalidArgument(f"{tokenizer} has no tokenizer.json; pass AutoTokenizer.from_pretrained(...) instead")
    return text


def end_tokens(listed: int | Sequence[int] | None, text: Tokenizer | None) -> list[int]:
    """The model's end tokens, and the tokenizer's."""
    given = listed if isinstance(listed, list | tuple) else [] if listed is None else [listed]
    # Some configs say "none" with a negative id.
    ids = [integer("the model's eos_token_id", token, -INT_MAX) for token in given]
    return sorted(token for token in {*ids, *(text.end_tokens if text else [])} if token >= 0)
