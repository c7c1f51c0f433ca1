"""What the engine and a drafter need to know of a transformers model."""

from typing import Any

import torch

from dspark import _core
from dspark._torch import rotary
from dspark.errors import InvalidArgument

NO_LIMIT = 1 << 24
"""The context of a model that names none."""


class Description:
    def __init__(self, model: Any) -> None:
        if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
            raise InvalidArgument(
                f"a {model.__class__.__name__} has no language-model head; load it with AutoModelForCausalLM"
            )
        self.model = model
        self.config = config = model.config.get_text_config(decoder=True)
        head = model.get_output_embeddings()
        self.vocab_size: int = getattr(head, "out_features", None) or config.vocab_size
        self.hidden_size: int = config.hidden_size
        self.num_layers: int = config.num_hidden_layers
        names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
        limit = next((limit for name in names if (limit := getattr(config, name, None)) and limit > 0), NO_LIMIT)
        self.max_positions: int = min(max(limit, rotary.scaled_positions(config)), NO_LIMIT)
        self.token_bytes: int = 2 * sum(map(_key_width, config.per_layer_config)) * model.dtype.itemsize

    def tables(self, device: _core.Device) -> _core.Tables:
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        if head.weight is embedding.weight:
            return _core.Tables(device, readable(embedding.weight), None)
        weight = head.weight
        if not weight.is_floating_point() or weight.itemsize < 2:
            # A quantised head gives its weights back as its response to the identity.
            with torch.no_grad():
                weight = head(torch.eye(self.hidden_size, dtype=self.model.dtype, device=weight.device)).T
        return _core.Tables(device, readable(embedding.weight), readable(weight))


def _key_width(layer: Any) -> int:
    """Returns the size of one token's keys in a layer with that config. In Gemma 4 it differs between layers."""
    heads = getattr(layer, "num_attention_heads", None) or 1
    head_dim = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return int((getattr(layer, "num_key_value_heads", None) or heads) * head_dim)


def readable(tensor: torch.Tensor, device: str = "cpu") -> torch.Tensor:
    """Returns a tensor that the device's backend reads in place. It is copied only if it has to be."""
    tensor = tensor.detach().to(device).contiguous()
    # Weights that are mapped from an old safetensors file can be misaligned.
    tensor = tensor.clone() if tensor.data_ptr() % tensor.itemsize else tensor
    return tensor.float() if tensor.dtype == torch.float64 else tensor
