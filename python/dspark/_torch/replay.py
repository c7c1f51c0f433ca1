"""The passes of `generate`, for models whose text depends on which tokens share a pass.

For most models it does not, so the engine may cut a prompt into chunks and verify drafts in blocks. But LongRoPE and
dynamic RoPE rotate by a pass's last position, bidirectional attention sees all of a pass, and a window that only the
cache enforces does not hold within one. The text of such a model is that of `generate`'s passes: the whole prompt,
and then a token at a time. A model whose state cannot be rolled back gets those passes too.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dspark._torch.runner import Output, Runner
from dspark._torch.states import NewState
from dspark._torch.text import CachedText


@dataclass(frozen=True)
class PassRule:
    """How a model's results depend on its passes."""

    free_length: int
    """Up to this many tokens, any passes give the same result."""
    token_by_token: bool
    """Whether every token of the answer beyond that needs its own pass. Under LongRoPE it does not."""
    restarts: bool = False
    """Whether `generate` runs the whole text again when it outgrows `free_length`, as it does for Phi."""
    whole_prompt: bool = False
    """Whether the first pass must be the prompt and no more, even though the answer's tokens may share passes."""

    def first_pass(self, prompt_length: int | None) -> int | None:
        """Returns how many tokens must share the first pass, or None if that depends on the rest of the prompt."""
        if prompt_length is not None and prompt_length <= self.free_length:
            return self.free_length + 1 if self.restarts else self.free_length
        return prompt_length if self.token_by_token or self.whole_prompt else self.free_length + 1


class Replay:
    """Computes one request's rows beyond the free length."""

    def __init__(self, runner: Runner, rule: PassRule, new_state: NewState) -> None:
        self._runner, self._rule = runner, rule
        self._text = CachedText(runner, new_state)
        self.tokens: list[int] = []
        self._cached = 0

    def record(self, start: int, tokens: list[int]) -> None:
        """Replaces the text from `start` on."""
        self.tokens[start:] = tokens
        self._cached = min(self._cached, start)

    def run(self, start: int, logits: int, prompt_length: int | None, layer_ids: Sequence[int]) -> Output:
        """Returns the rows from `start` to the end of the text, the last `logits` of them with logits."""
        end, first_pass = len(self.tokens), self._rule.first_pass(prompt_length)
        if first_pass is None or first_pass > end:
            return self._postponed(end - start, layer_ids)
        self._cached = self._text.rewind(self._cached if self._cached >= first_pass else 0)
        parts = []
        while (begin := self._cached) < end:
            stop = first_pass if begin == 0 else begin + 1 if self._rule.token_by_token else end
            wanted = max(0, stop - max(begin, end - logits))
            output = self._text.run(begin, self.tokens[begin:stop], wanted, layer_ids)
            parts.append(Output(output.logits, output.features[max(0, start - begin) :]))
            self._cached = stop
        return Output.join(parts)

    def _postponed(self, rows: int, layer_ids: Sequence[int]) -> Output:
        """Stands for a chunk of a prompt that will be run whole. Only a drafter reads it, so zeros do no harm."""
        runner = self._runner
        like = torch.empty(0, dtype=runner.model.dtype, device=runner.model.device)
        return Output(like.new_zeros(0, runner.vocab_size), like.new_zeros(rows, len(layer_ids) * runner.hidden_size))
