"""`dspark export`."""

import json
from typing import Any

from dspark._cli import options
from dspark._export import configs
from dspark._export.export import export_drafter
from dspark._export.measurement import Measurement
from dspark._loading.models import LoadOptions
from dspark._support.outputs import output_path


def register(subcommands: Any) -> None:
    parser = options.command(
        subcommands, "export", run, "write a drafter as a stock checkpoint for other engines", None
    )
    parser.add_argument("source", metavar="DRAFTER", help="a folder, a Hugging Face id, or auto for the bundled one")
    parser.add_argument("--format", required=True, choices=configs.FORMATS)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.epilog = "If the format lacks something, its cost is measured on --prompts, or on a few of our own."
    options.add_prompts(parser, required=False)
    parser.add_argument("--temperature", type=float, help="for that measurement (default: the model's)")


def run(args: options.Args) -> None:
    options.check_sampling(args)
    prompts = options.conversations(args)
    measuring_options = (args.prompts, args.limit, args.temperature, args.chat_template_kwargs)
    measurement = Measurement(
        encode_prompts=lambda pipeline: options.encode(pipeline, prompts, args, enable_thinking=False),
        temperature=args.temperature,
        is_asked_for=args.raw or any(option is not None for option in measuring_options),
    )
    out, loading = output_path("--out", args.out).absolute(), LoadOptions(**options.given(args, LoadOptions))
    report = export_drafter(args.source, args.format, out, args.model, loading, measurement)
    lines = (f"\n{engine}:\n  {command}" for engine, command in report["commands"].items())
    print(json.dumps(report) if args.json else "\n".join([f"wrote {out}", *lines]))
