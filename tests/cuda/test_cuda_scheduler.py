"""Survival and scheduling on a GPU, against the CPU."""

import numpy as np
import pytest
import torch
from toys import FIXTURES, greedy

from dspark import Calibration, CostTable, Draft, Drafter, Planner, SamplingBatch, Scheduler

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


def test_the_planner_reads_its_inputs_from_a_gpu(gpu):
    random, ours, theirs = np.random.default_rng(0), Planner(Calibration([1] * 5)), Planner(Calibration([1] * 5))
    tokens, temperature = np.zeros((6, 5), int), torch.tensor([0.0, 1, 1, 0, 0, 0])
    for _ in range(12):
        contexts, limits, lengths = random.integers(1, 99, 6), random.integers(0, 9, (6, 3)), np.zeros(6, int)
        drafts = theirs.should_draft(contexts)
        assert ours.should_draft(gpu.put(contexts)) == drafts
        if drafts:
            confidence = random.uniform(0.5, 1, (5, 6))
            params = SamplingBatch(temperature=temperature)
            lengths = theirs.plan(Draft(tokens, confidence=confidence.T), params, limits=limits[:, 1])
            draft = Draft(gpu.put(tokens), confidence=gpu.put(confidence, lambda tensor: tensor.T))
            params, limits = SamplingBatch(temperature=gpu.put(temperature)), gpu.put(limits, lambda rows: rows[:, 1])
            assert ours.plan(draft, params, limits=limits).tolist() == lengths.tolist()
        times = {"step_seconds": JAGGED.step_seconds(6 + lengths.sum()), "draft_seconds": 0.001}
        theirs.observe(lengths // 2, **times)
        ours.observe(gpu.put(lengths // 2), **times)
    assert ours.cost == theirs.cost is not None


def test_the_planner_plans_drafts_from_a_gpu_as_on_the_cpu(gpu):
    features, plans = torch.randn(8, 144, generator=torch.Generator().manual_seed(0)), []
    for device, put in (("cuda", gpu.put), ("cpu", torch.as_tensor)):
        drafter = Drafter.load(FIXTURES / "qwen3-markov", device=device, max_requests=2, kv_cache_bytes=1 << 20)
        drafter.extend([0, 1], put(features), [4, 4])
        planner = Planner(drafter.calibration, JAGGED)
        assert planner.should_draft([4, 4])
        plans.append(planner.plan(drafter.propose([0, 1], [5, 6], greedy()), greedy()).tolist())
    assert plans[0] == plans[1] != [0, 0]
