"""The real engine and scheduler on recorded drafts, under any cost table."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dspark import _core, _evaluation
from dspark._llm import LLM
from dspark._params import SamplingParams
from dspark._requests import Request
from dspark.errors import InvalidArgument


class Simulation:
    """Records the drafts at every position of each answer, so that any choice of lengths can be replayed.

    Recording uses the coupled rule, under which a draft is accepted exactly if it equals the answer's token.
    """

    def __init__(self, llm: LLM, prompts: Sequence[Sequence[int]], params: SamplingParams) -> None:
        if llm.drafter is None:
            raise InvalidArgument("a simulation replays a drafter's drafts; choose a drafter")
        engine = llm._new_engine(lambda survival, _: [0] * len(survival))
        # The last blocks are judged against tokens beyond the answer's end.
        longer = replace(params, max_tokens=params.max_tokens + 16, rule="coupled", ignore_eos=True)
        recording = _evaluation.record(engine, prompts, longer)
        self._lengths, self._max_tokens, self._calibration = (
            list(map(len, prompts)),
            params.max_tokens,
            llm._calibration,
        )
        self._traces = [
            [_recorded(len(prompt) + index, block, answer[index + 1 :]) for index, block in enumerate(rounds)]
            for prompt, answer, rounds in zip(prompts, recording.answers, recording.rounds, strict=True)
        ]

    def engine(self, cost: _core.CostTable, schedule: str | None, max_batch: int) -> _core.Engine:
        return _core.Engine._simulated(cost, self._traces, self._calibration, schedule, max_batch)

    def request(self, index: int) -> Request:
        trace = index % len(self._traces)
        return Request([trace + 1] * self._lengths[trace], SamplingParams(max_tokens=self._max_tokens, temperature=0))


def _recorded(position: int, block: Any, truth: Sequence[int]) -> dict[str, Any]:
    right = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(block.drafts, truth, strict=False))
    return {
        "position": position,
        "confidence": block.confidence,
        "matched": block.matched,
        "drafted": len(block.drafts),
        "accepted": len(list(right)),
    }
