"""Decoding with and without the drafter: whether the output is the same, and how much faster."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dspark import _core
from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import Pipeline
from dspark._loading.own_drafters import OwnDrafter
from dspark._measuring.doctor import Finding
from dspark._measuring.recording import WHOLE_BLOCK, record

_TIMED_PROMPTS = 3
_CLEARLY_SLOWER = 0.9
_HARDLY_ANY = 1.1


class _Timing(NamedTuple):
    tokens: int
    seconds: float


def examine(
    plain: Pipeline, drafting: Pipeline, prompts: Sequence[Sequence[int]], max_tokens: int
) -> Iterator[Finding]:
    params = SamplingParams(max_tokens=max_tokens, temperature=0)
    expected, recording = (
        record(engine, prompts, params) for engine in (plain.engine, drafting.new_engine(WHOLE_BLOCK))
    )
    differing = sum(one != other for one, other in zip(expected.answers, recording.answers, strict=True))
    if not differing:
        yield Finding("ok", "output", f"the same with and without the drafter, on {len(prompts)} prompts")
    elif (plain.model.runtime, plain.model.device) == ("native", "cpu"):
        yield Finding("problem", "output", f"{differing} answers differ, which is a bug in dspark; please report it")
    else:
        yield Finding(
            "note", "output", f"{differing} answers differ; these kernels can flip a near-tie, less so in float32"
        )
    yield _judge_acceptance(drafting, recording.stats.accepted_length)

    # The two take turns, so that a noisy machine slows both alike.
    turns = [[_time(each, prompt, params) for each in (plain, drafting)] for prompt in prompts[:_TIMED_PROMPTS]]
    slow, fast = map(_tokens_per_second, zip(*turns, strict=True))
    if slow and fast:
        measured = f"about {fast / slow:.1f} times for one user, greedy: {slow:.0f} to {fast:.0f} tokens/s"
        if fast < _CLEARLY_SLOWER * slow:
            yield Finding("note", "speed-up", f"{measured}. On an idle machine, that calls for a cheaper drafter")
        else:
            yield Finding("ok", "speed-up", measured)


def _judge_acceptance(drafting: Pipeline, accepted_length: float) -> Finding:
    measured = f"{accepted_length:.2f}, greedy, with every draft verified"
    # `causes.py` examines the block drafters, and copying may fairly find nothing.
    is_unexamined = drafting.drafter and isinstance(drafting.drafter.proposer, _core.Chain | OwnDrafter)
    if is_unexamined and accepted_length < _HARDLY_ANY:
        advice = "check that it was trained for these weights, and for Eagle3 how its config numbers the layers"
        return Finding("problem", "accepted length", f"{measured}, so hardly any is accepted; {advice}")
    return Finding("ok", "accepted length", measured)


def _time(pipeline: Pipeline, prompt: Sequence[int], params: SamplingParams) -> _Timing:
    """Times one answer, from the first token on."""
    deltas = pipeline.start(prompt, params).deltas()
    next(deltas)
    started = time.perf_counter()
    tokens = sum(len(delta.token_ids) for delta in deltas)
    return _Timing(tokens, time.perf_counter() - started)


def _tokens_per_second(timings: Sequence[_Timing]) -> float:
    return sum(each.tokens for each in timings) / sum(each.seconds for each in timings)
