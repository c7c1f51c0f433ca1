"""A drafter that is written in Python: checking its members, and sharing its slots among engines."""

import inspect
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from dspark import _core
from dspark._loading.loaded import LoadedModel
from dspark._support.checks import integer
from dspark.errors import InvalidArgument

_MEMBERS = ("layer_ids", "num_drafts", "extend", "propose", "release")
_CALLS = {
    "extend": ("slots", "features", "counts"),
    "propose": ("slots", "anchors", "params"),
    "release": ("slots",),
}
_OPTIONAL_INPUTS = ("tokens", "positions")


class TensorKind:
    """The torch tensors that a drafter takes."""

    def __init__(self, torch: Any, device: Any, features_dtype: Any) -> None:
        self.device, self.without_gradients = device, torch.no_grad()
        self._from_numpy, self._features_dtype = torch.from_numpy, features_dtype
        self._is_as_in_numpy = str(device) == "cpu" and features_dtype == torch.float32

    def convert(self, array: Any, *, is_features: bool = False) -> Any:
        tensor = self._from_numpy(array)
        return tensor if self._is_as_in_numpy else tensor.to(self.device, self._features_dtype if is_features else None)


class Slots:
    """The slots of one drafter object, which several engines may be using at once.

    Attributes:
        lock: It is held during every call of the drafter.
        abandoned: An engine that was collected has left these slots, and nobody has released them yet.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.abandoned: list[int] = []
        self._taken: set[int] = set()

    def take(self) -> int:
        """Returns the lowest free slot."""
        slot = next(itertools.filterfalse(self._taken.__contains__, itertools.count()))
        self._taken.add(slot)
        return slot

    def give_back(self, slot: int) -> None:
        self._taken.discard(slot)


_slots_by_object: "weakref.WeakValueDictionary[int, Slots]" = weakref.WeakValueDictionary()


def _unlock_after_fork() -> None:
    for slots in _slots_by_object.values():
        slots.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)


class OwnDrafter:
    """A user's object, with what it said of itself when it was handed over.

    Attributes:
        object: The drafter itself.
        unwanted_inputs: Which of `tokens` and `positions` its `extend` does not take.
    """

    def __init__(self, drafter: Any, model: LoadedModel) -> None:
        _check_members(drafter)
        self.object = drafter
        self.name = str(getattr(drafter, "name", type(drafter).__name__))
        self.layer_ids = _layer_ids(drafter.layer_ids, model.target.num_layers)
        self.num_drafts = integer("the drafter's num_drafts", drafter.num_drafts, 1, _core.MAX_BLOCK)
        self.token_bytes = integer("the drafter's token_bytes", getattr(drafter, "token_bytes", 0), 0)
        self.real_tokens = model.real_tokens or model.target.vocab_size
        self.calibration = getattr(drafter, "calibration", None) or _core.Calibration([1.0] * self.num_drafts)
        if not isinstance(self.calibration, _core.Calibration):
            raise InvalidArgument(f"the drafter's calibration must be a Calibration, got {self.calibration!r:.100}")
        wanted = [name for name in _OPTIONAL_INPUTS if _accepts(drafter.extend, _CALLS["extend"], name)]
        self.unwanted_inputs = [name for name in _OPTIONAL_INPUTS if name not in wanted]
        for method, arguments in _CALLS.items():
            keywords = wanted if method == "extend" else ()
            if not _accepts(getattr(drafter, method), arguments, *keywords, is_whole=True):
                raise InvalidArgument(f"the drafter's {method} must be a method that takes ({', '.join(arguments)})")
        if kind := self.tensor_kind():
            try:
                sys.modules["torch"].empty(0, device=kind.device)
            except (AssertionError, RuntimeError, TypeError) as error:
                raise InvalidArgument(f"PyTorch cannot use the drafter's device, {kind.device!r}: {error}") from None
        self.slots = _slots_by_object.setdefault(id(drafter), Slots())

    def tensor_kind(self) -> TensorKind | None:
        """Returns how the drafter takes torch tensors now, or None if it takes NumPy arrays."""
        device, torch = getattr(self.object, "device", None), sys.modules.get("torch")
        if torch is None or not isinstance(self.object, torch.nn.Module):
            return None if torch is None or device is None else TensorKind(torch, device, torch.float32)
        tensors = itertools.chain(self.object.parameters(), self.object.buffers())
        first = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
        return TensorKind(torch, first.device if device is None else device, first.dtype)


def is_own_drafter(drafter: object) -> bool:
    """Says whether an object is meant as a drafter, even if it lacks some of a drafter's members."""
    has_any = any(hasattr(drafter, member) for member in ("propose", "layer_ids", "num_drafts"))
    return has_any and not isinstance(drafter, _core.Drafter)


def settings_of(drafter: object) -> list[str]:
    """Describes the members that are read only when a drafter is handed over, so that a change in them can be seen."""
    return [repr(getattr(drafter, name, None)) for name in ("layer_ids", "num_drafts", "calibration", "token_bytes")]


def _check_members(drafter: object) -> None:
    if isinstance(drafter, type):
        raise InvalidArgument(f"drafter is the class {drafter.__name__}; pass an instance, as {drafter.__name__}()")
    if missing := [member for member in _MEMBERS if not hasattr(drafter, member)]:
        raise InvalidArgument(
            f"the drafter {type(drafter).__name__} lacks {' and '.join(missing)}; a drafter needs {', '.join(_MEMBERS)}"
        )


def _layer_ids(given: Any, layers: int) -> list[int]:
    if not isinstance(given, Iterable):
        raise InvalidArgument(f"the drafter's layer_ids must be a list, which may be empty; got {given!r:.100}")
    listed = given.tolist() if hasattr(given, "tolist") else given
    return [integer("each of the drafter's layer_ids", layer, -1, layers - 1) for layer in listed]


def _accepts(method: Any, arguments: Iterable[str], *keywords: str, is_whole: bool = False) -> bool:
    """Says whether a method takes these arguments. With `is_whole`, it must also need no others."""
    try:
        signature = inspect.signature(method)
        (signature.bind if is_whole else signature.bind_partial)(*arguments, **dict.fromkeys(keywords))
    except TypeError:
        return False
    except ValueError:  # A method of an extension may not say what it takes.
        pass
    return True
