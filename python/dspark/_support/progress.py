"""Progress of long work, on stderr."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from dspark._support import terminal

T = TypeVar("T")


class Progress:
    """A bar on a terminal or in a notebook, and elsewhere a line now and then. Short work shows nothing."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._quiet, self._live = quiet, sys.stderr.isatty() or "ipykernel" in sys.modules
        self._shown = time.monotonic()
        self._bar: Any = None

    def update(self, text: str, done: float) -> None:
        """Shows `text`, unless something was shown just now. `done` is the share of the work that is finished."""
        if self._quiet or time.monotonic() - self._shown < ((0.2 if self._bar else 1) if self._live else 30):
            return
        self._shown = time.monotonic()
        if not self._live:
            terminal.say(text)
            return
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(total=1, leave=False, bar_format="{percentage:3.0f}%|{bar:20}| {desc}")
        self._bar.n = min(done, 1)
        self._bar.set_description_str(text)

    def counting(self, items: Iterable[T], count: int, noun: str) -> Iterator[T]:
        try:
            for number, item in enumerate(items, 1):
                self.update(f"{noun} {number} of {count}", number / count)
                yield item
        finally:
            self.clear()

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def say(self, text: str) -> None:
        self.clear()
        if not self._quiet:
            terminal.say(text)
