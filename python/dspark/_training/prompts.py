"""The prompts of a training run: those held out, and those that each process answers in turn."""

import hashlib
import itertools
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dspark._chat import Conversation
from dspark._llm import LLM
from dspark._params import SamplingParams
from dspark._requests import Mailbox, Request
from dspark._results import join
from dspark._training.options import Options
from dspark._training.sources import Source
from dspark.errors import InvalidArgument

_FEWEST = 8
_MOST_HELD_OUT = 200
_LEAST_ROOM = 24
"""Tokens of context that a prompt must leave for its answer."""
_MARK = "\ue000"


class Example(NamedTuple):
    number: int
    prompt: list[int]
    answer: list[int]
    """Empty if the target is to write it."""


@dataclass
class Prompts:
    source: Source
    count: int
    digest: str
    held_out: dict[bytes, Conversation]

    @classmethod
    def scan(cls, source: Source) -> "Prompts":
        """Reads them all once. Those with the smallest hashes are held out, so their repeats are too."""
        digest, count, smallest = hashlib.sha256(), 0, {}
        for conversation in source():
            key = _key(conversation)
            digest.update(key)
            smallest[key], count = conversation, count + 1
            if len(smallest) > 2 * _MOST_HELD_OUT:
                smallest = dict(sorted(smallest.items())[:_MOST_HELD_OUT])
        if len(smallest) < _FEWEST:
            raise InvalidArgument(
                f"training needs at least {_FEWEST} different prompts, and got {len(smallest)}; thousands are better"
            )
        kept = min(max(count // 10, 2), len(smallest) // 4 if len(smallest) < _MOST_HELD_OUT else _MOST_HELD_OUT)
        return cls(source, count, digest.hexdigest(), dict(sorted(smallest.items())[:kept]))


class Feed:
    """One process's share of the prompts, as tokens. Those that the model cannot take are passed over."""

    def __init__(self, prompts: Prompts, llm: LLM, options: Options, numbers: range) -> None:
        self._llm, self._options, self._context = llm, options, llm.engine.max_context
        self.passed_over, self.reason = 0, ""
        held_out = self._encode_all(enumerate(prompts.held_out.values()))
        self.held_out = [example.prompt for example in held_out]
        if len(self.held_out) < 2:
            raise InvalidArgument(f"too few of the prompts suit the model: {self.reason}")
        own = itertools.islice(enumerate(prompts.source()), numbers.start, numbers.stop, numbers.step)
        self._examples = self._encode_all(each for each in own if _key(each[1]) not in prompts.held_out)
        self.next = next(self._examples, None)

    def advance(self) -> None:
        self.next = next(self._examples, None)

    def _encode_all(self, numbered: Iterator[tuple[int, Conversation]]) -> Iterator[Example]:
        for number, conversation in numbered:
            try:
                yield Example(number, *self._encode(conversation))
            except InvalidArgument as error:
                self.passed_over, self.reason = self.passed_over + 1, str(error)

    def _encode(self, conversation: Conversation) -> tuple[list[int], list[int]]:
        text, answer = self._llm._text, []
        if not isinstance(conversation, str) and conversation[-1]["role"] == "assistant":
            answer = text.encode(conversation[-1]["content"], add_special_tokens=False) + text.end_tokens
            conversation = conversation[:-1]
        if not isinstance(conversation, str) and not text.template:
            conversation = "\n\n".join(str(message["content"]) for message in conversation)
        prompt = text.encode_prompt(conversation, self._options.chat_template_kwargs)
        if not 0 < len(prompt) <= self._context - _LEAST_ROOM:
            raise InvalidArgument(f"a prompt of {len(prompt)} tokens leaves no room in a context of {self._context}")
        answer = answer[: min(self._options.max_tokens, self._context - 1 - len(prompt))]
        return prompt, answer if len(answer) > 1 else []


def write_own(llm: LLM, seconds: float, seed: int) -> list[str]:
    """Has the target write prompts: it continues a user's turn, or with no chat template, an empty text."""
    text = llm._text
    if text.template:
        rendered = text.template.render([{"role": "user", "content": _MARK}], None, {})
        opening = text.encode(rendered.partition(_MARK)[0], add_special_tokens=False)
    else:
        opening = text.end_tokens or text.encode("\n")
    deadline = time.monotonic() + seconds
    indices = itertools.takewhile(lambda index: index < 2 * _FEWEST or time.monotonic() < deadline, itertools.count())
    params = (
        SamplingParams(max_tokens=64 if text.template else 16, min_tokens=4, min_p=0.02, seed=seed << 32 | index)
        for index in indices
    )
    finished = Mailbox(llm.engine).run((Request(opening, each) for each in params), 2 * _FEWEST)
    return [prompt for _, deltas in finished if (prompt := join(deltas).text.strip())]


def _key(conversation: Conversation) -> bytes:
    return hashlib.sha256(json.dumps(conversation, default=str).encode()).digest()
