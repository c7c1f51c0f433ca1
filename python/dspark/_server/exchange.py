"""One request for text, from its place in the queue to its last byte."""

import asyncio
import logging
import time
import traceback
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from dspark._generation.answers import Answer, AnswerStream
from dspark._generation.pipeline import Pipeline
from dspark._generation.results import Delta, Stats
from dspark._server.errors import ApiError, blaming, json_response, to_json
from dspark._server.metrics import Metrics
from dspark._server.replies import Reply
from dspark._server.settings import MAX_CHOICES

_CHUNK_SECONDS = 0.05
"""A stream's rounds are sent together if they are faster than this. Each chunk takes processor time from the model."""
_UNSTREAMED_SECONDS = 1.0
"""A reply that is not streamed collects its deltas this often, to keep the metrics current."""
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold the chunks back.
]

_logger = logging.getLogger("dspark.server")


class Queue:
    """Counts the answers that the server has taken on. Only the event loop uses it."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._taken = capacity, 0

    @contextmanager
    def holding(self, answers: int) -> Iterator[None]:
        if answers > (most := min(self._capacity, MAX_CHOICES)):
            raise ApiError(400, f"n times the prompts is {answers}, and the limit is {most}; ask for fewer", param="n")
        if self._taken + answers > self._capacity:
            raise ApiError(429, "the server's queue is full; try again shortly", code="rate_limit_exceeded")
        self._taken += answers
        try:
            yield
        finally:
            self._taken -= answers


class Exchange(Response):
    """A response that does all its work while it is being sent, so that a disconnect at any moment ends that work."""

    def __init__(self, reply: Reply, pipeline: Pipeline, queue: Queue, metrics: Metrics) -> None:
        super().__init__()
        self._reply, self._pipeline, self._queue, self._metrics = reply, pipeline, queue, metrics
        self._arrived = time.monotonic()
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so all that is left to receive is the disconnect.
        work, disconnect = asyncio.ensure_future(self._respond(scope, receive, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            disconnect.cancel()
        await asyncio.wait([work])
        usage = self._reply.usage()
        scope["state"]["summary"] = (
            f"{self._reply.id}, {usage['prompt_tokens']} prompt tokens, {usage['completion_tokens']} generated"
        )

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._queue.holding(self._reply.body.choices):
                answers = await asyncio.to_thread(self._reply.prepare)
                async with aclosing(self._progress(answers)) as progress:
                    if self._reply.body.stream:
                        return await self._stream(progress, send)
                    async for _ in progress:
                        pass
                # With log-probabilities, a long reply would stall every other stream.
                is_large = self._reply.body.wanted_logprobs is not None
                response = await asyncio.to_thread(self._whole) if is_large else self._whole()
                await response(scope, receive, send)
        except Exception as error:
            refusal = error if isinstance(error, ApiError) else self._unexpected(error)
            if self._is_streaming:
                await _send_events(send, [refusal.body()], is_last=True)
            else:
                await refusal.response()(scope, receive, send)

    def _whole(self) -> Response:
        return json_response(self._reply.whole())

    async def _stream(self, progress: AsyncIterator[None], send: Send) -> None:
        async for _ in progress:
            if not self._is_streaming:
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                self._is_streaming = True
            await _send_events(send, self._reply.chunks(), is_last=False)
        await _send_events(send, self._reply.last_chunks(), is_last=True)

    async def _progress(self, answers: list[Answer]) -> AsyncGenerator[None, None]:
        """Has the answers written. It yields once they are queued, and then whenever the reply has grown."""
        with blaming(None):
            stream = AnswerStream(self._pipeline, answers)
        patience = _CHUNK_SECONDS if self._reply.body.stream else _UNSTREAMED_SECONDS
        counted: dict[int, Stats] = {}
        try:
            yield
            while stream.caller.unfinished:
                with blaming(None):
                    deltas = await stream.receive(patience if len(counted) == len(answers) else 0)
                self._count(deltas, counted)
                for delta in deltas:
                    self._check(delta, answers[delta.index])
                self._reply.add(deltas)
                yield
        finally:
            self._metrics.count_aborted(stream.caller.unfinished)
            stream.caller.leave()

    def _count(self, deltas: Iterable[Delta], counted: dict[int, Stats]) -> None:
        by_answer: defaultdict[int, list[Delta]] = defaultdict(list)
        for delta in deltas:
            by_answer[delta.index].append(delta)
        for index, own in by_answer.items():
            self._metrics.count(own, counted.get(index), time.monotonic() - self._arrived)
            counted[index] = own[-1].stats

    def _check(self, delta: Delta, answer: Answer) -> None:
        if delta.finish_reason not in ("error", "abort"):
            return
        if delta._culprit == "logits" and answer.request.grammar:
            raise ApiError(400, str(delta.error))
        # The model sees no text, so its errors quote none.
        reason = delta.error or "it was aborted"
        _logger.error("%s failed in the engine: %s", self._reply.id, reason)
        raise ApiError(500, f"generation failed: {reason}")

    def _unexpected(self, error: Exception) -> ApiError:
        # The exception's message may quote the prompt, so only its place is logged.
        place = "".join(traceback.format_tb(error.__traceback__))
        _logger.error("%s failed with %s:\n%s", self._reply.id, type(error).__name__, place)
        return ApiError(500, f"dspark failed unexpectedly; the server's log says where, under {self._reply.id}")


async def _send_events(send: Send, events: Iterable[Any], *, is_last: bool) -> None:
    text = "".join(f"data: {to_json(event)}\n\n" for event in events) + ("data: [DONE]\n\n" if is_last else "")
    if text:
        await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})
