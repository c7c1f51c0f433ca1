"""The DSpark drafter that DeepSeek-V4 carries in its checkpoint, under `mtp.*`.

Its backbone is a few of V4's own sliding-window layers, which DeepSeek calls stages. They read a block that holds the
anchor and then noise tokens. Every row of the block attends to the whole block, and to a window of context whose keys
are made from the target's features. Our `SequentialHead` then draws the drafts.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

from dspark import _core
from dspark._support import checks
from dspark._torch.caches import LONGEST_ROLLBACK
from dspark._torch.drafters.checkpoint import Checkpoint
from dspark._torch.drafters.parts import Loader, Vocabulary, check_position, short_config
from dspark._torch.target import TorchTarget
from dspark.errors import InvalidArgument, Unsupported

MODEL_TYPE = "deepseek_v4"

_NAME = re.compile(r"mtp\.(?P<stage>\d+)\.(?P<rest>.+)")
_PROJECTION, _PROJECTION_NORM = "mtp.0.main_proj.weight", "mtp.0.main_norm.weight"
_IN_A_LAYER = ("attn", "ffn", "hc_attn_", "hc_ffn_")
_AFTER_THE_LAYERS = ("hc_head_", "norm.")
_IN_THE_HEAD = ("markov_head.", "confidence_head.")
_FOR_IMAGES = "ffn.gate.bias_vl"


@dataclass(frozen=True)
class Settings:
    stages: int
    """These are counted in the checkpoint, since the published config says 1 where there are 3."""
    block_size: int
    noise_token: int
    layer_ids: list[int]

    @classmethod
    def read(cls, config: Any, checkpoint: Checkpoint) -> "Settings":
        if "mtp.0.e_proj.weight" in checkpoint.files:
            raise Unsupported(
                f"{checkpoint.folder} has DeepSeek-V4's earlier MTP head, which dspark cannot run; "
                "use a release that has the DSpark drafter, such as DeepSeek-V4-Flash-0731, or drafter='copy'"
            )
        checkpoint.require(_PROJECTION, "DSpark drafter")
        stages = 1 + max(int(match["stage"]) for name in checkpoint.files if (match := _NAME.fullmatch(name)))
        checkpoint.require(f"mtp.{stages - 1}.markov_head.markov_w1.weight", "whole DSpark drafter")

        def integer(key: str, value: object, least: int, most: int) -> int:
            return checks.integer(f"{key} in {checkpoint.folder / 'config.json'}", value, least, most)

        layer_ids = getattr(config, "dspark_target_layer_ids", None)
        if not isinstance(layer_ids, list) or not layer_ids:
            raise InvalidArgument(f"{checkpoint.folder / 'config.json'} lists no dspark_target_layer_ids; restore it")
        block_size, noise = getattr(config, "dspark_block_size", None), getattr(config, "dspark_noise_token_id", None)
        last_layer = config.num_hidden_layers - 1
        return cls(
            stages=stages,
            block_size=integer("dspark_block_size", block_size, 1, LONGEST_ROLLBACK - 1),
            noise_token=integer("dspark_noise_token_id", noise, 0, config.vocab_size - 1),
            layer_ids=[integer("each of dspark_target_layer_ids", each, 0, last_layer) for each in layer_ids],
        )


def backbone_config(target_config: Any, stages: int) -> Any:
    config = short_config(target_config, stages)
    config.layer_types, config.mlp_layer_types = ["sliding_attention"] * stages, ["moe"] * stages
    return config


class _Context(NamedTuple):
    length: int
    window: Tensor
    """The keys of the last rows, [stages, window, head size], which are the values too. Zeros stand for no row."""


class _Windows(NamedTuple):
    """Serves the layers as a cache. It puts each request's window before its block, and keeps nothing."""

    keys: Tensor
    """[R, stages, window, head size]"""

    def update(self, block: Tensor, _: Tensor, stage: int, **__: Any) -> tuple[Tensor, Tensor]:
        joined = torch.cat([self.keys[:, stage, None], block], 2)
        return joined, joined


class DeepseekV4Drafter:
    """Drafts for all requests in one pass. A request's context takes the same memory whatever its length."""

    def __init__(self, target: TorchTarget, checkpoint: Checkpoint, num_drafts: int | None = None) -> None:
        self._settings = settings = Settings.read(target.config, checkpoint)
        drafts = settings.block_size if num_drafts is None else num_drafts
        self.num_drafts = checks.integer("num_drafts", drafts, 1, settings.block_size)
        self.layer_ids = settings.layer_ids
        self.device = target.results_on

        loader, tensors, width = Loader(target, checkpoint), checkpoint.read("mtp."), target.hidden_size
        backbone_tensors, head_tensors = sort_tensors(tensors)
        self._backbone = loader.decoder(backbone_config(target.config, settings.stages), backbone_tensors)
        self._projection = loader.linear(tensors, _PROJECTION, inputs=len(self.layer_ids) * width, outputs=width)
        self._projection_norm = loader.like(self._backbone.norm, tensors, _PROJECTION_NORM)
        self._vocabulary = Vocabulary(target)
        self._head = _core.SequentialHead(head_tensors, self.num_drafts, hidden_size=width, device=self.device)

        self._window, self._weights_on, self._dtype = target.config.sliding_window, loader.device, loader.dtype
        shape = (settings.stages, self._window, target.config.head_dim)
        self._empty = _Context(length=0, window=torch.zeros(shape, dtype=loader.dtype, device=loader.device))
        self._contexts: dict[int, _Context] = {}

    @torch.no_grad()
    def extend(
        self, slots: Sequence[int], features: Tensor, counts: Sequence[int], *, positions: Sequence[int], **_: Any
    ) -> None:
        contexts = [self._contexts.get(slot, self._empty) for slot in slots]
        for slot, position, context in zip(slots, positions, contexts, strict=True):
            check_position(slot, position, context.length)
        # A row's keys depend on no other row, so those that fall outside the window are never computed.
        recent = [rows[-self._window :] for rows in torch.split(features, list(counts))]
        ends = [position + count for position, count in zip(positions, counts, strict=True)]
        places = [place for end, rows in zip(ends, recent, strict=True) for place in range(end - len(rows), end)]
        if not places:
            return
        all_keys = torch.split(self._context_keys(torch.cat(recent), places), [len(rows) for rows in recent], 1)
        for slot, context, end, keys in zip(slots, contexts, ends, all_keys, strict=True):
            self._contexts[slot] = _Context(end, torch.cat([context.window[:, keys.shape[1] :], keys], 1))

    @torch.no_grad()
    def propose(self, slots: Sequence[int], anchors: Tensor, params: Any) -> _core.Draft:
        contexts = [self._contexts.get(slot, self._empty) for slot in slots]
        # The block is always run whole, as it was in training, since its rows see one another.
        hidden = self._run_block(contexts, anchors)[:, : self.num_drafts]
        logits = self._vocabulary.logits(self._backbone.norm(hidden))
        # The confidence reads the state before the norm.
        hidden, logits = (each.to(self.device, torch.float32).contiguous() for each in (hidden, logits))
        return self._head.sample(hidden, logits, anchors, params, positions=[each.length + 1 for each in contexts])

    def release(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._contexts.pop(slot, None)

    def _context_keys(self, features: Tensor, positions: Sequence[int]) -> Tensor:
        """Returns every stage's keys for rows of context, [stages, rows, head size]."""
        hidden = self._projection_norm(self._projection(features.to(self._weights_on, self._dtype)))
        keys = torch.stack([each.self_attn.kv_norm(each.self_attn.kv_proj(hidden)) for each in self._backbone.layers])
        position_ids = torch.tensor([positions], device=self._weights_on)
        cos, sin = self._backbone.rotary_emb(hidden, position_ids, layer_type="main")
        return apply_rotary_pos_emb(keys[None], cos, sin)[0]

    def _run_block(self, contexts: Sequence[_Context], anchors: Tensor) -> Tensor:
        """Returns the backbone's states before its final norm, [R, block, d]."""
        backbone, block_size, device = self._backbone, self._settings.block_size, self._weights_on
        tokens = torch.full((len(contexts), block_size), self._settings.noise_token, device=device)
        tokens[:, 0] = anchors
        embeddings = self._vocabulary.embed(tokens)

        lengths = torch.tensor([context.length for context in contexts], device=device)
        key_positions = lengths[:, None] + torch.arange(-self._window, block_size, device=device)
        mask = embeddings.new_zeros(key_positions.shape).masked_fill_(key_positions < 0, -torch.inf)
        position_ids = key_positions[:, self._window :]
        inputs = {
            "position_ids": position_ids,
            "position_embeddings": {"main": backbone.rotary_emb(embeddings, position_ids, layer_type="main")},
            "attention_mask": {"sliding_attention": mask[:, None, None]},
            "cache": _Windows(torch.stack([context.window for context in contexts])),
        }
        streams = embeddings[:, :, None].repeat(1, 1, backbone.config.hc_mult, 1)
        for layer in backbone.layers:
            streams = layer(streams, **inputs)
        hidden: Tensor = backbone.hc_head(streams)
        return hidden


def sort_tensors(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns the backbone's tensors, under the names that V4's own layers are published with, and the head's."""
    backbone, head = {}, {}
    for name, tensor in tensors.items():
        if not (match := _NAME.fullmatch(name)):
            continue
        rest = match["rest"]
        if rest.startswith(_IN_A_LAYER) and rest != _FOR_IMAGES:
            backbone[f"layers.{match['stage']}.{rest}"] = tensor
        elif rest.startswith(_AFTER_THE_LAYERS):
            backbone[rest] = tensor
        elif rest.startswith(_IN_THE_HEAD):
            head[rest] = tensor
    return backbone, head
