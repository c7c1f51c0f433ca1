"""From logits to the few log-probabilities that the loss reads, in bounded memory."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dspark._training.markov import FrozenTables

RULED_OUT = -1e4
"""The log-probability of a token that cannot be proposed."""

_CHUNK_LOGITS = {"cpu": 1 << 24, "other": 1 << 27}
"""The most logits that exist at once."""
_CACHED_LOGITS = 1 << 18
"""This many logits stay in a processor's cache, in float32."""


class Logprobs(NamedTuple):
    """What the loss needs of a distribution at each draft [A, K]."""

    wanted: Tensor
    """These are the log-probabilities of the tokens that were asked for."""
    best: Tensor
    """This is the largest log-probability, that of `best_token`."""
    best_token: Tensor


def gather_logprobs(frozen: FrozenTables, logits: Callable[..., Tensor], wanted: Tensor, *inputs: Tensor) -> Logprobs:
    """Computes the log-probabilities of the `wanted` tokens, and of the likeliest one, under `logits(*inputs)`.

    Many logits are made in chunks, and made again for the gradient.
    """

    def one(columns: Tensor, *parts: Tensor) -> tuple[Tensor, ...]:
        pick = _PickInCache.apply if columns.device.type == "cpu" else _pick
        picked, best, column = pick(logits(*parts).flatten(0, 1), columns.flatten(0, 1).clamp(min=0))
        return (
            picked.view(columns.shape).masked_fill(columns < 0, RULED_OUT),
            best.view(columns.shape[:2]),
            frozen.vocabulary[column].view(columns.shape[:2]),
        )

    budget = _CHUNK_LOGITS.get(wanted.device.type, _CHUNK_LOGITS["other"])
    blocks = max(1, budget // (len(frozen.vocabulary) * wanted.shape[1]))
    if blocks >= len(wanted):
        return Logprobs(*one(frozen.columns[wanted], *inputs))
    chunks = zip(*(torch.split(each, blocks) for each in (frozen.columns[wanted], *inputs)), strict=True)
    results = [checkpoint(one, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
    return Logprobs(*map(torch.cat, zip(*results, strict=True)))


def _pick(logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns, for each row, the log-probabilities at `columns`, the largest one, and its column."""
    log_q = logits.log_softmax(-1, dtype=torch.float32)
    best, column = log_q.detach().max(-1)
    return log_q.gather(-1, columns), best, column


class _PickInCache(torch.autograd.Function):
    """Does `_pick` a few rows at a time. Autograd would make five float32 copies of the logits, in fresh pages."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(logits, columns)
        results = [_pick(*rows) for rows in _few_rows(logits, columns)]
        picked, best, column = map(torch.cat, zip(*results, strict=True))
        ctx.mark_non_differentiable(best, column)
        return picked, best, column

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        saved = ctx.saved_tensors
        result = torch.empty_like(saved[0])
        for logits, columns, gradient, out in _few_rows(*saved, gradients[0], result):
            q = logits.softmax(-1, dtype=torch.float32)
            out.copy_(q.mul_(-gradient.sum(-1, keepdim=True)).scatter_add_(-1, columns, gradient))
        return result, None


def _few_rows(logits: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = max(torch.get_num_threads(), _CACHED_LOGITS // logits.shape[1])
    return zip(*(torch.split(each, rows) for each in (logits, *others)), strict=True)
