"""The config of the drafter that `dspark train` makes for a given target."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dspark._core import MAX_BLOCK
from dspark._loading.drafters import DrafterSpec, WeightSample
from dspark._training.answers import StoredAnswer
from dspark._training.options import DEFAULT_DRAFTS, Design
from dspark.errors import InvalidArgument

FORMAT_VERSION = 2
_OWN_DESIGN_VERSION = 1
"""Version 2 differs only in how it reads a published drafter's keys, so our own designs stay open to older releases."""


class _Size(NamedTuple):
    """The size of network that suits a run with fewer than `tokens` tokens of answers."""

    tokens: float
    layers: int
    draft_vocab: int


_SIZES = (
    _Size(40_000, 1, 4096),
    _Size(5_000_000, 2, 6144),
    _Size(50_000_000, 3, 16_384),
    _Size(float("inf"), 5, 32_768),
)
_WINDOW = 256
"""With a window, long input looks like the short answers trained on, and costs no more. Copying has no window."""
_COPY_WIDTH = 96


@dataclass
class TargetInfo:
    """What the recipe needs to know of the target."""

    name: str
    sample: WeightSample
    vocab: int
    hidden: int
    layers: int
    max_positions: int
    config: Mapping[str, Any]
    revision: str | None = None


@dataclass
class AnswerStatistics:
    """What the first answers show about the target's tokens and features."""

    mass: Tensor  # [V], the target's probabilities summed over positions
    feature_power: Tensor  # [m·d], each channel's mean square

    @classmethod
    def of(cls, answers: Sequence[StoredAnswer], vocab: int) -> "AnswerStatistics":
        mass = torch.zeros(vocab, dtype=torch.float64)
        for record in map(StoredAnswer.read, answers):
            mass.index_add_(0, record.top_ids.flatten(), record.top_logprobs.flatten().double().exp())
        # The first position is an attention sink, whose activations would swamp the statistics.
        powers = [answer.read().features[1:].float().square().mean(0) for answer in answers[:32]]
        return cls(mass, torch.stack(powers).mean(0))

    @classmethod
    def pooled(cls, each: Sequence["AnswerStatistics"]) -> "AnswerStatistics":
        return cls(
            torch.stack([one.mass for one in each]).sum(0), torch.stack([one.feature_power for one in each]).mean(0)
        )


@dataclass
class Plan:
    """All that is decided once the first answers are written."""

    config: dict[str, Any]
    statistics: AnswerStatistics


def layer_ids(design: Design, layers: int) -> list[int]:
    """Returns the target's layers that the drafter reads. They are spread evenly from the second one on.

    Ours are four, up to the last but one. The paper's are five.
    """
    count, last = (5, layers - 3) if design.preset == "paper" else (4, layers - 2)
    first, last = (1, last) if last >= count else (-1, layers - 2)
    return sorted({round(first + (last - first) * step / (count - 1)) for step in range(count)})


def config(design: Design, target: TargetInfo, statistics: AnswerStatistics, tokens: float) -> dict[str, Any]:
    """Returns a new drafter's config. `tokens` is how many the whole run is expected to learn from."""
    paper, head = design.preset == "paper", design.head or "vanilla"
    size = next(size for size in _SIZES if tokens < size.tokens)
    layers = design.layers or (5 if paper else min(size.layers, max(1, target.layers // 3)))
    ours: dict[str, Any] = {} if paper else {"context_window": _WINDOW, "compact_markov": head != "none"}
    if design.copying or (design.copying is None and not paper and head != "none"):
        ours["copy_head_size"] = _COPY_WIDTH
    stock = {
        "architectures": ["Qwen3DSparkModel"],
        "model_type": "qwen3",
        "vocab_size": target.vocab,
        "draft_vocab_size": min(design.draft_vocab or (target.vocab if paper else size.draft_vocab), target.vocab),
        "hidden_size": target.hidden,
        **_layer_shape(target, paper),
        "hidden_act": "silu",
        "num_hidden_layers": layers,
        "layer_types": ["full_attention"] * layers,
        "attention_bias": False,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": target.max_positions,
        "block_size": DEFAULT_DRAFTS,
        "mask_token_id": int(statistics.mass.argmin()),
        "target_layer_ids": layer_ids(design, target.layers),
        "num_target_layers": target.layers,
        "markov_rank": 0 if head == "none" else design.rank or (256 if paper else min(192, target.hidden)),
        **({} if head == "none" else {"markov_head_type": head}),
        "enable_confidence_head": True,
        "confidence_head_with_markov": head != "none",
        "tie_word_embeddings": False,
    }
    return for_target(stock | {"dspark": ours | {"format_version": _OWN_DESIGN_VERSION}}, target)


def for_target(source: Mapping[str, Any], target: TargetInfo) -> dict[str, Any]:
    """Returns the config with a record of the target that the drafter is trained for."""
    # A drafter of ours keeps its version, which says how its config is read.
    version = source["dspark"].get("format_version", 1) if source.get("dspark") else FORMAT_VERSION
    ours: dict[str, Any] = {"format_version": version, "target": target.name, "target_sample": target.sample.values}
    if target.sample.tolerance:
        ours["target_sample_tolerance"] = target.sample.tolerance
    if target.revision:
        ours["target_revision"] = target.revision
    outdated = ("target_revision", "target_sample_tolerance")
    earlier = {key: value for key, value in (source.get("dspark") or {}).items() if key not in outdated}
    return {**source, "dspark": earlier | ours}


def with_num_drafts(source: Mapping[str, Any], num_drafts: int) -> dict[str, Any]:
    """Returns the config of the same network with a block of another length, on which no tensor's shape depends."""
    spec, resized = DrafterSpec.of(source), copy.deepcopy(dict(source))
    block_size = num_drafts + spec.block_size - spec.num_drafts
    if block_size > MAX_BLOCK:
        raise InvalidArgument(
            f"num_drafts must be at most {MAX_BLOCK - 1} with this init, whose block has a first row that proposes "
            f"nothing; got {num_drafts}"
        )
    resized["block_size"] = block_size
    if "block_size" in (resized.get("dflash_config") or {}):
        resized["dflash_config"]["block_size"] = block_size
    # In the speculators format, this number can be all that says whether the first row proposes a token.
    for method in (resized.get("speculators_config") or {}).get("proposal_methods") or []:
        method["speculative_tokens"] = num_drafts
    return resized


def _layer_shape(target: TargetInfo, paper: bool) -> dict[str, Any]:
    """Returns the sizes of a layer. The paper's are the target's own, and ours are narrower, to draft faster."""
    hidden, own = target.hidden, target.config
    kv_heads = max(1, hidden // 192)
    heads, head_dim, intermediate, theta = 2 * kv_heads, 64, max(64, hidden * 16 // 9 // 64 * 64), 10_000.0
    if paper:
        heads = own.get("num_attention_heads") or own.get("n_head") or heads
        kv_heads, head_dim = own.get("num_key_value_heads") or heads, own.get("head_dim") or hidden // heads
        intermediate = own["intermediate_size"] if isinstance(own.get("intermediate_size"), int) else 4 * hidden
        theta = (own.get("rope_parameters") or own).get("rope_theta") or theta
    return {
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim + head_dim % 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": theta},
    }
