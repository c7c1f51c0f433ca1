"""One choice of a reply, as its deltas arrive: its parts, its log-probabilities, and how its tokens came about."""

import codecs
import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from dspark._generation.pipeline import Pipeline
from dspark._generation.results import Delta, Stats

_LEAST_LOGPROB = -9999.0
"""JSON has no infinity, so OpenAI's specification writes this."""


class ScoredToken(NamedTuple):
    piece: bytes
    logprob: float | None
    """It is None for a prompt's first token, which follows nothing."""
    likeliest: list[tuple[bytes, float]]


class Choice:
    """Gathers deltas until they are sent, and remembers what later ones need.

    Attributes:
        unsent: The deltas that have arrived since the last chunk. Each is one round of the engine.
        sent_calls, sent_characters: How many tool calls, and how much of the scored tokens' text, came before those.
    """

    def __init__(self, pipeline: Pipeline, index: int, prompt: Sequence[int]) -> None:
        self.index, self.prompt = index, prompt
        self._pieces, self._end_tokens = pipeline.tokenizer.pieces, pipeline.model.end_tokens
        self.unsent: list[Delta] = []
        self.has_begun = False
        self.sent_calls = self.sent_characters = self.token_count = 0
        self._sent_stats = Stats()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, delta: Delta) -> None:
        self.unsent.append(delta)
        self.token_count += len(delta.token_ids)

    def mark_sent(self) -> None:
        self.sent_calls += sum(len(delta.tool_calls) for delta in self.unsent)
        self.has_begun, self._sent_stats, self.unsent = True, self.unsent[-1].stats, []

    @property
    def finish_reason(self) -> str | None:
        has_calls = self.sent_calls or any(delta.tool_calls for delta in self.unsent)
        reason = self.unsent[-1].finish_reason
        return "tool_calls" if reason == "stop" and has_calls else reason

    def scored_tokens(self, count: int, *, with_prompt: bool = False) -> Iterator[ScoredToken]:
        """Yields the unsent tokens, each with the `count` likeliest. As in OpenAI's API, an end token is left out."""
        tokens = [token for delta in self.unsent for token in delta.token_ids]
        if self._has_ended:
            tokens.pop()
        if with_prompt and not self.has_begun:
            yield ScoredToken(self._piece(self.prompt[0]), None, [])
            tokens = [*self.prompt[1:], *tokens]
        for token, logprobs in zip(tokens, (each for delta in self.unsent for each in delta.logprobs), strict=False):
            likeliest = [(self._piece(each), _finite(logprobs[each])) for each in _likeliest(logprobs, count)]
            yield ScoredToken(self._piece(token), _finite(logprobs[token]), likeliest)

    def speculation(self) -> dict[str, Any]:
        """Returns the totals so far, and the unsent tokens with the kinds that `Trace.records` gives them."""
        tokens, before = [], self._sent_stats
        for delta in self.unsent:
            accepted, verified = delta.stats.accepted - before.accepted, delta.stats.verified - before.verified
            for depth, token in enumerate(delta.token_ids):
                kind = "accepted" if depth < accepted else "corrected" if depth < verified else "own"
                tokens.append({"text": self._decoder.decode(self._piece(token)), "kind": kind})
            before = delta.stats
        if self._has_ended:
            tokens[-1]["text"] = ""
        return asdict(before) | {"accepted_length": before.accepted_length, "tokens": tokens}

    @property
    def _has_ended(self) -> bool:
        """Whether the last token is one of the model's end tokens, and has ended the answer."""
        last = self.unsent[-1]
        return last.finish_reason == "stop" and last.token_ids[-1] in self._end_tokens

    def _piece(self, token: int) -> bytes:
        return self._pieces[token] if token < len(self._pieces) else b""


def _likeliest(logprobs: Mapping[int, float], count: int) -> list[int]:
    return heapq.nlargest(count, logprobs, key=logprobs.__getitem__)


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
