"""What the engine and a drafter need to know of a transformers model."""

from typing import Any

import torch

from dspark import _core
from dspark.errors import InvalidArgument

_NO_LIMIT = 1 << 24


class Description:
    def __init__(self, model: Any) -> None:
        if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
            raise InvalidArgument(
                f"a {type(model).__name__} has no language-model head; load it with AutoModelForCausalLM"
            )
        self.model = model
        self.config = config = model.config.get_text_config(decoder=True)
        head = model.get_output_embeddings()
        self.vocab_size: int = getattr(head, "out_features", config.vocab_size)
        self.hidden_size: int = config.hidden_size
        self.num_layers: int = config.num_hidden_layers
        limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        self.max_positions: int = limit if limit and limit > 0 else _NO_LIMIT
        heads = getattr(config, "num_attention_heads", 1)
        width = (getattr(config, "num_key_value_heads", None) or heads) * (
            getattr(config, "head_dim", None) or self.hidden_size // heads
        )
        self.token_bytes: int = 2 * self.num_layers * width * model.dtype.itemsize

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


def readable(tensor: torch.Tensor, device: str = "cpu") -> torch.Tensor:
    """A tensor that the device's backend reads in place. It is copied only if it has to be."""
    tensor = tensor.detach().to(device).contiguous()
    # Weights that are mapped from an old safetensors file can be misaligned.
    tensor = tensor.clone() if tensor.data_ptr() % tensor.itemsize else tensor
    return tensor.float() if tensor.dtype == torch.float64 else tensor
