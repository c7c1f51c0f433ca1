"""Writes tests/data/gguf: a tiny random model of each family as llama.cpp converts it, and what llama.cpp computes.

    python scripts/record-gguf-families.py LLAMA_CPP

LLAMA_CPP is its source folder, with llama-server built, as `scripts/check-stacks llama_cpp` leaves it.
"""

import copy
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

ROOT = Path(__file__).parents[1]
sys.path += [str(ROOT / "tests"), str(ROOT / "benchmarks")]

from families import build  # noqa: E402
from llama_tools import convert_random_model, next_token_logprobs  # noqa: E402

SMALL = {"vocab_size": 260, "hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.25}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 8}
LINEAR = {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "head_dim": 8}
# llama.cpp assumes which of Gemma 3's layers slide and how it scales its scores, and that no id is padding.
GEMMA_3 = {"vocab_size": 257, "layer_types": ["sliding_attention"] * 5 + ["full_attention"], "query_pre_attn_scalar": 8}
CASES: dict[str, tuple[str, dict[str, Any], list[str]]] = {
    "mistral": ("Mistral", {"sliding_window": None}, ["--fuse-qkv"]),
    "ministral3": ("Ministral 3", {"head_dim": 8}, []),
    "gemma3": ("Gemma 3", GEMMA_3, []),
    "gemma4-e2b": ("Gemma 4 E2B", {"vocab_size": 257, "vocab_size_per_layer_input": 257}, []),
    "gemma4-26b": ("Gemma 4 26B", EXPERTS | {"vocab_size": 257}, []),
    "qwen3-moe": ("Qwen3-MoE", EXPERTS | {"head_dim": 8}, []),
    "lfm2": ("LFM2", {}, []),
    "lfm2-moe": ("LFM2-MoE", EXPERTS, []),
    "qwen3.5": ("Qwen3.5", LINEAR | {"mtp_num_hidden_layers": 1}, []),
    "qwen3.5-moe": ("Qwen3.5-MoE", LINEAR | EXPERTS | {"shared_expert_intermediate_size": 12}, ["--fuse-gate-up-exps"]),
}
"""For each file: the family, changes to its config, and the converter's options."""


def add_prediction_head(model: Any) -> None:
    """Published Qwen3.5 checkpoints have these tensors, which the converter stores as one more block."""
    width, decoder = model.config.hidden_size, model.model
    norms = {name: copy.deepcopy(decoder.norm) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    layers = torch.nn.ModuleList([copy.deepcopy(decoder.layers[-1])])
    model.mtp = torch.nn.ModuleDict(norms | {"fc": torch.nn.Linear(2 * width, width, bias=False), "layers": layers})


def main() -> None:
    source, out = Path(sys.argv[1]), ROOT / "tests" / "data" / "gguf"
    out.mkdir(exist_ok=True)
    text = np.random.default_rng(0).integers(256, size=150).tolist()
    lengths, recorded = [1, 30, 150], {}
    for name, (family, changes, options) in CASES.items():
        model = build(family, **SMALL | changes)
        if "mtp_num_hidden_layers" in changes:
            add_prediction_head(model)
        with tempfile.TemporaryDirectory() as scratch:
            made = convert_random_model(source / "convert_hf_to_gguf.py", model, Path(scratch, name), "f32", *options)
            file = Path(shutil.copy(made, out / f"{name}.gguf"))
        found = next_token_logprobs(source / "build/bin/llama-server", file, [text[:length] for length in lengths])
        recorded[name] = [{token: round(logprob, 5) for token, logprob in row.items()} for row in found]
    (out / "expected.json").write_text(json.dumps({"text": text, "lengths": lengths, "logprobs": recorded}) + "\n")


if __name__ == "__main__":
    main()
