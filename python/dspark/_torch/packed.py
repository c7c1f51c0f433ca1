"""One pass for all requests, with no padding, through an attention function of our own."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from dspark._support.targets import Segment
from dspark._torch.caches import NoCache
from dspark._torch.runner import Output, Pass, Runner
from dspark.errors import Error

_NAME = "dspark_packed"
_active = threading.local()


class NotPackable(Error):
    """The model asks its attention function for something that this one does not do."""


@dataclass(frozen=True)
class _Mask:
    """What the model is given when it asks transformers for a mask that is not plainly causal."""

    window: int | None
    is_sliding: bool
    """Whether it is a causal sliding window and nothing more."""


@dataclass(frozen=True)
class _Buffer:
    """One layer's keys and values for one request, each [1, heads, cells, head size], with room for more."""

    keys: Tensor
    values: Tensor
    first: int
    """The position of the first cell. Earlier ones have left the layer's window."""

    @property
    def end(self) -> int:
        return self.first + self.keys.shape[2]

    def between(self, start: int, end: int) -> tuple[Tensor, Tensor]:
        cells = slice(start - self.first, end - self.first)
        return self.keys[:, :, cells], self.values[:, :, cells]

    def write(self, start: int, keys: Tensor, values: Tensor) -> None:
        for cells, new in zip(self.between(start, start + keys.shape[2]), (keys, values), strict=True):
            cells.copy_(new)


class PackedAttention:
    """Keeps each request's keys and values, and attends within each request."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._caches: dict[int, dict[int, _Buffer]] = {}
        self._segments: Sequence[Segment] = ()
        self._masks: dict[tuple[int, int | None], Tensor] = {}
        self.layer_windows: list[int | None] = []
        """The window of each layer that has attended in the last pass."""
        self.mask_windows: set[int | None] = set()
        """The windows of all the masks that the model has asked for."""

    def release(self, request: int) -> None:
        self._caches.pop(request, None)

    def run(self, segments: Sequence[Segment], layer_ids: Sequence[int]) -> list[Output]:
        """Runs the segments in one pass, and returns the output of each."""
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for segment in segments:
            tokens += segment.tokens
            positions += range(segment.start, segment.start + len(segment.tokens))
            wanted += range(len(tokens) - segment.logit_rows, len(tokens))
        self._segments, self._masks, self.layer_windows = segments, {}, []
        configs = (self._runner.inner.config, self._runner.config)
        originals = [config._attn_implementation_internal for config in configs]
        try:
            _active.attention = self
            for config in configs:
                config._attn_implementation_internal = _NAME
            output = self._runner.run(Pass(tokens, positions, wanted, layer_ids), NoCache())
        finally:
            _active.attention = None
            for config, original in zip(configs, originals, strict=True):
                config._attn_implementation_internal = original
        if len(self.layer_windows) != self._runner.config.num_hidden_layers:
            raise NotPackable("not every layer went through the attention function once")
        all_logits = torch.split(output.logits, [segment.logit_rows for segment in segments])
        all_features = torch.split(output.features, [len(segment.tokens) for segment in segments])
        return list(map(Output, all_logits, all_features))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        layer = len(self.layer_windows)
        self.layer_windows.append(window)
        outputs, row = [], 0
        for index, (request, start, tokens, _) in enumerate(self._segments):
            rows = slice(row, row := row + len(tokens))
            first = max(0, start + 1 - window) if window else 0
            keys, values = self._store(request, layer, first, start, key[:, :, rows], value[:, :, rows])
            if len(tokens) > 1 and (index, window) not in self._masks:
                self._masks[index, window] = _bias(first, start, len(tokens), window, query)
            outputs.append(
                torch.nn.functional.scaled_dot_product_attention(
                    query[:, :, rows],
                    keys,
                    values,
                    self._masks.get((index, window)),
                    scale=scale,
                    enable_gqa=query.shape[1] != key.shape[1],
                )
            )
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2)).transpose(1, 2).contiguous()

    def _store(
        self, request: int, layer: int, first: int, start: int, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Adds keys and values at `start`, and returns all from `first` on.

        A full buffer is replaced by one that begins at `first`. That loses nothing that a rollback needs, since the
        engine never goes back beyond the start of a pass, except to the start of the text.
        """
        cache, end = self._caches.setdefault(request, {}), start + key.shape[2]
        held = cache.get(layer) if start else None
        if held is None or held.end < end:
            size = end - first + max(32, (end - first) // 4)
            keys, values = (new.new_empty(1, new.shape[1], size, new.shape[3]) for new in (key, value))
            fresh = _Buffer(keys, values, first)
            if held is not None:
                fresh.write(first, *held.between(first, start))
            held = cache[layer] = fresh
        held.write(start, key, value)
        return held.between(first, end)


def _bias(first: int, start: int, count: int, window: int | None, like: Tensor) -> Tensor:
    back = torch.arange(start, start + count, device=like.device)[:, None] - torch.arange(
        first, start + count, device=like.device
    )
    hidden = (back < 0) | (back >= window) if window else back < 0
    return like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


def _serving() -> PackedAttention:
    attention: PackedAttention | None = getattr(_active, "attention", None)
    if attention is None:
        raise Error("dspark is running this model on another thread; do not call it until that generation is over")
    return attention


def _mask(*, mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> _Mask | None:
    _serving().mask_windows.add(local_size)
    if mask_function is causal_mask_function:
        return None
    return _Mask(local_size, local_size is not None and _is_sliding(mask_function, local_size))


def _is_sliding(mask_function: Callable[..., Any], window: int) -> bool:
    """Tries the mask on both sides of both edges of a window, from a position where a chunk would begin."""
    zero, query = torch.tensor(0), torch.tensor(2 * window)
    keys = torch.tensor([window, window + 1, 2 * window, 2 * window + 1])
    return bool(mask_function(zero, zero, query, keys).tolist() == [False, True, True, False])


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    attention = _serving()
    is_sliding = isinstance(attention_mask, _Mask) and attention_mask.is_sliding
    has_extras = any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias", "alibi"))
    if has_extras or options.get("dropout") or not (is_sliding or attention_mask is None):
        raise NotPackable("the model's attention is more than a causal softmax")
    window = attention_mask.window if is_sliding else None
    return attention.attend(query, key, value, options.get("scaling"), window), None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
