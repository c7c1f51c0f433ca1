"""Training where PyTorch has a GPU. It cannot run on the stand-in."""

import json

import pytest
import torch
from safetensors import safe_open
from toys import greedy

import dspark
from dspark._training import job

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")]


@pytest.mark.parametrize("runtime", ["native", "torch"])
def test_a_drafter_from_a_gpu_beats_copying_on_a_cpu(model, tmp_path, runtime):
    prompts = [f"tell me about number {index}" for index in range(20)]
    dspark.train(model, out=tmp_path, prompts=prompts, device="cuda", runtime=runtime)
    trained, copying = (
        dspark.LLM(model, drafter=each, schedule="fixed:7", device="cpu").generate("unseen", greedy(30))[0]
        for each in (tmp_path, "copy")
    )
    assert trained.token_ids == copying.token_ids
    assert trained.stats.accepted_length > copying.stats.accepted_length


def test_a_run_with_large_steps_takes_as_many_when_a_cpu_finishes_it(
    model, prompts, tmp_path, train_until, monkeypatch
):
    monkeypatch.setattr(job, "MANY_TOKENS", 0)
    options = {"prompts": prompts, "minutes": 1e9, "max_tokens": 100, "keep_run": True}
    train_until(2, model, out=tmp_path, device="cuda", **options)
    dspark.train(model, out=tmp_path, device="cpu", **options)
    with safe_open(tmp_path / "run/checkpoint.safetensors", "pt") as file:
        place = json.loads(file.metadata()["place"])
    # All the answers fit in one large step, and a run makes four passes.
    assert place["large_steps"] and place["step"] == 4
