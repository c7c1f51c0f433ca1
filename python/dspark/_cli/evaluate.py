"""`dspark eval` and `dspark calibrate`, which both decode with the whole block verified."""

import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dspark import _evaluation
from dspark._cli import options
from dspark._llm import LLM
from dspark._progress import Progress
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
    params, prompts = options.params(args), options.conversations(args)
    llm = options.llm(args)
    show(_evaluation.figures(_evaluation.record(llm.engine, _counted(llm, prompts, args), params)), args.json)


def run_calibrate(args: options.Args) -> None:
    if args.out is None and (args.drafter in (None, "auto") or not Path(args.drafter).is_dir()):
        raise InvalidArgument("give --out FILE, and later use it with --calibration FILE; or give a drafter's folder")
    out = options.output_file(args.out or f"{args.drafter}/calibration.json")
    params, prompts = options.params(args), options.conversations(args)
    llm = options.llm(args, schedule=_evaluation.WHOLE_BLOCK)
    if not getattr(llm._drafter, "has_confidence", False):
        raise InvalidArgument(
            "this drafter has no confidence head, so there is nothing to calibrate; its rates are learned as it runs"
        )
    assert llm._calibration is not None
    fit = _evaluation.fit_calibration(
        _evaluation.record(llm.engine, _counted(llm, prompts, args), params), llm._calibration
    )
    kept = fit.calibration if fit.helps else llm._calibration
    if fit.helps or not out.exists():
        kept.save(out)
    print(
        f"wrote {out}" if fit.helps else "the fit is no better, so the calibration in use stays",
        file=sys.stderr,
    )
    show(
        {
            "kept": fit.helps,
            "ece_before": fit.ece_before,
            "ece_after": fit.ece_after,
            "temperatures": kept.temperatures,
        },
        args.json,
    )


def _counted(llm: LLM, prompts: list[Any], args: options.Args) -> Iterator[list[int]]:
    return Progress().counting(options.encode(llm, prompts, args, enable_thinking=False), len(prompts), "prompt")


def show(figures: Mapping[str, Any], as_json: bool) -> None:
    lines = (f"{name:24}{_evaluation.shown(value)}" for name, value in figures.items())
    print(json.dumps(figures) if as_json else "\n".join(lines))
