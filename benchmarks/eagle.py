"""An Eagle3 drafter, as a baseline for `heads.py`.

One decoder layer reads a token's embedding beside a hidden state. In the context that state is the target's fused
features; within a block it is the layer's own last output. It is trained unrolled over the block, as it would run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from dspark._loading.drafters import DrafterSpec
from dspark._support.outputs import write_json
from dspark._training import backbone
from dspark._training.batches import AnchorGroup, Batch, Batches
from dspark._training.logprobs import gather_logprobs
from dspark._training.markov import FrozenTables
from dspark._training.network import Prediction
from dspark._training.optimizer import Scales

_LAYER_KEYS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings", "rope_parameters"),
)


@dataclass
class EagleBatch(Batch):
    following: Tensor  # [rows], the token after each row of context


class EagleBatches(Batches):
    def collate(self, groups: Sequence[AnchorGroup]) -> EagleBatch:
        batch = super().collate(groups)
        following = []
        for (record, anchors), within, length in zip(groups, batch.packing.anchors, batch.packing.lengths, strict=True):
            # A context may start late, and end in padding.
            tokens = record.tokens[int(anchors[0] - within[0]) + 1 :][:length]
            following.append(nn.functional.pad(tokens, (0, length - len(tokens))))
        return EagleBatch(**vars(batch), following=torch.cat(following).long())


class Eagle(nn.Module):
    """It has the shapes, the frozen head and the `scales` of a network that `dspark train` built.

    Eagle3's head has no bias. To let it learn the unigram one that ours has, its head gains the product of that bias
    and a direction of the hidden state.
    """

    def __init__(self, spec: DrafterSpec, frozen: FrozenTables, mass: Tensor, scales: Scales) -> None:
        super().__init__()
        self.spec, self.frozen, hidden = spec, frozen, spec.hidden
        self.embedding = frozen.embedding - frozen.embedding[frozen.vocabulary].mean(0)
        self.fc = nn.Linear(len(spec.layer_ids) * hidden, hidden, bias=False)
        self.embed_norm, self.hidden_norm, self.mlp_norm, self.norm = (
            backbone.Norm(hidden, spec.eps) for _ in range(4)
        )
        self.q_proj = nn.Linear(2 * hidden, spec.heads * spec.head_dim, bias=False)
        self.kv_proj = nn.Linear(2 * hidden, 2 * spec.kv_heads * spec.head_dim, bias=False)
        self.q_norm, self.k_norm = backbone.Norm(spec.head_dim, spec.eps), backbone.Norm(spec.head_dim, spec.eps)
        self.o_proj = nn.Linear(spec.heads * spec.head_dim, hidden, bias=False)
        self.mlp = backbone.Mlp(spec)
        counts = mass[frozen.vocabulary].log1p().float()
        self.unigram = nn.Parameter(counts - counts.mean())
        self.scales = {name: scales[f"backbone.{name}"] for name in ("fc.weight", "norm.weight")}
        for name, scale in self.scales.items():
            self.get_parameter(name).data *= scale
        self.direction = nn.Parameter(torch.zeros(hidden))
        self.scales["direction"] = hidden**-0.5 / scales["backbone.norm.weight"]

    def forward(self, batch: EagleBatch) -> Prediction:
        spec, lengths = self.spec, list(batch.packing.lengths)
        counts, fused = [len(anchors) for anchors in batch.packing.anchors], self.fc(batch.features)
        rows = torch.cat([torch.arange(length) for length in lengths])
        context = [x.split(lengths) for x in self._keys_values(self._inputs(batch.following, fused), rows)]
        # The first draft comes from the context's last row.
        starts = [anchors - 1 for anchors in batch.packing.anchors]
        state = torch.cat([own[at] for own, at in zip(fused.split(lengths), starts, strict=True)])
        chain, outputs = [], []
        for slot in range(spec.num_drafts):
            inputs, positions = self._inputs(batch.previous[:, slot], state), torch.cat(starts) + slot
            queries = self.q_norm(self.q_proj(inputs).unflatten(-1, (spec.heads, -1)))
            queries = backbone.rotate(queries, backbone.rotation(spec, positions)) * spec.head_dim**-0.5
            chain.append(self._keys_values(inputs, positions))
            near = [torch.stack(each, 1).split(counts) for each in zip(*chain, strict=True)]
            sequences = zip(queries.split(counts), *near, *context, starts, strict=True)
            # A CPU compiles a bfloat16 product anew for each shape, and each sequence has shapes of its own.
            with torch.autocast("cpu", enabled=False):
                mixed = [self._attend(*map(Tensor.float, tensors), own_starts) for *tensors, own_starts in sequences]
            state = state + self.o_proj(torch.cat(mixed))
            state = state + self.mlp(self.mlp_norm(state))
            outputs.append(state)
        log_q, _, best_token = gather_logprobs(
            self.frozen, self._logits, batch.top_ids, self.norm(torch.stack(outputs, 1))
        )
        return Prediction(log_q, log_q, best_token)

    def _logits(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, self._head())

    def _head(self) -> Tensor:
        return torch.addr(self.frozen.head, self.unigram, self.direction)

    @torch.no_grad()
    def save(self, folder: Path, dspark_config: Mapping[str, Any]) -> None:
        """Writes a checkpoint in speculators' layout. `dspark_config` is that of the network whose shapes it has."""
        keys, values = self.kv_proj.weight.chunk(2)
        attention = {name: getattr(self, name).weight for name in ("q_proj", "o_proj", "q_norm", "k_norm")}
        layer = {f"self_attn.{name}": each for name, each in (attention | {"k_proj": keys, "v_proj": values}).items()}
        layer |= {f"mlp.{name}": each.weight for name, each in self.mlp.named_children() if name.endswith("proj")}
        norms = {"input_layernorm": self.embed_norm, "hidden_norm": self.hidden_norm}
        layer |= {name: norm.weight for name, norm in (norms | {"post_attention_layernorm": self.mlp_norm}).items()}
        weights = {"embed_tokens": self.embedding, "fc": self.fc.weight, "norm": self.norm.weight}
        weights |= {"lm_head": self._head(), **{f"layers.0.{name}": each for name, each in layer.items()}}
        tensors = {f"{name}.weight": each.bfloat16().contiguous() for name, each in weights.items()}
        tensors["d2t"] = self.frozen.vocabulary - torch.arange(self.spec.draft_vocab)
        tensors["t2d"] = self.frozen.columns >= 0
        window = {"layer_types": ["sliding_attention"], "use_sliding_window": True, "sliding_window": self.spec.window}
        config = {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "draft_vocab_size": self.spec.draft_vocab,
            "eagle_aux_hidden_state_layer_ids": [layer + 1 for layer in self.spec.layer_ids],
            "norm_before_residual": False,
            "transformer_layer_config": {key: dspark_config[key] for key in _LAYER_KEYS} | window,
        }
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        write_json(folder / "config.json", config)

    def _inputs(self, tokens: Tensor, state: Tensor) -> Tensor:
        return torch.cat([self.embed_norm(self.embedding[tokens]), self.hidden_norm(state)], -1)

    def _keys_values(self, inputs: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.kv_proj(inputs).unflatten(-1, (2, self.spec.kv_heads, -1)).unbind(1)
        return backbone.rotate(self.k_norm(keys), backbone.rotation(self.spec, positions)), values

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, context_k: Tensor, context_v: Tensor, starts: Tensor) -> Tensor:
        q, back = q.unflatten(1, (self.spec.kv_heads, -1)), starts[:, None] - torch.arange(len(context_k))
        unseen = (back < 1) | (back + k.shape[1] > self.spec.window)
        far = torch.einsum("aghd,tgd->gaht", q, context_k).masked_fill(unseen[:, None], -torch.inf)
        weights = torch.cat([far, torch.einsum("aghd,acgd->gahc", q, k)], -1).softmax(-1)
        far, near = weights.split([len(context_k), k.shape[1]], -1)
        return (torch.einsum("gaht,tgd->aghd", far, context_v) + torch.einsum("gahc,acgd->aghd", near, v)).flatten(1)
