"""One engine's use of a drafter that is written in Python. The core calls this, and this calls the user's object."""

import logging
import weakref
from collections.abc import Mapping, Sequence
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

    positions: Sequence[int]
    noise: Sequence[int]


class Drafting:
    """Turns the engine's requests into slots, and its arrays into the tensors that the drafter takes.

    It runs just after the target has emptied the processor's caches, when each further call takes microseconds.
    """

    def __init__(self, own: OwnDrafter) -> None:
        self.own = own
        self._slots: dict[int, int] = {}
        self._params: dict[int, SamplingParams] = {}
        self._kind: TensorKind | None = None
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
            slots = list(map(self._slots.get, requests))
            if None in slots:
                slots = list(map(self._slot_of, requests))
            more: dict[str, Any] = {"tokens": tokens, "positions": positions}
            for name in own.unwanted_inputs:
                del more[name]
            if self._kind is None:
                own.object.extend(slots, features, counts, **more)
                return
            if "tokens" in more:
                more["tokens"] = self._kind.convert(tokens)
            with self._kind.without_gradients:
                own.object.extend(slots, self._kind.convert(features, is_features=True), counts, **more)

    def describe(self, request: int, options: Mapping[str, Any]) -> None:
        """Notes how a request samples. The core holds the numbers as float32, so they are rounded back."""
        rounded = {name: float(str(np.float32(options[name]))) for name in ("temperature", "top_p", "min_p")}
        self._params[request] = SamplingParams(**{**options, **rounded})

    def propose(
        self, requests: Sequence[int], anchors: NDArray[np.int64], positions: list[int], noise: list[int]
    ) -> object:
        slots = list(map(self._slots.get, requests))
        params = RoundParams(map(self._params.__getitem__, requests))
        params.positions, params.noise = positions, noise
        with self.own.slots.lock:
            if self._kind is None:
                return self.own.object.propose(slots, anchors, params)
            with self._kind.without_gradients:
                return self.own.object.propose(slots, self._kind.convert(anchors), params)

    def release(self, request: int) -> None:
        self._params.pop(request, None)
        with self.own.slots.lock:
            if request in self._slots:
                self._release_slot(self._slots.pop(request))

    def _slot_of(self, request: int) -> int:
        if request not in self._slots:
            while self.own.slots.abandoned:
                self._release_slot(self.own.slots.abandoned.pop())
            self._slots[request] = self.own.slots.take()
            self._kind = self.own.tensor_kind()
        return self._slots[request]

    def _release_slot(self, slot: int) -> None:
        """The slot's request is over, so a failure can only be logged."""
        try:
            self.own.object.release([slot])
        except Exception:
            if not self._has_logged_release:
                _logger.warning("the drafter failed to release a slot, which will be used again", exc_info=True)
            self._has_logged_release = True
        finally:
            self.own.slots.give_back(slot)
