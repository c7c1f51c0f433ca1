"""Records what the reference code computes for DFlash's and SpecForge's options, for `tests/test_drafter_formats.py`.

Both packages pin versions that conflict with ours, so they are installed apart, and without their dependencies:

    uv pip install --no-deps --target target/references dflash==0.1.0 specforge==0.2.0
    PYTHONPATH=target/references python scripts/record-dflash-variants.py
"""

import json
from pathlib import Path
from typing import Any

import dflash.model
import torch
from safetensors.torch import load_file, save_file
from specforge.modeling.draft.dspark import DSparkDraftModel
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3Config

DATA = Path(__file__).parents[1] / "tests" / "data"
BASE = DATA / "fixtures" / "zlab-dflash"
CONTEXT, ANCHOR = 11, 7

KEYS = {"mask_token_id": 141, "target_layer_ids": [1, 3]}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 4}
HEADS = {"projector_type": "dspark", "markov_rank": 4, "confidence_head_alpha": 1.0}
VARIANTS: dict[str, dict[str, Any]] = {
    "a sliding layer is causal": SLIDING,
    "is_causal false": SLIDING | {"is_causal": False},
    "is_causal true": SLIDING | {"is_causal": True},
    "is_causal true with no window": {"is_causal": True},
    "every layer slides both ways": SLIDING | {"layer_types": ["sliding_attention"] * 2, "is_causal": False},
    "a sliding layer with the window off": SLIDING | {"use_sliding_window": False},
    "max_window_layers": SLIDING | {"layer_types": None, "max_window_layers": 1},
    "factors at the top": {"input_embedding_scale": 3.0, "output_multiplier": 0.4, "final_logit_softcapping": 0.5},
    "factors under dflash_config": {
        "input_embedding_scale": 9.0,
        "dflash_config": KEYS | {"input_embedding_scale": 0.5, "output_multiplier": 2, "final_logit_softcapping": 9.0},
    },
    "a soft cap of 0": {"final_logit_softcapping": 0},
    "default layers and a nested block size": {"dflash_config": {"mask_token_id": 141, "block_size": 4}},
    "SpecForge": {"architectures": ["DSparkDraftModel"], "dflash_config": KEYS | HEADS},
}


def record(changes: dict[str, Any], target: Any, features: Tensor, heads: dict[str, Tensor]) -> dict[str, Tensor]:
    config = Qwen3Config(**json.loads((BASE / "config.json").read_text()) | changes, attn_implementation="sdpa")
    is_specforge = "architectures" in changes
    model = (DSparkDraftModel if is_specforge else dflash.model.DFlashDraftModel)(config).float().eval()
    model.load_state_dict(load_file(BASE / "model.safetensors") | (heads if is_specforge else {}))
    block = torch.tensor([[ANCHOR] + [model.mask_token_id] * (model.block_size - 1)])
    scale = float(dflash.model._draft_value(config, "input_embedding_scale", 1.0))
    hidden = model(
        position_ids=torch.arange(CONTEXT + model.block_size)[None],
        noise_embedding=dflash.model._raw_input_embeddings(target, block, scale),
        target_hidden=features[None],
    )
    recorded = {"layer_ids": torch.tensor(model.target_layer_ids), "hidden": hidden[0]}
    if not is_specforge:
        return recorded | {"logits": model.compute_logits(hidden[0, 1:], target.lm_head)}
    # Its training has every slot propose a token, the anchor's included.
    tokens, logits = model.markov_head.sample_block_tokens(
        target.lm_head(hidden), first_prev_token_ids=block[:, 0], hidden_states=hidden
    )
    previous = torch.cat([block[:, :1], tokens[:, :-1]], 1)
    confidence = model.predict_confidence(hidden, prev_token_ids=previous).sigmoid()
    return recorded | {"logits": logits[0], "confidence": confidence[0]}


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    target = AutoModelForCausalLM.from_pretrained(BASE / "target", dtype="float32")
    features = torch.randn(CONTEXT, 2 * target.config.hidden_size)
    heads = {f"markov_head.markov_w{index}.weight": torch.randn(target.config.vocab_size, 4) for index in (1, 2)}
    heads["confidence_head.proj.weight"] = torch.randn(1, target.config.hidden_size) / 4
    heads["confidence_head.proj.bias"] = torch.randn(1)
    tensors = {"features": features, "anchor": torch.tensor([ANCHOR]), **heads}
    for name, changes in VARIANTS.items():
        tensors |= {f"{name}/{key}": value.clone() for key, value in record(changes, target, features, heads).items()}
    save_file(tensors, DATA / "dflash" / "expected.safetensors")
    (DATA / "dflash" / "variants.json").write_text(json.dumps(VARIANTS, indent=1) + "\n")


if __name__ == "__main__":
    main()
