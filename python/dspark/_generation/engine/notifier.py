"""Waking asyncio tasks when their deltas arrive. One thread does that for all of an engine's tasks and event loops."""

import asyncio
import contextlib
import threading
from collections.abc import Iterable

from dspark import _core


class Notifier:
    def __init__(self, core: _core.Engine) -> None:
        self._futures: dict[int, asyncio.Future[None]] = {}
        self._thread = threading.Thread(target=self._serve, args=(core,), name="dspark-notifier", daemon=True)
        self._thread.start()

    async def wait(self, caller: _core.Caller, patience: float) -> None:
        """Returns when the caller may have deltas, or the engine has been closed. Other tasks always get a turn."""
        future = self._futures[caller.id] = asyncio.get_running_loop().create_future()
        try:
            await (future if caller.subscribe(patience) else asyncio.sleep(0))
        finally:
            del self._futures[caller.id]

    def join(self) -> None:
        """Waits for the thread to end, which it does once the engine is closed."""
        self._thread.join()

    def _serve(self, core: _core.Engine) -> None:
        while callers := core.wait_for_subscribers():
            self._wake(callers)
        self._wake(list(self._futures))

    def _wake(self, callers: Iterable[int]) -> None:
        by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
        for caller in callers:
            if future := self._futures.get(caller):
                by_loop.setdefault(future.get_loop(), []).append(future)
        for loop, futures in by_loop.items():
            with contextlib.suppress(RuntimeError):  # A loop that has been closed has nobody to wake.
                loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: Iterable[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
