"""How well a drafter does in real decoding, and calibration from the same rounds."""

import itertools
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dspark import _core
from dspark._generation import results
from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import Pipeline
from dspark._generation.requests import Mailbox, Request, cut_off
from dspark._generation.results import Stats, total
from dspark._generation.trace import Round
from dspark.errors import Error, InvalidArgument

WHOLE_BLOCK = "fixed:64"
"""A schedule that verifies every draft of any drafter."""

_BATCH = 8
_LEAST_TOKENS = 24
_REPEAT = 8


@dataclass
class Recording:
    """Requests as they were decoded."""

    prompts: list[Sequence[int]]
    answers: list[list[int]]
    rounds: list[list[Round]]
    stats: Stats

    def whole_rounds(self) -> list[Round]:
        """The rounds whose outcome is fully known: every draft verified, and none cut off by a stop."""
        rounds = (each for request in self.rounds for each in request)
        return [each for each in rounds if each.verified == len(each.drafts) and each.emitted > each.accepted]


def record(
    engine: _core.Engine, prompts: Iterable[Sequence[int]], params: SamplingParams, *, seconds: float = math.inf
) -> Recording:
    """After `seconds`, requests are cut short, and none but the first two is started."""
    deadline = time.monotonic() + seconds
    recording = Recording([], [], [], Stats())
    started: list[Sequence[int]] = []

    def request(prompt: Sequence[int]) -> Request:
        # Under one seed every prompt would meet the same noise.
        seed = None if params.seed is None else (params.seed + len(started)) % 2**64
        started.append(prompt)
        stop_when = cut_off(deadline, len(prompt) + _LEAST_TOKENS) if seconds < math.inf else None
        return Request(prompt, replace(params, seed=seed), stop_when)

    timely = itertools.takewhile(lambda _: len(started) < 2 or time.monotonic() < deadline, prompts)
    finished = Mailbox(engine, trace=True).run(map(request, timely), _BATCH)
    for index, deltas in sorted(finished, key=lambda pair: pair[0]):
        if deltas[-1].error:
            raise Error(f"prompt {index + 1} failed: {deltas[-1].error}")
        recording.prompts.append(started[index])
        recording.answers.append([token for delta in deltas for token in delta.token_ids])
        recording.rounds.append(results.rounds(deltas))
        recording.stats = total([recording.stats, deltas[-1].stats])
    return recording


def draft_everywhere(pipeline: Pipeline, prompts: Sequence[Sequence[int]], params: SamplingParams) -> list[list[Round]]:
    """For each answer, a round at every position, whose `accepted` is what verifying it all would have given.

    It uses the coupled rule, under which a draft is accepted exactly if it equals the answer's token.
    """
    # The last blocks are judged against tokens beyond the answer's end.
    max_tokens = None if params.max_tokens is None else params.max_tokens + 16
    longer = replace(params, max_tokens=max_tokens, rule="coupled", ignore_eos=True)
    recording = record(pipeline.new_engine(lambda survival, _: [0] * len(survival)), prompts, longer)

    def judged(block: Round, answer: Sequence[int]) -> Round:
        pairs = zip(block.drafts, answer[block.position :], strict=False)
        return replace(block, accepted=len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))))

    return [
        [judged(block, answer) for block in rounds]
        for answer, rounds in zip(recording.answers, recording.rounds, strict=True)
    ]


def shown(figure: Any) -> str:
    if isinstance(figure, list):
        return " ".join(map(shown, figure))
    return "n/a" if figure is None else f"{figure:.3f}" if isinstance(figure, float) else str(figure)


def figures(recording: Recording) -> dict[str, Any]:
    """The figures of `dspark eval`. Those that the rounds cannot give are None."""
    result: dict[str, Any] = {
        "prompts": len(recording.prompts),
        "rounds": recording.stats.rounds,
        "accepted_length": recording.stats.accepted_length,
        "repetition": _repetition(recording.answers),
        **dict.fromkeys(("acceptance_by_position", "auc", "ece", "ece_uncalibrated")),
    }
    rounds = recording.whole_rounds()
    if not rounds:
        return result
    confidence, accepted = _arrays(rounds)
    survival = np.array([each.survival for each in rounds])
    slots = np.arange(survival.shape[1])
    survived, judged = accepted[:, None] > slots, accepted[:, None] >= slots
    result["acceptance_by_position"] = [
        float(wins / tries) if tries else None for wins, tries in zip(survived.sum(0), judged.sum(0), strict=True)
    ]
    result["ece"] = calibration_error(survival, accepted)
    if not np.isnan(confidence).any():
        result["auc"] = _auc(confidence[judged], survived[judged])
        result["ece_uncalibrated"] = calibration_error(confidence.cumprod(1), accepted)
    return result


@dataclass
class Fit:
    """A fitted calibration, and the errors of it and of the one in use on requests that it was not fitted to."""

    calibration: _core.Calibration
    ece_before: float
    ece_after: float

    @property
    def helps(self) -> bool:
        return self.ece_after < self.ece_before


def fit_calibration(recording: Recording, current: _core.Calibration) -> Fit:
    """Fits STS to all the rounds. Whether it helps is judged by fitting to half the requests, both ways."""
    halves = [Recording([], [], recording.rounds[start::2], Stats()).whole_rounds() for start in (0, 1)]
    if not all(halves):
        raise InvalidArgument("calibrating needs whole rounds from at least two prompts; give more prompts or tokens")
    (first, first_accepted), (second, second_accepted) = map(_arrays, halves)
    confidence, accepted = np.concatenate([first, second]), np.concatenate([first_accepted, second_accepted])
    fitted, before = _core.Calibration.fit(confidence, accepted), current.survival(confidence)
    crossed = [
        _core.Calibration.fit(second, second_accepted).survival(first),
        _core.Calibration.fit(first, first_accepted).survival(second),
    ]
    # A fit that changes nothing gains nothing, however lucky the halves are.
    after = before if np.allclose(fitted.survival(confidence), before) else np.concatenate(crossed)
    return Fit(fitted, calibration_error(before, accepted), calibration_error(after, accepted))


def _arrays(rounds: Sequence[Round]) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    return np.array([each.confidence for each in rounds]), np.array([each.accepted for each in rounds])


def calibration_error(survival: NDArray[np.floating[Any]], accepted: NDArray[np.int64]) -> float:
    survived = accepted[:, None] > np.arange(survival.shape[1])
    return _core.calibration_error(survival.ravel().tolist(), survived.ravel().tolist())


def _auc(scores: NDArray[np.float64], outcomes: NDArray[np.bool_]) -> float | None:
    """The chance that an accepted draft has the higher confidence of a pair, with ties counting half."""
    wins, losses = scores[outcomes], np.sort(scores[~outcomes])
    if not len(wins) or not len(losses):
        return None
    return float((losses.searchsorted(wins, "left") + losses.searchsorted(wins, "right")).mean() / 2 / len(losses))


def _repetition(answers: Sequence[Sequence[int]]) -> float:
    """The share of tokens that end a run of `_REPEAT` which their answer already holds."""
    runs = [[tuple(answer[at : at + _REPEAT]) for at in range(len(answer) - _REPEAT + 1)] for answer in answers]
    return sum(len(each) - len(set(each)) for each in runs) / max(sum(map(len, answers)), 1)
