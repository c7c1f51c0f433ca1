"""A full cost table, learned from real steps over a spread of loads."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from dspark import _core
from dspark._generation.engine import Request
from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import Pipeline
from dspark.errors import InvalidArgument


def profile(pipeline: Pipeline, seconds: float, context: int, report: Callable[[str, float], None]) -> _core.CostTable:
    """Runs batches of every size up to `max_batch` with random draft lengths, and then at long context."""
    if pipeline.drafter is None:
        raise InvalidArgument("a cost table includes the cost of drafting; choose a drafter")
    random = np.random.default_rng(0)

    def any_lengths(survival: Any, _: object) -> Any:
        return random.integers(0, random.integers(survival.shape[1] + 1) + 1, len(survival))

    engine = pipeline.new_engine(any_lengths, cost=None, prefix_cache=True)
    longest = max(1, min(context, engine.max_context - 64))
    # Few distinct tokens, so that copying always finds something to verify.
    text = random.integers(0, min(16, pipeline.model.target.vocab_size), longest).tolist()
    max_batch = pipeline.settings.max_batch
    batches = [size for size in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256) if size < max_batch]
    loads = [(size, min(33, longest)) for size in (*batches, max_batch)] + [(1, longest), (min(4, max_batch), longest)]
    for index, (users, length) in enumerate(loads):
        report(f"{users} requests at {length} tokens of context", index / len(loads))
        # One request fills the prefix cache for the others.
        params = SamplingParams(max_tokens=63, temperature=0, ignore_eos=True)
        list(engine.caller("inline").run([Request(text[:length], SamplingParams(max_tokens=1, temperature=0))], 1))
        deadline, rounds = time.monotonic() + seconds / len(loads), 0
        with engine.caller("inline") as caller:
            while rounds < 4 or time.monotonic() < deadline:
                # The answers differ, since equal rows would all wake the same experts.
                endings = random.integers(0, pipeline.model.target.vocab_size, users - caller.unfinished).tolist()
                caller.add([Request([*text[: length - 1], ending], params) for ending in endings])
                rounds += any(delta.stats.rounds for delta in caller.receive())
    assert engine.cost is not None
    return engine.cost
