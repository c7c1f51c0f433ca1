"""Checks that apply to every command's arguments, before any work starts."""

import argparse
import os
from collections.abc import Sequence

from dspark.errors import InvalidArgument

_PATHS = (
    "model",
    "drafter",
    "source",
    "init",
    "prompts",
    "out",
    "plot",
    "cost",
    "calibration",
    "simulate",
    "chat_template",
)
"""The options that may name a file or a folder."""
_MAY_BE_EMPTY = ("prompt", "system")
_POSITIONAL = {"prompt": "the prompt", "source": "DRAFTER"}


def option(name: str) -> str:
    """Returns the command line's spelling of a Python name."""
    return _POSITIONAL.get(name, f"--{name.replace('_', '-')}")


def named(argv: Sequence[str], args: argparse.Namespace) -> list[str]:
    """Returns the options that the user wrote, as opposed to those that have their defaults."""
    written = {word.partition("=")[0] for word in argv}
    return [name for name in vars(args) if option(name) in written]


def check(args: argparse.Namespace) -> None:
    """Refuses text that is empty or not UTF-8, and expands `~`, which a shell leaves alone in `--model=~/x`."""
    for name, value in list(vars(args).items()):
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str):
                _check_text(name, text)
        if name in _PATHS and value:
            setattr(args, name, _expanded(name, value))


def _check_text(name: str, text: str) -> None:
    if not text and name not in _MAY_BE_EMPTY:
        raise InvalidArgument(f"{option(name)} is empty; give it a value, or leave it out")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        # Only Python opens a prompt file, and it takes any name that the system does.
        if name != "prompts":
            raise InvalidArgument(f"{option(name)} is not UTF-8 at character {error.start + 1}; use UTF-8") from None


def _expanded(name: str, path: str) -> str:
    expanded = os.path.expanduser(path)
    home = path.partition("/")[0]
    if not expanded.startswith("~"):
        return expanded
    if not os.path.lexists(home):
        raise InvalidArgument(
            f"{option(name)} {path}: there is no user named {home[1:]}; correct the name, or write ./{path}"
        )
    return os.path.join(os.curdir, path)
