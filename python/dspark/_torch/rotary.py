"""How a model's rotary position embedding (RoPE) depends on the length of the text."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.modeling_rope_utils import dynamic_rope_update

_update_frequencies: Callable[..., None] = dynamic_rope_update(lambda *_, **__: None)  # type: ignore[no-untyped-call]
"""What transformers does before a rotary module's `forward`, without that `forward`."""


def parameter_sets(config: Any) -> list[dict[str, Any]]:
    """Returns the config's RoPE parameters: one set for each type of layer, and none if it has no RoPE."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in parameters.values() if isinstance(each, dict)]
    return by_layer_type or ([parameters] if parameters else [])


def scaled_positions(config: Any) -> int:
    """Returns the context that YaRN, linear or dynamic scaling stretches the model to, or 0 without.

    Recipes such as Qwen's add a factor, and leave `max_position_embeddings` as it was.
    """
    lengths = [0]
    for rope in parameter_sets(config):
        if rope.get("rope_type") in ("yarn", "linear") or _is_dynamic(rope):
            original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
            lengths.append(int(original * (rope.get("factor") or 1)))
    return max(lengths)


def longrope_switch(config: Any) -> int | None:
    """Returns the length beyond which LongRoPE rotates a whole pass with its long factors."""
    sets = [rope for rope in parameter_sets(config) if rope.get("rope_type") == "longrope"]
    return min((int(rope["original_max_position_embeddings"]) for rope in sets), default=None)


def dynamic_switch(config: Any) -> int | None:
    """Returns the length beyond which dynamic scaling computes new frequencies for each length."""
    return int(config.max_position_embeddings) if any(map(_is_dynamic, parameter_sets(config))) else None


class DynamicFrequencies:
    """The frequencies that dynamic scaling keeps from the longest text so far, and would give to the next."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._users: list[tuple[torch.nn.Module, str | None]] = []
        for module in model.modules():
            kinds = vars(module).get("rope_type") if "original_max_seq_len" in vars(module) else None
            by_layer_type = kinds if isinstance(kinds, dict) else {None: kinds}
            self._users += [(module, name) for name, kind in by_layer_type.items() if "dynamic" in str(kind)]

    def reset(self) -> None:
        """Shows transformers a text of one token, at which it goes back to the original frequencies."""
        for module, layer_type in self._users:
            _update_frequencies(module, next(module.buffers()), torch.zeros(1, 1, dtype=torch.long), layer_type)


def _is_dynamic(rope: dict[str, Any]) -> bool:
    return "dynamic" in str(rope.get("rope_type"))
