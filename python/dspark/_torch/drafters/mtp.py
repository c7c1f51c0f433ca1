"""A model's MTP head as a drafter. It drafts a chain, in which each later draft reads the head's own last state."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dspark import _core
from dspark._support import checks
from dspark._torch.caches import LONGEST_ROLLBACK
from dspark._torch.drafters.checkpoint import Checkpoint
from dspark._torch.drafters.mtp_head import MtpHead, Span
from dspark._torch.drafters.parts import check_position
from dspark._torch.target import TorchTarget
from dspark.errors import InvalidArgument

_DEFAULT_DRAFTS = 3
_MOST_WAITING = 32
"""Up to this many rows wait for the next draft's pass. More, as from a prompt, get a pass of their own."""


class _Context:
    """One request's context: `cached` rows in the head's cache, and then those that wait to be read.

    The last row always waits, since the head reads a state together with the token after it.
    """

    def __init__(self, head: MtpHead) -> None:
        self.cache, self.cached = head.new_cache(), 0
        self.states = torch.empty(0, dtype=head.dtype, device=head.device)
        self.tokens = torch.empty(0, dtype=torch.long, device=head.device)

    @property
    def waiting(self) -> int:
        return len(self.tokens)

    def mark_read(self) -> None:
        """Notes that a pass has put the waiting rows, all but the last, into the cache for good."""
        self.cached += self.waiting - 1
        self.states, self.tokens = self.states[-1:].clone(), self.tokens[-1:]

    def roll_back(self) -> None:
        """Drops whatever else passes have put into the cache."""
        if length := self.cache.get_seq_length():
            self.cache.crop(self.cached - length)


class MtpDrafter:
    """Takes one pass of the head for each draft. The first also reads the rows that the last round kept."""

    def __init__(self, target: TorchTarget, checkpoint: Checkpoint, num_drafts: int | None = None) -> None:
        drafts = _DEFAULT_DRAFTS if num_drafts is None else num_drafts
        self.num_drafts = checks.integer("num_drafts", drafts, 1, LONGEST_ROLLBACK - 1)
        self.layer_ids = [target.num_layers - 1]
        self.device = target.results_on
        self._head = MtpHead(target, checkpoint)
        self._contexts: dict[int, _Context] = {}
        self.token_bytes = self._measure_token_bytes(target.hidden_size)

    @torch.no_grad()
    def extend(
        self,
        slots: Sequence[int],
        features: Tensor,
        counts: Sequence[int],
        *,
        tokens: Tensor,
        positions: Sequence[int],
        **_: Any,
    ) -> None:
        all_states = torch.split(features.to(self._head.device, self._head.dtype), list(counts))
        all_tokens = torch.split(tokens.to(self._head.device, torch.long), list(counts))
        for slot, position, states, new_tokens in zip(slots, positions, all_states, all_tokens, strict=True):
            context = self._contexts.get(slot) or _Context(self._head)
            check_position(slot, position, context.cached + context.waiting)
            context.states = torch.cat([context.states, states])
            context.tokens = torch.cat([context.tokens, new_tokens])
            self._contexts[slot] = context
        if behind := [self._contexts[slot] for slot in slots if self._contexts[slot].waiting > _MOST_WAITING]:
            self._catch_up(behind)

    @torch.no_grad()
    def propose(self, slots: Sequence[int], anchors: Tensor, params: Any) -> _core.Draft:
        contexts = [self._context_of(slot) for slot in slots]
        positions = [context.cached + context.waiting + 1 for context in contexts]
        states = torch.empty(0)

        def step(depth: int, previous: Tensor) -> Tensor:
            nonlocal states
            previous = previous.to(self._head.device, torch.long)
            if depth == 0:
                states = self._read_to_anchors(contexts, previous)
            else:
                states = self._head.run([Span(context.cache, 1) for context in contexts], states, previous)
            return self._head.vocabulary.logits(states).to(self.device, torch.float32)

        try:
            return _core.Draft.sample(step, anchors, params, self.num_drafts, positions=positions)
        finally:
            for context in contexts:
                context.roll_back()

    def release(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._contexts.pop(slot, None)

    def _context_of(self, slot: int) -> _Context:
        context = self._contexts.get(slot)
        if context is None or not context.waiting:
            raise InvalidArgument(f"slot {slot} has no context, and an MTP head drafts from one; call extend first")
        return context

    def _read_to_anchors(self, contexts: Sequence[_Context], anchors: Tensor) -> Tensor:
        """Runs all the waiting rows, the last with its request's anchor, and returns the states of those last rows."""
        counts = [context.waiting for context in contexts]
        tokens = [torch.cat([context.tokens[1:], anchors[index, None]]) for index, context in enumerate(contexts)]
        spans = [Span(context.cache, context.waiting) for context in contexts]
        states = self._head.run(spans, torch.cat([context.states for context in contexts]), torch.cat(tokens))
        for context in contexts:
            context.mark_read()
        return torch.stack([rows[-1] for rows in torch.split(states, counts)])

    def _catch_up(self, contexts: Sequence[_Context]) -> None:
        spans = [Span(context.cache, context.waiting - 1) for context in contexts]
        states = torch.cat([context.states[:-1] for context in contexts])
        try:
            self._head.run(spans, states, torch.cat([context.tokens[1:] for context in contexts]))
            for context in contexts:
                context.mark_read()
        finally:
            for context in contexts:
                context.roll_back()

    @torch.no_grad()
    def _measure_token_bytes(self, hidden_size: int) -> int:
        """Returns the size of a cache of one row. Families differ in what they cache, and some compress it."""
        head, cache = self._head, self._head.new_cache()
        state = torch.zeros(1, hidden_size, dtype=head.dtype, device=head.device)
        head.run([Span(cache, 1)], state, torch.zeros(1, dtype=torch.long, device=head.device))
        return _tensor_bytes(vars(cache.layers[0]))


def _tensor_bytes(held: Any) -> int:
    if isinstance(held, dict):
        return sum(map(_tensor_bytes, held.values()))
    return held.nbytes if isinstance(held, Tensor) and held.is_floating_point() else 0
