"""Loading a smaller model as the drafter."""

import warnings
from pathlib import Path

from dspark import _core
from dspark._loading import drafters
from dspark._loading.drafters import DraftModel, LoadedDrafter
from dspark._loading.loaded import LoadedModel
from dspark._loading.model_files import ModelFiles
from dspark._support.files import read_json
from dspark._support.targets import Target
from dspark._text.tokenizer import Tokenizer, first_difference
from dspark.errors import InvalidArgument, Unsupported

_MODEL_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_DRAFTER_CLASSES = ("DSpark", "DFlash", "Eagle", "DeepseekV4")
_DRAFTER_KEYS = {"speculators_model_type", "draft_vocab_size", "dflash_config", "target_layer_ids"}
_PADDING = 0.002
"""Two models of a family may pad one tokenizer's vocabulary to sizes that differ by this share."""


def is_model(path: Path) -> bool:
    """Says whether a GGUF file or a folder holds a whole language model, and not a drafter that was trained for one."""
    if not path.is_dir():
        return True
    config = read_json(path / "config.json")
    classes = str(config.get("architectures"))
    is_drafter = any(name in classes for name in _DRAFTER_CLASSES) or not _DRAFTER_KEYS.isdisjoint(config)
    return not is_drafter and any(name in classes for name in _MODEL_CLASSES)


def load(name: str, files: ModelFiles, target: LoadedModel) -> LoadedDrafter:
    """Loads a draft model onto the target's device."""
    if files.adapter:
        raise Unsupported(f"the draft model {name} has a PEFT adapter; merge that into it, or pass its base model")
    tokenizer = files.read_tokenizer()
    check_tokenizer(name, tokenizer, target)
    try:
        weights = _core.NativeModel.for_drafting(target.backend, files.path)
    except Unsupported as error:
        raise Unsupported(f"a draft model must run on the native runtime, but {error}") from None
    own, wanted = weights.vocab_size, target.target.vocab_size
    if not (tokenizer and target.tokenizer) and abs(own - wanted) > _PADDING * wanted:
        raise InvalidArgument(
            f"{name} has a vocabulary of {own} tokens, and {target.name} has {wanted}; "
            "use a smaller model of the same family, which has the same tokenizer"
        )
    if _size(weights) > _size(target.target):
        warnings.warn(f"the draft model {name} is larger than the model, {target.name}; swap the two", stacklevel=5)
    real_tokens = target.real_tokens or wanted
    return LoadedDrafter(name, DraftModel(weights, _guesser(weights, target.backend, real_tokens), real_tokens))


def check_tokenizer(name: str, tokenizer: Tokenizer | None, target: LoadedModel) -> None:
    """Fails if the model of that name has another tokenizer than the target."""
    if tokenizer and target.tokenizer and (token := first_difference(tokenizer, target.tokenizer)) is not None:
        own, wanted = tokenizer.decode(token), target.tokenizer.decode(token)
        raise InvalidArgument(
            f"{name} has another tokenizer than {target.name}: token {token} is {own!r} in one and {wanted!r} in the "
            "other; use a model of the same family"
        )


def _size(model: _core.NativeModel | Target) -> int:
    """Returns a number that grows as a model's weights do."""
    return model.hidden_size**2 * model.num_layers


def _guesser(weights: _core.NativeModel, device: _core.Device, real_tokens: int) -> _core.Network | None:
    """Returns the bundled drafter, if it was trained for this very draft model."""
    try:
        _core.Network.check(drafters.BUNDLED, weights, real_tokens)
    except InvalidArgument:
        return None
    tables = weights.tables(device)
    network = _core.Network(device, drafters.BUNDLED, tables, real_tokens, [], may_quantize=True)
    return None if drafters.has_other_weights(network, tables, device) else network
