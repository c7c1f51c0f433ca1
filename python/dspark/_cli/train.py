"""`dspark train`."""

from typing import Any

from dspark._cli import options
from dspark._cli.evaluate import show
from dspark._train import train


def register(commands: Any) -> None:
    add = options.command(commands, "train", run, "train a drafter on a model's own answers").add_argument
    add("--out", required=True, metavar="DIR", help="the drafter's folder; the same command again resumes")
    add("--prompts", metavar="FILE", help="without it, the model writes its own")
    add("--minutes", type=float, help="the time for the whole job (default: 60)")
    add("--max-disk-bytes", type=int, help="for the stored answers (default: 20 GB)")
    add("--seed", type=int)
    add("--keep-run", action="store_true", help="leave the working files in DIR/run")


def run(args: options.Args) -> None:
    show(train(**options.given(args, train)), args.json)
