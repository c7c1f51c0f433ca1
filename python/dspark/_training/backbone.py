"""The drafter's backbone in PyTorch, over packed blocks. Its tensors have the checkpoint's names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dspark._loading.drafters import DrafterSpec


@dataclass
class Packing:
    """Several sequences, packed: `lengths[i]` rows of context, and a block at each of `anchors[i]`, on the host."""

    lengths: Sequence[int]
    anchors: Sequence[Tensor]
    padded: bool = False
    """If this is set, attention takes the sequences all at once, which is more arithmetic and far fewer launches."""


class _Axis:
    """One packed axis of a batch: how many entries each sequence has, and which cells they fill when padded."""

    def __init__(self, sizes: list[int], device: torch.device) -> None:
        filled = torch.from_numpy(np.arange(max(sizes)) < np.array(sizes)[:, None])
        self.sizes, self.filled = sizes, filled
        self.cells = filled.flatten().nonzero()[:, 0].to(device)


class PackedPositions:
    """The positions of a packing's blocks and rows on the device, both in their sequences and in the padded batch."""

    def __init__(self, packing: Packing, device: torch.device) -> None:
        self.padded = packing.padded
        self._blocks = _Axis(list(map(len, packing.anchors)), device)
        self._context = _Axis(list(packing.lengths), device)
        self.anchors = torch.cat(list(packing.anchors)).to(device)
        self.rows = self._context.filled.nonzero()[:, 1].to(device)

    def sequences(self, x: Tensor, *, is_context: bool = False) -> Sequence[Tensor]:
        """Unpacks blocks or rows into batches of sequences: one batch padded with zeros, or one for each sequence."""
        axis = self._context if is_context else self._blocks
        if not self.padded:
            return torch.split(x[None], axis.sizes, 1)
        whole = x.new_zeros(axis.filled.numel(), *x.shape[1:]).index_copy_(0, axis.cells, x)
        return [torch.unflatten(whole, 0, axis.filled.shape)]

    def packed(self, blocks: list[Tensor]) -> Tensor:
        """Undoes `sequences` for blocks."""
        return blocks[0].flatten(0, 1).index_select(0, self._blocks.cells) if self.padded else torch.cat(blocks, 1)[0]


class Rotation(NamedTuple):
    """The rotary embedding of some positions."""

    cos: Tensor
    sin: Tensor


class Rotations(NamedTuple):
    blocks: Rotation
    context: Rotation


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())


class Attention(nn.Module):
    def __init__(self, spec: DrafterSpec, sliding: bool) -> None:
        super().__init__()
        self.spec, self.window = spec, spec.window if sliding else None
        queries, keys, bias = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim, spec.attention_bias
        self.q_proj = nn.Linear(spec.hidden, queries, bias)
        self.k_proj = nn.Linear(spec.hidden, keys, bias)
        self.v_proj = None if spec.keys_are_values else nn.Linear(spec.hidden, keys, bias)
        self.o_proj = nn.Linear(queries, spec.hidden, bias)
        self.q_norm = Norm(spec.head_dim, spec.eps)
        self.k_norm = Norm(spec.head_dim, spec.eps)

    def forward(self, blocks: Tensor, context: Tensor, where: PackedPositions, rotations: Rotations) -> Tensor:
        scale = 1.0 if self.spec.is_gemma else self.spec.head_dim**-0.5
        queries = self._rotate(self.q_norm(self._split(self.q_proj(blocks))), rotations.blocks) * scale
        parts = (
            *map(where.sequences, (queries, *self._keys_values(blocks, rotations.blocks))),
            *(where.sequences(x, is_context=True) for x in self._keys_values(context, rotations.context)),
        )
        batches = zip(where.sequences(where.anchors), *parts, strict=True)
        if where.padded:
            mixed = [self._attend(*batch) for batch in batches]
        else:
            # A CPU compiles a bfloat16 product anew for each shape, and each sequence has shapes of its own.
            with torch.autocast(blocks.device.type, enabled=False):
                mixed = [self._attend(anchors, *map(Tensor.float, tensors)) for anchors, *tensors in batches]
        output: Tensor = self.o_proj(where.packed(mixed))
        return output

    def _split(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:-1], x.shape[-1] // self.spec.head_dim, self.spec.head_dim)

    def _keys_values(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        keys = self._split(self.k_proj(x))
        values = keys if self.v_proj is None else self._split(self.v_proj(x))
        if self.spec.is_gemma:
            values = functional.rms_norm(values.float(), [self.spec.head_dim], eps=self.spec.eps)
        return self._rotate(self.k_norm(keys), rotation), values

    def _rotate(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Interleaved pairs are first moved half a head apart. That changes no product of a query and a key."""
        if self.spec.rope_is_interleaved:
            x = torch.cat([x[..., 0::2], x[..., 1::2]], -1)
        return rotate(x, rotation)

    def _attend(self, anchors: Tensor, q: Tensor, k: Tensor, v: Tensor, context_k: Tensor, context_v: Tensor) -> Tensor:
        """Attends within the sequences. A block sees itself, and its sequence's context before its anchor."""
        q, rows = torch.unflatten(q, -2, (self.spec.kv_heads, -1)), context_k.shape[1]
        far = torch.einsum("sabghd,stgd->sgabht", q, context_k)
        near = torch.einsum("sabghd,sacgd->sgabhc", q, k)
        unseen = self._unseen(anchors, rows)[:, None, :, :, None]
        weights = torch.cat([far, near], -1).masked_fill_(unseen, -torch.inf).softmax(-1)
        far, near = torch.split(weights, [rows, self.spec.block_size], -1)
        mixed = torch.einsum("sgabht,stgd->sabghd", far, context_v) + torch.einsum("sgabhc,sacgd->sabghd", near, v)
        return mixed.flatten(3)

    def _unseen(self, anchors: Tensor, rows: int) -> Tensor:
        """Returns a mask [S, A, B, rows + B] of what each row does not see of the context, and then of its block."""
        depths = torch.arange(self.spec.block_size, device=anchors.device)
        back = (anchors[..., None, None] - torch.arange(rows, device=anchors.device)).expand(-1, -1, len(depths), -1)
        ahead = depths - depths[:, None]
        far, near = back < 1, torch.zeros_like(ahead, dtype=torch.bool)
        if self.window and self.spec.window_moves:
            far, near = far | (back + depths[:, None] >= self.window), ahead.abs() >= self.window
        elif self.window:
            far = far | (back > self.window)
        if self.spec.is_causal or (self.window and not self.spec.attends_ahead):
            near = near | (ahead > 0)
        return torch.cat([far, near.expand(*anchors.shape, -1, -1)], -1)


class Mlp(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(spec.hidden, spec.intermediate, spec.mlp_bias)
        self.up_proj = nn.Linear(spec.hidden, spec.intermediate, spec.mlp_bias)
        self.down_proj = nn.Linear(spec.intermediate, spec.hidden, spec.mlp_bias)
        self.activation = nn.GELU("tanh") if spec.is_gemma else nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))
        return output


class Layer(nn.Module):
    def __init__(self, spec: DrafterSpec, sliding: bool) -> None:
        super().__init__()
        self.input_layernorm = Norm(spec.hidden, spec.eps)
        self.self_attn = Attention(spec, sliding)
        self.post_attention_layernorm = Norm(spec.hidden, spec.eps)
        self.mlp = Mlp(spec)

    def forward(self, x: Tensor, context: Tensor, where: PackedPositions, rotations: Rotations) -> Tensor:
        x = x.add(self.self_attn(self.input_layernorm(x), context, where, rotations))
        return x.add(self.mlp(self.post_attention_layernorm(x)))


class GemmaLayer(Layer):
    layer_scalar: Tensor

    def __init__(self, spec: DrafterSpec, sliding: bool) -> None:
        super().__init__(spec, sliding)
        self.pre_feedforward_layernorm = Norm(spec.hidden, spec.eps)
        self.post_feedforward_layernorm = Norm(spec.hidden, spec.eps)
        self.register_buffer("layer_scalar", torch.ones(1))

    def forward(self, x: Tensor, context: Tensor, where: PackedPositions, rotations: Rotations) -> Tensor:
        x = x.add(self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), context, where, rotations)))
        return x.add(self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))) * self.layer_scalar


class Backbone(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.spec = spec
        self.fc = nn.Linear(len(spec.layer_ids) * spec.target_hidden, spec.hidden, bias=False)
        self.hidden_norm = Norm(spec.hidden, spec.eps)
        self.layers = nn.ModuleList((GemmaLayer if spec.is_gemma else Layer)(spec, each) for each in spec.sliding)
        self.norm = Norm(spec.hidden, spec.eps)

    def forward(self, features: Tensor, blocks: Tensor, packing: Packing) -> Tensor:
        """Maps features [rows, m·d] and embedded blocks [A, B, d] to hidden states [A, B, d]."""
        context, spec, where = self.hidden_norm(self.fc(features)), self.spec, PackedPositions(packing, blocks.device)
        positions = where.anchors[:, None] + torch.arange(spec.block_size, device=blocks.device)
        rotations = Rotations(blocks=rotation(spec, positions), context=rotation(spec, where.rows))
        blocks = blocks * spec.embedding_scale
        for layer in self.layers:
            blocks = layer(blocks, context, where, rotations)
        hidden: Tensor = self.norm(blocks)
        return hidden


def rotation(spec: DrafterSpec, positions: Tensor) -> Rotation:
    """Computes the rotation at each position. The frequencies are kept out of the module, so no cast can round them."""
    frequencies = torch.tensor(spec.rope_frequencies, dtype=torch.float32, device=positions.device)
    angles = positions[..., None, None] * frequencies
    return Rotation(angles.cos() * spec.rope_scale, angles.sin() * spec.rope_scale)


def rotate(x: Tensor, by: Rotation) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * by.cos - b * by.sin, b * by.cos + a * by.sin], -1)
