"""A toy target with injected faults, and helpers for the tests of an engine that callers share."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import FLAT_COST, TableTarget, tokenizer_of

import dspark

VOCAB = 8
POISON = 7
LETTERS = "abcdefgh"
TABLE = np.random.default_rng(0).normal(size=(VOCAB,) * 3) - 100 * (np.arange(VOCAB) == POISON)
"""Its next token depends on the last two, and is never the poison."""

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's accounts of threads, or forks")


class FaultyTarget(TableTarget):
    """Fails on the poison token, once in every `flaky` passes, and whenever it would hold over `memory` tokens."""

    def __init__(self, flaky=None, memory=None):
        super().__init__(TABLE, 4096)
        self.flaky, self.memory, self.calls = flaky, memory, 0

    def forward(self, segments, layer_ids):
        self.calls += 1
        if any(POISON in segment.tokens for segment in segments):
            raise ValueError("poison")
        if self.flaky and self.calls % self.flaky == 0:
            raise RuntimeError("a passing fault")
        lengths = {request: len(cache) for request, cache in self.caches.items()}
        lengths |= {segment.request: segment.start + len(segment.tokens) for segment in segments}
        if self.memory and sum(lengths.values()) > self.memory:
            raise torch.OutOfMemoryError("the toy is out of memory")
        return super().forward(segments, layer_ids)


def llm_on(target, drafter="copy", schedule="fixed:3", **options):
    llm = dspark.LLM(
        target, tokenizer=tokenizer_of(LETTERS), drafter=drafter, schedule=schedule, cost=FLAT_COST, **options
    )
    llm.tokenizer.template = dspark._text.chat.ChatTemplate("{{ messages[0].content }}", {})
    return llm


def alone(prompt, count):
    tokens = [LETTERS.index(each) for each in prompt] if isinstance(prompt, str) else list(prompt)
    for _ in range(count):
        tokens.append(int(TABLE[tokens[max(len(tokens) - 2, 0)], tokens[-1]].argmax()))
    return tokens[-count:]


def run_script(script, *arguments):
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(script), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)
