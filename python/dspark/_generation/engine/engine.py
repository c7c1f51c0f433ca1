"""`Engine`, which is what `llm.engine` is."""

import os
import threading
from collections.abc import Callable
from typing import Any

from dspark import _core
from dspark._generation.engine.caller import Caller, Style
from dspark._generation.engine.handle import Handle
from dspark._generation.engine.requests import Request
from dspark._generation.params import SamplingParams, for_each
from dspark._generation.results import Delta
from dspark._support.checks import integer
from dspark.errors import Error, InvalidArgument


class Engine:
    """The decoding loop of an `LLM`, for callers who want to run it round by round. Get one as `llm.engine`.

    Requests that are added here share their batches with the `LLM`'s other callers. They advance when you call
    `step`, and in any round that another caller asks for.

    Example:
        >>> request_id = llm.engine.add(llm.tokenizer.encode("The capital of France is"))
        >>> while llm.engine.has_unfinished():
        ...     for delta in llm.engine.step():
        ...         print(delta.text, end="")
    """

    def __init__(self, start: Callable[[], Handle], default_params: SamplingParams) -> None:
        """@private `start` makes the engine in the core. It is called again in a forked child."""
        self._start: Callable[[], Handle] | None = start
        self._default_params = default_params
        self._restart_locks: dict[int, threading.Lock] = {}
        self._handle = start()
        self._stepped = Caller(self._handle, "stepped")

    def add(self, token_ids: Any, params: SamplingParams | None = None) -> int:
        """Queues a request, and returns its id.

        Args:
            token_ids: The prompt, as a list or a one-dimensional tensor.
            params: How to sample and when to stop. The default is the `LLM`'s `default_params`.
        """
        if isinstance(token_ids, str):
            raise InvalidArgument("add takes token ids, not text; pass llm.tokenizer.encode(text)")
        return self._own_caller().add([Request(token_ids, for_each(params, 1, self._default_params)[0])])[0]

    def step(self) -> list[Delta]:
        """Runs one round, and returns what is new for the requests that came through `add`."""
        return self._own_caller().receive()

    def abort(self, request_id: int) -> None:
        """Ends a request, whose last delta then has the reason "abort". A request that is over is left as it is.

        Args:
            request_id: What `add` returned, or the `request_id` of any delta.
        """
        self._current_handle().core.abort(integer("request_id", request_id, 0, 2**63))
        self._stepped.forget(request_id)

    def has_unfinished(self) -> bool:
        """Returns whether `step` has more to give."""
        return self._own_caller().has_unfinished()

    def usage(self) -> dict[str, float]:
        """Returns what the engine holds now, and totals since it began.

        `running` and `waiting` count requests, and `pages_in_use` and `max_pages` count pages of the KV cache.
        `state_bytes` is the memory that is set aside for recurrent states and sliding windows. The totals are
        `preemptions`, `reused_tokens` (found in the prefix cache), `drafter_failures`, and the time in each part of the
        rounds: `draft_seconds`, `target_seconds` and `commit_seconds`.
        """
        return self._current_handle().core.usage()

    @property
    def cost(self) -> _core.CostTable | None:
        """The cost table as the engine has learned it so far, or None if the schedule has not needed one."""
        return self._current_handle().core.cost()

    @property
    def max_context(self) -> int:
        """The most tokens that a request can reach, its prompt included."""
        return self._handle.core.max_context

    def caller(self, style: Style = "shared", *, trace: bool = False, keep_features: bool = False) -> Caller:
        """@private Opens a queue for a new caller."""
        return Caller(self._current_handle(), style, trace=trace, keep_features=keep_features)

    def now(self) -> float:
        """@private Reads the engine's clock in seconds. That of a simulation is not real time."""
        return self._current_handle().core.now()

    def close(self) -> None:
        """@private Aborts every request, and frees the engine's memory and threads. Users call `LLM.close`."""
        self._handle.close()
        self._start = None

    def _current_handle(self) -> Handle:
        """Returns the handle. A forked child gets an engine of its own, on the same weights."""
        if self._handle.is_inherited:
            # Each process has a lock of its own, since a child may inherit its parent's while that is held.
            with self._restart_locks.setdefault(os.getpid(), threading.Lock()):
                if self._start is None:
                    raise Error("this LLM has been closed; make a new one")
                if self._handle.is_inherited:
                    self._handle = self._start()
        return self._handle

    def _own_caller(self) -> Caller:
        if self._stepped.handle is not (handle := self._current_handle()):
            inherited, self._stepped = self._stepped, Caller(handle, "stepped")
            if inherited.unfinished:
                raise Error(
                    "requests that were added before the process was forked stay with the parent; add them again"
                )
        return self._stepped
