"""The drafter inside a model's own files: a head for multi-token prediction (MTP), or DeepSeek-V4's DSpark drafter."""

from typing import Literal

from dspark import _core
from dspark._loading.drafters import LoadedDrafter
from dspark._loading.loaded import LoadedModel
from dspark._loading.own_drafters import OwnDrafter
from dspark.errors import InvalidArgument

InnerKind = Literal["mtp", "dspark"]


def find(model: LoadedModel) -> InnerKind | None:
    """Returns the kind of drafter that the model holds, without loading it."""
    if isinstance(model.target, _core.NativeModel):
        return "mtp" if model.target.has_mtp_head else None
    # A target that is no transformers model has no files.
    if not hasattr(model.target, "findings") or model.no_drafts_reason:
        return None
    from dspark._torch import drafters

    return drafters.find(model.target)


def load(model: LoadedModel, most_drafts: int | None = None) -> LoadedDrafter:
    """Loads that drafter. `most_drafts` spares an MTP head on the torch runtime the passes that nobody will verify."""
    kind = find(model)
    if kind is None:
        raise InvalidArgument(
            f"{model.name} has no MTP head that dspark reads. Those are in the files that the makers of Qwen3.5, "
            "DeepSeek-V3, DeepSeek-V4 and GLM publish, and most fine-tunes lose them; choose the drafter 'auto'"
        )
    if isinstance(model.target, _core.NativeModel):
        return LoadedDrafter("mtp", _core.Chain.mtp(model.target, model.real_tokens))
    from dspark._torch import drafters

    return LoadedDrafter(kind, OwnDrafter(drafters.load(model.target, most_drafts), model))
