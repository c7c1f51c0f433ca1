"""The training loss."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from dspark._training.batches import Batch
from dspark._training.network import Prediction

_NETWORK_SHARE = 0.25
"""The share of the loss on the network without copying, which is what other engines run."""


class Terms(NamedTuple):
    ce: Tensor
    l1: Tensor
    confidence: Tensor


def mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / (weights.sum() + 1e-6)


def terms(log_q: Tensor, p: Tensor, labels: Tensor, confidence: Tensor) -> Terms:
    """DeepSpec's three terms, for each slot.

    The last axis lists tokens, all or only the likeliest; on the rest q and p count as disjoint. `labels` is
    what cross-entropy is taken against: DeepSpec's is the true token, one-hot.
    """
    overlap = torch.minimum(log_q.exp(), p).sum(-1)
    judged = binary_cross_entropy_with_logits(confidence, overlap.detach().clamp(0, 1), reduction="none")
    return Terms(-(labels * log_q).sum(-1), 2 - 2 * overlap, judged)


def objective(prediction: Prediction, batch: Batch, progress: float) -> tuple[Tensor, dict[str, float]]:
    """The loss, and figures to watch. Cross-entropy learns fastest; the L1 distance is what acceptance is."""
    p = batch.top_probs
    # Tokens that the drafter cannot propose at this slot teach it nothing.
    alone, mixed = (
        terms(log_q, p, p * (log_q > -100), confidence)
        for log_q, confidence in (
            (prediction.network, prediction.confidence),
            (prediction.mixture, prediction.sampled_confidence),
        )
    )
    hit = (prediction.best_token == batch.top_ids[..., 0]).float()
    greedy = binary_cross_entropy_with_logits(prediction.greedy_confidence, hit, reduction="none")

    is_label = batch.top_ids == batch.label[..., None]
    accepted = ((prediction.mixture.detach().exp() / p.clamp(min=1e-6)).clamp(max=1) * is_label).sum(-1)
    on_path = (prediction.best_token == batch.label).float()
    weights = _reach((accepted + on_path) / 2, 0.45) * batch.supervised
    l1_share = 1.5 * progress
    loss = (
        mean(torch.lerp(mixed.ce, alone.ce, _NETWORK_SHARE), weights) * (1 - 0.5 * progress)
        + mean(torch.lerp(mixed.l1, alone.l1, _NETWORK_SHARE), weights) * l1_share
        + mean(alone.confidence + mixed.confidence, _reach(accepted, 0.05) * batch.supervised) / 2
        + mean(greedy, _reach(on_path, 0.05) * batch.supervised) / 2
    )
    figures = {
        "cross_entropy": mean(mixed.ce, batch.supervised),
        "first_sampled": 1 - mixed.l1[:, 0].mean() / 2,
        "first_greedy": hit[:, 0].mean(),
        "greedy_length": 1 + (hit * batch.supervised).cumprod(-1).sum(-1).mean(),
    }
    return loss, {name: float(value.detach()) for name, value in figures.items()}


def _reach(accepted: Tensor, floor: float) -> Tensor:
    """A slot matters only if the drafts before it are accepted. `floor` keeps some weight on the others."""
    passed = floor + (1 - floor) * accepted
    return torch.cat([torch.ones_like(passed[:, :1]), passed[:, :-1].cumprod(-1)], -1)
