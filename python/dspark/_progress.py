"""Progress of long work, on stderr."""

import sys
import time


class Progress:
    """Rewrites one line on a terminal, and elsewhere prints a line now and then."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._shown = time.monotonic()

    def update(self, text: str) -> None:
        if time.monotonic() - self._shown >= (0.2 if self._live else 30):
            self._shown = time.monotonic()
            print(
                f"\r\x1b[K{text}" if self._live else text,
                end="" if self._live else "\n",
                file=sys.stderr,
                flush=True,
            )

    def clear(self) -> None:
        if self._live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def say(self, text: str) -> None:
        self.clear()
        print(text, file=sys.stderr, flush=True)
