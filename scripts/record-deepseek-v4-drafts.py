"""Records what mlx-vlm's port of DeepSeek-V4's DSpark drafter computes, for `tests/test_own_heads.py`.

The checkpoint is the tiny one of `tests/own_heads.py`. mlx-vlm names its tensors, and MLX expands FP8 and MXFP4. They
are installed apart, and without their dependencies:

    uv pip install --no-deps --target target/references mlx==0.32.5 mlx-cpu==0.32.5 mlx-vlm==0.8.6
    PYTHONPATH=target/references:tests python scripts/record-deepseek-v4-drafts.py
"""

import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np
import own_heads
import torch
from mlx_vlm.speculative.drafters.deepseek_v4_dspark.config import DeepseekV4DsparkConfig
from mlx_vlm.speculative.drafters.deepseek_v4_dspark.deepseek_v4_dspark import DeepseekV4DsparkDraftModel
from mlx_vlm.speculative.drafters.dspark.dspark import DSparkConfidenceHead
from own_heads import V4
from safetensors.numpy import save_file
from torch import Tensor

PROMPT = [token * 37 % V4["vocab_size"] for token in range(1, 41)]
ANSWER_LENGTH = 24


def to_mlx(tensor: Tensor) -> Any:
    """MLX holds FP8 numbers, their scales and pairs of FP4 numbers as bytes."""
    return mx.array((tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor.detach().float()).numpy())


def load_reference(tensors: dict[str, Tensor], target: Any) -> Any:
    config = DeepseekV4DsparkConfig(
        text_config=V4,
        n_mtp_layers=own_heads.V4_STAGES,
        target_layer_ids=V4["dspark_target_layer_ids"],
        mask_token_id=V4["dspark_noise_token_id"],
        markov_rank=V4["dspark_markov_rank"],
        block_size=V4["dspark_block_size"] + 1,
    )
    reference = DeepseekV4DsparkDraftModel(config)
    weights = reference.sanitize({name: to_mlx(tensor) for name, tensor in tensors.items()})
    for name in [name for name in weights if name.endswith(".scales")]:
        weight, mode = name.removesuffix("scales") + "weight", "mxfp4" if "switch_mlp" in name else "mxfp8"
        weights[weight] = mx.dequantize(weights[weight], weights.pop(name), mode=mode, dtype=mx.float32)
    reference.load_weights(list(weights.items()))
    embedding, head = to_mlx(target.get_input_embeddings().weight), to_mlx(target.lm_head.weight)
    return reference.bind(SimpleNamespace(embed_tokens=lambda ids: embedding[ids], lm_head=lambda x: x @ head.T))


def read_features(target: Any, text: Tensor) -> Any:
    """Returns the mean of the streams that leave each of the drafter's layers."""
    outputs: list[Tensor] = []
    for layer_id in V4["dspark_target_layer_ids"]:
        target.model.layers[layer_id].register_forward_hook(lambda _, __, output: outputs.append(output.mean(2)))
    target(text[None])
    return to_mlx(torch.cat(outputs, -1))


def record(reference: Any, confidence_weight: Tensor, text: Tensor, features: Any) -> dict[str, Any]:
    """Drafts greedily after each length of context. Entry i has the first i + 1 tokens as its context.

    The context grows by one row at a time. Given n rows at once, this port attends to n - 1 more than the window.
    """
    confidence_head = DSparkConfidenceHead(V4["hidden_size"], V4["dspark_markov_rank"])
    confidence_head.proj.update({"weight": to_mlx(confidence_weight), "bias": mx.zeros(1)})
    logits, before_norm, tokens, confidence = [], [], [], []
    last_stage, cache = reference.stages[-1], reference.make_cache()
    norm = last_stage.norm

    def recording_norm(hidden: Any) -> Any:
        before_norm.append(hidden)
        return norm(hidden)

    def recording_sampler(row: Any) -> Any:
        logits.append(row)
        return row.argmax(-1)

    last_stage.norm = recording_norm
    for row, anchor in enumerate(text[1:].tolist()):
        size = reference.config.block_size
        drafts = reference.draft_block(anchor, features[:, row : row + 1], cache, size, recording_sampler)
        previous = mx.concatenate([mx.array([[anchor]]), drafts[:, :-1]], 1)
        confidence.append(confidence_head(before_norm[-1], reference.markov_head.get_prev_embeddings(previous)))
        tokens.append(drafts)
        mx.eval(drafts, confidence[-1])
    return {
        "text": text.numpy(),
        "tokens": np.array(mx.concatenate(tokens)),
        "logits": np.array(mx.concatenate(logits)).reshape(len(tokens), V4["dspark_block_size"], -1),
        "confidence": np.array(mx.concatenate(confidence)),
    }


@torch.no_grad()
def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        target = own_heads.load(own_heads.save_deepseek_v4(Path(folder)))
        text = target.generate(torch.tensor([PROMPT]), max_new_tokens=ANSWER_LENGTH, do_sample=False)[0]
        tensors = own_heads.v4_drafter_tensors(V4)
        confidence_weight = tensors[f"mtp.{own_heads.V4_STAGES - 1}.confidence_head.proj.weight"]
        recorded = record(load_reference(tensors, target), confidence_weight, text, read_features(target, text))
    save_file(recorded, own_heads.V4_RECORDING)


if __name__ == "__main__":
    main()
