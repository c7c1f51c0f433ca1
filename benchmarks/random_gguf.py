"""Writes GGUF files with random weights at the shapes of published models, for `quantized.py` to time.

llama.cpp's own converter and quantiser make them. A dense step takes as long with these as with real weights.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from llama_tools import convert_random_model

LFM2_ATTENDS = (2, 5, 8, 10, 12, 14)
SHAPES: dict[str, dict[str, Any]] = {
    "LFM2.5-1.2B": {
        "model_type": "lfm2",
        "hidden_size": 2048,
        "num_hidden_layers": 16,
        "layer_types": ["full_attention" if layer in LFM2_ATTENDS else "conv" for layer in range(16)],
    },
    "Qwen3.5-2B": {
        "model_type": "qwen3_5_text",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "Qwen3-30B-A3B-4-layers": {
        "model_type": "qwen3_moe",
        "head_dim": 128,
        "norm_topk_prob": True,
        "num_hidden_layers": 4,
        "vocab_size": 12_800,
    },
}
"""These keys differ from transformers' defaults. The last is a twelfth of its model, in layers and in vocabulary."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="its source folder, with llama-quantize built")
    parser.add_argument("out", type=Path, help="the folder for the files")
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--types", nargs="+", default=["Q4_0", "Q4_K_M"])
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.models:
        config = transformers.AutoConfig.for_model(**SHAPES[name])
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        with tempfile.TemporaryDirectory(dir=args.out) as scratch:
            whole = convert_random_model(args.llama_cpp / "convert_hf_to_gguf.py", model, Path(scratch), "bf16")
            for kind in args.types:
                command = [args.llama_cpp / "build/bin/llama-quantize", whole, args.out / f"{name}-{kind}.gguf", kind]
                subprocess.run(command, check=True, capture_output=True)


if __name__ == "__main__":
    main()
