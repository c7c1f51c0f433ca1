"""PEFT adapters: which methods run, and what prompt learning puts before the text. This does not import peft."""

import weakref
from typing import Any

import torch

from dspark.errors import Unsupported

_CHANGE_LAYERS = (
    "ADALORA ADAMSS ADAPTION_PROMPT BEFT BOFT C3A DEFT DELORA FOURIERFT FROD GLORA GRALORA HIRA HRA IA3 LN_TUNING LOHA "
    "LOKR LORA MISS OFT OSF PACA PEANUT PSOFT PVERA RANDLORA ROAD SHIRA SUPERTUNING TINYLORA TRAINABLE_TOKENS UNILORA "
    "VBLORA VERA WAVEFT"
)
"""These methods change what a layer does to each token, whatever else is in the pass."""
_ADD_VIRTUAL_TOKENS = "CARTRIDGE CPT P_TUNING PREFIX_TUNING PROMPT_TUNING"
_FILL_A_CACHE = ("CARTRIDGE", "PREFIX_TUNING")

SUPPORTED = frozenset([*_CHANGE_LAYERS.split(), *_ADD_VIRTUAL_TOKENS.split()])
REFUSED = {
    "LILY": "its router averages over all the tokens in a pass, drafts included",
    "MULTITASK_PROMPT_TUNING": "it needs a task id for each request",
    "POLY": "it needs a task id for each request",
    "SHADOW": "its shadow network keeps a cache of its own",
    "XLORA": "it runs the whole text twice for each token, with no cache",
}


def configs(model: Any) -> dict[str, Any]:
    """Returns the config of each of the model's adapters, by the adapter's name."""
    return dict(getattr(model, "peft_config", None) or {})


def method(config: Any) -> str:
    return str(getattr(config.peft_type, "value", config.peft_type))


def refuse_unsupported(model: Any) -> None:
    for config in configs(model).values():
        refuse_method(method(config))
        if getattr(config, "alora_invocation_tokens", None):
            raise _refusal("aLoRA", "it applies only from the invocation tokens on")


def refuse_method(name: str) -> None:
    if name not in SUPPORTED:
        raise _refusal(name, REFUSED.get(name, "it is newer than this version of dspark"))


def _refusal(name: str, reason: str) -> Unsupported:
    return Unsupported(f"dspark cannot run PEFT's {name} adapters, since {reason}; use PEFT's own generate")


def hooks(model: torch.nn.Module) -> list[Any]:
    """Returns the hooks that PEFT has put on the model for the length of one call of its `generate`."""
    found = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
    return [hook for hook in found if str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("peft.")]


class VirtualTokens:
    """The learned tokens that prompt tuning, prefix tuning and their kin put before every text."""

    def __init__(self, peft_model: Any) -> None:
        self._model = weakref.proxy(peft_model)
        self.most: int = max(config.num_virtual_tokens for config in configs(peft_model).values())
        """This is the number of virtual tokens under the adapter that has the most."""
        self.fill_a_cache = any(method(config) in _FILL_A_CACHE for config in configs(peft_model).values())
        """Whether an adapter's tokens are keys and values, and not embeddings."""

    @classmethod
    def of(cls, model: torch.nn.Module) -> "VirtualTokens | None":
        """Returns None unless the model has a prompt-learning adapter."""
        return next(
            (cls(module) for module in model.modules() if "prompt_encoder" in module._modules and configs(module)), None
        )

    def current(self) -> Any:
        """Returns the active adapter's tokens, as embeddings [1, n, d] or as a filled cache; None if it is disabled."""
        return None if self._model._adapters_disabled else self._model.get_prompt(batch_size=1)

    def before(self, embeddings: torch.Tensor, tokens: list[int]) -> torch.Tensor:
        """Returns `embeddings`, followed by those of `tokens`."""
        own = self._model.word_embeddings(torch.tensor([tokens], device=embeddings.device))
        return torch.cat([embeddings.to(own.dtype), own], 1)
