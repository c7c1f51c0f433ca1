"""The comparison of drafters that training ends with."""

import numpy as np
import pytest
from toys import table_drafter, toy_llm

from dspark import SamplingParams
from dspark._generation.llm import pipeline_of
from dspark._measuring.comparison import TEMPERATURES, compare
from dspark._measuring.recording import record


def test_it_gives_the_accepted_lengths_of_real_decoding(tmp_path):
    p, q = (np.random.default_rng(seed).normal(0, 1, (6, 6)) + 2 * np.roll(np.eye(6), 1, 1) for seed in (0, 1))
    drafters, prompts = {"trained": table_drafter(tmp_path, q), "copying": "copy"}, [[0], [1, 2], [5]]
    compared = compare(pipeline_of(toy_llm(p)), drafters, prompts, seed=4, seconds=1e9)
    for name, drafter in drafters.items():
        for kind, temperature in TEMPERATURES.items():
            params = SamplingParams(max_tokens=128, temperature=temperature, seed=4)
            decoded = record(toy_llm(p, drafter, "block").engine, prompts, params).stats.accepted_length
            assert 1.1 < decoded == pytest.approx(compared[name][kind])
