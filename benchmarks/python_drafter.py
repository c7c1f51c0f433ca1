"""What the engine adds to a round for a drafter that is written in Python, beyond the drafter's own time.

From the time of a whole `generate`, we take that of the target's passes and that inside the drafter's methods. What is
left for each round is compared with the same for the "copy" drafter, which makes no call into Python.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import timing
import torch

import dspark

VOCAB = 49_152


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


def round_seconds(llm: dspark.LLM, drafter: Timed | None) -> float:
    """Returns the mean time of a round outside the target and the drafter."""

    def elsewhere() -> float:
        return time.perf_counter() - llm.engine.usage()["target_seconds"] - (drafter.seconds if drafter else 0)

    start = elsewhere()
    (answer,) = llm.generate([100, 101, 102], dspark.SamplingParams(max_tokens=100, ignore_eos=True))
    assert answer.stats.verified == llm.engine.usage()["drafter_failures"] == 0
    return (elsewhere() - start) / answer.stats.rounds


def main() -> None:
    timing.announce()
    torch.set_num_threads(1)
    layer_ids = dspark.Drafter.load("auto").layer_ids
    tokens, probs = np.ones((1, 7), int), np.full((1, 7, VOCAB), 1 / VOCAB, np.float32)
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
    llms = {name: dspark.LLM(drafter=each, schedule="threshold:1") for name, each in drafters.items()}
    baseline = dspark.LLM(drafter="copy", schedule="threshold:1")
    added: dict[str, list[float]] = {name: [] for name in drafters}
    for _ in range(9):
        for name, drafter in drafters.items():
            added[name].append(round_seconds(llms[name], drafter) - round_seconds(baseline, None))
    for name, seconds in added.items():
        print(
            f"{name}: {1e6 * statistics.median(seconds):.0f} microseconds, from {1e6 * min(seconds):.0f} to {1e6 * max(seconds):.0f}"
        )


if __name__ == "__main__":
    main()
