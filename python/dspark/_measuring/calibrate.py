"""`dspark.calibrate`: fitting a drafter's confidence to real rounds, and keeping the fit if it helps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dspark import _core
from dspark._generation.llm import LLM, pipeline_of
from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import Pipeline
from dspark._generation.trace import Round
from dspark._measuring.evaluate import encode_prompts, measuring_params
from dspark._measuring.figures import Outcomes, calibration_error
from dspark._measuring.recording import WHOLE_BLOCK, Recording, record, whole_rounds
from dspark._support.files import StrPath
from dspark._support.outputs import ResultFile, ResultKind
from dspark._support.progress import Progress
from dspark.errors import InvalidArgument

_NO_CONFIDENCE = (
    "this drafter has no confidence head, so there is nothing to calibrate; its rates are learned as it runs"
)


def calibrate(
    llm: LLM,
    prompts: StrPath | Sequence[Any] | None = None,
    params: SamplingParams | None = None,
    *,
    out: StrPath | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Fits a drafter's confidence to your prompts and temperature, as `dspark calibrate` does.

    The scheduler chooses draft lengths from the drafter's confidence, so it does best when that is accurate. The fit
    is kept only if it beats the calibration in use on prompts that it was not fitted to. `llm` is not changed: give
    the result to a new `LLM` as its `calibration`.

    Args:
        llm: The model, with a drafter that has a confidence head.
        prompts: A prompt file, or a list of at least two strings, conversations or token-id lists. The default is
            eight sample prompts.
        params: How to sample. The default is `llm.default_params`.
        out: A file to write the kept calibration to. It may replace only an earlier calibration, and does so only
            if the fit helps. By default nothing is written.
        chat_template_kwargs: Options for the chat template. Thinking is off unless these turn it on.

    Returns:
        A dictionary in which "kept" says whether the fit helps, "ece_before" and "ece_after" are the expected
        calibration errors without and with it, and "temperatures" are those of the calibration to use.

    Example:
        >>> result = dspark.calibrate(llm, "prompts.jsonl", dspark.SamplingParams(temperature=0.7))
        >>> llm = dspark.LLM(llm.model, calibration=dspark.Calibration(result["temperatures"]))
    """
    file = None if out is None else ResultFile("out", out, CALIBRATION_FILE)
    pipeline = pipeline_of(llm)
    params = measuring_params(pipeline, params)
    return calibrate_on(pipeline, encode_prompts(pipeline, prompts, chat_template_kwargs), params, file)


def calibrate_on(
    pipeline: Pipeline, prompts: Sequence[Sequence[int]], params: SamplingParams, out: ResultFile | None
) -> dict[str, Any]:
    """Does the work of `calibrate`, on prompts that are encoded already."""
    if not (pipeline.drafter and pipeline.drafter.has_confidence):
        raise InvalidArgument(_NO_CONFIDENCE)
    assert pipeline.calibration is not None
    counted = Progress().counting(prompts, len(prompts), "prompt")
    fit = refit(record(pipeline.new_engine(WHOLE_BLOCK), counted, params), pipeline.calibration)
    if out and (fit.helps or not out.holds_a_result):
        with out.writing() as file:
            fit.best.save(file)
    return {
        "kept": fit.helps,
        "ece_before": fit.ece_before,
        "ece_after": fit.ece_after,
        "temperatures": fit.best.temperatures,
    }


@dataclass(frozen=True)
class Refit:
    """A new calibration beside the one in use, with the error of each on requests that it was not fitted to."""

    current: _core.Calibration
    fitted: _core.Calibration
    ece_before: float
    ece_after: float

    @property
    def helps(self) -> bool:
        return self.ece_after < self.ece_before

    @property
    def best(self) -> _core.Calibration:
        """The calibration to keep."""
        return self.fitted if self.helps else self.current


def split_in_halves(recording: Recording) -> list[list[Round]]:
    """Returns the whole rounds of each half of the requests. `refit` needs some in both."""
    return [whole_rounds(recording.rounds[start::2]) for start in (0, 1)]


def refit(recording: Recording, current: _core.Calibration) -> Refit:
    """Fits a calibration to all the rounds.

    Whether it helps is judged by fitting to each half of the requests, and testing on the other half.
    """
    halves = split_in_halves(recording)
    if not all(halves):
        raise InvalidArgument(
            "calibrating needs whole rounds from at least two prompts, with all of the drafter's num_drafts verified; "
            "give more prompts or tokens"
        )
    first, second = map(Outcomes.of, halves)
    confidence, _, accepted = Outcomes.of(halves[0] + halves[1])
    if np.isnan(confidence).any():
        raise InvalidArgument(_NO_CONFIDENCE)
    fitted, before = _core.Calibration.fit(confidence, accepted), current.survival(confidence)
    crossed = [
        _core.Calibration.fit(second.confidence, second.accepted).survival(first.confidence),
        _core.Calibration.fit(first.confidence, first.accepted).survival(second.confidence),
    ]
    # A fit that changes nothing gains nothing, however lucky the halves are.
    after = before if np.allclose(fitted.survival(confidence), before) else np.concatenate(crossed)
    return Refit(current, fitted, calibration_error(before, accepted), calibration_error(after, accepted))


def _is_calibration(path: Path) -> bool:
    _core.Calibration._check_replaceable(path)
    return path.stat().st_size > 0


CALIBRATION_FILE = ResultKind("a calibration", _is_calibration)
