"""One caller's requests, in an engine that others may be using too."""

import itertools
import logging
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from dspark._generation.engine.context import CallerContext
from dspark._generation.engine.handle import Handle, ending_daemons_quietly
from dspark._generation.engine.requests import Request, Submission
from dspark._generation.processors import SharedProcessorState
from dspark._generation.results import Delta, DeltaRecord, Stats
from dspark._generation.trace import Round
from dspark.errors import InvalidArgument

Style = Literal["shared", "inline", "stepped"]
"""How a caller's rounds are run, and which failures are raised instead of ending a request with an `error`.

- "shared": on the engine's thread. Arguments that turn out to be wrong are raised.
- "inline": on the caller's own thread while nobody else has requests, one round for each `receive`. Every exception
  of the model or a callback is raised. This is for jobs that time rounds, and for `model.generate`.
- "stepped": on the engine's thread, one round for each `receive`. This is for `Engine.step`.
"""

_PATIENCE = 0.25
"""If the drafter needs the GIL in every round, a caller that wants only whole answers is woken this seldom."""

_logger = logging.getLogger("dspark")


class Caller:
    """Leaving its `with` block, or dropping it, aborts whatever is unfinished.

    Attributes:
        unfinished: How many of its requests' last deltas it has not received.
    """

    @ending_daemons_quietly()
    def __init__(self, handle: Handle, style: Style, *, trace: bool = False, keep_features: bool = False) -> None:
        self.handle, self._style, self._trace, self._keep_features = handle, style, trace, keep_features
        # A PyTorch model is the user's too, so it must be at rest whenever they are not waiting for it.
        self._runs_ahead = style == "shared" and not handle.has_python_target
        self._core = handle.core.caller("inline" if style == "inline" else "ahead" if self._runs_ahead else "on demand")
        self._callbacks: dict[int, list[Callable[..., Any]]] = {}
        self._undelivered: list[Delta] = []
        self._reported: set[object] = set()
        self.unfinished = 0

    @ending_daemons_quietly()
    def add(self, requests: Sequence[Request]) -> list[int]:
        """Queues all the requests and returns their ids, or fails and queues none."""
        context = CallerContext(self.handle.device) if any(request.has_callbacks for request in requests) else None
        submissions = [Submission(request, context, self.handle.grammars) for request in requests]
        self._capture_scope()
        ids = self._core.add(submissions, self._trace, self._keep_features)
        self._callbacks |= {id_: each.callbacks for id_, each in zip(ids, submissions, strict=True) if each.callbacks}
        self.unfinished += len(ids)
        return ids

    def forget(self, request_id: int) -> None:
        """Lets go of the callbacks of a request that is over."""
        self._callbacks.pop(request_id, None)

    def has_unfinished(self) -> bool:
        return self._core.has_unfinished() or bool(self._undelivered)

    @ending_daemons_quietly()
    def receive(self, patience: float = 0) -> list[Delta]:
        """Returns what is new. A "shared" caller waits until there is something, and the others for one round.

        For `patience` seconds a "shared" caller's deltas gather, unless one ends a request.
        """
        if not self._runs_ahead:
            self._capture_scope()
        return self._read(self._core.receive(patience) if self._style == "shared" else self._core.step())

    def deltas(self) -> Iterator[Delta]:
        """Yields deltas until every request is over, and then closes."""
        with self:
            while self.unfinished:
                yield from self.receive()

    async def receive_async(self, patience: float = 0) -> list[Delta]:
        """Returns what is new, as `receive` does. It holds no thread while it waits, and never blocks the event loop.

        `patience` saves waking the loop for every round.
        """
        await self.handle.notifier().wait(self._core, patience)
        return self._read(self._core.take())

    def leave(self) -> None:
        """Aborts whatever is unfinished, without waiting for the round to end."""
        self._core.leave()
        self._callbacks.clear()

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
                for delta in self.receive(_PATIENCE if self.handle.has_python_drafter else 0):
                    running[delta.request_id][1].append(delta)
                    if delta.finish_reason:
                        yield running.pop(delta.request_id)

    def __enter__(self) -> "Caller":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A generator may be dropped anywhere, even inside a round, so that alone does not wait for the round to end.
        if kind is GeneratorExit:
            self.leave()
        else:
            self._core.close()
            self._callbacks.clear()

    def _capture_scope(self) -> None:
        context = CallerContext(self.handle.device) if self.handle.calls_python else None
        self._core.set_scope(context, context.batch_key if context and self.handle.has_python_target else 0)

    def _read(self, records: Sequence[DeltaRecord]) -> list[Delta]:
        """Turns the core's records into deltas. If one holds an exception to raise, they wait for the next call."""
        for record in records:
            self._undelivered.append(_delta(record))
            if record["finish_reason"]:
                self.unfinished -= 1
                self.forget(record["request_id"])
        for record in records:
            if record["drafter_error"] is not None:
                self._report(record["drafter_error"])
            if record["exception"] is not None and self._must_raise(record["exception"], record["culprit"]):
                raise record["exception"]
        deltas, self._undelivered = self._undelivered, []
        return deltas

    def _report(self, problem: BaseException) -> None:
        """Logs each kind of failure of the drafter once. An interruption is no failure, and is raised."""
        if not isinstance(problem, Exception):
            raise problem
        # A message may hold other numbers in each round, so failures are told apart by their tracebacks. The core's
        # have none, and go by their words.
        origin = tuple((frame.f_code, line) for frame, line in traceback.walk_tb(problem.__traceback__))
        words = "".join(filter(str.isalpha, str(problem)))
        if (kind := (type(problem), origin or words)) not in self._reported:
            self._reported.add(kind)
            message = "the drafter failed, so requests go on without drafts: %s"
            _logger.warning(message, problem, exc_info=problem if origin else None)

    def _must_raise(self, exception: BaseException, culprit: str | None) -> bool:
        if culprit == "schedule" or not isinstance(exception, Exception):
            return True
        if self._style == "inline":
            return culprit != "logits"
        # The model may refuse any argument. From a callback, only a shared processor is the caller's mistake.
        wrong_argument = InvalidArgument if culprit == "target" else SharedProcessorState
        return self._style == "shared" and isinstance(exception, wrong_argument)


def _delta(record: DeltaRecord) -> Delta:
    return Delta(
        request_id=record["request_id"],
        text=record["text"],
        token_ids=record["token_ids"],
        finish_reason=record["finish_reason"],
        error=record["error"],
        logprobs=record["logprobs"],
        stats=Stats(**record["stats"]),
        prompt_tokens=record["prompt_tokens"],
        _trace=[Round(**fields) for fields in record["trace"]],
        _features=record["features"],
        _culprit=record["culprit"],
    )
