"""Folding a trained network into a drafter's checkpoint (`docs/formats.md`)."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad

from dspark._files import replacing, write_json
from dspark._training.network import Network

FORMAT_VERSION = 1


def save(network: Network, folder: Path, target: Mapping[str, Any], dtype: torch.dtype = torch.bfloat16) -> None:
    """`target` gives the `name`, `sample`, `layers`, `layer_ids` and `max_positions` of the target."""
    vocabulary = network.frozen.vocabulary
    tensors = {name: tensor.to(dtype).contiguous() for name, tensor in _fold(network).items()}
    tensors["d2t"] = vocabulary - torch.arange(len(vocabulary))
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / "model.safetensors") as partial:
        save_file(tensors, partial, {"format": "pt"})
    write_json(folder / "config.json", _config(network, target) | {"dtype": str(dtype).removeprefix("torch.")})


@torch.no_grad()
def _fold(network: Network) -> dict[str, Tensor]:
    backbone, markov, copy = network.backbone, network.markov, network.copy
    tensors = dict(backbone.state_dict())
    for name in tensors:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensors[name] = tensors[name] * backbone.shape.branch_scales[int(name.split(".")[1])]
    tensors["fc.weight"] = backbone.fc.weight * network.frozen.feature_scale
    tensors["norm.weight"] = backbone.norm.weight * network.logit_scale

    def reading_hidden(weight: Tensor) -> Tensor:
        """The stored hidden states include `logit_scale`."""
        width = backbone.shape.hidden
        return torch.cat([weight[:, :width] / network.logit_scale, weight[:, width:]], 1)

    projection = markov.embed_proj.weight * network.embedding_scale
    w2 = network.head @ markov.out_proj.weight * network.logit_scale
    return tensors | {
        "markov_head.embed_proj.weight": pad(projection, (0, 0, 0, 1)),
        "markov_head.embed_proj.bias": pad(
            markov.embed_proj.bias - projection @ network.embedding_mean, (0, 1), value=1.0
        ),
        "markov_head.draft_w1.weight": pad(markov.own_rows(network.standardized(network.frozen.vocabulary)), (0, 1)),
        "markov_head.markov_w2.weight": torch.cat([w2, markov.unigram[:, None]], 1),
        "confidence_head.proj.weight": reading_hidden(network.confidence.weight),
        "confidence_head.proj.bias": network.confidence.bias,
        "copy_head.input_proj.weight": reading_hidden(copy.first_weight()),
        "copy_head.input_proj.bias": copy.bias,
        **{
            f"copy_head.{name}": tensor
            for name, tensor in copy.state_dict().items()
            if name.startswith(("hidden", "output"))
        },
    }


def _config(network: Network, target: Mapping[str, Any]) -> dict[str, Any]:
    shape, frozen = network.backbone.shape, network.frozen
    return {
        "architectures": ["Qwen3DSparkModel"],
        "model_type": "qwen3",
        "vocab_size": len(frozen.embedding),
        "draft_vocab_size": len(frozen.vocabulary),
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "hidden_act": "silu",
        "num_hidden_layers": shape.layers,
        "layer_types": ["full_attention"] * shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "attention_bias": False,
        "rms_norm_eps": shape.eps,
        "rope_parameters": {"rope_type": "default", "rope_theta": shape.theta},
        "max_position_embeddings": target["max_positions"],
        "block_size": shape.block,
        "mask_token_id": frozen.mask_token,
        "target_layer_ids": target["layer_ids"],
        "num_target_layers": target["layers"],
        "markov_rank": network.markov.out_proj.in_features + 1,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
        "tie_word_embeddings": False,
        "dspark": {
            "format_version": FORMAT_VERSION,
            "target": target["name"],
            "target_sample": target["sample"],
            "context_window": shape.window,
            "compact_markov": True,
            "copy_head_size": network.copy.hidden_proj.in_features,
        },
    }
