"""The drafter being trained, in a form that learns from little data and folds into a stock checkpoint."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, silu

from dspark._training.backbone import Backbone, Shape
from dspark._training.batches import Batch

MAX_MATCH = 12
COPY_FEATURES = MAX_MATCH + 10
_LOG_FLOOR = -20.0
_RULED_OUT = -1e4


@dataclass
class Frozen:
    """What the drafter takes from the target and from the data, and does not learn."""

    embedding: Tensor  # [V, d]
    head: Tensor  # [V, d]
    vocabulary: Tensor  # [V'], increasing token ids
    log_unigram: Tensor  # [V']
    feature_scale: Tensor  # [m·d]
    mask_token: int


@dataclass
class Prediction:
    """For each slot [A, B]: log-probabilities of the batch's `top_ids`, and confidence logits."""

    network: Tensor
    mixture: Tensor
    confidence: Tensor
    greedy_confidence: Tensor
    sampled_confidence: Tensor
    best_token: Tensor


class Markov(nn.Module):
    """The vanilla Markov head, with statistics shared between tokens.

    A token's row of `markov_w1` is a projection of its embedding, plus an MLP of it for the draft vocabulary.
    `markov_w2` is the target's head times a small matrix. A last, constant column carries a unigram bias.
    """

    def __init__(self, hidden: int, rank: int, log_unigram: Tensor) -> None:
        super().__init__()
        self.embed_proj = nn.Linear(hidden, rank - 1)
        self.up_proj = nn.Linear(hidden, 4 * rank)
        self.down_proj = nn.Linear(4 * rank, rank - 1, bias=False)
        self.out_proj = nn.Linear(rank - 1, hidden, bias=False)
        self.unigram = nn.Parameter(log_unigram - log_unigram.mean())
        nn.init.zeros_(self.out_proj.weight)

    def own_rows(self, embedded: Tensor) -> Tensor:
        rows: Tensor = self.down_proj(silu(self.up_proj(embedded)))
        return rows


class CopyHead(nn.Module):
    """Gives the copy gate's logit, and corrections to the confidence of greedy and of sampled requests."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.vector_proj = nn.Linear(inputs, width, bias=False)
        self.scalar_proj = nn.Linear(COPY_FEATURES, width, bias=False)
        self.bias = nn.Parameter(torch.zeros(width))
        self.hidden_proj = nn.Linear(width, width)
        self.output_proj = nn.Linear(width, 3)

    def first_weight(self) -> Tensor:
        """The few scalars say the most, so they are given a larger scale than the many other inputs."""
        return torch.cat([self.vector_proj.weight / 4, self.scalar_proj.weight * 3], 1)

    def forward(self, inputs: Tensor) -> Tensor:
        first = silu(nn.functional.linear(inputs, self.first_weight(), self.bias))
        output: Tensor = self.output_proj(silu(self.hidden_proj(first)))
        return output


class Network(nn.Module):
    def __init__(self, shape: Shape, rank: int, copy_width: int, frozen: Frozen) -> None:
        super().__init__()
        self.frozen = frozen
        self.backbone = Backbone(shape)
        self.markov = Markov(shape.hidden, rank, frozen.log_unigram)
        self.confidence = nn.Linear(shape.hidden + rank, 1)
        self.copy = CopyHead(shape.hidden + 2 * rank, copy_width)
        self.columns = torch.full((len(frozen.embedding),), -1)
        self.columns[frozen.vocabulary] = torch.arange(len(frozen.vocabulary))
        # Subtracting the mean row shifts every logit alike, and leaves a better-conditioned matrix.
        head = frozen.head[frozen.vocabulary]
        self.head = head - head.mean(0)
        embedded = frozen.embedding[frozen.vocabulary]
        self.embedding_mean = embedded.mean(0)
        self.embedding_scale = 1 / float((embedded - self.embedding_mean).std())
        self.logit_scale = 2 / float(self.head.norm(dim=1).mean())
        nn.init.zeros_(self.confidence.weight)

    def standardized(self, tokens: Tensor) -> Tensor:
        return (self.frozen.embedding[tokens] - self.embedding_mean) * self.embedding_scale

    def forward(self, batch: Batch) -> Prediction:
        block = torch.full_like(batch.previous, self.frozen.mask_token)
        block[:, 0] = batch.previous[:, 0]
        hidden = self.backbone(batch.features * self.frozen.feature_scale, self.frozen.embedding[block], batch.layout)
        candidate = batch.matches[..., 0]
        previous, copied = self._embed(torch.stack([batch.previous, candidate]))
        query = (hidden + self.markov.out_proj(previous[..., :-1])) * self.logit_scale
        log_q = nn.functional.linear(query, self.head, self.markov.unigram).log_softmax(-1)

        columns = self.columns[torch.cat([batch.top_ids, candidate[..., None]], -1)]
        gathered = log_q.gather(-1, columns.clamp(min=0)).masked_fill(columns < 0, _RULED_OUT)
        network, own = gathered[..., :-1], gathered[..., -1].detach()
        best, best_column = log_q.detach().max(-1)
        scalars = _describe(batch.matches, own.clamp(min=_LOG_FLOOR), best, columns[..., -1] < 0)
        gate, greedy, sampled = self.copy(torch.cat([hidden, previous, copied, scalars], -1)).unbind(-1)
        gate = gate.masked_fill(batch.matches[..., 1] == 0, _RULED_OUT)
        added = torch.where(batch.top_ids == candidate[..., None], gate[..., None], _RULED_OUT)
        mixture = torch.logaddexp(network, added) - nn.functional.softplus(gate)[..., None]

        confidence = self.confidence(torch.cat([hidden, previous], -1).detach())[..., 0]
        best_token = torch.where(torch.logaddexp(own, gate) > best, candidate, self.frozen.vocabulary[best_column])
        return Prediction(
            network,
            mixture,
            confidence,
            confidence.detach() + greedy,
            confidence.detach() + sampled,
            best_token,
        )

    def _embed(self, tokens: Tensor) -> Tensor:
        """Rows of `markov_w1`."""
        distinct, places = torch.unique(tokens, return_inverse=True)
        embedded = self.standardized(distinct)
        rows = self.markov.embed_proj(embedded) + self.markov.own_rows(embedded) * (self.columns[distinct, None] >= 0)
        return nn.functional.embedding(places, nn.functional.pad(rows, (0, 1), value=1.0))


def _describe(matches: Tensor, own: Tensor, best: Tensor, outside: Tensor) -> Tensor:
    """The copy head's scalar inputs, as `docs/formats.md` lists them."""
    _, length, distance, occurrences, votes = matches.unbind(-1)
    slots = (torch.arange(best.shape[1]) / best.shape[1]).expand_as(best)
    always = torch.stack([slots, best / 2, best.exp()], -1)
    if_matched = torch.stack(
        [
            outside.float(),
            own / 5,
            own.exp(),
            (own - best).exp(),
            distance.clamp(1, 512).log() / 4,
            occurrences.clamp(1, 16).log(),
            votes / occurrences.clamp(min=1),
        ],
        -1,
    )
    return torch.cat([one_hot(length, MAX_MATCH + 1)[..., 1:], always, if_matched * (length[..., None] > 0)], -1)
