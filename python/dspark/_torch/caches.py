"""The caches that a transformers model is given in place of its own."""

# transformers does not annotate the constructors of its cache layers.
# mypy: allow-untyped-calls

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DummyLayer, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

LONGEST_ROLLBACK = 1 + 64
"""The most rows that a round can take back: an anchor, and the longest block of drafts. Long copies are shorter."""


def holds_only_keys_and_values(cache: DynamicCache) -> bool:
    """Says whether a cache has no state but keys and values.

    A dummy layer holds nothing: it stands for a layer that reads another's keys and values, or needs none.
    """
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer, DummyLayer) for layer in cache.layers)


class RewindableCache(DynamicCache):
    """Shows the model what `like` would show it, but keeps what has just left a window, for a rewind to restore."""

    def __init__(self, like: Any) -> None:
        super().__init__()
        for index, layer in enumerate(like.layers):
            window = getattr(layer, "sliding_window", None)
            self.layers.append(
                layer if type(layer) is DummyLayer else _WindowLayer(window) if window else DynamicLayer()
            )
            if layer.keys is not None:
                # A prefix that is longer than the window has lost its beginning, which no token will see.
                lost = (0, 0, layer.get_seq_length() - layer.keys.shape[-2], 0)
                keys, values = (torch.nn.functional.pad(each, lost) for each in (layer.keys, layer.values))
                self.update(keys, values, index)

    def rewind(self, length: int) -> bool:
        """Keeps the first `length` tokens. Returns False if that needs keys that a window has dropped."""
        windows = [layer for layer in self.layers if isinstance(layer, _WindowLayer)]
        if any(layer.first_seen_from(length) < layer.dropped for layer in windows):
            return False
        # Each layer is cut on its own, since an interrupted pass leaves their lengths unequal.
        for layer in self.layers:
            if isinstance(layer, DynamicLayer) and (excess := layer.get_seq_length() - length) > 0:
                layer.crop(-excess)
        for layer in windows:
            layer.drop_before(layer.first_seen_from(length - LONGEST_ROLLBACK))
        return True


class _WindowLayer(DynamicLayer):
    is_sliding = True

    def __init__(self, window: int) -> None:
        super().__init__()
        self.sliding_window = window
        self.dropped = 0
        """How many of the first tokens it no longer holds."""

    def first_seen_from(self, position: int) -> int:
        return max(0, position + 1 - self.sliding_window)

    def drop_before(self, position: int) -> None:
        if (count := position - self.dropped) > 0 and self.keys is not None and self.values is not None:
            self.keys, self.values, self.dropped = self.keys[..., count:, :], self.values[..., count:, :], position

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        first = self.first_seen_from(self.get_seq_length()) - self.dropped
        keys, values = super().update(key_states, value_states)
        return keys[..., first:, :], values[..., first:, :]

    def get_seq_length(self) -> int:
        return self.dropped + super().get_seq_length()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self.first_seen_from(self.get_seq_length())
        return self.get_seq_length() - first + query_length, first


class NoCache(DynamicCache):
    """Keeps nothing, claims to hold `length` tokens, and notes whether the model asked how many."""

    def __init__(self, length: int = 0) -> None:
        super().__init__()
        self.layers.append(DynamicLayer())  # A cache with no layers counts as false.
        self._length, self.was_asked = length, False

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self.was_asked = True
        return self._length

    def get_query_offset(self, layer_idx: int = 0) -> int:
        """Masks ask for this, and cover only the tokens of the pass."""
        return 0
