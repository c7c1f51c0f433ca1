"""`dspark.evaluate`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dspark import _evaluation
from dspark._generation import html
from dspark._generation.llm import LLM, pipeline_of
from dspark._generation.params import SamplingParams, for_each
from dspark._support.files import StrPath
from dspark._support.progress import Progress
from dspark._text.prompts import listed


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A drafter's `figures`, as `dspark eval` gives them, and the N rounds whose outcome is fully known."""

    figures: dict[str, Any]
    confidence: NDArray[np.float64] = field(repr=False)
    """[N, K], from the head alone; NaN without one."""
    survival: NDArray[np.float64] = field(repr=False)
    """[N, K], as the scheduler saw it."""
    accepted: NDArray[np.int64] = field(repr=False)
    """[N]. `Calibration.fit` takes this and `confidence`."""

    def records(self) -> list[dict[str, Any]]:
        """One for each draft, for `pandas.DataFrame`. It was `judged` if those before it were accepted."""
        return [
            {
                "round": index,
                "slot": slot,
                "confidence": float(self.confidence[index, slot]),
                "survival": float(self.survival[index, slot]),
                "judged": bool(slot <= self.accepted[index]),
                "accepted": bool(slot < self.accepted[index]),
            }
            for index, slot in np.ndindex(self.survival.shape)
        ]

    def calibration_error(self, survival: NDArray[np.floating[Any]]) -> float:
        """The expected calibration error of any prediction [N, K] of these rounds."""
        return _evaluation.calibration_error(survival, self.accepted)

    def _repr_html_(self) -> str:
        return html.table({name: _evaluation.shown(value) for name, value in self.figures.items()})


def evaluate(
    llm: LLM,
    prompts: StrPath | Sequence[Any] | None = None,
    params: SamplingParams | None = None,
    *,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Decodes with every draft verified, as the paper measures: the rejection rule even with a seed, and thinking off.

    `prompts` is a prompt file, or a list of strings, conversations or token-id lists; by default eight of our own.
    """
    pipeline = pipeline_of(llm)
    (params,) = for_each(params, 1, llm.default_params)
    params = replace(params, rule="rejection") if params.rule == "auto" else params
    encoded = pipeline.encode_all(
        listed(prompts, chat_template_kwargs), {"enable_thinking": False, **(chat_template_kwargs or {})}
    )
    counted = Progress().counting(encoded, len(encoded), "prompt")
    recording = _evaluation.record(pipeline.new_engine(_evaluation.WHOLE_BLOCK), counted, params)
    rounds = recording.whole_rounds()
    confidence, survival = (
        np.array([getattr(each, name) for each in rounds]) if rounds else np.zeros((0, 0))
        for name in ("confidence", "survival")
    )
    return Evaluation(
        _evaluation.figures(recording), confidence, survival, np.array([each.accepted for each in rounds], int)
    )
