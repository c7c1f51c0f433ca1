"""Measuring a newly trained drafter on held-out prompts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import Pipeline
from dspark._loading import drafters
from dspark._measuring.calibrate import refit, split_in_halves
from dspark._measuring.comparison import Comparison, compare
from dspark._measuring.figures import summarize
from dspark._measuring.recording import WHOLE_BLOCK, record
from dspark._training.starting_point import StartingPoint


def calibrate(
    plain: Pipeline, folder: Path, prompts: Sequence[Sequence[int]], seed: int, seconds: float
) -> dict[str, Any]:
    """Writes the calibration of the drafter in `folder`, and returns the figures of the decoding that it is from."""
    pipeline = plain.with_drafter(folder, WHOLE_BLOCK)
    # Only a round that no stop cuts short counts, so an answer must have room for a few whole blocks.
    round_tokens = drafters.DrafterSpec.read(folder).num_drafts + 1
    params = SamplingParams(
        max_tokens=max(128, 4 * round_tokens), min_tokens=max(16, 2 * round_tokens), seed=seed, rule="rejection"
    )
    recording = record(pipeline.engine, prompts, params, seconds=seconds)
    figures = summarize(recording)
    # The fit is tested on each half of the answers. When time is short, long blocks may leave one with no whole round.
    can_fit = all(split_in_halves(recording))
    if figures["ece_uncalibrated"] is None or not can_fit:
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
