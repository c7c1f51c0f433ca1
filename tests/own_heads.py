"""Tiny random checkpoints that carry a drafter of their own, under the published names of its tensors.

`save_mtp` and `save_deepseek_v4` each fill a folder, which `dspark.LLM` and `load` can read. Their keyword arguments
change the config. As in the published models, the drafter has a shard to itself.
"""

import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from stateful_models import DELTA_NET, VISION
from toys import TINY_SHAPE, edit_json

HEAD_SHARD = "model-00002-of-00002.safetensors"
V4_RECORDING = Path(__file__).parent / "data" / "deepseek-v4-drafts.safetensors"

SHAPE = TINY_SHAPE | {"num_hidden_layers": 2, "tie_word_embeddings": False, "max_position_embeddings": 512}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
GROUPED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
LATENT = GROUPED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 12,
}
DENSE_FIRST = {"first_k_dense_replace": 1}
INDEXED = LATENT | DENSE_FIRST | {"index_topk": 6, "index_head_dim": 16, "index_n_heads": 32}
HYBRID = DELTA_NET | {"layer_types": ["linear_attention", "full_attention"]}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
MTP_FAMILIES = {
    "deepseek_v3": LATENT | DENSE_FIRST,
    "deepseek_v32": INDEXED,
    "glm4_moe": GROUPED | DENSE_FIRST | {"head_dim": 16, "use_qk_norm": True},
    "glm4_moe_lite": LATENT,
    "glm_moe_dsa": INDEXED,
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16, "num_nextn_predict_layers": 1},
    "mellum": EXPERTS | SLIDING | {"num_experts": 4, "head_dim": 16, "num_nextn_predict_layers": 1},
    "qwen3_5": HYBRID,
    "qwen3_5_moe_text": HYBRID | QWEN_EXPERTS,
    "qwen3_next": HYBRID | QWEN_EXPERTS,
}
FP8_BLOCK = 32
"""The head's matrices have 16, 40 or 48 rows, so that the last block is not whole."""


def load(folder, dtype="float32"):
    is_multimodal = "vision_config" in json.loads((folder / "config.json").read_text())
    loader = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=dtype)


def save_mtp(folder, kind="deepseek_v3", *, fp8=False, **changes):
    """Saves a model with an MTP head. With `fp8`, the head's layer holds the same numbers as FP8 blocks."""
    values = SHAPE | MTP_FAMILIES[kind] | changes
    layers, width = values["num_hidden_layers"], values["hidden_size"]
    layer = {}
    for name, tensor in _layer_for_a_head(kind, values).items():
        is_quantized = tensor.ndim == 2 and "proj" in name
        weight, scale, rounded = _as_fp8(tensor) if is_quantized else (None, None, tensor)
        layer |= {name: weight, f"{name}_scale_inv": scale} if fp8 and is_quantized else {name: rounded}

    if kind == "ernie4_5_moe":
        prefix, projection = "model.mtp_block.0.", "model.mtp_linear_proj.0"
        norms = ["model.mtp_emb_norm.0", "model.mtp_hidden_norm.0"]
    elif kind.startswith(("qwen", "mellum")):
        prefix, projection = "mtp.layers.0.", "mtp.fc"
        norms = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
    else:
        prefix, projection = f"model.layers.{layers}.", f"model.layers.{layers}.eh_proj"
        norms = [prefix + name for name in ("enorm", "hnorm", "shared_head.norm")]
    model = _random_model(kind, values, seed=0)
    head = {prefix + name: tensor for name, tensor in layer.items()}
    head |= {f"{name}.weight": 1 + 0.2 * torch.randn(width) for name in norms}
    head[f"{projection}.weight"] = 0.1 * torch.randn(width, 2 * width)
    if kind == "deepseek_v3":
        head[f"{prefix}embed_tokens.weight"] = model.get_input_embeddings().weight.detach()
        head[f"{prefix}shared_head.head.weight"] = model.lm_head.weight.detach()
    _save(folder, model, head)
    if fp8:
        edit_json(folder / "config.json", quantization_config=_fp8_config(FP8_BLOCK))
    return folder


def _random_model(kind, values, seed):
    torch.manual_seed(seed)
    if kind == "qwen3_5":
        config = transformers.Qwen3_5Config(text_config=values, vision_config=VISION, tie_word_embeddings=False)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **values))
    for tensor in model.state_dict().values():
        if tensor.ndim == 1 or not tensor.any():
            tensor += 0.2 * torch.randn_like(tensor)
    return model


def _layer_for_a_head(kind, values):
    """Returns the tensors of one more layer, as transformers saves them. Ernie's head is dense, as its first layer."""
    index = 0 if kind == "ernie4_5_moe" else values["num_hidden_layers"] - 1
    with tempfile.TemporaryDirectory() as folder:
        _random_model(kind, values, seed=1).save_pretrained(folder)
        saved = load_file(Path(folder) / "model.safetensors")
        marker = f".layers.{index}."
        return {name.partition(marker)[2]: tensor.clone() for name, tensor in saved.items() if marker in name}


def _as_fp8(matrix):
    """Returns FP8 numbers, a scale for each block of them, and the matrix that they stand for."""
    rows, columns = matrix.shape
    scale = 0.01 * (1 + torch.rand(-(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK)))
    each = scale[torch.arange(rows) // FP8_BLOCK][:, torch.arange(columns) // FP8_BLOCK]
    weight = (matrix / each).to(torch.float8_e4m3fn)
    return weight, scale, weight.float() * each


def _fp8_config(block):
    return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [block, block]}


def _save(folder, model, head):
    model.save_pretrained(folder)
    first = (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    save_file(head, folder / HEAD_SHARD, metadata={"format": "pt"})
    weight_map = dict.fromkeys(load_file(first), first.name) | dict.fromkeys(head, HEAD_SHARD)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


V4 = {
    "vocab_size": 64,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_hash_layers": 0,
    "compress_ratios": [0, 4, 0],
    "num_attention_heads": 2,
    "head_dim": 128,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "sliding_window": 8,
    "index_n_heads": 2,
    "index_head_dim": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "swiglu_limit": 2.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 3,
    "max_position_embeddings": 512,
    "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    "bos_token_id": None,
    "eos_token_id": None,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 3,
    "dspark_target_layer_ids": [0, 1, 2],
    "dspark_markov_rank": 16,
}
"""The keys are those of the published config. The widths are the least that hold whole FP8 blocks of 128."""
V4_STAGES = 3


def save_deepseek_v4(folder, **changes):
    """Saves a DeepSeek-V4 whose DSpark drafter has FP8 projections, MXFP4 experts and bfloat16 heads.

    The numbers depend only on their tensors' names and shapes, so `V4_RECORDING` holds for any version of torch.
    """
    values = json.loads(json.dumps(V4 | changes))  # transformers changes the dicts that it is given.
    model = transformers.AutoModelForCausalLM.from_config(transformers.DeepseekV4Config(**values))
    for name, tensor in model.state_dict().items():
        tensor.copy_(_plain(name, tensor.shape))
    _save(folder, model, v4_drafter_tensors(values))
    quantization = _fp8_config(128) | {"scale_fmt": "ue8m0"}
    edit_json(folder / "config.json", expert_dtype="fp4", quantization_config=quantization)
    return folder


def v4_drafter_shapes(config):
    """Returns the shape of each of the drafter's tensors, by its published name, given the keys of config.json."""
    d, streams, inner = config["hidden_size"], config["hc_mult"], config["moe_intermediate_size"]
    heads, head_dim, rank = config["num_attention_heads"], config["head_dim"], config["dspark_markov_rank"]
    grouped, mixes = config["o_groups"] * config["o_lora_rank"], (2 + streams) * streams
    stage = {
        "attn.attn_sink": (heads,),
        "attn.wq_a.weight": (config["q_lora_rank"], d),
        "attn.q_norm.weight": (config["q_lora_rank"],),
        "attn.wq_b.weight": (heads * head_dim, config["q_lora_rank"]),
        "attn.wkv.weight": (head_dim, d),
        "attn.kv_norm.weight": (head_dim,),
        "attn.wo_a.weight": (grouped, heads * head_dim // config["o_groups"]),
        "attn.wo_b.weight": (d, grouped),
        "ffn.gate.weight": (config["n_routed_experts"], d),
        "ffn.gate.bias": (config["n_routed_experts"],),
    }
    for part in ("attn", "ffn"):
        stage |= {f"{part}_norm.weight": (d,), f"hc_{part}_fn": (mixes, streams * d)}
        stage |= {f"hc_{part}_base": (mixes,), f"hc_{part}_scale": (3,)}
    for expert in ("ffn.shared_experts", *(f"ffn.experts.{index}" for index in range(config["n_routed_experts"]))):
        stage |= {f"{expert}.w1.weight": (inner, d), f"{expert}.w2.weight": (d, inner)}
        stage[f"{expert}.w3.weight"] = (inner, d)
    first = {"main_proj.weight": (d, len(config["dspark_target_layer_ids"]) * d), "main_norm.weight": (d,)}
    last = {
        "hc_head_fn": (streams, streams * d),
        "hc_head_base": (streams,),
        "hc_head_scale": (1,),
        "norm.weight": (d,),
        "markov_head.markov_w1.weight": (config["vocab_size"], rank),
        "markov_head.markov_w2.weight": (config["vocab_size"], rank),
        "confidence_head.proj.weight": (1, d + rank),
    }
    stages = [stage | first, *[stage] * (V4_STAGES - 2), stage | last]
    return {f"mtp.{index}.{name}": shape for index, each in enumerate(stages) for name, shape in each.items()}


def v4_drafter_tensors(config):
    tensors = {}
    for name, shape in v4_drafter_shapes(config).items():
        random, scale = _random(name), name.removesuffix("weight") + "scale"
        if ".experts." in name:
            tensors[name] = torch.tensor(random.randint(-128, 128, (shape[0], shape[1] // 2)), dtype=torch.int8)
            tensors[scale] = _powers_of_two(random, -6, (shape[0], shape[1] // 32))
        elif any(part in name for part in (".attn.w", "shared_experts", "main_proj")):
            tensors[name] = torch.tensor(16 * random.randn(*shape)).float().to(torch.float8_e4m3fn)
            tensors[scale] = _powers_of_two(random, -9, (shape[0] // 128, shape[1] // 128))
        else:
            tensors[name] = _plain(name, shape).to(torch.bfloat16 if name.endswith("weight") else torch.float32)
    return tensors


def _random(name):
    return np.random.RandomState(zlib.crc32(name.encode()))


def _plain(name, shape):
    numbers = torch.tensor(_random(name).randn(*shape)).float()
    if len(shape) == 1:
        return 0.3 * numbers + ("norm" in name or "scale" in name)
    return numbers if "embed" in name or "markov_w1" in name else numbers / shape[-1] ** 0.5


def _powers_of_two(random, least, shape):
    return torch.tensor(127 + least + random.randint(0, 3, shape), dtype=torch.uint8).view(torch.float8_e8m0fnu)
