"""The training loss."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from dspark._training.batches import Batch
from dspark._training.logprobs import RULED_OUT
from dspark._training.network import Prediction

_NETWORK_SHARE = 0.25
"""The share of the loss on the network without copying, which is what other engines run."""
_PAPER_SHARES = (0.1, 0.9)
"""The paper gives these shares to cross-entropy and to the L1 distance."""
_PAPER_DECAY = 4 / 7
"""A draft's weight falls by a factor of e over this share of the block. DeepSpec's does over 4 of its 7 drafts."""


def objective(
    prediction: Prediction, batch: Batch, progress: float, *, paper: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the loss, and figures to watch. Beyond the batch's `top_ids`, q and p count as disjoint.

    The paper's takes cross-entropy against the answer's token, with fixed shares and weights. Ours takes it
    against p, which learns fastest; moves on to the L1 distance, which is what acceptance is; and weighs a draft by
    the chance that it is reached.
    """
    p, is_label = batch.top_probs, batch.top_ids == batch.label[..., None]
    both = torch.stack([prediction.mixture, prediction.network])
    # Tokens that the drafter cannot propose at this depth teach it nothing.
    ce = -((is_label if paper else p) * (both > RULED_OUT / 2) * both).sum(-1)
    overlap = torch.minimum(both.exp(), p).sum(-1)
    hit = (prediction.best_token == batch.top_ids[..., 0]).float()

    if paper:
        shares = _PAPER_SHARES
        weights = sampled_weights = greedy_weights = paper_weights(p.shape[1], p.device)
    else:
        shares = (1 - 0.5 * progress, 1.5 * progress)
        accepted, on_path = acceptance(prediction, batch), (prediction.best_token == batch.label).float()
        weights = _reach((accepted + on_path) / 2, 0.45)
        sampled_weights, greedy_weights = _reach(accepted, 0.05), _reach(on_path, 0.05)

    def mean(values: Tensor, by: Tensor | float = 1.0) -> Tensor:
        return (values * by * batch.supervised).sum() / ((by * batch.supervised).sum() + 1e-6)

    mixed, alone = shares[0] * ce + shares[1] * (2 - 2 * overlap)
    loss = mean(torch.lerp(mixed, alone, _NETWORK_SHARE), weights)
    for logits, chance, by in (
        (prediction.sampled_confidence, overlap[0], sampled_weights),
        (prediction.confidence, overlap[1], sampled_weights),
        (prediction.greedy_confidence, hit, greedy_weights),
    ):
        if logits is not None:
            loss += (
                mean(binary_cross_entropy_with_logits(logits, chance.detach().clamp(0, 1), reduction="none"), by) / 2
            )
    figures = {
        "loss": loss,
        "cross_entropy": mean(ce[0]),
        "first_sampled": overlap[0, :, 0].mean(),
        "first_greedy": hit[:, 0].mean(),
        "greedy_length": 1 + (hit * batch.supervised).cumprod(-1).sum(-1).mean(),
    }
    return loss, {name: value.detach() for name, value in figures.items()}


def paper_weights(num_drafts: int, device: torch.device) -> Tensor:
    """Returns the weight of each depth. The decay stretches with the block, so that its last drafts still learn."""
    return (-torch.arange(num_drafts, device=device) / (_PAPER_DECAY * num_drafts)).exp()


def acceptance(prediction: Prediction, batch: Batch) -> Tensor:
    """Returns min(1, q / p): the chance, under the rejection rule, that the answer's token was an accepted draft."""
    ratios = prediction.mixture.detach().exp() / batch.top_probs.clamp(min=1e-12)
    return (ratios.clamp(max=1) * (batch.top_ids == batch.label[..., None])).sum(-1)


def _reach(accepted: Tensor, floor: float) -> Tensor:
    """Returns the weight of each depth.

    A draft matters only if the drafts before it are accepted. `floor` keeps some weight on the others.
    """
    passed = floor + (1 - floor) * accepted
    return torch.cat([torch.ones_like(passed[:, :1]), passed[:, :-1].cumprod(-1)], -1)
