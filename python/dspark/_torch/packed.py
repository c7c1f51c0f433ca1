"""One pass for all requests, with no padding, through an attention function of our own."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from dspark._targets import Segment
from dspark.errors import Error

_NAME = "dspark_packed"
_active = threading.local()


class NotPackable(Error):
    """The model asks its attention function for something that this one does not do."""


class PackedAttention:
    """Keeps each request's keys and values, and attends within each request."""

    def __init__(self, windows: Sequence[int | None]) -> None:
        self._windows = windows
        self._caches: dict[int, dict[int, tuple[Tensor, Tensor]]] = {}
        self._segments: Sequence[Segment] = ()
        self._masks: dict[tuple[int, int | None], Tensor] = {}
        self._layer = 0

    def release(self, request: int) -> None:
        self._caches.pop(request, None)

    @contextmanager
    def serving(self, config: Any, segments: Sequence[Segment]) -> Iterator[None]:
        """Routes the model's attention here for one pass."""
        self._segments, self._masks, self._layer = segments, {}, 0
        original = config._attn_implementation_internal
        try:
            config._attn_implementation_internal, _active.attention = _NAME, self
            yield
        finally:
            config._attn_implementation_internal, _active.attention = original, None
        if self._layer != len(self._windows):
            raise NotPackable("not every layer went through the attention function")

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        layer, self._layer = self._layer, self._layer + 1
        if layer >= len(self._windows) or window != self._windows[layer]:
            raise NotPackable("a layer's window is given only by its mask")
        outputs, row = [], 0
        for index, (request, start, tokens, _) in enumerate(self._segments):
            rows = slice(row, row := row + len(tokens))
            first = max(0, start + 1 - window) if window else 0
            keys, values = self._store(request, layer, start, key[:, :, rows], value[:, :, rows])
            if len(tokens) > 1 and (index, window) not in self._masks:
                self._masks[index, window] = _mask(first, start, len(tokens), window, query)
            seen = slice(first, start + len(tokens))
            outputs.append(
                torch.nn.functional.scaled_dot_product_attention(
                    query[:, :, rows],
                    keys[:, :, seen],
                    values[:, :, seen],
                    self._masks.get((index, window)),
                    scale=scale,
                    enable_gqa=query.shape[1] != key.shape[1],
                )
            )
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2)).transpose(1, 2).contiguous()

    def _store(self, request: int, layer: int, start: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        cache, end = self._caches.setdefault(request, {}), start + key.shape[2]
        held = cache.get(layer)
        if held is None or held[0].shape[2] < end:
            size = end + max(32, end // 4)
            grown = [new.new_empty(1, new.shape[1], size, new.shape[3]) for new in (key, value)]
            for to, old in zip(grown, held or (), strict=False):
                to[:, :, :start] = old[:, :, :start]
            held = cache[layer] = (grown[0], grown[1])
        held[0][:, :, start:end], held[1][:, :, start:end] = key, value
        return held


def _mask(first: int, start: int, count: int, window: int | None, like: Tensor) -> Tensor:
    back = torch.arange(start, start + count, device=like.device)[:, None] - torch.arange(
        first, start + count, device=like.device
    )
    hidden = (back < 0) | (back >= window) if window else back < 0
    return like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    attention: PackedAttention | None = getattr(_active, "attention", None)
    if attention is None:
        raise Error("dspark is running this model on another thread; do not call it until that generation is over")
    extras = (attention_mask, *(options.get(name) for name in ("softcap", "s_aux", "position_bias", "alibi")))
    if any(extra is not None for extra in extras) or options.get("dropout"):
        raise NotPackable("the model's attention is more than a causal softmax")
    return attention.attend(query, key, value, options.get("scaling"), options.get("sliding_window")), None


AttentionInterface.register(_NAME, _attention)
