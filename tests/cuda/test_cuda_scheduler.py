"""Survival and scheduling on a GPU, against the CPU."""

import numpy as np
import pytest
import torch

from dspark import Calibration, CostTable, Scheduler

JAGGED = CostTable(
    [2, 12, 13, 24, 25, 400, 401, 900], [100, 95, 70, 68, 45, 40, 33, 25], seconds={"draft": 0.002, "per_request": 1e-5}
)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_survival(gpu, dtype):
    calibration, confidence = Calibration([1, 0.5, 3]), torch.rand(3, 300).to(dtype)
    confidence[:, :2] = torch.tensor([0, 1])
    survival = calibration.survival(gpu.put(confidence, lambda tensor: tensor.T))
    torch.testing.assert_close(gpu.get(survival), calibration.survival(confidence.T))


@pytest.mark.parametrize("policy", ["early-stop", "lagged", "auto", "fixed:3", "threshold:0.6"])
def test_every_policy_plans_as_on_the_cpu(gpu, policy):
    random, ours, theirs = np.random.default_rng(0), Scheduler(JAGGED, policy=policy), Scheduler(JAGGED, policy=policy)
    for index, requests in enumerate([1, 1, 1, 0, 5, 5, 5, 4, 9, 9, 9, 9, 9, 9, 260, 261, 262]):
        # Few distinct values, so that there are ties.
        survival = random.choice([0, 0.5, 0.75, 0.875, 1], (requests, 5), p=[0.05, 0.2, 0.2, 0.3, 0.25]).cumprod(1)
        limits, others = random.integers(0, 9, requests), index % 2
        expected = theirs.plan(survival, limits=limits, other_rows=others)
        lengths = ours.plan(gpu.put(survival), limits=gpu.put(limits), other_rows=others)
        assert (gpu.get(lengths).tolist(), ours.budget) == (expected.tolist(), theirs.budget)


def test_what_is_no_probability_ends_its_row(gpu):
    survival = Calibration([1, 1]).survival(gpu.put([[0.5, torch.nan], [1.5, 0.5]]))
    assert gpu.get(survival).tolist() == [[0.5, 0], [0, 0]]
    survival, limits = gpu.put([[0.5, 0.9], [torch.nan, 0.1], [0.9, 0.8]]), gpu.put([2, 2, -1])
    assert gpu.get(Scheduler(CostTable([1], [100])).plan(survival, limits=limits)).tolist() == [1, 0, 0]
