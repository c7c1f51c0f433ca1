"""One request's passes through the model's own attention, with a state of its own."""

from collections.abc import Sequence

from torch import Tensor

from dspark._torch.runner import Output, Pass, Runner
from dspark._torch.states import KeysAndValues, NewState, State

_CATCH_UP_ROWS = 256
"""A text that has to be read again is read in passes of this many rows."""


class CachedText:
    """A text that can go on from any of its positions.

    Its state can usually be rewound to that position. Where it cannot, as after a pass that failed halfway through a
    recurrent model, the text is read again from its beginning.
    """

    def __init__(self, runner: Runner, new_state: NewState) -> None:
        self._runner, self._new_state = runner, new_state
        virtual = runner.virtual_tokens.current() if runner.virtual_tokens else None
        self._embeddings = virtual if isinstance(virtual, Tensor) else None
        self._prefix = virtual if self._embeddings is None else None
        self._offset = 0
        """How many virtual tokens stand before the text."""
        if virtual is not None:
            self._offset = virtual.shape[1] if isinstance(virtual, Tensor) else virtual.get_seq_length()
        self._tokens: list[int] = []
        self._cached = 0
        """How many of the tokens have been through a pass that ended."""
        self.state = self._empty_state()

    def rewind(self, length: int) -> int:
        """Forgets the text from `length` on, or else all of it. Returns how many tokens are still cached."""
        self._cached = min(self._cached, length)
        if not (self._cached and self.state.rewind(self._offset + self._cached)):
            self._cached = 0
            self.state = self._empty_state()
        return self._cached

    def run(self, start: int, tokens: list[int], logits: int, layer_ids: Sequence[int]) -> Output:
        """Forgets the text from `start` on, and runs `tokens`. The last `logits` of them get logits."""
        self._tokens[start:] = tokens
        for begin in range(self.rewind(start), start, _CATCH_UP_ROWS):
            self._extend(begin, min(begin + _CATCH_UP_ROWS, start), 0, [])
        return self._extend(start, start + len(tokens), logits, layer_ids)

    def _empty_state(self) -> State:
        return self._new_state(self._runner) if self._prefix is None else KeysAndValues(self._runner, self._prefix)

    def _extend(self, start: int, end: int, logits: int, layer_ids: Sequence[int]) -> Output:
        """Runs the tokens from `start` to `end`, in as few passes as the state allows."""
        longest = (self.state.longest_pass if start else None) or end - start
        parts = []
        # The cuts are counted from the end, so that the drafts all fall in the last pass, which can be undone.
        for stop in reversed(range(end, start, -longest)):
            wanted = max(0, stop - max(start, end - logits))
            parts.append(self._run_pass(start, stop, wanted, layer_ids))
            start = stop
        return Output.join(parts)

    def _run_pass(self, start: int, end: int, logits: int, layer_ids: Sequence[int]) -> Output:
        tokens, positions, embeddings = self._tokens[start:end], range(self._offset + start, self._offset + end), None
        if start == 0 and self._embeddings is not None and self._runner.virtual_tokens:
            positions, embeddings = range(positions.stop), self._runner.virtual_tokens.before(self._embeddings, tokens)
        self.state.rewind(positions.start)  # This drops what was recorded for undoing the last pass.
        wanted = range(len(positions) - logits, len(positions))
        output = self.state.run(Pass(tokens, positions, wanted, layer_ids, embeddings))
        self._cached = end
        return Output(output.logits, output.features[-len(tokens) :])
