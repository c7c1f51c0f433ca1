"""From stored answers to batches of blocks. A batch is a pure function of the seed and the step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dspark import _core
from dspark._training.answers import Answer
from dspark._training.backbone import Layout

_GROUP_ANCHORS = 32
_STEP_GROUPS = 12
_BATCH_GROUPS = 3
"""A step is accumulated over batches this small, whose logits stay in the processor's cache."""

Group = tuple[Answer, Tensor]
"""An answer, and some positions in it to draft from."""


@dataclass
class Batch:
    """A blocks of B slots. Slot k of the block at n follows token n + k, and should give token n + k + 1."""

    features: Tensor  # [rows, m·d]
    layout: Layout
    previous: Tensor  # [A, B]
    label: Tensor  # [A, B]
    supervised: Tensor  # [A, B]
    matches: Tensor  # [A, B, 5], from `copy_matches`
    top_ids: Tensor  # [A, B, TOP]
    top_probs: Tensor  # [A, B, TOP]


class Batches:
    """Each pass uses every position of every answer as an anchor once, in groups that share a context."""

    def __init__(self, answers: Sequence[Answer], block: int, seed: int) -> None:
        self._answers = [answer for answer in answers if len(answer.top_ids) > 1]
        self._block, self._seed = block, seed
        self._shuffled: tuple[int, list[Group]] = (0, self._shuffle(0))
        self.steps_per_pass = -(-len(self._shuffled[1]) // _STEP_GROUPS)

    def step(self, step: int) -> list[Batch]:
        number, index = divmod(step, self.steps_per_pass)
        if self._shuffled[0] != number:
            self._shuffled = (number, self._shuffle(number))
        groups = self._shuffled[1][index * _STEP_GROUPS :][:_STEP_GROUPS]
        return [collate(groups[at : at + _BATCH_GROUPS], self._block) for at in range(0, len(groups), _BATCH_GROUPS)]

    def _shuffle(self, number: int) -> list[Group]:
        random = np.random.default_rng([self._seed, number])
        groups: list[Group] = []
        for answer in self._answers:
            anchors = answer.start + random.permutation(len(answer.top_ids) - 1)
            groups += [
                (answer, torch.from_numpy(part)) for part in np.array_split(anchors, -(-len(anchors) // _GROUP_ANCHORS))
            ]
        return [groups[index] for index in random.permutation(len(groups))]


def collate(groups: Sequence[Group], block: int) -> Batch:
    lengths = [int(anchors.max()) for _, anchors in groups]
    slots = []
    for answer, anchors in groups:
        tokens = answer.tokens.long()
        wanted = anchors[:, None] + torch.arange(block)
        at = wanted.clamp(max=len(tokens) - 2)
        matches = torch.from_numpy(_core.copy_matches(tokens))
        ids, probs = (top[at + 1 - answer.start] for top in (answer.top_ids, answer.top_probs))
        slots.append((tokens[at], tokens[at + 1], wanted == at, matches[at], ids.long(), probs.float()))
    features = torch.cat([answer.features()[:length] for (answer, _), length in zip(groups, lengths, strict=True)])
    return Batch(
        features,
        Layout(lengths, [anchors for _, anchors in groups]),
        *map(torch.cat, zip(*slots, strict=True)),
    )
