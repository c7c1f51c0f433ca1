"""One engine's use of a drafter that is written in Python. The core calls this, and this calls the user's object."""

import logging
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dspark._generation.params import SamplingParams
from dspark._loading.own_drafters import OwnDrafter, TensorKind

_logger = logging.getLogger("dspark")


class RoundParams(list[SamplingParams]):
    """Each request's sampling options in one round.

    The stages that draw drafts, such as `Draft.sample`, read its attributes.

    Attributes:
        positions: Where each request's first draft would stand.
        noise: A key for each request's random numbers in this round, which follows from its seed if it has one.
    """

    def __init__(self, params: Iterable[SamplingParams], positions: Sequence[int], noise: Sequence[int]) -> None:
        super().__init__(params)
        self.positions, self.noise = positions, noise


class Drafting:
    """Turns the engine's requests into slots, and its arrays into the tensors that the drafter takes."""

    def __init__(self, own: OwnDrafter) -> None:
        self.own = own
        self._slots: dict[int, int] = {}
        self._params: dict[int, SamplingParams] = {}
        self._kind: TensorKind | None = None
        self._without_gradients: AbstractContextManager[Any] = nullcontext()
        self._has_logged_release = False
        weakref.finalize(self, own.slots.abandoned.extend, self._slots.values())

    def extend(
        self,
        requests: Sequence[int],
        features: NDArray[np.float32],
        counts: list[int],
        tokens: NDArray[np.int64],
        positions: list[int],
    ) -> None:
        own = self.own
        with own.slots.lock:
            for request in requests:
                if request not in self._slots:
                    self._begin(request)
            optional = {"tokens": self._tensor(tokens), "positions": positions}
            with self._without_gradients:
                own.object.extend(
                    [self._slots[request] for request in requests],
                    self._tensor(features, is_features=True),
                    counts,
                    **{name: optional[name] for name in own.optional_inputs},
                )

    def describe(self, request: int, options: Mapping[str, Any]) -> None:
        """Notes how a request samples. The core holds the numbers as float32, so they are rounded back."""
        rounded = {name: float(str(np.float32(options[name]))) for name in ("temperature", "top_p", "min_p")}
        self._params[request] = SamplingParams(**{**options, **rounded})

    def propose(
        self, requests: Sequence[int], anchors: NDArray[np.int64], positions: list[int], noise: list[int]
    ) -> object:
        slots = [self._slots[request] for request in requests]
        params = RoundParams([self._params[request] for request in requests], positions, noise)
        with self.own.slots.lock, self._without_gradients:
            return self.own.object.propose(slots, self._tensor(anchors), params)

    def release(self, request: int) -> None:
        self._params.pop(request, None)
        with self.own.slots.lock:
            if request in self._slots:
                self._release_slot(self._slots.pop(request))

    def _begin(self, request: int) -> None:
        while self.own.slots.abandoned:
            self._release_slot(self.own.slots.abandoned.pop())
        self._slots[request] = self.own.slots.take()
        self._kind = self.own.tensor_kind()
        self._without_gradients = sys.modules["torch"].no_grad() if self._kind else nullcontext()

    def _release_slot(self, slot: int) -> None:
        """The slot's request is over, so a failure can only be logged."""
        try:
            self.own.object.release([slot])
        except Exception:
            if not self._has_logged_release:
                _logger.warning("the drafter failed to release a slot, which will be used again", exc_info=True)
            self._has_logged_release = True
        finally:
            self.own.slots.give_back([slot])

    def _tensor(self, array: NDArray[Any], *, is_features: bool = False) -> Any:
        if self._kind is None:
            return array
        tensor = sys.modules["torch"].from_numpy(array)
        if self._kind.is_as_in_numpy:
            return tensor
        return tensor.to(self._kind.device, self._kind.features_dtype if is_features else None)
