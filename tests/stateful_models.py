"""Tiny random transformers models whose state is more than keys and values."""

import functools

import torch
import transformers
from toys import TINY_SHAPE

SHAPE = TINY_SHAPE | {"num_hidden_layers": 3, "tie_word_embeddings": False, "max_position_embeddings": 512}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
MIXED = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
DELTA_NET = MIXED | {
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 12, "mamba_d_state": 8, "mamba_chunk_size": 8}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}

SPECULATING = {
    "qwen3_5": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "mlp", "full_attention"],
        "head_dim": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 12,
        "ssm_state_size": 8,
        "n_groups": 1,
        "chunk_size": 8,
    },
    "falcon_h1": MAMBA_2 | {"mamba_d_ssm": 96},
    "deepseek_v4": {
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "sliding_window": 8,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "qk_rope_head_dim": 8,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 8,
        "index_n_heads": 32,
        "index_head_dim": 16,
        "index_topk": 3,
        "n_routed_experts": 2,
        "num_experts_per_tok": 1,
        "hc_sinkhorn_iters": 2,
    },
    "mamba": {"state_size": 8},
    "zamba2": {
        "layers_block_type": ["linear_attention", "hybrid", "linear_attention"],
        "mamba_d_state": 8,
        "chunk_size": 8,
        "time_step_min": 0.05,
        "tie_word_embeddings": True,
    },
}
PLAIN_ONLY = {
    "rwkv": {"attention_hidden_size": 48},
    "minimax": MIXED | {"num_local_experts": 2},
    "recurrent_gemma": {"lru_width": 48, "head_dim": 12, "attention_window_size": 8, "w_init_variance_scale": 1.0},
    "zaya": EXPERTS | {"head_dim": 16, "router_hidden_size": 16},
}


@functools.cache
def stateful(kind):
    """Returns a model that tests share, and must leave as it was."""
    return build(kind)


def build(kind, **changes):
    values = SHAPE | (SPECULATING | PLAIN_ONLY)[kind] | changes
    torch.manual_seed(0)
    if kind == "qwen3_5":
        config = transformers.Qwen3_5Config(text_config=values, vision_config=VISION)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **values))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or not parameter.any():
                parameter += 0.2 * torch.randn_like(parameter)
            if name.endswith("A_log"):  # A slower decay lets a wrong state last long enough to change the text.
                parameter -= 2
    return model.eval()
