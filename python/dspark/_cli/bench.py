"""`dspark bench` and `dspark profile`."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from dspark import _core, _extras, _machine, plot
from dspark._bench import frontier, sweep
from dspark._bench.profile import profile
from dspark._checks import integer, number
from dspark._cli import options
from dspark._files import write_json
from dspark._progress import Progress
from dspark.errors import InvalidArgument


def register(commands: Any) -> None:
    parser = options.command(commands, "bench", run_bench, "compare schedules under load")
    add = parser.add_argument
    add(
        "--schedules",
        type=_listed(str),
        default=",".join(sweep.SCHEDULES),
        help="(default: %(default)s)",
    )
    add("--users", type=_listed(int), help="closed-loop loads (default, without --rates: 1,2,4,8,16,32)")
    add(
        "--rates",
        type=_listed(float),
        default=[],
        help="Poisson arrivals, in requests a second, such as 0.5,1",
    )
    add("--requests", type=int, help="at each load (default: twice the users, at least 8; 32 for a rate)")
    add(
        "--required-speed",
        type=float,
        metavar="TOKENS_PER_S",
        help="for each user (default: fixed:1's median)",
    )
    add("--simulate", metavar="COST.json", help="replay recorded drafts under this cost table")
    add("--cost", metavar="FILE", help="a cost table for the scheduler, in place of the learned one")
    add("--out", metavar="FILE", help="write the report as JSON")
    add("--plot", metavar="FILE", help="draw the Pareto plot, as .png, .svg or .pdf")
    options.add_prompts(parser, required=False)
    options.add_engine(parser)
    options.add_sampling(parser, max_tokens=128)

    parser = options.command(commands, "profile", run_profile, "measure what steps cost, and write the table")
    parser.add_argument("--out", default="cost.json", metavar="FILE", help="(default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=30, help="roughly how long to measure (default: %(default)s)")
    parser.add_argument(
        "--context", type=int, default=2000, help="the longest context to measure (default: %(default)s)"
    )
    options.add_engine(parser)


def run_profile(args: options.Args) -> None:
    out, progress = options.output_file(args.out), Progress()
    seconds, context = number("--seconds", args.seconds, 0), integer("--context", args.context, 1)
    table = profile(options.llm(args, schedule="fixed:0"), seconds, context, progress.update)
    table.save(out)
    progress.say(f"wrote {out}")
    if args.json:
        print(
            json.dumps({"tokens": table.tokens, "steps_per_second": table.steps_per_second, "seconds": table.seconds})
        )
    else:
        print("\n".join(f"{rows:5} rows {1000 * table.step_seconds(rows):9.2f} ms" for rows in table.tokens))


def run_bench(args: options.Args) -> None:
    out, picture = (options.output_file(name) if name else None for name in (args.out, args.plot))
    if picture:
        _extras.require("notebooks", "matplotlib", what="--plot needs")
    if picture and picture.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InvalidArgument(f"--plot must end in .png, .svg or .pdf, got {picture}")
    loads, params = sweep.loads(args.users, args.rates, args.requests), options.params(args)
    cost = _core.CostTable.load(args.simulate) if args.simulate else None
    conversations, llm = options.conversations(args), options.llm(args, schedule="fixed:0")
    prompts = options.encode(llm, conversations, args, enable_thinking=False)
    hardware = _machine.describe(llm._device) if llm.device == llm._device.name else llm.device
    label = (
        f"SIMULATED under {args.simulate}, on drafts recorded from {llm.model}"
        if cost
        else f"{llm.model} on {hardware}"
    )
    rows: list[dict[str, Any]] = []
    if not args.json:
        print(f"{label}\n{'load':>9} {'schedule':14} tokens/s  each user  first token p50/p99 (s)  accepted  wasted")
    for row in sweep.sweep(llm, prompts, params, args.schedules, loads, cost, args.max_batch):
        rows.append(row)
        print(json.dumps(row) if args.json else _line(row), flush=True)
    summary = {
        "label": label,
        "simulated": bool(args.simulate),
        "headline": frontier.headline(rows, args.required_speed),
    }
    print(json.dumps(summary) if args.json else _headline(summary["headline"]))
    if out:
        settings = {name: value for name, value in vars(args).items() if name != "run" and value is not None}
        write_json(out, summary | {"settings": settings, "results": rows})
    if picture:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7.5, 4.8), layout="constrained")
        plot.frontier(rows, ax=figure.add_subplot())
        figure.supxlabel(label, fontsize=8, wrap=True)
        figure.savefig(picture, dpi=110)


def _listed(kind: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def comma_separated(text: str) -> list[Any]:
        return [kind(item.strip()) for item in text.split(",")]

    return comma_separated


def _line(row: Mapping[str, Any]) -> str:
    where = f"{row['users']} users" if row["users"] else f"{row['rate']:g}/s"
    median, worst = row["time_to_first_token_p50"], row["time_to_first_token_p99"]
    return (
        f"{where:>9} {row['schedule']:14} {row['throughput']:8.1f} {row['user_speed']:10.1f} "
        f"{median:17.3f} /{worst:6.3f} {row['accepted_length']:9.2f} {row['rows_wasted']:7.0%}"
    )


def _headline(headline: Any) -> str:
    if headline is None:
        return "(Run auto and fixed:1 with --users to compare their frontiers.)"

    def versus(entry: Mapping[str, Any]) -> str:
        ours, theirs = ("out of reach" if entry[name] is None else f"{entry[name]:.1f}" for name in ("auto", "fixed:1"))
        gain = f" ({entry['auto'] / entry['fixed:1'] - 1:+.0%})" if entry["auto"] and entry["fixed:1"] else ""
        return f"auto {ours}, fixed:1 {theirs}{gain}"

    required = headline["throughput_at_required_speed"]
    lines = [
        f"  at {entry['throughput']:.0f} tokens/s: {versus(entry)}" for entry in headline["speed_at_equal_throughput"]
    ]
    return "\n".join(
        [
            "Each user's speed at equal throughput:",
            *lines,
            f"Throughput at {required['user_speed']:.1f} tokens/s for each user: {versus(required)}",
        ]
    )
