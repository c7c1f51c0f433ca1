"""What the engine adds to a round for a drafter that is written in Python, beyond the drafter's own time.

From the time of a whole `generate`, we take that of the target's passes and that inside the drafter's methods. What is
left for each round is compared with the same for the "copy" drafter, which makes no call into Python.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import timing
import torch

import dspark
from dspark._generation.llm import pipeline_of
from dspark._loading.drafters import BUNDLED_TARGET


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
    (answer,) = llm.generate([10, 11, 12], dspark.SamplingParams(max_tokens=100, ignore_eos=True))
    assert answer.stats.verified == llm.engine.usage()["drafter_failures"] == 0
    return (elsewhere() - start) / answer.stats.rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=BUNDLED_TARGET)
    model = parser.parse_args().model
    timing.announce()
    torch.set_num_threads(1)
    baseline = dspark.LLM(model, drafter="copy", schedule="threshold:1")
    # Its caller is then woken as seldom as the others' are, or that saving would hide what they cost.
    baseline.engine.caller().handle.has_python_drafter = True
    vocab, layer_ids = pipeline_of(baseline).model.target.vocab_size, [-1, 0, 1, 2]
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
    llms = {name: dspark.LLM(model, drafter=each, schedule="threshold:1") for name, each in drafters.items()}
    added: dict[str, list[float]] = {name: [] for name in drafters}
    for _ in range(9):
        for name, drafter in drafters.items():
            added[name].append(round_seconds(llms[name], drafter) - round_seconds(baseline, None))
    for name, seconds in added.items():
        least, median, most = 1e6 * np.percentile(seconds, [0, 50, 100])
        print(f"{name}: {median:.0f} microseconds, from {least:.0f} to {most:.0f}")


if __name__ == "__main__":
    main()
