"""Choosing a runtime for a model, and loading it."""

import os
from dataclasses import dataclass, replace
from typing import Any

from dspark import _core
from dspark._loading import devices, gguf, hub, weight_types
from dspark._loading.loaded import LoadedModel, end_tokens
from dspark._loading.model_files import ModelFiles
from dspark._support import extras
from dspark._support.checks import boolean, choice, optional_integer
from dspark._support.targets import Target
from dspark._text.tokenizer import Tokenizer
from dspark.errors import InvalidArgument, Unsupported

_TORCH = ("torch", "transformers")


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The arguments of `LLM` that say how its model is loaded."""

    tokenizer: Any = None
    quantization: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    runtime: str = "auto"
    device: str = "auto"
    dtype: str = "auto"
    threads: int | None = None

    def __post_init__(self) -> None:
        choice("runtime", self.runtime, "auto", "native", "torch")
        choice("dtype", self.dtype, "auto", "float32", "bfloat16")
        if self.quantization is not None:
            lowered = self.quantization.lower() if isinstance(self.quantization, str) else self.quantization
            if lowered not in ("q8_0", "q4_0"):
                raise InvalidArgument(
                    f"quantization must be 'q8_0', 'q4_0' or None, got {self.quantization!r:.100}; "
                    "for another type, load a GGUF file, as in 'owner/name:Q4_K_M'"
                )
            object.__setattr__(self, "quantization", lowered)
        checked = {
            "device": str(self.device),
            "threads": optional_integer("threads", self.threads, 1, 1024),
            "trust_remote_code": boolean("trust_remote_code", self.trust_remote_code),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def load(model: Any, options: LoadOptions) -> LoadedModel:
    """Loads the model that an id, a folder or a GGUF file names, or adopts one that is in memory already."""
    tokenizer = None if options.tokenizer is None else _load_tokenizer(options.tokenizer, model, options)
    if not isinstance(model, str | os.PathLike):
        return _adopt(model, tokenizer, options)
    files = ModelFiles.find(model, options.revision, trust_remote_code=options.trust_remote_code)
    # A broken file is found before the weights are read.
    config = files.read_config()
    if tokenizer:
        gguf.check_tokenizer(files.metadata, tokenizer, files.path)
    tokenizer = tokenizer or files.read_tokenizer(options.trust_remote_code)
    generation_config = files.read_generation_config(tokenizer)
    loaded = _load_files(files, config, tokenizer, options)
    loaded = replace(loaded, name=os.fspath(model), other_names=files.read_names(config))
    target = loaded.target
    if isinstance(target, _core.NativeModel) and (
        main_type := weight_types.review(target, loaded.name, options.quantization)
    ):
        loaded = replace(loaded, quantization=options.quantization or gguf.file_type(files.metadata) or main_type)
    if generation_config is None:
        return loaded
    ends = end_tokens(generation_config.get("eos_token_id"), loaded.tokenizer)
    return replace(loaded, generation_config=generation_config, end_tokens=ends)


def _adopt(model: Any, tokenizer: Tokenizer | None, options: LoadOptions) -> LoadedModel:
    """Uses a model that is loaded already."""
    if options.revision is not None:
        raise InvalidArgument("a loaded model has no revisions; pass revision to from_pretrained, or give a hub id")
    if options.quantization is not None:
        raise InvalidArgument("a loaded model is not quantised by dspark; pass its folder or id with quantization")
    if isinstance(model, Target):
        device = "cpu" if options.device == "auto" else options.device
        backend = devices.open_backend(device, options.dtype, options.threads)
        return LoadedModel(
            target=model,
            name=type(model).__name__,
            runtime="torch",
            device=backend.name,
            dtype=backend.dtype,
            backend=backend,
            tokenizer=tokenizer,
            end_tokens=end_tokens(None, tokenizer),
        )
    if not hasattr(model, "config") or not callable(model):
        raise InvalidArgument(f"model must be a hub id, a folder or a transformers causal LM, got {model!r:.100}")
    if options.runtime == "native":
        raise InvalidArgument("a loaded model runs on the torch runtime; pass its folder or id for the native one")
    from dspark._loading.torch_models import adopt

    return adopt(model, tokenizer, device=options.device, dtype=options.dtype, threads=options.threads)


def _load_files(
    files: ModelFiles, config: dict[str, Any], tokenizer: Tokenizer | None, options: LoadOptions
) -> LoadedModel:
    """Loads the weights into a runtime. Under "auto", whatever the native runtime cannot load goes to transformers."""
    classes = str(config.get("architectures"))
    if any(name in classes for name in ("DSpark", "DFlash", "Eagle3")) or "draft_vocab_size" in config:
        raise InvalidArgument(f"{files.path} is a drafter; pass it as the drafter, and its target as the model")
    if files.gguf or options.quantization:
        return _load_quantized(files, config, tokenizer, options)
    if options.runtime == "torch":
        return _load_with_torch(files, tokenizer, options, "runtime='torch' was asked for")
    try:
        return _load_natively(files, config, tokenizer, options)
    except Unsupported as error:
        if options.runtime == "native":
            raise
        return _load_with_torch(files, tokenizer, options, str(error))
    except InvalidArgument as error:
        if options.runtime == "native" or not extras.has(*_TORCH):
            raise
        try:
            return _load_with_torch(files, tokenizer, options, str(error))
        except InvalidArgument:
            # The files are broken, and the native runtime's message says where.
            raise error from None


def _load_quantized(
    files: ModelFiles, config: dict[str, Any], tokenizer: Tokenizer | None, options: LoadOptions
) -> LoadedModel:
    """Loads a GGUF file, or quantises a model. Only the native runtime does either."""
    if files.gguf:
        subject, remedy = "a GGUF file", "pass the model's safetensors folder or id"
    else:
        subject, remedy = "quantization", "leave out quantization"
    if options.runtime == "torch":
        raise InvalidArgument(f"{subject} needs the native runtime; leave out runtime='torch', or {remedy}")
    try:
        return _load_natively(files, config, tokenizer, options)
    except Unsupported as error:
        if files.gguf and not files.adapter:
            raise
        raise Unsupported(f"{subject} needs the native runtime, but {error}; {remedy}") from None


def _load_natively(
    files: ModelFiles, config: dict[str, Any], tokenizer: Tokenizer | None, options: LoadOptions
) -> LoadedModel:
    if files.adapter:
        raise Unsupported(f"{files.adapter} holds a PEFT adapter, which the native runtime does not apply")
    if options.trust_remote_code and any(
        name.startswith(("AutoModel", "AutoConfig")) for name in config.get("auto_map") or ()
    ):
        raise Unsupported(f"{files.path} brings its own code for the model, which the native runtime does not run")
    backend = devices.open_backend(options.device, options.dtype, options.threads)
    target = _core.NativeModel(backend, files.path, options.quantization)
    backend = target.device
    # A multimodal model describes its text side under this key, and may override some of it, such as the end tokens.
    config = (config.get("text_config") or {}) | {key: value for key, value in config.items() if value is not None}
    return LoadedModel(
        target=target,
        name=str(files.path),
        runtime="native",
        device=backend.name,
        dtype=backend.dtype,
        backend=backend,
        tokenizer=tokenizer,
        end_tokens=end_tokens(config.get("eos_token_id"), tokenizer),
        # Older releases of transformers kept the generation config inside the model's own.
        generation_config=config,
        native_config=config,
    )


def _load_with_torch(files: ModelFiles, tokenizer: Tokenizer | None, options: LoadOptions, reason: str) -> LoadedModel:
    extras.require("torch", *_TORCH, what=f"{reason}; the torch runtime needs")
    from dspark._loading.torch_models import load_pretrained

    return load_pretrained(
        files.path,
        tokenizer,
        adapter=files.adapter,
        trust_remote_code=options.trust_remote_code,
        device=options.device,
        dtype=options.dtype,
        threads=options.threads,
    )


def _load_tokenizer(given: Any, model: Any, options: LoadOptions) -> Tokenizer:
    if not isinstance(given, str | os.PathLike):
        return Tokenizer.wrap(given)
    revision = options.revision if given == model else None
    trusted = options.trust_remote_code
    path = hub.resolve(given, "tokenizer", revision, trust_remote_code=trusted)
    tokenizer = ModelFiles(path, None).read_tokenizer(trusted)
    if tokenizer is None:
        raise InvalidArgument(f"{given} has no tokenizer.json; pass AutoTokenizer.from_pretrained(...) instead")
    return tokenizer
