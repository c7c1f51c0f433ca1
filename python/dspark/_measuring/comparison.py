"""Several drafters' accepted lengths on the very same answers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import Pipeline
from dspark._measuring.recording import Recording, judged_rounds, record, verify_nothing

TEMPERATURES = {"greedy": 0.0, "sampled": 1.0}
_MOST_PROMPTS = 48

Comparison = dict[str, dict[str, float]]
"""For each drafter's name, this has an accepted length under each name in `TEMPERATURES`."""


def compare(
    pipeline: Pipeline, drafters: Mapping[str, Any], prompts: Sequence[Sequence[int]], seed: int, seconds: float
) -> Comparison:
    """Measures each drafter with its whole block, on as much of the prompts' answers as there is time for.

    The coupled rule gives every drafter the same text. Under it a draft is accepted exactly if it is the answer's
    token, so none needs to be verified, and a token costs one row.
    """
    each_seconds = seconds / len(drafters) / len(TEMPERATURES)
    first: dict[str, Recording] = {}
    comparison: Comparison = {name: {} for name in drafters}
    for name, drafter in drafters.items():
        engine = pipeline.with_drafter(drafter, verify_nothing, prefix_cache=True).engine
        for kind, temperature in TEMPERATURES.items():
            params = SamplingParams(max_tokens=128, temperature=temperature, seed=seed, rule="coupled")
            if kind not in first:
                recording = first[kind] = record(engine, prompts[:_MOST_PROMPTS], params, seconds=each_seconds)
            else:
                each = [replace(params, max_tokens=len(answer)) for answer in first[kind].answers]
                recording = record(engine, first[kind].prompts, each)
            comparison[name][kind] = _accepted_length(recording)
    return comparison


def as_table(comparison: Comparison) -> list[list[str]]:
    """Returns a heading, and a row for each drafter."""
    rows = [[name, *(f"{lengths[kind]:.2f}" for kind in TEMPERATURES)] for name, lengths in comparison.items()]
    return [["Accepted length", "Greedy", "Temperature 1"], *rows]


def _accepted_length(recording: Recording) -> float:
    """Walks through each answer as decoding would, from one round's end to the next."""
    tokens = rounds = 0
    for answer, drafted in zip(recording.answers, judged_rounds(recording), strict=True):
        accepted, position = {each.position: each.accepted for each in drafted}, 1
        while position < len(answer):
            position, rounds = position + 1 + accepted.get(position, 0), rounds + 1
        tokens += len(answer) - 1
    return tokens / rounds if rounds else 1.0
