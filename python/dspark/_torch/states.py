"""What a model remembers of one request's text, and the ways to take tokens back from that."""

# transformers does not annotate all the methods of its caches.
# mypy: allow-untyped-calls

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from transformers import DynamicCache

from dspark._torch.caches import LONGEST_ROLLBACK, RewindableCache
from dspark._torch.runner import Output, Pass, Runner


class State(ABC):
    """One request's cache."""

    longest_pass: int | None = None
    """The most rows that a pass may have, if it is not the first."""

    def __init__(self, runner: Runner, cache: Any) -> None:
        self._runner, self.cache = runner, cache

    @abstractmethod
    def rewind(self, length: int) -> bool:
        """Forgets all but the first `length` tokens. It returns False if it cannot, and is then of no more use."""

    def run(self, rows: Pass) -> Output:
        """Adds the rows of a pass, which must follow a `rewind` to the first of them."""
        return self._runner.run(rows, self.cache)


NewState = Callable[[Runner], State]


class KeysAndValues(State):
    """The state of a model that has only attention. Cutting it short is enough, even after a pass that failed."""

    def __init__(self, runner: Runner, prefix: DynamicCache | None = None) -> None:
        super().__init__(runner, RewindableCache(DynamicCache(config=runner.config) if prefix is None else prefix))

    def rewind(self, length: int) -> bool:
        return bool(self.cache.rewind(length))


class RecordedState(State):
    """Recurrent, convolutional or compressed state, whose past transformers records during a pass.

    `crop` goes back to one of the recorded states and drops the others, so only the last pass can be undone. A pass
    that fails leaves some layers ahead of others, and cannot be undone at all.
    """

    def __init__(self, runner: Runner, *, is_stepwise: bool = False) -> None:
        """With `is_stepwise`, every row after the first pass is recorded, so transformers runs them one by one.

        That is for a model whose scan over many rows is no substitute for its steps. Mamba's, for one, always starts
        from an empty state.
        """
        super().__init__(runner, DynamicCache(config=runner.config))
        self._is_stepwise = is_stepwise
        self.longest_pass = LONGEST_ROLLBACK if is_stepwise else None
        self._length = 0
        self._reachable = range(1)
        """The lengths that it can go back to. There are none while the cache is being changed."""

    def rewind(self, length: int) -> bool:
        if length not in self._reachable:
            return False
        self._reachable = range(0)
        if self._length:
            self.cache.crop(length - self._length)
        self._length, self._reachable = length, range(length, length + 1)
        return True

    def run(self, rows: Pass) -> Output:
        recorded, end = self._rows_to_record(rows), self._length + len(rows.positions)
        self._reachable = range(0)
        self.cache.activate_past_recording(recurrent_states_to_keep=recorded)
        output = super().run(rows)
        # Mamba's steps overwrite the state that a pass starts from before transformers has recorded it.
        shortest = max(end - recorded, self._length + 1) if self._is_stepwise else end - recorded
        self._length, self._reachable = end, range(shortest, end + 1)
        return output

    def _rows_to_record(self, rows: Pass) -> int:
        """Returns how many of the last rows may have to be taken back. Each costs a copy of the recurrent state."""
        if self._is_stepwise and self._length:
            return len(rows.positions)
        # An anchor and its drafts have logits. So do the rows of a prompt that is scored, which are all kept.
        if len(rows.wanted) > LONGEST_ROLLBACK or len(rows.wanted) == rows.end:
            return 0
        # An anchor is taken back only with its whole pass, when a round is run again.
        return len(rows.wanted) if len(rows.wanted) == len(rows.positions) else max(0, len(rows.wanted) - 1)


class Attribute(NamedTuple):
    """An attribute of one of the model's modules."""

    module_name: str
    name: str


class ForwardOnlyState(State):
    """Any state that `generate` can carry from one pass to the next. No token can be taken back from it."""

    def __init__(self, runner: Runner, attributes: Sequence[Attribute] = ()) -> None:
        """`attributes` are where the model keeps state outside its cache, as RecurrentGemma does."""
        super().__init__(runner, None if runner.makes_own_cache else DynamicCache(config=runner.config))
        self.attributes: dict[Attribute, Any] = dict.fromkeys(attributes)
        self._length: int | None = 0
        """This is None while the state is being changed."""

    def rewind(self, length: int) -> bool:
        return length == self._length

    def run(self, rows: Pass) -> Output:
        self._length = None
        models_own = self._exchange(self.attributes)
        try:
            output, returned = self._runner.run_for_cache(rows, self.cache)
        finally:
            self.attributes = self._exchange(models_own)
        self.cache = self.cache if returned is None else returned
        self._length = rows.end
        return output

    def _exchange(self, values: dict[Attribute, Any]) -> dict[Attribute, Any]:
        """Sets attributes of the model's modules, and returns the values that they had."""
        previous = {}
        for attribute, value in values.items():
            module = self._runner.inner.get_submodule(attribute.module_name)
            previous[attribute] = getattr(module, attribute.name)
            setattr(module, attribute.name, value)
        return previous
