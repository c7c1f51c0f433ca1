"""Telling whether a function or an object has changed its own state."""

import functools
import gc
import io
import itertools
import logging
import operator
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_MOST_OBJECTS = 300
_MOST_PARTS = 50
_MOST_ELEMENTS = 1 << 19
"""This is enough for an array or a list with an entry for each token of a vocabulary."""
_NOT_STATE = (types.ModuleType, types.CodeType, logging.Logger, io.IOBase, type(functools.cache(int)))


class Snapshot:
    """What a callable holds: its attributes, its closure, the globals that it names, and so on outwards.

    The look is bounded, and copies nothing, since a callable may hold a whole model. Two snapshots of it are equal if
    nothing that they reach was changed in between.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._values: list[object] = []
        self._objects: list[object] = []  # These are kept alive, so that no other object takes one's id.
        queue, seen = deque[object]([function]), set[int]()
        module = getattr(getattr(function, "func", function), "__module__", None)
        while queue and len(seen) < _MOST_OBJECTS:
            item = queue.popleft()
            if id(item) not in seen and not isinstance(item, _NOT_STATE):
                seen.add(id(item))
                parts = list(itertools.islice(_parts(item, module), _MOST_PARTS))
                self._values.append(([id(part) for part in parts], _contents(item)))
                self._objects += parts
                queue += parts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._values == other._values


def _parts(item: Any, module: str | None) -> Iterator[object]:
    """Returns the objects that `item` refers to. Classes and globals outside `module` are a library's own business."""
    if isinstance(item, types.FunctionType):
        yield from (*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__, vars(item))
        if item.__module__ == module:
            yield from (item.__globals__.get(name) for name in item.__code__.co_names)
    elif isinstance(item, type):
        if item.__module__ == module:
            yield from (*vars(item).values(), *item.__bases__)
    elif isinstance(item, dict | list | tuple):
        yield from item.values() if isinstance(item, dict) else item
    else:
        # Python may make an object's dictionary only when it is asked for, which would look like a change.
        getattr(item, "__dict__", None)
        yield from (type(item), *gc.get_referents(item))


def _contents(item: Any) -> object:
    """Returns what an object holds besides references to others."""
    if isinstance(item, np.ndarray):
        return zlib.crc32(item.flat[:_MOST_ELEMENTS].tobytes())
    if isinstance(item, bytearray):
        return zlib.crc32(item)
    if isinstance(item, list | dict):
        values = item.values() if isinstance(item, dict) else item
        return len(item), hash(tuple(map(id, itertools.islice(values, _MOST_ELEMENTS))))
    if isinstance(item, types.GeneratorType):
        return item.gi_frame and item.gi_frame.f_lasti
    if isinstance(item, itertools.count):
        return repr(item)
    if isinstance(item, set | deque | Iterator):
        return operator.length_hint(item)
    # A torch tensor counts the changes that are made to it in place, except in inference mode.
    is_tensor = hasattr(type(item), "is_inference")
    return item._version if is_tensor and not item.is_inference() else None
