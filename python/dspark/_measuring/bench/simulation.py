"""The real engine and scheduler on recorded drafts, under any cost table."""

from collections.abc import Sequence
from typing import Any

from dspark import _core
from dspark._generation.engine import Engine, Request
from dspark._generation.engine.grammars import Grammars
from dspark._generation.engine.handle import Handle
from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import Pipeline, Schedule
from dspark._generation.trace import Round
from dspark._measuring.recording import draft_everywhere
from dspark.errors import InvalidArgument


class Simulation:
    """Records the drafts at every position of each answer, so that any choice of lengths can be replayed."""

    def __init__(self, pipeline: Pipeline, prompts: Sequence[Sequence[int]], params: SamplingParams) -> None:
        if pipeline.drafter is None:
            raise InvalidArgument("a simulation replays a drafter's drafts; choose a drafter")
        self._lengths = list(map(len, prompts))
        self._max_tokens, self._calibration = params.max_tokens, pipeline.calibration
        self._is_stepwise = pipeline.drafter.is_stepwise
        self._traces = [
            [_recorded(length, block) for block in rounds]
            for length, rounds in zip(self._lengths, draft_everywhere(pipeline, prompts, params), strict=True)
        ]

    def engine(self, cost: _core.CostTable, schedule: Schedule | None, max_batch: int) -> Engine:
        def build(_target: None, _drafter: None, schedule: Schedule | None) -> _core.Engine:
            return _core.Engine.simulated(cost, self._traces, self._calibration, schedule, max_batch, self._is_stepwise)

        return Engine(lambda: Handle(build, None, None, schedule, "cpu", Grammars(None, [], 0)), SamplingParams())

    def request(self, index: int) -> Request:
        trace = index % len(self._traces)
        return Request([trace + 1] * self._lengths[trace], SamplingParams(max_tokens=self._max_tokens, temperature=0))


def _recorded(prompt_length: int, block: Round) -> dict[str, Any]:
    return {
        "position": prompt_length + block.position - 1,
        "confidence": block.confidence,
        "matched": block.matched,
        "drafted": len(block.drafts),
        "accepted": block.accepted,
    }
