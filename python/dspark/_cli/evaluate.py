"""`dspark eval` and `dspark calibrate`, which both decode with the whole block verified."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dspark import _evaluation
from dspark._cli import options, results
from dspark._generation.pipeline import Pipeline
from dspark._support.outputs import ResultFile
from dspark._support.progress import Progress
from dspark._support.terminal import say
from dspark.errors import InvalidArgument


def register(commands: Any) -> None:
    evaluate = options.command(commands, "eval", run_eval, "measure a drafter's acceptance and calibration")
    options.add_schedule(evaluate, _evaluation.WHOLE_BLOCK, "the whole block")
    calibrate = options.command(
        commands, "calibrate", run_calibrate, "fit a drafter's confidence to your prompts and temperature"
    )
    calibrate.add_argument("--out", metavar="FILE", help="(default: calibration.json in the drafter's folder)")
    for parser in (evaluate, calibrate):
        options.add_prompts(parser, required=True)
        options.add_engine(parser)
        options.add_sampling(parser, rule="rejection")


def run_eval(args: options.Args) -> None:
    options.check_sampling(args)
    prompts, pipeline = options.conversations(args), options.pipeline(args)
    params = options.params(args, pipeline)
    show(_evaluation.figures(_evaluation.record(pipeline.engine, _counted(pipeline, prompts, args), params)), args.json)


def run_calibrate(args: options.Args) -> None:
    out = ResultFile("--out", _own_calibration(args.drafter) if args.out is None else args.out, results.CALIBRATION)
    options.check_sampling(args)
    prompts, pipeline = options.conversations(args), options.pipeline(args, schedule=_evaluation.WHOLE_BLOCK)
    params = options.params(args, pipeline)
    if not (pipeline.drafter and pipeline.drafter.has_confidence):
        raise InvalidArgument(
            "this drafter has no confidence head, so there is nothing to calibrate; its rates are learned as it runs"
        )
    assert pipeline.calibration is not None
    fit = _evaluation.fit_calibration(
        _evaluation.record(pipeline.engine, _counted(pipeline, prompts, args), params), pipeline.calibration
    )
    kept = fit.calibration if fit.helps else pipeline.calibration
    if fit.helps or not out.holds_a_result:
        with out.writing() as file:
            kept.save(file)
    say(f"wrote {out.path}" if fit.helps else "the fit is no better, so the calibration in use stays")
    show(
        {
            "kept": fit.helps,
            "ece_before": fit.ece_before,
            "ece_after": fit.ece_after,
            "temperatures": kept.temperatures,
        },
        args.json,
    )


def _own_calibration(drafter: str | None) -> Path:
    """Returns the calibration file in the drafter's folder, which must be the user's own."""
    from huggingface_hub.constants import HF_HUB_CACHE

    advice = "give --out FILE, and later use it with --calibration FILE"
    if drafter is None or drafter == "auto" or not os.path.isdir(folder := os.path.expanduser(drafter)):
        raise InvalidArgument(f"{advice}; or give a drafter's folder")
    path = Path(folder, "calibration.json")
    if Path(os.path.realpath(path)).is_relative_to(os.path.realpath(HF_HUB_CACHE)):
        raise InvalidArgument(f"{path} belongs to the hub's cache; {advice}")
    return path


def _counted(pipeline: Pipeline, prompts: list[Any], args: options.Args) -> Iterator[list[int]]:
    return Progress().counting(options.encode(pipeline, prompts, args, enable_thinking=False), len(prompts), "prompt")


def show(figures: Mapping[str, Any], as_json: bool) -> None:
    lines = (f"{name:24}{_evaluation.shown(value)}" for name, value in figures.items())
    print(json.dumps(figures) if as_json else "\n".join(lines))
