"""`dspark train`."""

import argparse
import os
from typing import Any

from dspark._cli import options
from dspark._cli.evaluate import show
from dspark._measuring.comparison import as_table
from dspark._training.train import train


def register(commands: Any) -> None:
    parser = options.command(commands, "train", run, "train a drafter on a model's own answers")
    add = parser.add_argument
    add("--out", required=True, metavar="DIR", help="the drafter's folder; the same command again resumes")
    add("--minutes", type=float, help="the time for the whole job (default: 60)")
    add("--max-disk-bytes", type=int, help="for the answers stored at any time (default: 20 GB)")
    add("--learning-rate", type=float)
    add("--seed", type=int)
    add("--overwrite", action="store_true", help="replace a finished drafter in DIR")
    add("--keep-run", action="store_true", help="leave the working files in DIR/run")

    add = parser.add_argument_group("data").add_argument
    add(
        "--prompts",
        action=options.Once,
        metavar="SOURCE",
        help="a file, or a dataset's name or folder; without it, the model writes its own",
    )
    add("--dataset-config", metavar="NAME")
    add("--dataset-split", metavar="NAME", help="(default: train)")
    add("--keep-answers", action="store_true", help="learn a conversation's own last answer, and not a new one")
    add("--max-tokens", type=int, help="in an answer (default: 192)")
    add("--temperatures", type=float, nargs="+", metavar="T", help="of the answers, in turn (default: from 0 to 1)")
    options.add_template(parser)

    add = parser.add_argument_group("design").add_argument
    add("--init", metavar="DRAFTER", help="go on training this one: a folder, a Hugging Face id, or auto")
    add("--init-model", metavar="MODEL", help="its own target, if that is another size and it does not name it")
    add("--num-drafts", type=int, metavar="N", help="tokens proposed in a round, up to 64 (default: 7, or as --init)")
    add("--preset", help="quick or paper (default: quick)")
    add("--head", help="vanilla, gated, rnn or none")
    add("--layers", type=int)
    add("--rank", type=int, help="of the sequential head")
    add("--draft-vocab", type=int, metavar="N", help="propose only the N likeliest tokens")
    add("--copying", action=argparse.BooleanOptionalAction, help="whether there is a copy gate")


def run(args: options.Args) -> None:
    figures = train(**options.given(args, train))
    if os.environ.get("RANK", "0") != "0":
        return
    comparison = None if args.json else figures.pop("comparison")
    show(figures, args.json)
    if comparison:
        print("", *(f"{name:24}{greedy:10}{sampled}" for name, greedy, sampled in as_table(comparison)), sep="\n")
