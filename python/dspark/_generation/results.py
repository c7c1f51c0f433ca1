"""What generation returns."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

from dspark._generation import html
from dspark._generation.trace import Round, Trace

FinishReason = Literal["stop", "length", "abort", "error"]
Culprit = Literal["callback", "logits", "target", "schedule"]


@dataclass(frozen=True)
class Stats:
    """Counts over a request's rounds. The first token comes from the prompt, and belongs to no round.

    Attributes:
        rounds: How many passes of the target the request took part in, after its prompt.
        drafted: How many tokens the drafter proposed.
        verified: How many of those the target checked.
        accepted: How many of those became part of the answer.
        emitted: How many tokens the rounds added: the accepted drafts, and the target's own tokens.
    """

    rounds: int = 0
    drafted: int = 0
    verified: int = 0
    accepted: int = 0
    emitted: int = 0

    @property
    def accepted_length(self) -> float:
        """Tokens emitted in a round, on average: 1 for plain decoding."""
        return self.emitted / self.rounds if self.rounds else 1.0


def total(stats: Iterable[Stats]) -> Stats:
    return Stats(*map(sum, zip(*map(astuple, stats), strict=True)))


class Function(TypedDict):
    name: str
    arguments: str
    """The JSON of an object."""


class ToolCall(TypedDict):
    """A call in OpenAI's form, which can go back into a conversation as it is."""

    id: str
    type: Literal["function"]
    function: Function


@dataclass(frozen=True)
class Delta:
    """What a request has produced since its last delta. Streams and `Engine.step` give these.

    Attributes:
        request_id: Which request this belongs to.
        text: The new text. It may be empty while a character or a possible stop string is incomplete.
        token_ids: The new tokens.
        finish_reason: None until the last delta, and then "stop", "length", "abort" or "error".
        error: Why the request failed or was cut short, as in a `Completion`.
        logprobs: If they were asked for, a mapping from token ids to log-probabilities for each new token.
        stats: The request's totals so far.
        prompt_tokens: How many tokens the prompt has.
        reasoning: In a chat, the new text of the model's reasoning, which `text` leaves out.
        tool_calls: In a chat, the calls that have just become complete. `text` leaves them out.
        index: Which of the prompt's `n` answers this belongs to.
    """

    request_id: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    error: str | None
    logprobs: list[dict[int, float]] = field(repr=False)
    stats: Stats = field(repr=False)
    prompt_tokens: int = field(repr=False)
    _trace: list[Round] = field(repr=False)
    _features: NDArray[np.float32] | None = field(repr=False, compare=False)
    _culprit: Culprit | None = field(repr=False, compare=False)
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    index: int = 0


class DeltaRecord(TypedDict):
    """A delta as the core gives it: the fields of a `Delta`, and what its caller needs to know of a failure."""

    request_id: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    error: str | None
    logprobs: list[dict[int, float]]
    stats: dict[str, int]
    prompt_tokens: int
    trace: list[dict[str, Any]]
    features: NDArray[np.float32] | None
    drafter_error: BaseException | None
    culprit: Culprit | None
    exception: BaseException | None


@dataclass(frozen=True)
class Completion:
    """One request's answer.

    `token_ids` holds the new tokens, the end token included; `text` leaves out the stop string. If asked for,
    `logprobs` maps, for each token, its id and the likeliest ids to the target's own log-probabilities. `trace`
    too is there if asked for. `prompt_tokens` counts the prompt's tokens, a chat template's included.

    In a chat, `reasoning` is what the model thought before it answered, and `tool_calls` lists its calls in OpenAI's
    form. `text` leaves both out.

    `error` says why the request failed. It is also set, with the `finish_reason` "length", if a limit such as the
    memory for the KV cache cut the answer short. Reaching your own `max_tokens` or `max_context` sets no `error`.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    error: str | None
    logprobs: list[dict[int, float]] | None
    stats: Stats
    trace: Trace | None = field(default=None, repr=False, compare=False)
    prompt_tokens: int = 0
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)

    def record(self) -> dict[str, Any]:
        """A flat record, for `pandas.DataFrame`."""
        shown = {
            "text": self.text,
            "prompt_tokens": self.prompt_tokens,
            "tokens": len(self.token_ids),
            "finish_reason": self.finish_reason,
            "error": self.error,
        }
        shown |= {name: value for name in ("reasoning", "tool_calls") if (value := getattr(self, name))}
        return shown | asdict(self.stats) | {"accepted_length": self.stats.accepted_length}

    def _repr_html_(self) -> str:
        stats, ending = self.stats, f"error: {self.error}" if self.error else self.finish_reason
        summary = (
            f"{len(self.token_ids)} tokens in {stats.rounds} rounds; accepted length {stats.accepted_length:.2f}; "
            f"{stats.drafted} drafted, {stats.verified} verified, {stats.accepted} accepted; finished by {ending}"
        )
        if self.trace:
            return self.trace._repr_html_() + html.caption(summary)
        calls = [f"{call['function']['name']}({call['function']['arguments']})" for call in self.tool_calls]
        reasoning = html.folded("Reasoning", self.reasoning) if self.reasoning else ""
        return reasoning + html.text("\n".join(filter(None, [self.text, *calls]))) + html.caption(summary)


def rounds(deltas: Sequence[Delta]) -> list[Round]:
    """A request's drafted rounds, if it was traced. Each delta is one round."""
    starts = itertools.accumulate((len(delta.token_ids) for delta in deltas), initial=0)
    return [
        replace(each, position=start) for delta, start in zip(deltas, starts, strict=False) for each in delta._trace
    ]


def traced(deltas: Sequence[Delta], pieces: Sequence[bytes]) -> Completion:
    """A token with no piece of text is shown by its id."""
    completion, drafted = join(deltas), rounds(deltas)
    used = {*completion.token_ids, *(token for each in drafted for token in each.drafts)}
    known = {token: pieces[token] if token < len(pieces) else f"<{token}>".encode() for token in used}
    return replace(completion, trace=Trace(drafted, completion.token_ids, known))


def join(deltas: Sequence[Delta]) -> Completion:
    """The completion that all of a request's deltas make."""
    last = deltas[-1]
    assert last.finish_reason is not None
    return Completion(
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        finish_reason=last.finish_reason,
        error=last.error,
        logprobs=[entry for delta in deltas for entry in delta.logprobs] or None,
        stats=last.stats,
        prompt_tokens=last.prompt_tokens,
        reasoning="".join(delta.reasoning for delta in deltas) or None,
        tool_calls=[call for delta in deltas for call in delta.tool_calls],
    )


def as_json(completion: Completion) -> dict[str, Any]:
    """Returns a completion whose text has not been taken apart, as `dspark generate` prints it."""
    record = asdict(completion)
    del record["trace"], record["reasoning"], record["tool_calls"]
    record["stats"]["accepted_length"] = completion.stats.accepted_length
    return record
