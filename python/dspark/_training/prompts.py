"""The prompts of a training run: those held out, and those that each process answers in turn."""

import hashlib
import itertools
import json
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from dspark._generation.engine import Request
from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import Pipeline
from dspark._generation.results import join
from dspark._text import turns
from dspark._text.chat import ChatWithTools
from dspark._text.messages import as_messages
from dspark._text.records import Prompt
from dspark._training import version2
from dspark._training.options import TrainOptions
from dspark._training.sources import PromptSource
from dspark.errors import InvalidArgument

_FEWEST = 8
_MOST_HELD_OUT = 200
_LEAST_ROOM = 24
"""A prompt must leave this many tokens of context for its answer."""
_MARK = "\ue000"


class Example(NamedTuple):
    number: int
    prompt: list[int]
    answer: list[int]
    """This is empty if the target is to write it."""


@dataclass
class PromptSet:
    source: Callable[[], Iterator[Prompt]]
    count: int
    digest: str
    held_out: dict[bytes, Prompt]

    @classmethod
    def for_run(cls, source: PromptSource, stored: Mapping[str, Any] | None) -> "PromptSet":
        """Scans the prompts. `stored` is the identity of the run that is to resume, which reads them as it did."""
        if not stored or stored["format_version"] > 2:
            return cls.scan(source)
        prompts = cls.scan(replace(source, read=version2.read))
        if prompts.digest != stored["prompts"]:
            return prompts  # These are other prompts, which the run will refuse.
        with suppress(InvalidArgument):
            if prompts.digest == cls.scan(source).digest:
                return prompts  # A new run would read them in the same way.
        warnings.warn(
            "this run goes on reading its records as it did when it began, without such parts as their context, "
            "system message and tools; a new run reads them whole",
            stacklevel=1,
        )
        return prompts

    @classmethod
    def scan(cls, source: Callable[[], Iterator[Prompt]]) -> "PromptSet":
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


class PromptFeed:
    """One process's share of the prompts, as tokens. Those that the model cannot take are passed over."""

    def __init__(self, prompts: PromptSet, pipeline: Pipeline, options: TrainOptions, numbers: range) -> None:
        self._pipeline, self._options, self._context = pipeline, options, pipeline.max_context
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

    def _encode_all(self, numbered: Iterator[tuple[int, Prompt]]) -> Iterator[Example]:
        for number, conversation in numbered:
            try:
                yield Example(number, *self._encode(conversation))
            except InvalidArgument as error:
                self.passed_over, self.reason = self.passed_over + 1, str(error)

    def _encode(self, given: Prompt) -> tuple[list[int], list[int]]:
        text, answer = self._pipeline.tokenizer, []
        messages = given.messages if isinstance(given, ChatWithTools) else given
        if not isinstance(messages, str) and messages[-1]["role"] == "assistant":
            answer = text.encode(messages[-1]["content"], add_special_tokens=False) + text.end_tokens
            messages = messages[:-1]
        if isinstance(given, ChatWithTools):
            given = replace(given, messages=as_messages(messages))
        elif isinstance(messages, str) or text.template:
            given = messages
        else:
            given = "\n\n".join(map(turns.text_of, messages))
        prompt = text.encode_prompt(given, self._options.chat_template_kwargs, max_context=self._context)
        if not 0 < len(prompt) <= self._context - _LEAST_ROOM:
            raise InvalidArgument(f"a prompt of {len(prompt)} tokens leaves no room in a context of {self._context}")
        answer = answer[: min(self._options.max_tokens, self._context - 1 - len(prompt))]
        return prompt, answer if len(answer) > 1 else []


def write_own(pipeline: Pipeline, seconds: float, seed: int) -> list[str]:
    """Has the target write prompts: it continues a user's turn, or with no chat template, an empty text."""
    text = pipeline.tokenizer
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
    finished = pipeline.engine.caller("inline").run((Request(opening, each) for each in params), 2 * _FEWEST)
    return [prompt for _, deltas in finished if (prompt := join(deltas).text.strip())]


def _key(prompt: Prompt) -> bytes:
    """Hashes a prompt. A run's stored digest is made of these keys, so they must never change."""
    value = asdict(prompt) if isinstance(prompt, ChatWithTools) else prompt
    return hashlib.sha256(json.dumps(value, default=str).encode()).digest()
