"""The drafter that `dspark train` builds for a given target."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dspark._training.answers import Answer
from dspark._training.backbone import Shape
from dspark._training.network import Frozen, Network

_DRAFT_VOCABULARY = 6144
_MARKOV_RANK = 192
_COPY_WIDTH = 96
_WINDOW = 256
"""With a window, long input looks like the short answers trained on, and costs no more. Copying has no window."""


def layer_ids(layers: int) -> list[int]:
    """Four layers, evenly spread from the second to the last that may be read."""
    first = 1 if layers > 5 else -1
    return sorted({round(first + (layers - 2 - first) * step / 3) for step in range(4)})


def build(embedding: Tensor, head: Tensor, answers: Sequence[Answer], seed: int) -> Network:
    vocab, hidden = embedding.shape
    mass = torch.zeros(vocab, dtype=torch.float64)
    for answer in answers:
        mass.index_add_(0, answer.top_ids.flatten(), answer.top_probs.flatten().double())
    vocabulary = mass.topk(min(_DRAFT_VOCABULARY, vocab)).indices.sort().values
    # The first position is an attention sink, whose activations would swamp the statistics.
    features = torch.cat([answer.features()[1:] for answer in answers[:32]])
    frozen = Frozen(
        embedding=embedding,
        head=head,
        vocabulary=vocabulary,
        log_unigram=(mass[vocabulary] + 1).log().float(),
        feature_scale=(features.square().mean(0) + 1e-12).rsqrt(),
        mask_token=int(mass.argmin()),
    )
    # With a tied head, a slot's own embedding predicts its own token, so the layers must outweigh it.
    spread = float(embedding[vocabulary].std(0).mean())
    kv_heads = max(1, hidden // 192)
    shape = Shape(
        hidden=hidden,
        features=features.shape[1],
        layers=2,
        heads=2 * kv_heads,
        kv_heads=kv_heads,
        head_dim=64,
        intermediate=max(64, hidden * 16 // 9 // 64 * 64),
        window=_WINDOW,
        branch_scales=(4 * spread, 16 * spread),
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return Network(shape, min(_MARKOV_RANK, hidden), _COPY_WIDTH, frozen)
