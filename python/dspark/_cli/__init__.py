"""The `dspark` command. Text goes to stdout; progress and statistics go to stderr."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import NoReturn, TextIO, cast

from dspark._cli import arguments, bench, chat, doctor, evaluate, export, generate, serve, train
from dspark._core import __version__
from dspark._support.terminal import EscapingStream, say
from dspark.errors import Error


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"dspark: {message}; see `{self.prog} --help`")
        self.exit(2)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dspark", description="DSpark speculative decoding: faster generation, unchanged output.")
    parser.add_argument("--version", action="version", version=f"dspark {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in (generate, chat, serve, evaluate, bench, train, export, doctor):
        module.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        with _prepared_stdout(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: say(f"dspark: {message}")
            arguments.check(args)
            args.named = arguments.named(sys.argv[1:] if argv is None else argv, args)
            return int(args.run(args) or 0)
    except BrokenPipeError:
        return 141
    except (Error, OSError) as error:
        say(f"dspark: {error}")
        return 2
    except KeyboardInterrupt:
        say("\ndspark: interrupted")
        return 130
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        say(f"dspark: failed unexpectedly ({cause:.500}); set PYTHONDEVMODE=1 to see where")
        return 2


@contextmanager
def _prepared_stdout() -> Iterator[None]:
    """Makes stdout UTF-8. A terminal gets control characters escaped; a pipe or a file gets the text as it is."""
    stdout = sys.stdout
    if stdout is None:
        yield
        return
    if isinstance(stdout, io.TextIOWrapper):
        stdout.reconfigure(encoding="utf-8", errors="surrogateescape", newline=None if stdout.isatty() else "\n")
    try:
        with redirect_stdout(cast(TextIO, EscapingStream(stdout)) if stdout.isatty() else stdout):
            yield
    finally:
        try:
            stdout.flush()
        except OSError:
            # Otherwise Python fails again, and says so, when it flushes stdout at exit.
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stdout.fileno())
            raise
