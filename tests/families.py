"""Tiny random models of the native runtime's families beside Llama, with the features of the published ones."""

import torch
import transformers
from toys import TINY_SHAPE

SHAPE = TINY_SHAPE | {"max_position_embeddings": 1024, "initializer_range": 0.15}
WINDOW = 40
ALTERNATING = ["sliding_attention", "full_attention"] * 3
GEMMA = {"head_dim": 8, "sliding_window": WINDOW, "layer_types": ALTERNATING, "final_logit_softcapping": 3.0}
GEMMA_3_ROTARY = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
GEMMA_3 = GEMMA | {"rope_parameters": GEMMA_3_ROTARY, "query_pre_attn_scalar": 12}
GEMMA_4 = GEMMA | {"global_head_dim": 16}
GEMMA_4_E2B = GEMMA_4 | {
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 160,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA_4_12B = GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {"num_experts": 6, "moe_intermediate_size": 24}
GEMMA_4_26B = GEMMA_4_12B | EXPERTS | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 3}
LFM2 = {"layer_types": ["conv", "conv", "full_attention"] * 2}
QWEN_3_5 = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 12,
    "rope_parameters": {"rope_theta": 1000.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
QWEN_3_5_MOE = QWEN_3_5 | EXPERTS | {"num_experts_per_tok": 3, "shared_expert_intermediate_size": 40}
MINISTRAL_3_ROTARY = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 16.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}

FAMILIES = {
    "Mistral": ("mistral", {"sliding_window": WINDOW}),
    "Ministral": ("ministral", {"head_dim": 8, "sliding_window": WINDOW, "layer_types": ALTERNATING}),
    "Ministral 3": ("ministral3", {"head_dim": 16, "rope_parameters": MINISTRAL_3_ROTARY}),
    "Gemma 3": ("gemma3_text", GEMMA_3),
    "Gemma 4 E2B": ("gemma4_text", GEMMA_4_E2B),
    "Gemma 4 12B": ("gemma4_unified_text", GEMMA_4_12B),
    "Gemma 4 26B": ("gemma4_text", GEMMA_4_26B),
    "Qwen3-MoE": ("qwen3_moe", EXPERTS | {"num_experts_per_tok": 2, "norm_topk_prob": True}),
    "LFM2": ("lfm2", LFM2 | {"block_multiple_of": 32}),
    "LFM2-MoE": ("lfm2_moe", LFM2 | EXPERTS | {"num_experts_per_tok": 2}),
    "Qwen3.5": ("qwen3_5_text", QWEN_3_5),
    "Qwen3.5-MoE": ("qwen3_5_moe_text", QWEN_3_5_MOE),
}
"""Each has its `model_type` and the keys that it adds to `SHAPE`."""


def unsettle(model):
    """Moves what starts at 0 or 1, where ignoring it would go unseen, and gives linear attention a long memory."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("A_log"):
                tensor.uniform_(-5, 0)
            elif tensor.ndim == 1 and tensor.is_floating_point():
                tensor += 0.2 * torch.randn_like(tensor)
            elif name.endswith(("conv.weight", "conv1d.weight", ".gate.weight")):
                tensor.normal_(0, 0.5)
    return model.eval()


def build(family, **changes):
    kind, keys = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | keys | changes)
    return unsettle(transformers.AutoModelForCausalLM.from_config(config))


def all_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()
