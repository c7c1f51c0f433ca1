"""The arguments of a call of `model.generate`: finding those that transformers hides, and refusing what cannot be."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import GenerationMixin
from transformers.cache_utils import BaseQuantizedLayer

from dspark.errors import Unsupported

_UNDERSTOOD = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", "cache", "past_key_values"}
_MODALITY_MARKS = {"token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"}


@dataclass(frozen=True)
class HiddenArguments:
    """What `generate` was given and does not pass on to a `custom_generate` function."""

    streamer: Any = None
    tokenizer: Any = None
    assistant_model: Any = None
    synced_gpus: bool | None = None

    @classmethod
    def of_caller(cls, model: Any) -> "HiddenArguments":
        """Reads them from the frame of the model's `generate`, which is the only place that holds them."""
        code, frame = inspect.unwrap(GenerationMixin.generate).__code__, inspect.currentframe()
        while frame and frame.f_code is not code:
            frame = frame.f_back
        if frame is None or frame.f_back is None or frame.f_locals["self"] is not model:
            return cls()
        given = frame.f_locals
        # `generate` has popped the tokenizer from its keywords, but its decorator still has them all.
        tokenizer = frame.f_back.f_locals.get("kwargs", {}).get("tokenizer")
        return cls(given.get("streamer"), tokenizer, given.get("assistant_model"), given.get("synced_gpus"))


def refuse_unsupported(
    model: Any, config: Any, hidden: HiddenArguments, model_kwargs: dict[str, Any], input_ids: Tensor, mask: Tensor
) -> None:
    cache = model_kwargs.get("cache", model_kwargs.get("past_key_values"))
    positions = model_kwargs.get("position_ids")
    drafting = {"assistant_model": hidden.assistant_model, "use_mtp": config.use_mtp or None} | {
        name: getattr(config, name) for name in ("prompt_lookup_num_tokens", "assistant_early_exit")
    }
    if names := [name for name, value in drafting.items() if value is not None]:
        raise Unsupported(
            f"dspark.generate drafts with drafter=, and not with {', '.join(names)}; leave out one of them"
        )
    refused = {
        "beam search (num_beams)": (config.num_beams or 1) > 1,
        "constraints": config.constraints,
        "force_words_ids": config.force_words_ids,
        "contrastive search (penalty_alpha)": config.penalty_alpha,
        "dola_layers": config.dola_layers,
        "guidance_scale": config.guidance_scale not in (None, 1),
        "token_healing": config.token_healing,
        "synced_gpus": hidden.synced_gpus,
        "output_attentions": config.output_attentions,
        "output_hidden_states": config.output_hidden_states,
        "a cache that already holds tokens": cache is not None and cache.get_seq_length() > 0,
        "an offloaded cache (cache_implementation)": getattr(cache, "offloading", False),
        "a quantized cache (cache_implementation)": any(
            isinstance(layer, BaseQuantizedLayer) for layer in getattr(cache, "layers", ())
        ),
        "an attention_mask of another shape than input_ids": mask.shape != input_ids.shape,
        "position_ids of your own": positions is not None and bool(((positions != mask.cumsum(-1) - 1) & mask).any()),
        **{name: _is_model_input(model, name, value) for name, value in model_kwargs.items()},
    }
    if names := [name for name, asked in refused.items() if asked]:
        raise Unsupported(f"dspark.generate cannot do {', '.join(names)}; leave out custom_generate for this call")


def _is_model_input(model: Any, name: str, value: Any) -> bool:
    """Says whether the argument would give the model something besides text."""
    if value is None or name in _UNDERSTOOD:
        return False
    if name == "mm_encoder_outputs":
        return any(output is not None for output in value.values())
    # A multimodal processor marks text with 0. A text model such as GPT-2 has an embedding for type 0.
    is_multimodal = model.config.get_text_config() is not model.config
    return not (name in _MODALITY_MARKS and is_multimodal and not value.any())
