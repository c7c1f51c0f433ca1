"""What the engine adds to a round for a drafter that is written in Python, beyond the drafter's own time.

The engine times its drafting and its commit, which extends the drafter. From their sum we take the time inside the
drafter's methods, and the same sum for the "copy" drafter, which makes no call into Python.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import timing

import dspark
from dspark._generation.engine import Engine, Request
from dspark._generation.llm import pipeline_of

ROUNDS = 40


class Timed:
    """Returns what `make` makes, and counts its own time."""

    num_drafts = 7

    def __init__(self, layer_ids: list[int], make: Callable[..., dspark.Draft], device: str | None = None) -> None:
        self.layer_ids, self._make, self.device, self.seconds = layer_ids, make, device, 0.0

    def extend(self, *_: Any, **__: Any) -> None:
        pass

    def propose(self, _: list[int], anchors: Any, params: list[dspark.SamplingParams]) -> dspark.Draft:
        start = time.perf_counter()
        draft = self._make(anchors, params)
        self.seconds += time.perf_counter() - start
        return draft

    def release(self, _: list[int]) -> None:
        pass


def round_seconds(engine: Engine, drafter: Timed | None) -> float:
    """Returns the median over rounds of the time for drafting and committing, less the drafter's own."""

    def spent() -> float:
        usage = engine.usage()
        return usage["draft_seconds"] + usage["commit_seconds"] - (drafter.seconds if drafter else 0)

    with engine.caller("inline") as caller:
        caller.add([Request(list(range(100, 140)), dspark.SamplingParams(max_tokens=500, ignore_eos=True))])
        totals = []
        for _ in range(ROUNDS):
            caller.receive()
            totals.append(spent())
    assert engine.usage()["drafter_failures"] == 0
    return float(np.median(np.diff(totals)))


def main() -> None:
    import torch

    timing.announce()
    torch.set_num_threads(1)
    plain = pipeline_of(dspark.LLM(drafter=None))
    vocab, layer_ids = plain.model.target.vocab_size, dspark.Drafter.load("auto").layer_ids
    tokens, probs = np.ones((1, 7), int), np.full((1, 7, vocab), 1 / vocab, np.float32)
    drafters = {
        "tokens": Timed([], lambda *_: dspark.Draft(tokens)),
        "tokens, from four layers in NumPy": Timed(layer_ids, lambda *_: dspark.Draft(tokens)),
        "tokens, from four layers in PyTorch": Timed(layer_ids, lambda *_: dspark.Draft(tokens), "cpu"),
        "probs over the whole vocabulary": Timed(layer_ids, lambda *_: dspark.Draft(tokens, probs)),
        "Draft.sample over the whole vocabulary": Timed(
            layer_ids, lambda *given: dspark.Draft.sample(lambda *_: probs[:, 0], *given, 7)
        ),
    }
    # No draft is verified, so that every drafter's rounds have the same work in the target and the verifier.
    engines = {name: plain.with_drafter(each, "threshold:1").engine for name, each in drafters.items()}
    baseline = plain.with_drafter("copy", "threshold:1").engine
    added: dict[str, list[float]] = {name: [] for name in drafters}
    for _ in range(7):
        for name, drafter in drafters.items():
            added[name].append(round_seconds(engines[name], drafter) - round_seconds(baseline, None))
    for name, seconds in added.items():
        print(f"{name}: {1e6 * statistics.median(seconds):.0f} microseconds, and at worst {1e6 * max(seconds):.0f}")


if __name__ == "__main__":
    main()
