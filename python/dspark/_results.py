"""What generation returns."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple, dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class Stats:
    """Counts over a request's rounds. The first token comes from the prompt, and belongs to no round."""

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


@dataclass(frozen=True)
class Round:
    """One drafted round. `confidence` is the head's own; `survival` is what the scheduler saw."""

    drafts: list[int]
    confidence: list[float]
    matched: list[int]
    survival: list[float]
    verified: int
    accepted: int
    emitted: int


@dataclass(frozen=True)
class Delta:
    """What a request has produced since its last delta. `stats` are its totals so far."""

    request_id: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    error: str | None
    logprobs: list[dict[int, float]] = field(repr=False)
    stats: Stats = field(repr=False)
    _trace: list[Round] = field(repr=False)
    _features: NDArray[np.float32] | None = field(repr=False, compare=False)


@dataclass(frozen=True)
class Completion:
    """One request's answer.

    `token_ids` holds the new tokens, the end token included; `text` leaves out the stop string. If asked for,
    `logprobs` maps, for each token, its id and the likeliest ids to the target's own log-probabilities.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    error: str | None
    logprobs: list[dict[int, float]] | None
    stats: Stats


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
    )


def as_json(completion: Completion) -> dict[str, Any]:
    record = asdict(completion)
    record["stats"]["accepted_length"] = completion.stats.accepted_length
    return record
