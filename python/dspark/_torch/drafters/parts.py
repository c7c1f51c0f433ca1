"""Building a drafter's parts from transformers' modules, and borrowing the target's."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Experts

from dspark._torch.drafters import quantized
from dspark._torch.drafters.checkpoint import Checkpoint
from dspark._torch.target import TorchTarget
from dspark.errors import InvalidArgument

_Module = TypeVar("_Module", bound=nn.Module)
_ROUTED_EXPERTS = ".experts."
_ALL_BUT_ROUTED_EXPERTS = r"(?!.*\.experts$).*"


class Vocabulary:
    """The target's embedding and head, which its own drafter shares. They may be on other devices than the drafter."""

    def __init__(self, target: TorchTarget) -> None:
        self._embedding, self._head = target.model.get_input_embeddings(), target.model.get_output_embeddings()

    def embed(self, tokens: Tensor) -> Tensor:
        embeddings: Tensor = self._embedding(tokens.to(_device_of(self._embedding, tokens.device)))
        return embeddings.to(tokens.device)

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._head(hidden.to(_device_of(self._head, hidden.device)))
        return logits


def short_config(config: Any, layers: int) -> Any:
    """Returns the config of a decoder like the target's, with that many layers and an embedding of one row."""
    short = copy.deepcopy(config)
    short.num_hidden_layers, short.vocab_size = layers, 1
    short.pad_token_id = short.bos_token_id = short.eos_token_id = None
    short._attn_implementation = None
    vars(short).pop("quantization_config", None)
    return short


class Loader:
    """Makes modules of a drafter's tensors, in the target's dtype and on the device of its last layer.

    Quantised weights are expanded, except for the routed experts of a target that keeps its own quantised. Those are
    nearly all of a drafter's weights: DeepSeek-V4-Flash's take 10 GB as stored, and 39 GB in bfloat16.
    """

    def __init__(self, target: TorchTarget, checkpoint: Checkpoint) -> None:
        model = target.runner.inner
        decoder = model.get_decoder()
        self.device = _device_of(decoder.layers[-1], torch.device(target.results_on))
        self.dtype: torch.dtype = model.get_input_embeddings().weight.dtype
        self._folder, self._decoder_class = checkpoint.folder, type(decoder)
        self._fp8_block = quantized.fp8_block(checkpoint.folder)
        self._quantization: Any = getattr(model.config, "quantization_config", None)
        self._has_quantized_experts = any(isinstance(module, FP8Experts) for module in decoder.modules())

    def decoder(self, config: Any, tensors: Mapping[str, Tensor]) -> Any:
        """Loads a model of the class of the target's decoder. transformers renames and stacks the tensors."""
        experts = {name: tensor for name, tensor in tensors.items() if _ROUTED_EXPERTS in name}
        if self._has_quantized_experts and any(tensor.itemsize == 1 for tensor in experts.values()):
            config = copy.deepcopy(config)
            config.quantization_config = dict(self._quantization) | {
                "modules_to_not_convert": [_ALL_BUT_ROUTED_EXPERTS]
            }
        else:
            experts = {}
        state = self._expand({name: tensor for name, tensor in tensors.items() if name not in experts}) | experts
        state["embed_tokens.weight"] = torch.zeros(1, config.hidden_size)
        try:
            decoder, report = self._decoder_class.from_pretrained(
                None,
                config=config,
                state_dict=state,
                dtype=self.dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except RuntimeError as error:  # The experts cannot be stacked.
            raise self._misfit(f"cannot be loaded ({error})") from error
        if report["missing_keys"]:
            raise self._misfit(f"lacks {min(report['missing_keys'])}")
        if report["mismatched_keys"]:
            name, found, expected = min(report["mismatched_keys"])
            raise self._misfit(f"has {name} of shape {list(found)}, and not {list(expected)}")
        if report["unexpected_keys"]:
            raise self._misfit(f"has no use for {min(report['unexpected_keys'])}")
        # The tensors are mapped from their files, and would change or vanish with them.
        for tensor in itertools.chain(decoder.parameters(), decoder.buffers()):
            tensor.data = tensor.data.to(self.device, copy=True)
        return decoder.requires_grad_(False)

    def linear(self, tensors: Mapping[str, Tensor], name: str, *, inputs: int, outputs: int) -> nn.Linear:
        return self.like(nn.Linear(inputs, outputs, bias=False, device="meta", dtype=self.dtype), tensors, name)

    def like(self, model: _Module, tensors: Mapping[str, Tensor], name: str) -> _Module:
        """Returns a copy of a module that has one weight, such as a norm, with the tensor `name` as that weight."""
        stem = name.removesuffix("weight")
        weight = self._expand({each: tensor for each, tensor in tensors.items() if each.startswith(stem)}).get(name)
        expected = model.get_parameter("weight")
        if weight is None:
            raise self._misfit(f"lacks {name}")
        if weight.shape != expected.shape:
            raise self._misfit(f"has {name} of shape {list(weight.shape)}, and not {list(expected.shape)}")
        module = copy.deepcopy(model)
        module.weight = nn.Parameter(weight.to(self.device, expected.dtype, copy=True), requires_grad=False)
        return module

    def _expand(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return quantized.expand(tensors, self._fp8_block, self.dtype)

    def _misfit(self, fault: str) -> InvalidArgument:
        return InvalidArgument(
            f"the drafter in {self._folder} {fault}; check that its weights and config.json belong together"
        )


def check_position(slot: int, position: int, length: int) -> None:
    if position != length:
        raise InvalidArgument(
            f"slot {slot} holds {length} tokens, so its next row cannot stand at position {position}; "
            "pass every token once and in order, or release the slot first"
        )


def _device_of(module: nn.Module, otherwise: torch.device) -> torch.device:
    """Returns where a module's weights are, unless they have been offloaded."""
    device = next(module.parameters()).device
    return otherwise if device.type == "meta" else device
