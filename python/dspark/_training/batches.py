"""From stored answers to batches of blocks. A batch is a pure function of the seed and the step."""

import itertools
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from dspark import _core
from dspark._loading.drafters import DrafterSpec
from dspark._training.answers import Record, StoredAnswer
from dspark._training.backbone import Packing


class _StepSize(NamedTuple):
    groups: int
    anchors_per_group: int


_SPAN = 256
"""A group's anchors lie this close together, so that under a window they need little context."""
_SMALL, _USUAL, _LARGE = _StepSize(6, 32), _StepSize(12, 32), _StepSize(40, 64)
_FEW_TOKENS = 200_000
"""A run with fewer tokens is short of steps, and takes small ones."""
MANY_TOKENS = 1_000_000
"""A run with more tokens can take large steps, which on a GPU cost little more than the usual ones."""
_CPU_BATCH_GROUPS = 3
"""On a CPU a step is accumulated over batches this small, whose logits stay in the processor's cache."""
_CPU_ROWS = 64
"""On a CPU a batch's context is padded to a multiple of this, since bfloat16 products are compiled for each shape."""


class AnchorGroup(NamedTuple):
    """An answer, and some positions in it to draft from."""

    record: Record
    anchors: Tensor


@dataclass
class Batch:
    """A blocks of K drafts. Draft k of the block at n follows token n + k, and should be token n + k + 1."""

    packing: Packing
    features: Tensor  # [rows, m·d]
    previous: Tensor  # [A, K]
    label: Tensor  # [A, K]
    supervised: Tensor  # [A, K]
    matches: Tensor  # [A, K, 5], from `copy_matches`
    top_ids: Tensor  # [A, K, top]
    top_probs: Tensor  # [A, K, top]


class Batches:
    """Each epoch uses every position of every answer as an anchor once, in groups that share a context."""

    def __init__(
        self,
        answers: Sequence[StoredAnswer],
        spec: DrafterSpec,
        seed: Sequence[int],
        device: torch.device,
        run_tokens: float = 0,
        large_steps: bool = False,
    ) -> None:
        self._answers, self._spec, self._seed, self._device = answers, spec, seed, device
        self._step_size = _LARGE if large_steps else _SMALL if run_tokens < _FEW_TOKENS else _USUAL
        self._epoch, self._shuffled = 0, self._shuffle(0)
        self.steps_per_epoch = -(-len(self._shuffled) // self._step_size.groups)

    def steps(self, first: int) -> Generator[list[Batch], None, None]:
        """Yields every step from `first` on. While a GPU takes one, a thread reads the next."""
        if self._device.type == "cpu":
            yield from map(self.step, itertools.count(first))
        with ThreadPoolExecutor(1) as pool:
            coming = pool.submit(self.step, first)
            for step in itertools.count(first + 1):
                ready, coming = coming, pool.submit(self.step, step)
                yield ready.result()

    def step(self, step: int) -> list[Batch]:
        epoch, index = divmod(step, self.steps_per_epoch)
        if self._epoch != epoch:
            self._epoch, self._shuffled = epoch, self._shuffle(epoch)
        chosen = self._shuffled[index * self._step_size.groups :][: self._step_size.groups]
        groups = [AnchorGroup(answer.read(), torch.from_numpy(anchors)) for answer, anchors in chosen]
        size = _CPU_BATCH_GROUPS if self._device.type == "cpu" else len(groups)
        return [self.collate(groups[at : at + size]) for at in range(0, len(groups), size)]

    def collate(self, groups: Sequence[AnchorGroup]) -> Batch:
        spec, device = self._spec, self._device
        contexts, anchors_in_them, by_depth = [], [], []
        for record, anchors in groups:
            first = max(int(anchors.min()) - spec.window, 0) if spec.window and all(spec.sliding) else 0
            contexts.append(record.features[first : int(anchors.max())])
            anchors_in_them.append(anchors - first)
            tokens = record.tokens.long()
            wanted = anchors[:, None] + torch.arange(spec.num_drafts)
            at = wanted.clamp(max=len(tokens) - 2)
            matches = torch.from_numpy(_core.copy_matches(tokens[: int(at.max()) + 1]))
            ids, logprobs = (top[at + 1 - record.start] for top in (record.top_ids, record.top_logprobs))
            by_depth.append(
                {
                    "previous": tokens[at],
                    "label": tokens[at + 1],
                    "supervised": wanted == at,
                    "matches": matches[at],
                    "top_ids": ids.long(),
                    "top_probs": logprobs.float().exp(),
                }
            )
        if device.type == "cpu":
            contexts[-1] = pad(contexts[-1], (0, 0, 0, -sum(map(len, contexts)) % _CPU_ROWS))
        return Batch(
            Packing(list(map(len, contexts)), anchors_in_them, padded=device.type != "cpu"),
            torch.cat([context.to(device) for context in contexts]).float(),
            **{name: torch.cat([each[name] for each in by_depth]).to(device) for name in by_depth[0]},
        )

    def _shuffle(self, epoch: int) -> list[tuple[StoredAnswer, NDArray[np.int64]]]:
        random = np.random.default_rng([*self._seed, epoch])
        groups = [
            (answer, anchors)
            for answer in self._answers
            for span in _pieces(answer.start + np.arange(answer.length - 1), _SPAN)
            for anchors in _pieces(random.permutation(span), self._step_size.anchors_per_group)
        ]
        return [groups[index] for index in random.permutation(len(groups))]


def _pieces(values: NDArray[np.int64], most: int) -> list[NDArray[np.int64]]:
    return np.array_split(values, -(-len(values) // most))
