"""The drafter's backbone in PyTorch, over packed blocks. Its tensors have the checkpoint's names."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dspark._loading.drafters import Layout


@dataclass
class Packing:
    """Several sequences, packed: `lengths[i]` rows of context, and a block at each of `anchors[i]`, on the host."""

    lengths: Sequence[int]
    anchors: Sequence[Tensor]
    padded: bool = False
    """Whether attention takes them all at once, which is more arithmetic and far fewer launches."""


class Places:
    """Where a packing's blocks and rows are, on the device: in their sequences, and in the padded batch."""

    def __init__(self, packing: Packing, device: torch.device) -> None:
        self.padded, self.sizes = packing.padded, (list(map(len, packing.anchors)), list(packing.lengths))
        blocks, rows = (torch.from_numpy(np.arange(max(sizes)) < np.array(sizes)[:, None]) for sizes in self.sizes)
        self.anchors, self.rows = torch.cat(list(packing.anchors)).to(device), rows.nonzero()[:, 1].to(device)
        self._cells = [real.flatten().nonzero()[:, 0].to(device) for real in (blocks, rows)]

    def sequences(self, x: Tensor, *, is_context: bool = False) -> Sequence[Tensor]:
        """Packed blocks or rows, as batches of sequences: one padded with zeros, or one for each."""
        sizes, cells = self.sizes[is_context], self._cells[is_context]
        if not self.padded:
            return torch.split(x[None], sizes, 1)
        whole = x.new_zeros(len(sizes) * max(sizes), *x.shape[1:]).index_copy_(0, cells, x)
        return [torch.unflatten(whole, 0, (len(sizes), max(sizes)))]

    def packed(self, blocks: list[Tensor]) -> Tensor:
        return blocks[0].flatten(0, 1).index_select(0, self._cells[0]) if self.padded else torch.cat(blocks, 1)[0]


Rotation = tuple[Tensor, Tensor]


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())


class Attention(nn.Module):
    def __init__(self, layout: Layout, sliding: bool) -> None:
        super().__init__()
        self.layout, self.window = layout, layout.window if sliding else None
        queries, keys, bias = layout.heads * layout.head_dim, layout.kv_heads * layout.head_dim, layout.attention_bias
        self.q_proj = nn.Linear(layout.hidden, queries, bias)
        self.k_proj = nn.Linear(layout.hidden, keys, bias)
        self.v_proj = None if layout.keys_are_values else nn.Linear(layout.hidden, keys, bias)
        self.o_proj = nn.Linear(queries, layout.hidden, bias)
        self.q_norm = Norm(layout.head_dim, layout.eps)
        self.k_norm = Norm(layout.head_dim, layout.eps)

    def forward(self, blocks: Tensor, context: Tensor, places: Places, rotations: Sequence[Rotation]) -> Tensor:
        scale = 1.0 if self.layout.is_gemma else self.layout.head_dim**-0.5
        queries = rotate(self.q_norm(self._split(self.q_proj(blocks))), rotations[0]) * scale
        parts = (
            *map(places.sequences, (queries, *self._keys_values(blocks, rotations[0]))),
            *(places.sequences(x, is_context=True) for x in self._keys_values(context, rotations[1])),
        )
        batches = zip(places.sequences(places.anchors), *parts, strict=True)
        if places.padded:
            mixed = [self._attend(*batch) for batch in batches]
        else:
            # A CPU compiles a bfloat16 product anew for each shape, and each sequence has shapes of its own.
            with torch.autocast(blocks.device.type, enabled=False):
                mixed = [self._attend(anchors, *map(Tensor.float, tensors)) for anchors, *tensors in batches]
        output: Tensor = self.o_proj(places.packed(mixed))
        return output

    def _split(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:-1], x.shape[-1] // self.layout.head_dim, self.layout.head_dim)

    def _keys_values(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        keys = self._split(self.k_proj(x))
        values = keys if self.v_proj is None else self._split(self.v_proj(x))
        if self.layout.is_gemma:
            values = functional.rms_norm(values.float(), [self.layout.head_dim], eps=self.layout.eps)
        return rotate(self.k_norm(keys), rotation), values

    def _attend(self, anchors: Tensor, q: Tensor, k: Tensor, v: Tensor, context_k: Tensor, context_v: Tensor) -> Tensor:
        """A block sees itself, and its sequence's context before its anchor."""
        q, rows = torch.unflatten(q, -2, (self.layout.kv_heads, -1)), context_k.shape[1]
        far = torch.einsum("sabghd,stgd->sgabht", q, context_k)
        near = torch.einsum("sabghd,sacgd->sgabhc", q, k)
        unseen = self._unseen(anchors, rows)[:, None, :, :, None]
        weights = torch.cat([far, near], -1).masked_fill_(unseen, -torch.inf).softmax(-1)
        far, near = torch.split(weights, [rows, self.layout.block_size], -1)
        mixed = torch.einsum("sgabht,stgd->sabghd", far, context_v) + torch.einsum("sgabhc,sacgd->sabghd", near, v)
        return mixed.flatten(3)

    def _unseen(self, anchors: Tensor, rows: int) -> Tensor:
        """[S, A, B, rows + B]: what each slot does not see of the context, and then of its block."""
        slots = torch.arange(self.layout.block_size, device=anchors.device)
        back = (anchors[..., None, None] - torch.arange(rows, device=anchors.device)).expand(-1, -1, len(slots), -1)
        ahead = slots - slots[:, None]
        far, near = back < 1, torch.zeros_like(ahead, dtype=torch.bool)
        if self.window and self.layout.window_moves:
            far, near = far | (back + slots[:, None] >= self.window), ahead.abs() >= self.window
        elif self.window:
            far = far | (back > self.window)
        if self.layout.is_causal or (self.window and not self.layout.sees_later_slots):
            near = near | (ahead > 0)
        return torch.cat([far, near.expand(*anchors.shape, -1, -1)], -1)


class Mlp(nn.Module):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(layout.hidden, layout.intermediate, layout.mlp_bias)
        self.up_proj = nn.Linear(layout.hidden, layout.intermediate, layout.mlp_bias)
        self.down_proj = nn.Linear(layout.intermediate, layout.hidden, layout.mlp_bias)
        self.activation = nn.GELU("tanh") if layout.is_gemma else nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))
        return output


class Layer(nn.Module):
    def __init__(self, layout: Layout, sliding: bool) -> None:
        super().__init__()
        self.input_layernorm = Norm(layout.hidden, layout.eps)
        self.self_attn = Attention(layout, sliding)
        self.post_attention_layernorm = Norm(layout.hidden, layout.eps)
        self.mlp = Mlp(layout)

    def forward(self, x: Tensor, context: Tensor, places: Places, rotations: Sequence[Rotation]) -> Tensor:
        x = x.add(self.self_attn(self.input_layernorm(x), context, places, rotations))
        return x.add(self.mlp(self.post_attention_layernorm(x)))


class GemmaLayer(Layer):
    layer_scalar: Tensor

    def __init__(self, layout: Layout, sliding: bool) -> None:
        super().__init__(layout, sliding)
        self.pre_feedforward_layernorm = Norm(layout.hidden, layout.eps)
        self.post_feedforward_layernorm = Norm(layout.hidden, layout.eps)
        self.register_buffer("layer_scalar", torch.ones(1))

    def forward(self, x: Tensor, context: Tensor, places: Places, rotations: Sequence[Rotation]) -> Tensor:
        x = x.add(self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), context, places, rotations)))
        return x.add(self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))) * self.layer_scalar


class Backbone(nn.Module):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self.fc = nn.Linear(len(layout.layer_ids) * layout.hidden, layout.hidden, bias=False)
        self.hidden_norm = Norm(layout.hidden, layout.eps)
        self.layers = nn.ModuleList((GemmaLayer if layout.is_gemma else Layer)(layout, each) for each in layout.sliding)
        self.norm = Norm(layout.hidden, layout.eps)

    def forward(self, features: Tensor, blocks: Tensor, packing: Packing) -> Tensor:
        """From features [rows, m·d] and embedded blocks [A, B, d] to hidden states [A, B, d]."""
        context, layout, places = self.hidden_norm(self.fc(features)), self.layout, Places(packing, blocks.device)
        slots = places.anchors[:, None] + torch.arange(layout.block_size, device=blocks.device)
        rotations = (rotation(layout, slots), rotation(layout, places.rows))
        blocks = blocks * layout.embedding_scale
        for layer in self.layers:
            blocks = layer(blocks, context, places, rotations)
        hidden: Tensor = self.norm(blocks)
        return hidden


def rotation(layout: Layout, positions: Tensor) -> Rotation:
    """The frequencies are no tensor of the module, so that no cast of it can round them."""
    frequencies = torch.tensor(layout.rope_frequencies, dtype=torch.float32, device=positions.device)
    angles = positions[..., None, None] * frequencies
    return angles.cos() * layout.rope_scale, angles.sin() * layout.rope_scale


def rotate(x: Tensor, by: Rotation) -> Tensor:
    (a, b), (cos, sin) = x.chunk(2, -1), by
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
