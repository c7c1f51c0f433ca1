"""Printing text that we did not write, so that a terminal shows its control characters and does not obey them."""

import re
import sys
from typing import Any, TextIO

_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
"""Every control character but tab and line feed, and the surrogates that stand for bytes that are not UTF-8."""


def escape(text: str) -> str:
    """Spells out each unsafe character on its own, so it does not matter where a sequence of them is cut."""
    return _UNSAFE.sub(_spelling, text)


def _spelling(match: re.Match[str]) -> str:
    code = ord(match[0])
    # JSON leaves DEL and the characters after it unescaped, and stays valid with this spelling of them.
    return f"\\x{code:02x}" if code < 0x7F else f"\\u{code:04x}"


def say(message: str) -> None:
    """Prints a message on stderr. It is escaped even in a pipe or a log, which someone will read on a terminal."""
    if sys.stderr:
        print(escape(message), file=sys.stderr, flush=True)


class EscapingStream:
    """A text stream that escapes what is written to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(escape(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
