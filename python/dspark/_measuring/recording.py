"""Decoding prompts while keeping every round, which is what evaluating, calibrating and simulating start from."""

import itertools
import math
import time
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, replace

from dspark._generation import results
from dspark._generation.engine import Engine, Request, cut_off
from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import Pipeline
from dspark._generation.results import Stats, total
from dspark._generation.trace import Round
from dspark.errors import Error

WHOLE_BLOCK = "block"
"""This schedule verifies all of a drafter's own drafts, and no copy beyond them."""

DRAFTER_FAILED = "the drafter failed while decoding; the warning from the `dspark` logger says why"

_BATCH = 8
_LEAST_TOKENS = 24


@dataclass
class Recording:
    """Requests as they were decoded."""

    prompts: list[Sequence[int]]
    answers: list[list[int]]
    rounds: list[list[Round]]
    stats: Stats


def whole_rounds(requests: Iterable[Iterable[Round]]) -> list[Round]:
    """Returns the rounds whose outcome is fully known: the whole block was drafted and verified, and no stop cut it."""

    def is_whole(each: Round) -> bool:
        # Where the schedule did not let the drafter go on, the confidence is 0. Where copying found nothing, it is NaN.
        was_stopped = len(each.drafts) < len(each.confidence) and each.confidence[-1] == 0
        return not was_stopped and each.verified == len(each.drafts) and each.emitted > each.accepted

    return list(filter(is_whole, itertools.chain.from_iterable(requests)))


def record(
    engine: Engine,
    prompts: Iterable[Sequence[int]],
    params: SamplingParams | Sequence[SamplingParams],
    *,
    seconds: float = math.inf,
) -> Recording:
    """Decodes the prompts and keeps every round.

    After `seconds`, requests are cut short, and none but the first two is started.
    """
    deadline = time.monotonic() + seconds
    recording = Recording([], [], [], Stats())
    started: list[Sequence[int]] = []

    def request(prompt: Sequence[int]) -> Request:
        own = params if isinstance(params, SamplingParams) else params[len(started)]
        # Under one seed every prompt would meet the same noise.
        seed = None if own.seed is None else (own.seed + len(started)) % 2**64
        started.append(prompt)
        stop_when = cut_off(deadline, len(prompt) + _LEAST_TOKENS) if seconds < math.inf else None
        return Request(prompt, replace(own, seed=seed), stop_when)

    timely = itertools.takewhile(lambda _: len(started) < 2 or time.monotonic() < deadline, prompts)
    finished = engine.caller("inline", trace=True).run(map(request, timely), _BATCH)
    for index, deltas in sorted(finished, key=lambda pair: pair[0]):
        if deltas[-1].error:
            raise Error(f"prompt {index + 1} failed: {deltas[-1].error}")
        recording.prompts.append(started[index])
        recording.answers.append([token for delta in deltas for token in delta.token_ids])
        recording.rounds.append(results.rounds(deltas))
        recording.stats = total([recording.stats, deltas[-1].stats])
    require_drafts(engine, recording.stats.drafted)
    return recording


def require_drafts(engine: Engine, drafts: float) -> None:
    """Fails if there were no drafts because the drafter failed. That would pass for an accepted length of 1."""
    if not drafts and engine.usage()["drafter_failures"]:
        raise Error(DRAFTER_FAILED)


def draft_everywhere(pipeline: Pipeline, prompts: Sequence[Sequence[int]], params: SamplingParams) -> list[list[Round]]:
    """Returns a round for every position of each answer, with the `accepted` that verifying it all would give.

    It uses the coupled rule, under which a draft is accepted exactly if it equals the answer's token.
    """
    # The last blocks are judged against tokens beyond the answer's end.
    block = len(pipeline.calibration.temperatures) if pipeline.calibration else 0
    max_tokens = None if params.max_tokens is None else params.max_tokens + max(16, block + 1)
    longer = replace(params, max_tokens=max_tokens, rule="coupled", ignore_eos=True)
    return judged_rounds(record(pipeline.new_engine(verify_nothing), prompts, longer))


def verify_nothing(survival: Sized, _cost: object) -> list[int]:
    """This schedule makes the engine draft at every position of an answer."""
    return [0] * len(survival)


def judged_rounds(recording: Recording) -> list[list[Round]]:
    """Returns each request's rounds, with as many drafts `accepted` as agree with its answer."""

    def judged(block: Round, answer: Sequence[int]) -> Round:
        pairs = zip(block.drafts, answer[block.position :], strict=False)
        return replace(block, accepted=len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))))

    return [
        [judged(block, answer) for block in rounds]
        for answer, rounds in zip(recording.answers, recording.rounds, strict=True)
    ]
