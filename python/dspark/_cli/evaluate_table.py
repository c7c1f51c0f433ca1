"""`dspark eval` with several prompt files or drafters, and its plot."""

import json
from collections.abc import Sequence
from pathlib import Path

from dspark import plot
from dspark._cli import options, results
from dspark._generation.pipeline import Pipeline
from dspark._measuring import names
from dspark._measuring.evaluate_table import fill, load_drafters
from dspark._measuring.table import EvaluationTable
from dspark._support import extras
from dspark._support.outputs import ResultFile, ResultKind
from dspark._support.terminal import say
from dspark.errors import InvalidArgument

_PLOT_CREATOR = "dspark eval"


def run(args: options.Args, files: Sequence[options.Args], drafters: Sequence[str]) -> EvaluationTable:
    """Measures and prints the table. `files` has the arguments for each prompt file."""
    if args.calibration and len(drafters) > 1:
        raise InvalidArgument("--calibration fits one drafter; leave it out, so that each uses its own")
    dataset_names = names.of_files([file.prompts for file in files])
    conversations = [options.conversations(file) for file in files]
    pipeline = options.pipeline(args, drafter=drafters[0] if len(drafters) == 1 else None)
    params = options.params(args, pipeline)
    datasets = {
        name: options.encode(pipeline, prompts, file, enable_thinking=False)
        for name, prompts, file in zip(dataset_names, conversations, files, strict=True)
    }
    loaded: dict[str, Pipeline]
    if len(drafters) == 1:
        loaded = {names.of_drafters(drafters, [pipeline.drafter])[0]: pipeline}
    else:
        loaded = load_drafters(pipeline, drafters, args.schedule)
    table = EvaluationTable(list(loaded), dataset_names, params)
    try:
        for drafter, dataset in fill(table, loaded, datasets):
            if args.json:
                print(json.dumps(table.record(drafter, dataset)), flush=True)
            error = table.errors.get((drafter, dataset))
            say(f"{drafter} on {dataset}: {error or table.accepted_length(drafter, dataset)}")
    except KeyboardInterrupt:
        if table.evaluations and not args.json:
            print(table)
        raise
    print(json.dumps({"means": table.means()}) if args.json else table)
    return table


def plot_file(name: str) -> ResultFile:
    """Returns the file that `--plot` names, once it is known that the plot can be drawn there."""
    picture = ResultFile("--plot", name, ResultKind("a plot of `dspark eval`", _is_own_plot))
    extras.require("notebooks", "matplotlib", what="--plot needs")
    if picture.path.suffix.lower() not in results.PLOT_SIGNATURES:
        raise InvalidArgument(f"--plot must end in .png, .svg or .pdf, got {picture.path}")
    return picture


def draw(table: EvaluationTable, picture: ResultFile) -> None:
    from matplotlib.figure import Figure

    bars = len(table.drafters) * (len(table.datasets) + 1)
    figure = Figure(figsize=(min(7.5 + 0.12 * bars, 20), 4.8), layout="constrained")
    plot.accepted_lengths(table, ax=figure.add_subplot())
    with picture.writing() as file:
        form = picture.path.suffix.lower().removeprefix(".")
        figure.savefig(file, format=form, dpi=110, metadata={"Creator": _PLOT_CREATOR})


def _is_own_plot(path: Path) -> bool:
    signature = results.PLOT_SIGNATURES.get(path.suffix.lower())
    return (
        signature is not None and signature.replace(results.PLOT_CREATOR, _PLOT_CREATOR).encode() in path.read_bytes()
    )
