"""How far an accepted length could move with another draw of prompts.

The rounds of one answer are alike, so the bootstrap resamples whole prompts, and not rounds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dspark._measuring.evaluate import Evaluation

_RESAMPLES = 2000
_MOST_DRAWS = 1 << 20
"""No more prompts than this are drawn at once, so that a long file takes little memory."""


class Estimate(NamedTuple):
    """An accepted length, with the ends of its 95% interval. What could not be measured is None."""

    value: float | None = None
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        if self.value is None:
            return "n/a"
        return f"{self.value:.2f}" if self.low is None else f"{self.value:.2f} [{self.low:.2f}, {self.high:.2f}]"


def mean_accepted_length(evaluations: Sequence[Evaluation]) -> Estimate:
    """Returns the mean of the accepted lengths, in which each evaluation counts alike and is resampled on its own.

    A single prompt shows no spread, so an evaluation of only one leaves the mean without an interval.
    """
    mean = float(np.mean([each.figures["accepted_length"] for each in evaluations]))
    if any(len(each.rounds_by_prompt) < 2 for each in evaluations):
        return Estimate(mean)
    random = np.random.default_rng(0)
    low, high = np.quantile(np.mean([_resampled(each, random) for each in evaluations], 0), [0.025, 0.975])
    return Estimate(mean, float(low), float(high))


def _resampled(evaluation: Evaluation, random: np.random.Generator) -> NDArray[np.float64]:
    """Returns the accepted length of each resample of the prompts."""
    emitted, rounds = np.array(evaluation.emitted_by_prompt), np.array(evaluation.rounds_by_prompt)
    count, lengths = len(rounds), np.ones(_RESAMPLES)
    for part in np.array_split(lengths, -(-_RESAMPLES * count // _MOST_DRAWS)):
        drawn = random.integers(count, size=(len(part), count))
        total_rounds = rounds[drawn].sum(1)
        np.divide(emitted[drawn].sum(1), total_rounds, out=part, where=total_rounds > 0)
    return lengths
