"""The figures that say how well a drafter did in a recording."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dspark import _core
from dspark._generation.trace import Round
from dspark._measuring.recording import Recording, whole_rounds

_REPEAT = 8


class Outcomes(NamedTuple):
    """What was predicted and what happened in N rounds of K drafts."""

    confidence: NDArray[np.float64]  # [N, K]
    survival: NDArray[np.float64]  # [N, K]
    accepted: NDArray[np.int64]  # [N]

    @classmethod
    def of(cls, rounds: Sequence[Round]) -> "Outcomes":
        if not rounds:
            return cls(np.zeros((0, 0)), np.zeros((0, 0)), np.zeros(0, np.int64))
        # Copies beyond the drafter's block are left out.
        width = min(len(each.confidence) for each in rounds)
        return cls(
            confidence=np.array([each.confidence[:width] for each in rounds]),
            survival=np.array([each.survival[:width] for each in rounds]),
            accepted=np.array([min(each.accepted, width) for each in rounds]),
        )


def shown(figure: Any) -> str:
    if isinstance(figure, list):
        return " ".join(map(shown, figure))
    return "n/a" if figure is None else f"{figure:.3f}" if isinstance(figure, float) else str(figure)


def summarize(recording: Recording) -> dict[str, Any]:
    """Returns the figures of `dspark eval`. Those that the rounds cannot give are None."""
    result: dict[str, Any] = {
        "prompts": len(recording.prompts),
        "rounds": recording.stats.rounds,
        "accepted_length": recording.stats.accepted_length,
        "repetition": _repetition(recording.answers),
        **dict.fromkeys(("acceptance_by_position", "auc", "ece", "ece_uncalibrated")),
    }
    rounds = whole_rounds(recording.rounds)
    if not rounds:
        return result
    confidence, survival, accepted = Outcomes.of(rounds)
    depths = np.arange(survival.shape[1])
    survived, judged = accepted[:, None] > depths, accepted[:, None] >= depths
    result["acceptance_by_position"] = [
        float(wins / tries) if tries else None for wins, tries in zip(survived.sum(0), judged.sum(0), strict=True)
    ]
    result["ece"] = calibration_error(survival, accepted)
    if not np.isnan(confidence).any():
        result["auc"] = _auc(confidence[judged], survived[judged])
        result["ece_uncalibrated"] = calibration_error(confidence.cumprod(1), accepted)
    return result


def calibration_error(survival: NDArray[np.floating[Any]], accepted: NDArray[np.int64]) -> float:
    survived = accepted[:, None] > np.arange(survival.shape[1])
    return _core.calibration_error(survival.ravel().tolist(), survived.ravel().tolist())


def _auc(scores: NDArray[np.float64], is_accepted: NDArray[np.bool_]) -> float | None:
    """Returns the chance that an accepted draft has the higher confidence of a pair, with ties counting half."""
    wins, losses = scores[is_accepted], np.sort(scores[~is_accepted])
    if not len(wins) or not len(losses):
        return None
    return float((losses.searchsorted(wins, "left") + losses.searchsorted(wins, "right")).mean() / 2 / len(losses))


def _repetition(answers: Sequence[Sequence[int]]) -> float:
    """Returns the share of tokens that end a run of `_REPEAT` which their answer already holds."""
    runs = [[tuple(answer[at : at + _REPEAT]) for at in range(len(answer) - _REPEAT + 1)] for answer in answers]
    return sum(len(each) - len(set(each)) for each in runs) / max(sum(map(len, answers)), 1)
