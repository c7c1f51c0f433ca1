"""The drafter inside a model's own files: a head for multi-token prediction (MTP), or DeepSeek-V4's DSpark drafter."""

import sys
from typing import TYPE_CHECKING, Literal, TypeGuard

from dspark import _core
from dspark._loading.drafters import LoadedDrafter
from dspark._loading.loaded import LoadedModel
from dspark._loading.own_drafters import OwnDrafter
from dspark.errors import Error, InvalidArgument

if TYPE_CHECKING:
    from dspark._torch.target import TorchTarget


def find(model: LoadedModel) -> Literal["mtp", "dspark"] | None:
    """Returns the kind of drafter that the model holds, without loading it."""
    if not _is_transformers_model(model.target):
        return "mtp" if getattr(model.target, "has_mtp_head", False) else None
    from dspark._torch import drafters

    return None if model.no_drafts_reason else drafters.find(model.target)


def load(model: LoadedModel, num_drafts: int | None = None) -> LoadedDrafter:
    """Loads that drafter. Only the torch runtime needs `num_drafts`, since the scheduler can stop a native head."""
    target = model.target
    if isinstance(target, _core.NativeModel) and target.has_mtp_head:
        return LoadedDrafter("mtp", _core.Chain.mtp(target, model.real_tokens))
    if not _is_transformers_model(target):
        raise InvalidArgument(
            f"{model.name} has no MTP head. The makers of Qwen3.5, DeepSeek-V3 and GLM publish one in the model's "
            "files, and most fine-tunes lose it; choose the drafter 'auto'"
        )
    from dspark._torch import drafters

    try:
        drafter = drafters.load(target, num_drafts)
    except Error:
        raise
    except Exception as error:  # It may not fit in memory, or transformers' layers may have changed.
        raise Error(f"cannot load the drafter inside {model.name} ({error!r}); choose the drafter 'copy'") from error
    return LoadedDrafter("mtp", OwnDrafter(drafter, model))


def _is_transformers_model(target: object) -> "TypeGuard[TorchTarget]":
    """Tells without importing PyTorch."""
    module = sys.modules.get("dspark._torch.target")
    return module is not None and isinstance(target, module.TorchTarget)
