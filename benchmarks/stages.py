"""The stage classes against the same steps in PyTorch, at Qwen3's vocabulary, under the rejection rule."""

import json
import tempfile
from pathlib import Path

import numpy as np
import timing
import torch
from safetensors.torch import save_file
from torch import Tensor

import dspark

V, K, RANK, HIDDEN = 151_936, 7, 256, 64


def draw(weights: Tensor) -> Tensor:
    """By inverting the cumulative sum, which on a CPU beats both `multinomial` and the Gumbel trick."""
    cumulative = weights.cumsum(-1)
    return torch.searchsorted(cumulative, torch.rand(len(weights), 1) * cumulative[:, -1:]).clamp(max=V - 1)[:, 0]


def torch_verify(tokens: Tensor, q: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """One softmax, with `q` given, and a residual only for the row that needs one."""
    p = logits.view(-1, K + 1, V).softmax(-1)
    p_drafts, q_drafts = (x.gather(-1, tokens[..., None])[..., 0] for x in (p[:, :K], q))
    accepted = (torch.rand_like(p_drafts) * q_drafts < p_drafts).cumprod(-1).sum(-1)
    requests = torch.arange(len(p))
    residual = p[requests, accepted].addcmul_(q[requests, accepted.clamp(max=K - 1)], (accepted < K)[:, None], value=-1)
    return accepted, draw(residual.clamp_(min=0))


def torch_head(weights: dict[str, Tensor], hidden: Tensor, base: Tensor, previous: Tensor) -> list[tuple[Tensor, ...]]:
    slots = []
    for slot in range(K):
        embedded = weights["markov_head.markov_w1.weight"][previous]
        q = (
            torch.nn.functional.linear(embedded, weights["markov_head.markov_w2.weight"])
            .float()
            .add_(base[:, slot])
            .softmax(-1)
        )
        joined = torch.cat([hidden[:, slot].to(embedded.dtype), embedded], -1)
        confidence = torch.nn.functional.linear(
            joined, weights["confidence_head.proj.weight"], weights["confidence_head.proj.bias"]
        )
        previous = draw(q)
        slots.append((previous, q, confidence.sigmoid()))
    return slots


def random_drafter(folder: Path) -> dict[str, Tensor]:
    """Only the heads are timed, so the backbone is as small as can be."""
    d = HIDDEN
    shapes = {"embed_tokens": (V, d), "lm_head": (V, d), "fc": (d, d), "hidden_norm": (d,), "norm": (d,)}
    shapes |= {f"markov_head.markov_w{i}": (V, RANK) for i in (1, 2)} | {"confidence_head.proj": (1, d + RANK)}
    for name in ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"):
        shapes[f"layers.0.{name}"] = (d,)
    for name in (*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"):
        shapes[f"layers.0.{name}_proj"] = (d, d)
    weights = {f"{name}.weight": 0.1 * torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    weights["confidence_head.proj.bias"] = torch.zeros(1).bfloat16()
    save_file(weights, folder / "model.safetensors")
    config = {"architectures": ["Qwen3DSparkModel"], "vocab_size": V, "hidden_size": d, "intermediate_size": d}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 64, "block_size": K}
    config |= {"mask_token_id": 0, "target_layer_ids": [0], "markov_rank": RANK, "enable_confidence_head": True}
    (folder / "config.json").write_text(json.dumps(config))
    return weights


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
        cases.append((draw(q.flatten(0, 1)).view(requests, K), q, logits.flatten(0, 1)))
    verifier, lengths, params = dspark.Verifier(), torch.full((requests,), K), dspark.SamplingParams()

    def ours() -> list[Tensor]:
        return [
            verifier.verify(dspark.Draft(tokens, q), lengths, logits, params).accepted for tokens, q, logits in cases
        ]

    accepted = float(torch.cat([each for _ in range(5) for each in ours()]).float().mean())
    seconds = timing.medians({"dspark": ours, "torch": lambda: [torch_verify(*case) for case in cases]}, 9, 2)
    report(
        f"Verifier, R = {requests}, {accepted:.1f} of {K} accepted",
        {name: time / len(cases) for name, time in seconds.items()},
    )


def time_head(head: dspark.SequentialHead, weights: dict[str, Tensor], requests: int) -> None:
    inputs = (torch.randn(requests, K, HIDDEN), 3 * torch.randn(requests, K, V), torch.randint(V, (requests,)))
    wide, earlier = {name: weight.float() for name, weight in weights.items()}, head.sample(*inputs)
    contenders = {
        "dspark": lambda: head.sample(*inputs, out=earlier),
        "torch f32": lambda: torch_head(wide, *inputs),
        "torch bf16": lambda: torch_head(weights, *inputs),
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
        weights = random_drafter(Path(folder))
        head = dspark.Drafter.load(folder).head
    for requests in (1, 32):
        time_head(head, weights, requests)


if __name__ == "__main__":
    main()
