"""One caller's requests in an engine that others may be using too."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from dspark import _core
from dspark._generation.params import SamplingParams, for_each
from dspark._generation.processors import BoundProcessor
from dspark._generation.results import Delta
from dspark.errors import InvalidArgument

_mailboxes = itertools.count(1)


class Request(NamedTuple):
    token_ids: Any
    params: SamplingParams
    stop_when: Callable[[list[int]], bool] | None = None
    scored: int = 0
    """In a mailbox that keeps features: how many of the prompt's last tokens get logprobs too."""


class Submission:
    """A request as the engine takes it, with processors of its own."""

    def __init__(self, request: Request, refusals: list[InvalidArgument]) -> None:
        self.token_ids, self.params = request.token_ids, request.params
        self.stop_when, self.scored = request.stop_when, request.scored
        self.processors = [BoundProcessor(processor, refusals) for processor in request.params.logits_processors]


def submission_of(token_ids: Any, params: object, default: SamplingParams | None) -> Submission:
    """Takes the arguments of `llm.engine.add`, whose caller learns of a refusal from the request's `error`."""
    return Submission(Request(token_ids, for_each(params, 1, default)[0]), [])


def cut_off(deadline: float, least: int) -> Callable[[list[int]], bool]:
    """A `stop_when` that ends a request after the deadline, once it has `least` tokens with its prompt."""
    return lambda tokens: len(tokens) >= least and time.monotonic() > deadline


class Mailbox:
    """Leaving its `with` block, or dropping it, aborts whatever is unfinished."""

    def __init__(self, engine: _core.Engine, *, trace: bool = False, keep_features: bool = False) -> None:
        self._engine = engine
        self._id = next(_mailboxes)
        self._options = (trace, keep_features)
        self._refusals: list[InvalidArgument] = []
        self.unfinished = 0

    def add(self, requests: Sequence[Request]) -> list[int]:
        ids = self._engine._add(self._id, [Submission(request, self._refusals) for request in requests], *self._options)
        self.unfinished += len(ids)
        return ids

    def receive(self) -> list[Delta]:
        """What is new, after running one round if nothing was."""
        deltas = self._engine._receive(self._id)
        self.unfinished -= sum(delta.finish_reason is not None for delta in deltas)
        if self._refusals:
            raise self._refusals[0]
        return deltas

    def deltas(self) -> Iterator[Delta]:
        with self:
            while self.unfinished:
                yield from self.receive()

    def run(self, requests: Iterable[Request], window: int) -> Iterator[tuple[int, list[Delta]]]:
        """Keeps `window` requests in the engine, and yields each one's index and deltas as it finishes."""
        numbered = enumerate(requests)
        running: dict[int, tuple[int, list[Delta]]] = {}
        with self:
            while True:
                if batch := list(itertools.islice(numbered, window - self.unfinished)):
                    ids = self.add([request for _, request in batch])
                    running |= {id_: (index, []) for id_, (index, _) in zip(ids, batch, strict=True)}
                if not running:
                    return
                for delta in self.receive():
                    running[delta.request_id][1].append(delta)
                    if delta.finish_reason:
                        yield running.pop(delta.request_id)

    def __enter__(self) -> "Mailbox":
        return self

    def __exit__(self, *_: object) -> None:
        self._engine._close(self._id)

    def __del__(self) -> None:
        if self.unfinished:
            self._engine._close(self._id)
