"""`dspark bench --url`."""

import json
from collections.abc import Mapping
from typing import Any

from dspark._cli import arguments, options, results
from dspark._measuring.bench import remote, sweep
from dspark._measuring.bench.load import describe_load
from dspark._support.outputs import ResultFile, write_json
from dspark.errors import InvalidArgument

_SAMPLING = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "chat_template_kwargs")
"""These go into each request under the same names."""
_OPTIONS = {"url", "api_key", "until_stop", "model", "users", "rates", "requests", "prompts", "limit", "raw"}
_OPTIONS |= {"json", "out", *_SAMPLING}
"""Every other option of `bench` is about an engine in this process."""


def add_options(parser: options.Parser) -> None:
    add = parser.add_argument_group("a server", "With --url, --model is the server's name for its model.").add_argument
    add("--url", help="load this OpenAI-compatible server, such as http://127.0.0.1:8000/v1")
    add("--api-key", metavar="KEY", help="(default: $DSPARK_API_KEY)")
    add("--until-stop", action="store_true", help="let answers end early, for a server that lacks ignore_eos")


def run(args: options.Args) -> None:
    if others := [name for name in args.named if name not in _OPTIONS]:
        raise InvalidArgument(f"{arguments.option(others[0])} is for a local model, and not for --url; leave it out")
    options.check_sampling(args)
    out = None if args.out is None else ResultFile("--out", args.out, results.BENCH_REPORT)
    loads, prompts = sweep.loads(args.users, args.rates, args.requests), options.conversations(args)
    server = remote.Server(args.url, options.api_key(args))
    model = args.model if "model" in args.named else server.first_model()
    fields = {name: value for name in _SAMPLING if (value := getattr(args, name)) is not None} | {"model": model}
    if not args.until_stop:
        fields["ignore_eos"] = True
    requests = remote.Requests(prompts, fields, raw=args.raw)
    label, rows = f"{model} at {args.url}", []
    if not args.json:
        print(f"{label}\n{'load':>9} tokens/s  each user  first token p50/p99 (s)  refused")
    for traffic in loads:
        rows.append(remote.measure(server, requests, traffic))
        print(json.dumps(rows[-1]) if args.json else _line(rows[-1]), flush=True)
    if out:
        settings = {
            name: value for name in sorted(_OPTIONS - {"api_key"}) if (value := getattr(args, name)) is not None
        }
        report = {"label": label, "simulated": False, "headline": None, "settings": settings | {"model": model}}
        with out.writing() as file:
            write_json(file, report | {"results": rows})


def _line(row: Mapping[str, Any]) -> str:
    return (
        f"{describe_load(row):>9} {row['throughput']:8.1f} {row['user_speed']:10.1f} "
        f"{row['time_to_first_token_p50']:16.3f} /{row['time_to_first_token_p99']:6.3f} {row['refused']:8}"
    )
