"""Measuring what a drafter loses when a format cannot hold all of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dspark._generation.pipeline import EngineSettings, Pipeline
from dspark._loading.models import LoadOptions
from dspark._measuring.calibrate import refit
from dspark._measuring.recording import WHOLE_BLOCK, record


@dataclass(frozen=True)
class Comparison:
    """The accepted lengths of a drafter before and after export, and what they were measured on."""

    before: float
    after: float
    prompts: int
    temperature: float


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """How to compare a drafter with its export."""

    encode_prompts: Callable[[Pipeline], Sequence[Sequence[int]]]
    temperature: float | None
    """None stands for the model's own."""
    is_asked_for: bool
    """If this is false, only an export that drops something is measured."""

    def compare(
        self, model: str, loading: LoadOptions, source: Path, exported: Path, *, recalibrate: bool
    ) -> Comparison:
        """Decodes the same text with both drafters.

        What was dropped may have corrected confidence too, so `recalibrate` fits the export's calibration anew.
        """
        pipeline = Pipeline.load(model, loading, source, EngineSettings(schedule=WHOLE_BLOCK))
        params = replace(pipeline.default_params, max_tokens=128, min_tokens=0, seed=0)
        if self.temperature is not None:
            params = replace(params, temperature=self.temperature)
        prompts = self.encode_prompts(pipeline)
        before = record(pipeline.engine, prompts, params)
        pipeline = pipeline.with_drafter(exported, WHOLE_BLOCK)
        after = record(pipeline.engine, prompts, params)
        if recalibrate and (exported / "calibration.json").exists() and len(prompts) > 1:
            assert pipeline.calibration is not None
            refit(after, pipeline.calibration).best.save(exported / "calibration.json")
        return Comparison(before.stats.accepted_length, after.stats.accepted_length, len(prompts), params.temperature)
