"""The `dspark` command. Text goes to stdout; progress and statistics go to stderr."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from dspark import __version__
from dspark._cli import bench, doctor, evaluate, export, generate, train
from dspark.errors import Error


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"dspark: {message}; see `{self.prog} --help`\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dspark", description="DSpark speculative decoding: faster generation, unchanged output.")
    parser.add_argument("--version", action="version", version=f"dspark {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in (generate, evaluate, bench, train, export, doctor):
        module.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"dspark: {message}", file=sys.stderr)
            return int(args.run(args) or 0)
    except BrokenPipeError:
        # Otherwise Python fails again when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, OSError) as error:
        print(f"dspark: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\ndspark: interrupted", file=sys.stderr)
        return 130
