"""Calling a user's logits processors, so that no request meets the state of another."""

import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from dspark._generation.snapshot import Snapshot
from dspark._support.locks import fork_safe_lock
from dspark.errors import InvalidArgument

LogitsProcessor = Callable[[list[int], NDArray[np.float32]], Any]


class SharedProcessorState(InvalidArgument):
    """A processor that keeps state turned out to be shared by several requests."""


class BoundProcessor:
    """A processor in the service of one request. The engine calls it with the tokens that are new."""

    def __init__(self, processor: LogitsProcessor) -> None:
        clone = getattr(processor, "clone", None)
        self._processor: LogitsProcessor = clone() if callable(clone) else processor
        self._sharing = _Sharing() if callable(clone) else _Sharing.of(processor)
        self._sharing.join(self, processor)
        self._history = _History()

    def __call__(self, new_tokens: list[int], logits: NDArray[np.float32]) -> Any:
        sharing = self._sharing
        given = logits.copy() if len(sharing.users) > 1 else None
        try:
            result = self._processor(self._history.extend(new_tokens), logits)
        except BaseException:
            # The request is over, though the traceback may keep this object alive for long.
            sharing.users.discard(self)
            raise
        # One that leaves the logits alone, such as a logger, cannot change any text.
        is_harmless = given is None or (isinstance(result, np.ndarray) and np.array_equal(result, given))
        if not is_harmless and Snapshot(self._processor) != sharing.state:
            sharing.refused |= sharing.users
        if self in sharing.refused:
            sharing.users.discard(self)
            raise SharedProcessorState(
                f"the logits processor {self._processor!r:.100} keeps state, and several requests share it; "
                "give each prompt its own SamplingParams with a new processor, "
                "or give the processor a clone() method that returns one for each request"
            )
        return result


class _Sharing:
    """The unfinished requests that use one processor, and its state when the second of them arrived."""

    _known: ClassVar[weakref.WeakValueDictionary[tuple[int, ...], "_Sharing"]] = weakref.WeakValueDictionary()
    _lock = fork_safe_lock()

    def __init__(self) -> None:
        self.users: weakref.WeakSet[BoundProcessor] = weakref.WeakSet()
        self.refused: weakref.WeakSet[BoundProcessor] = weakref.WeakSet()
        self.state: Snapshot | None = None

    @classmethod
    def of(cls, processor: LogitsProcessor) -> "_Sharing":
        # Each mention of a method makes a new object.
        parts = (processor.__self__, processor.__func__) if isinstance(processor, types.MethodType) else (processor,)
        with cls._lock:
            return cls._known.setdefault(tuple(map(id, parts)), cls())

    def join(self, user: BoundProcessor, processor: LogitsProcessor) -> None:
        if len(self.users) == 1:
            self.state = Snapshot(processor)
        self.users.add(user)


class _Tokens(list[int]):
    """A list that notes when it is changed."""

    is_changed = False


def _noting_changes(name: str) -> Callable[..., Any]:
    def method(self: _Tokens, *args: Any, **options: Any) -> Any:
        self.is_changed = True
        return getattr(list, name)(self, *args, **options)

    return method


for _name in (
    "__setitem__",
    "__delitem__",
    "__iadd__",
    "__imul__",
    "append",
    "extend",
    "insert",
    "pop",
    "remove",
    "clear",
    "sort",
    "reverse",
):
    setattr(_Tokens, _name, _noting_changes(_name))


class _History:
    """Lends a request's tokens to a processor. A new list for each call would make an answer's time quadratic in its
    length, so the last one is lent again, unless the processor kept it or changed it."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._lent = _Tokens()

    def extend(self, new_tokens: list[int]) -> list[int]:
        self._tokens += new_tokens
        # The two references are this object's and the argument.
        if self._lent.is_changed or sys.getrefcount(self._lent) > 2:
            self._lent = _Tokens(self._tokens)
        else:
            list.extend(self._lent, new_tokens)
        return self._lent
