"""The drafter's backbone in PyTorch, over packed blocks. Its parameters have the checkpoint's names."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Shape:
    hidden: int
    features: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    block: int = 7
    eps: float = 1e-6
    theta: float = 10_000.0
    window: int | None = None
    """How many positions before its anchor a block sees."""
    branch_scales: tuple[float, ...] = ()
    """For each layer, a factor on what its attention and MLP add. 1 where none is given."""


@dataclass
class Layout:
    """Several sequences, packed: `lengths[i]` rows of context, and a block at each of `anchors[i]`."""

    lengths: Sequence[int]
    anchors: Sequence[Tensor]


Rotation = tuple[Tensor, Tensor]


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.q_proj = nn.Linear(shape.hidden, shape.heads * shape.head_dim, bias=False)
        self.k_proj = nn.Linear(shape.hidden, shape.kv_heads * shape.head_dim, bias=False)
        self.v_proj = nn.Linear(shape.hidden, shape.kv_heads * shape.head_dim, bias=False)
        self.o_proj = nn.Linear(shape.heads * shape.head_dim, shape.hidden, bias=False)
        self.q_norm = nn.RMSNorm(shape.head_dim, shape.eps)
        self.k_norm = nn.RMSNorm(shape.head_dim, shape.eps)

    def forward(self, blocks: Tensor, context: Tensor, layout: Layout, rotations: tuple[Rotation, Rotation]) -> Tensor:
        queries = _rotate(self.q_norm(self._split(self.q_proj(blocks))), rotations[0]) * self.shape.head_dim**-0.5
        counts = [len(anchors) for anchors in layout.anchors]
        parts = (
            *(torch.split(x, counts) for x in (queries, *self._keys_values(blocks, rotations[0]))),
            *(torch.split(x, list(layout.lengths)) for x in self._keys_values(context, rotations[1])),
            layout.anchors,
        )
        output: Tensor = self.o_proj(torch.cat([self._attend(*sequence) for sequence in zip(*parts, strict=True)]))
        return output

    def _split(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:-1], -1, self.shape.head_dim)

    def _keys_values(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        return _rotate(self.k_norm(self._split(self.k_proj(x))), rotation), self._split(self.v_proj(x))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, context_k: Tensor, context_v: Tensor, anchors: Tensor) -> Tensor:
        """One sequence. A block sees itself, and the context before its anchor."""
        q = q.reshape(*q.shape[:2], self.shape.kv_heads, -1, self.shape.head_dim)
        distance = anchors[:, None] - torch.arange(len(context_k), device=q.device)
        unseen = (distance < 1) | (distance > (self.shape.window or len(context_k)))
        far = torch.einsum("abghd,tgd->gabht", q, context_k).masked_fill(unseen[:, None, None], -torch.inf)
        near = torch.einsum("abghd,acgd->gabhc", q, k)
        far, near = torch.split(torch.cat([far, near], -1).softmax(-1), [len(context_k), self.shape.block], -1)
        mixed = torch.einsum("gabht,tgd->abghd", far, context_v) + torch.einsum("gabhc,acgd->abghd", near, v)
        return mixed.flatten(2)


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden, shape.intermediate, bias=False)
        self.up_proj = nn.Linear(shape.hidden, shape.intermediate, bias=False)
        self.down_proj = nn.Linear(shape.intermediate, shape.hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))
        return output


class Layer(nn.Module):
    def __init__(self, shape: Shape, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.input_layernorm = nn.RMSNorm(shape.hidden, shape.eps)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden, shape.eps)
        self.mlp = Mlp(shape)

    def forward(self, x: Tensor, context: Tensor, layout: Layout, rotations: tuple[Rotation, Rotation]) -> Tensor:
        x = x.add(self.self_attn(self.input_layernorm(x), context, layout, rotations), alpha=self.scale)
        return x.add(self.mlp(self.post_attention_layernorm(x)), alpha=self.scale)


class Backbone(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.fc = nn.Linear(shape.features, shape.hidden, bias=False)
        self.hidden_norm = nn.RMSNorm(shape.hidden, shape.eps)
        self.layers = nn.ModuleList(Layer(shape, scale) for scale in shape.branch_scales or [1.0] * shape.layers)
        self.norm = nn.RMSNorm(shape.hidden, shape.eps)

    def forward(self, features: Tensor, blocks: Tensor, layout: Layout) -> Tensor:
        """From features [rows, m·d] and embedded blocks [A, B, d] to hidden states [A, B, d]."""
        context = self.hidden_norm(self.fc(features))
        slots = torch.cat(list(layout.anchors))[:, None] + torch.arange(self.shape.block, device=blocks.device)
        rows = torch.cat([torch.arange(length, device=blocks.device) for length in layout.lengths])
        rotations = (self._rotation(slots), self._rotation(rows))
        for layer in self.layers:
            blocks = layer(blocks, context, layout, rotations)
        hidden: Tensor = self.norm(blocks)
        return hidden

    def _rotation(self, positions: Tensor) -> Rotation:
        exponents = torch.arange(0, self.shape.head_dim, 2, device=positions.device) / self.shape.head_dim
        angles = positions[..., None, None] / self.shape.theta**exponents
        return angles.cos(), angles.sin()


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    (a, b), (cos, sin) = x.chunk(2, -1), rotation
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
