"""Measuring a newly trained drafter on held-out prompts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import Pipeline
from dspark._loading import drafters
from dspark._measuring.calibrate import refit
from dspark._measuring.comparison import Comparison, compare
from dspark._measuring.figures import summarize
from dspark._measuring.recording import WHOLE_BLOCK, record
from dspark._training.starting_point import StartingPoint


def calibrate(
    plain: Pipeline, folder: Path, prompts: Sequence[Sequence[int]], seed: int, seconds: float
) -> dict[str, Any]:
    """Writes the calibration of the drafter in `folder`, and returns the figures of the decoding that it is from."""
    pipeline = plain.with_drafter(folder, WHOLE_BLOCK)
    params = SamplingParams(max_tokens=128, min_tokens=16, seed=seed, rule="rejection")
    recording = record(pipeline.engine, prompts, params, seconds=seconds)
    figures = summarize(recording)
    if figures["ece_uncalibrated"] is None:
        return figures
    assert pipeline.calibration is not None
    fit = refit(recording, pipeline.calibration)
    fit.best.save(folder / "calibration.json")
    return figures | {"ece": min(fit.ece_before, fit.ece_after)}


def compare_with_others(
    plain: Pipeline, folder: Path, start: StartingPoint, prompts: Sequence[Sequence[int]], seed: int, seconds: float
) -> Comparison:
    """Compares the drafter in `folder` with the one that it started from, if there was one, and with copying."""
    with drafters.holding_config(start.init_config or {}) as initial:
        compared: dict[str, Any] = {"new drafter": folder}
        # A resumed run of format version 2 may have kept no weights of its starting point.
        if "fc.weight" in start.init_tensors:
            save_file(start.init_tensors, initial / "model.safetensors")
            compared["starting point"] = initial
        return compare(plain, compared | {"copying": "copy"}, prompts, seed, seconds)
