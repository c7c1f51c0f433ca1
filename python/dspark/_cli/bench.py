"""`dspark bench` and `dspark profile`."""

import importlib.util
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from dspark import _core, _machine
from dspark._bench import frontier, load
from dspark._bench.profile import profile
from dspark._bench.simulation import Simulation
from dspark._checks import integer, number
from dspark._cli import options
from dspark._files import write_json
from dspark._progress import Progress
from dspark._requests import Request
from dspark.errors import InvalidArgument, Unsupported


def register(commands: Any) -> None:
    parser = options.command(commands, "bench", run_bench, "compare schedules under load")
    add = parser.add_argument
    add(
        "--schedules",
        type=_listed(str),
        default="plain,fixed:1,fixed:7,threshold:0.5,auto",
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
    if picture and not importlib.util.find_spec("matplotlib"):
        raise Unsupported("--plot needs the bench extra: pip install '.[bench]' in dspark's folder")
    if picture and picture.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InvalidArgument(f"--plot must end in .png, .svg or .pdf, got {picture}")
    loads = _loads(args)
    engines, request, label = _contenders(args, max(traffic.users or 64 for traffic in loads))
    rows: list[dict[str, Any]] = []
    if not args.json:
        print(f"{label}\n{'load':>9} {'schedule':14} tokens/s  each user  first token p50/p99 (s)  accepted  wasted")
    for traffic in loads:
        for row in load.compare(engines, traffic, request):
            rows.append(row | {"simulated": bool(args.simulate)})
            print(json.dumps(rows[-1]) if args.json else _line(row), flush=True)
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
        frontier.plot(rows, label, picture)


def _loads(args: options.Args) -> list[load.Traffic]:
    count = None if args.requests is None else integer("--requests", args.requests, 1)
    users = [integer("--users", each, 1) for each in args.users or (() if args.rates else (1, 2, 4, 8, 16, 32))]
    closed = [load.Traffic(max(count or max(2 * each, 8), each), users=each) for each in users]
    return closed + [load.Traffic(count or 32, rate=number("--rates", rate, 0, above=True)) for rate in args.rates]


def _contenders(args: options.Args, users: int) -> tuple[Mapping[str, _core.Engine], Callable[[int], Request], str]:
    """An engine for each schedule, the request of each index, and a label that says what ran."""
    params = replace(options.params(args), ignore_eos=True)
    cost = _core.CostTable.load(args.simulate) if args.simulate else None
    conversations = options.conversations(args)
    # Prompts repeat, and must not be free the second time.
    llm = options.llm(args, schedule="fixed:0", prefix_cache=False, max_batch=args.max_batch or users)
    prompts = options.encode(llm, conversations, args, enable_thinking=False)
    schedules = {name: None if name == "plain" else name for name in args.schedules}
    if cost:
        simulation = Simulation(llm, prompts, params)
        engines = {name: simulation.engine(cost, schedule, llm.max_batch) for name, schedule in schedules.items()}
        return (
            engines,
            simulation.request,
            f"SIMULATED under {args.simulate}, on drafts recorded from {llm.model}",
        )

    def request(index: int) -> Request:
        return Request(
            prompts[index % len(prompts)],
            params if params.seed is None else replace(params, seed=params.seed + index),
        )

    hardware = _machine.describe(llm._device) if llm.device == llm._device.name else llm.device
    return (
        {name: llm._new_engine(schedule) for name, schedule in schedules.items()},
        request,
        f"{llm.model} on {hardware}",
    )


def _listed(kind: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def comma_separated(text: str) -> list[Any]:
        return [kind(item.strip()) for item in text.split(",")]

    return comma_separated


def _line(row: Mapping[str, Any]) -> str:
    where, first = (
        f"{row['users']} users" if row["users"] else f"{row['rate']:g}/s",
        row["time_to_first_token"],
    )
    return (
        f"{where:>9} {row['schedule']:14} {row['throughput']:8.1f} {row['user_speed']:10.1f} "
        f"{first['p50']:17.3f} /{first['p99']:6.3f} {row['accepted_length']:9.2f} {row['rows_wasted']:7.0%}"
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
