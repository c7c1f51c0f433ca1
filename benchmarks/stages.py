"""The stage classes against the same steps in PyTorch, at Qwen3's vocabulary, under the rejection rule."""

import tempfile
from dataclasses import replace
from pathlib import Path

import in_torch
import numpy as np
import random_models
import timing
import torch
from torch import Tensor

import dspark

# Only the heads are timed, so the backbone is as small as can be.
SHAPE = replace(random_models.QWEN3_4B, hidden=64, intermediate=64, heads=1, kv_heads=1, draft_layers=1)
V, K = SHAPE.vocab, random_models.K


def report(name: str, seconds: dict[str, float]) -> None:
    best = min(time for contender, time in seconds.items() if contender != "dspark")
    times = ", ".join(f"{contender} {1000 * time:.2f} ms" for contender, time in seconds.items())
    print(f"{name}: {times}; {best / seconds['dspark']:.1f}x", flush=True)


def time_verifier(requests: int, noise: float) -> None:
    """`noise` sets how far the drafter is from the target. Each call takes the next of several batches."""
    cases = []
    for _ in range(max(1, 16 // requests)):
        logits = 3 * torch.randn(requests, K + 1, V)
        q = (logits[:, :K] + noise * torch.randn(requests, K, V)).softmax(-1)
        cases.append((in_torch.draw(q.flatten(0, 1)).view(requests, K), q, logits.flatten(0, 1)))
    verifier, lengths, params = dspark.Verifier(), torch.full((requests,), K), dspark.SamplingParams()

    def ours() -> list[Tensor]:
        return [
            verifier.verify(dspark.Draft(tokens, q), lengths, logits, params).accepted for tokens, q, logits in cases
        ]

    accepted = float(torch.cat([each for _ in range(5) for each in ours()]).float().mean())
    seconds = timing.medians({"dspark": ours, "torch": lambda: [in_torch.verify(*case) for case in cases]}, 9, 2)
    report(
        f"Verifier, R = {requests}, {accepted:.1f} of {K} accepted",
        {name: time / len(cases) for name, time in seconds.items()},
    )


def time_head(head: dspark.SequentialHead, weights: dict[str, Tensor], requests: int) -> None:
    inputs = (torch.randn(requests, K, SHAPE.hidden), 3 * torch.randn(requests, K, V), torch.randint(V, (requests,)))
    wide, earlier = {name: weight.float() for name, weight in weights.items()}, head.sample(*inputs)
    contenders = {
        "dspark": lambda: head.sample(*inputs, out=earlier),
        "torch f32": lambda: in_torch.head(wide, *inputs),
        "torch bf16": lambda: in_torch.head(weights, *inputs),
    }
    report(f"SequentialHead, R = {requests}", timing.medians(contenders, 5))


def time_scheduler() -> None:
    random = np.random.default_rng(0)
    rounds = [random.uniform(0.3, 1, (256, K)).astype(np.float32).cumprod(1) for _ in range(50)]
    cost = dspark.CostTable([1, 1024, 4096], [400, 380, 100])
    for policy in ("early-stop", "lagged", "auto"):
        plan = dspark.Scheduler(cost, policy=policy).plan
        seconds = timing.medians({policy: lambda plan=plan: [plan(survival) for survival in rounds]}, 21)[policy]
        print(f"Scheduler, {policy}, R = 256: {1e6 * seconds / len(rounds):.1f} µs")


def main() -> None:
    timing.announce()
    torch.manual_seed(0)
    time_scheduler()
    for requests in (1, 32):
        for noise in (0.3, 0):
            time_verifier(requests, noise)
    with tempfile.TemporaryDirectory() as folder:
        weights = random_models.write_drafter(Path(folder), SHAPE, "cpu")
        head = dspark.Drafter.load(folder).head
    for requests in (1, 32):
        time_head(head, weights, requests)


if __name__ == "__main__":
    main()
