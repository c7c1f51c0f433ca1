"""`dspark eval` and `dspark calibrate`, which both decode with the whole block verified."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dspark._cli import evaluate_table, options
from dspark._cli.plots import PlotFile
from dspark._loading import draft_models, hub
from dspark._measuring import names
from dspark._measuring.calibrate import CALIBRATION_FILE, calibrate_on
from dspark._measuring.evaluate import evaluate_on
from dspark._measuring.figures import shown
from dspark._measuring.recording import WHOLE_BLOCK
from dspark._measuring.table import EvaluationTable
from dspark._support.outputs import ResultFile
from dspark._support.terminal import say
from dspark.errors import InvalidArgument


def register(commands: Any) -> None:
    evaluate = options.command(commands, "eval", run_eval, "measure drafters' acceptance and calibration")
    evaluate.epilog = "With several prompt files or drafters, it prints a table of accepted lengths."
    evaluate.add_argument("--plot", metavar="FILE", help="draw the accepted lengths, as .png, .svg or .pdf")
    options.add_schedule(evaluate, WHOLE_BLOCK, "the whole block")
    calibrate = options.command(
        commands, "calibrate", run_calibrate, "fit a drafter's confidence to your prompts and temperature"
    )
    calibrate.add_argument("--out", metavar="FILE", help="(default: calibration.json in the drafter's folder)")
    for parser in (evaluate, calibrate):
        options.add_prompts(parser, required=True, several_files=parser is evaluate)
        options.add_engine(parser, several_drafters=parser is evaluate)
        options.add_sampling(parser, rule="rejection")


def run_eval(args: options.Args) -> int:
    options.check_sampling(args)
    picture = None if args.plot is None else PlotFile(args.plot, "dspark eval")
    files = options.for_each_value(args, "prompts", args.files)
    drafters = [each.drafter for each in options.for_each_value(args, "drafter", args.drafters or ["auto"])]
    if len(files) == len(drafters) == 1:
        table = _evaluate_one_pair(files[0], drafters[0])
    else:
        table = evaluate_table.run(args, files, drafters)
    if picture:
        evaluate_table.draw(table, picture)
    return 1 if table.errors else 0


def _evaluate_one_pair(args: options.Args, drafter: str) -> EvaluationTable:
    """Prints all the figures of one drafter on one file, and returns them as a table for the plot."""
    prompts, pipeline = options.conversations(args), options.pipeline(args, drafter=drafter)
    params, encoded = options.params(args, pipeline), options.encode(pipeline, prompts, args, enable_thinking=False)
    evaluation = evaluate_on(pipeline.engine, encoded, params)
    show(evaluation.figures, args.json)
    (row,), (column,) = names.of_drafters([drafter], [pipeline.drafter]), names.of_files([args.prompts])
    return EvaluationTable([row], [column], params, {(row, column): evaluation})


def run_calibrate(args: options.Args) -> None:
    out = ResultFile("--out", _own_calibration(args.drafter) if args.out is None else args.out, CALIBRATION_FILE)
    options.check_sampling(args)
    prompts, pipeline = options.conversations(args), options.pipeline(args, schedule=WHOLE_BLOCK)
    params, encoded = options.params(args, pipeline), options.encode(pipeline, prompts, args, enable_thinking=False)
    result = calibrate_on(pipeline, encoded, params, out)
    say(f"wrote {out.path}" if result["kept"] else "the fit is no better, so the calibration in use stays")
    show(result, args.json)


def _own_calibration(drafter: str | None) -> Path:
    """Returns the calibration file in the drafter's folder, which must be the user's own."""
    from huggingface_hub.constants import HF_HUB_CACHE

    advice = "give --out FILE, and later use it with --calibration FILE"
    if drafter is None or drafter == "auto" or not os.path.isdir(folder := os.path.expanduser(drafter)):
        raise InvalidArgument(f"{advice}; or give a drafter's folder")
    if draft_models.is_model(hub.resolve(folder, "drafter")):
        raise InvalidArgument(f"a draft model's folder holds no calibration; {advice}")
    path = Path(folder, "calibration.json")
    if Path(os.path.realpath(path)).is_relative_to(os.path.realpath(HF_HUB_CACHE)):
        raise InvalidArgument(f"{path} belongs to the hub's cache; {advice}")
    return path


def show(figures: Mapping[str, Any], as_json: bool) -> None:
    lines = (f"{name:24}{shown(value)}" for name, value in figures.items())
    print(json.dumps(figures) if as_json else "\n".join(lines))
