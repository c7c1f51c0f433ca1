"""`dspark eval` with several prompt files or drafters, and its plot."""

import json
from collections.abc import Sequence

from dspark import plot
from dspark._cli import options
from dspark._cli.plots import PlotFile
from dspark._generation.pipeline import Pipeline
from dspark._measuring import names
from dspark._measuring.evaluate_table import fill, load_drafters
from dspark._measuring.table import EvaluationTable
from dspark._support.terminal import say
from dspark.errors import InvalidArgument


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


def draw(table: EvaluationTable, picture: PlotFile) -> None:
    from matplotlib.figure import Figure

    bars = len(table.drafters) * (len(table.datasets) + 1)
    figure = Figure(figsize=(min(7.5 + 0.12 * bars, 20), 4.8), layout="constrained")
    plot.accepted_lengths(table, ax=figure.add_subplot())
    picture.save(figure)
