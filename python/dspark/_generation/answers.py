"""From prompts to the engine's requests, and from its deltas back to each answer's text, reasoning and tool calls."""

import hashlib
from collections.abc import Generator, Sequence
from dataclasses import replace

from dspark._generation.engine import Request
from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import Pipeline
from dspark._generation.results import Delta, ToolCall
from dspark._text.answers.formats.base import Call
from dspark._text.answers.layout import AnswerLayout
from dspark._text.answers.reader import AnswerReader
from dspark._text.chat_prompt import EncodedPrompt

_CALL_ID_LENGTH = 9
"""Mistral's templates take no other length, and only letters and digits."""


class Answer:
    """One request, and the reader of what it writes."""

    def __init__(self, request: Request, layout: AnswerLayout, index: int) -> None:
        self.request, self._index = request, index
        self._reader = AnswerReader(layout) if layout.tags else None
        self._calls: list[Call] = []

    def read(self, delta: Delta) -> Delta:
        """Takes the request's deltas in order, and returns each with its text taken apart."""
        if self._reader is None:
            return replace(delta, index=self._index) if self._index else delta
        parts = self._reader.feed(delta.text, is_final=delta.finish_reason is not None)
        calls = list(map(self._with_id, parts.calls))
        return replace(delta, index=self._index, text=parts.text, reasoning=parts.reasoning, tool_calls=calls)

    def _with_id(self, call: Call) -> ToolCall:
        """Gives a call an id that is unique within its conversation, and is the same whenever the answer is."""
        self._calls.append(call)
        call_id = _digest(self.request.token_ids, self._index, self._calls).hex()[:_CALL_ID_LENGTH]
        return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def answers_to(pipeline: Pipeline, prompt: EncodedPrompt, params: SamplingParams, first_index: int = 0) -> list[Answer]:
    """Returns the `n` answers to a prompt. This compiles their grammar, which may take a moment."""
    grammar = pipeline.grammars.compile(params, prompt.layout)
    shown = [pipeline.tokenizer.tags[tag] for tag in prompt.layout.tags if tag in pipeline.tokenizer.tags]
    requests = (
        Request(prompt.token_ids, each, grammar=grammar, shown_tokens=shown) for each in _params_of_each(params)
    )
    return [Answer(request, prompt.layout, index) for index, request in enumerate(requests, first_index)]


def _params_of_each(params: SamplingParams) -> list[SamplingParams]:
    """Returns params for each of `n` answers. The first keeps the seed, and no other shares one with a nearby seed."""
    if params.n == 1:
        return [params]
    first = replace(params, n=1)
    if params.seed is None:
        return [first] * params.n
    seeds = (int.from_bytes(_digest(params.seed, index)[:7], "little") for index in range(1, params.n))
    return [first, *(replace(first, seed=seed) for seed in seeds)]


def _digest(*values: object) -> bytes:
    return hashlib.sha256(ascii(values).encode()).digest()


class AnswerStream:
    """Answers that are being written, as one caller of the engine. Dropping it aborts those that are unfinished."""

    def __init__(self, pipeline: Pipeline, answers: Sequence[Answer]) -> None:
        self.caller = pipeline.engine.caller()
        ids = self.caller.add([answer.request for answer in answers])
        self._answers = dict(zip(ids, answers, strict=True))

    def deltas(self) -> Generator[Delta, None, None]:
        for delta in self.caller.deltas():
            yield self._read(delta)

    async def receive(self, patience: float = 0) -> list[Delta]:
        """Returns the deltas that `Caller.receive_async` does, with their text taken apart."""
        return list(map(self._read, await self.caller.receive_async(patience)))

    def _read(self, delta: Delta) -> Delta:
        return self._answers[delta.request_id].read(delta)
