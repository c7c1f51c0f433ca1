"""The stages as one would write them in PyTorch, for the rejection rule at temperature 1."""

import torch
from random_models import K, Shape, Weights
from torch import Tensor
from torch.nn import functional


def draw(weights: Tensor) -> Tensor:
    """A race of exponentials on a GPU. On a CPU, inverting the cumulative sum beats both that and `multinomial`."""
    if weights.is_cuda:
        return (weights / torch.empty_like(weights).exponential_()).argmax(-1)
    cumulative = weights.cumsum(-1)
    found = torch.searchsorted(cumulative, torch.rand(len(weights), 1) * cumulative[:, -1:])
    return found.clamp(max=weights.shape[1] - 1)[:, 0]


def backbone(weights: Weights, shape: Shape, cache: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Hidden states and logits. `cache` is [layers, 2, R, kv_heads, context + K, head_dim]: contexts of one length."""

    def linear(x: Tensor, name: str) -> Tensor:
        return functional.linear(x, weights[f"{name}.weight"])

    def norm(x: Tensor, name: str) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-6)

    def heads(x: Tensor, name: str) -> Tensor:
        return linear(x, f"{name}_proj").unflatten(-1, (-1, shape.head_dim)).transpose(1, 2)

    def rotated(x: Tensor, name: str) -> Tensor:
        low, high = norm(heads(x, name), f"{name}_norm").chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    pairs, end = torch.arange(0, shape.head_dim, 2, device=cache.device), cache.shape[-2]
    angles = torch.arange(end - K, end, device=cache.device)[:, None] * 1e4 ** (-pairs / shape.head_dim)
    cos, sin = angles.cos().to(cache.dtype), angles.sin().to(cache.dtype)
    x = weights["embed_tokens.weight"][functional.pad(anchors[:, None], (0, K - 1))]
    for index in range(shape.draft_layers):
        layer, keys, values = f"layers.{index}", cache[index, 0], cache[index, 1]
        y = norm(x, f"{layer}.input_layernorm")
        keys[:, :, -K:], values[:, :, -K:] = rotated(y, f"{layer}.self_attn.k"), heads(y, f"{layer}.self_attn.v")
        y = functional.scaled_dot_product_attention(rotated(y, f"{layer}.self_attn.q"), keys, values, enable_gqa=True)
        x = x + linear(y.transpose(1, 2).flatten(2), f"{layer}.self_attn.o_proj")
        y = norm(x, f"{layer}.post_attention_layernorm")
        y = functional.silu(linear(y, f"{layer}.mlp.gate_proj")) * linear(y, f"{layer}.mlp.up_proj")
        x = x + linear(y, f"{layer}.mlp.down_proj")
    hidden = norm(x, "norm")
    return hidden, linear(hidden, "lm_head")


def head(weights: Weights, hidden: Tensor, base: Tensor, previous: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each slot's tokens, `q` and confidence."""
    slots, confidence = [], (weights["confidence_head.proj.weight"], weights["confidence_head.proj.bias"])
    for slot in range(K):
        embedded = weights["markov_head.markov_w1.weight"][previous]
        q = functional.linear(embedded, weights["markov_head.markov_w2.weight"]).float().add_(base[:, slot]).softmax(-1)
        joined = torch.cat([hidden[:, slot].to(embedded.dtype), embedded], -1)
        previous = draw(q)
        slots.append((previous, q, functional.linear(joined, *confidence).sigmoid()))
    return slots


def plan(confidence: Tensor, steps_per_second: Tensor) -> Tensor:
    """Early stopping, given the rate with each number of drafts from 0 up."""
    survival, order = confidence.cumprod(1).T.flatten().sort(descending=True, stable=True)
    throughput = (len(confidence) + functional.pad(survival.cumsum(0), (1, 0))) * steps_per_second
    admitted = (throughput.diff() > 0).cumprod(0)
    return admitted.new_zeros(len(confidence)).scatter_add_(0, order % len(confidence), admitted)


def verify(tokens: Tensor, q: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Whole blocks, with one softmax, `q` given, and a residual only for the row that needs one."""
    p = logits.unflatten(0, (-1, K + 1)).softmax(-1, dtype=torch.float32)
    p_drafts, q_drafts = (x.gather(-1, tokens[..., None])[..., 0] for x in (p[:, :K], q))
    accepted = (torch.rand_like(p_drafts) * q_drafts < p_drafts).cumprod(-1).sum(-1)
    requests = torch.arange(len(p), device=p.device)
    residual = p[requests, accepted].addcmul_(q[requests, accepted.clamp(max=K - 1)], (accepted < K)[:, None], value=-1)
    return accepted, draw(residual.clamp_(min=0))
