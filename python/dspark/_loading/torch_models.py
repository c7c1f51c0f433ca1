"""Making a target of a transformers model, or of the folder that holds one. Importing this imports torch."""

import copy
import itertools
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from dspark._loading import devices, hub
from dspark._loading.loaded import LoadedModel, end_tokens
from dspark._support import extras
from dspark._support.files import read_json
from dspark._text.tokenizer import Tokenizer
from dspark._torch import adapters, sizes
from dspark._torch.target import TorchTarget
from dspark.errors import Error, InvalidArgument

_NOT_FOR_TEXT = re.compile(r"\b(vision_tower|vision_model|visual|audio_tower|multi_modal_projector)\.")
"""The parts of a multimodal model that text never reaches, and that a folder may therefore lack."""


def adopt(model: Any, tokenizer: Tokenizer | None, *, device: str, dtype: str, threads: int | None) -> LoadedModel:
    """Uses a loaded model as it is."""
    target = TorchTarget(model)
    own_device, own_dtype = str(model.device), str(model.dtype).removeprefix("torch.")
    if device not in ("auto", own_device, model.device.type) or dtype not in ("auto", own_dtype):
        raise InvalidArgument(
            f"the model is {own_dtype} on {own_device}, and is not copied; move it yourself, with model.to(...)"
        )
    defaults = getattr(model, "generation_config", None)
    ends = end_tokens(getattr(defaults or model.config, "eos_token_id", None), tokenizer)
    backend = devices.beside(own_device, "float32" if own_dtype == "float32" else dtype, threads)
    target.results_on, name = backend.name, model.name_or_path or model.__class__.__name__
    settings = defaults.to_diff_dict() if defaults else {}
    return LoadedModel(
        target=target,
        name=name,
        runtime="torch",
        device=own_device,
        dtype=own_dtype,
        backend=backend,
        tokenizer=tokenizer,
        end_tokens=ends,
        generation_config=settings,
    )


def load_pretrained(
    folder: Path,
    tokenizer: Tokenizer | None,
    *,
    adapter: Path | None = None,
    trust_remote_code: bool = False,
    device: str,
    dtype: str,
    threads: int | None,
) -> LoadedModel:
    """Loads the model in `folder`, and onto it the PEFT adapter in `adapter`, which may be the same folder."""
    device = _usable(device)
    if adapter:
        _check_adapter(adapter)
    model = _load_model(folder, "float32" if (dtype, device) == ("auto", "cpu") else dtype, trust_remote_code)
    if adapter:
        import peft

        # As in `AutoPeftModel`, the tokens that were added for the adapter's training get their rows.
        if tokenizer and len(tokenizer.pieces) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(len(tokenizer.pieces), mean_resizing=False)
        with _naming_failures(f"peft cannot load {adapter} onto {folder}"):
            model = peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu", strict_adapter_check="error")
    # Tensors are mapped from their files, and would change or vanish with them.
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.to(device, copy=True)
    return adopt(model.to(device), tokenizer, device="auto", dtype="auto", threads=threads)


def _usable(device: str) -> str:
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InvalidArgument(
            f"device {device!r} cannot be used ({str(error).splitlines()[0]}); use device='cpu'"
        ) from None
    return device


def _check_adapter(adapter: Path) -> None:
    """Refuses an adapter that cannot run, before the model is loaded for it."""
    extras.require("torch", "peft", what=f"{adapter} holds a PEFT adapter, and peft is in")
    path = adapter / hub.ADAPTER_CONFIG
    config = read_json(path)
    if not config.get("peft_type"):
        raise InvalidArgument(f"{path} names no peft_type; restore the file")
    adapters.refuse_method(str(config["peft_type"]))
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        raise InvalidArgument(f"{adapter} is an adapter for {config['task_type']}; use one for CAUSAL_LM")


def _load_model(folder: Path, dtype: str, trust_remote_code: bool) -> Any:
    sizes.check_config(folder / "config.json")
    with _naming_failures(f"transformers cannot load {folder} as a causal LM"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        loader = _loader(config)
        sizes.check_weights(folder, loader, copy.deepcopy(config), trust_remote_code)
        model, report = loader.from_pretrained(
            folder,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            weights_only=True,
            output_loading_info=True,
            # transformers would load an adapter beside the weights, but knows fewer methods than peft. It is sent
            # to look where no folder can be.
            adapter_kwargs={"subfolder": "config.json"},
        )
    if missing := sorted(name for name in report["missing_keys"] if not _NOT_FOR_TEXT.search(name)):
        raise InvalidArgument(
            f"{folder} lacks the tensor {missing[0]}; check that its weights and config.json belong together"
        )
    # transformers leaves out of this list what a model is known not to need, such as a head for several tokens.
    unexpected = _without_mtp_layers(report["unexpected_keys"])
    if unused := sorted(name for name in unexpected if not _NOT_FOR_TEXT.search(name)):
        warnings.warn(
            f"{folder} has tensors that its config.json does not account for, such as {unused[0]}, and they are left "
            "out; check that its weights and config.json belong together",
            stacklevel=2,
        )
    return model


def _without_mtp_layers(names: Collection[str]) -> list[str]:
    """Leaves out an MTP head that is stored as one more layer. transformers expects one only at published depths."""
    heads = tuple(name.removesuffix("eh_proj.weight") for name in names if name.endswith(".eh_proj.weight"))
    return [name for name in names if not name.startswith(heads)]


def _loader(config: Any) -> Any:
    """Returns the auto class for the config. Many multimodal models are not listed among the causal LMs."""
    remote = getattr(config, "auto_map", {})
    loaders: list[Any] = [transformers.AutoModelForCausalLM, transformers.AutoModelForMultimodalLM]
    loaders.append(transformers.AutoModelForImageTextToText)
    return next(
        (each for each in loaders if each.__name__ in remote or type(config) in each._model_mapping), loaders[0]
    )


@contextmanager
def _naming_failures(what: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # transformers, peft, safetensors and pickle share no narrower class.
        cause = " ".join(str(error).split())
        if "trust_remote_code" in cause:
            cause = "it needs the code in that folder; if you trust it, pass trust_remote_code=True"
        raise InvalidArgument(f"{what}: {cause:.400}") from error
