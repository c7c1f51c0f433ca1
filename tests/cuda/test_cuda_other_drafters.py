"""Eagle3, an MTP head and drafters that are written in Python, in an engine on a GPU."""

import numpy as np
import pytest
import torch
from python_drafters import Recorder, SelfSampling, Stepping, WithOurHead
from safetensors.torch import load_file
from toys import CHAINS, FLAT_COST, RecordedTarget, greedy, table_model

import dspark
from dspark import SamplingParams

ON_GPU = {"device": "cuda", "dtype": "float32", "cost": FLAT_COST, "schedule": "block"}
TABLE = np.random.default_rng(0).normal(0, 1.2, (4, 4)).astype(np.float32)


def first_drafts(llm, prompt):
    return list(llm.generate(prompt, greedy(10), trace=True)[0].trace.rounds[0].drafts)


@pytest.mark.parametrize("name", ["speculators-qwen3", "speculators-sliding", "deepspec-gemma4"])
def test_eagle_draws_the_references_chain(gpu, name):
    class OnGpu(RecordedTarget):
        def forward(self, segments, layer_ids):
            return tuple(gpu.put(part.copy()) for part in super().forward(segments, layer_ids))

    target = OnGpu(name)
    llm = dspark.LLM(target, drafter=CHAINS / name, **ON_GPU)
    prompt = target.expected["tokens"][: target.expected["lengths"][1]].tolist()
    assert first_drafts(llm, prompt) == target.expected["drafts"][1].tolist()


def test_an_mtp_head_draws_the_references_chain_from_a_cached_prefix():
    expected = load_file(CHAINS / "qwen3.5-mtp" / "expected.safetensors")
    *prompt, anchor = expected["tokens"].tolist()
    llm = dspark.LLM(CHAINS / "qwen3.5-mtp", drafter="mtp", **ON_GPU)
    params = greedy(9, logit_bias={anchor: 100})
    for _ in range(2):
        first = llm.generate(prompt, params, trace=True)[0].trace.rounds[0]
        assert list(first.drafts) == expected["drafts"][2].tolist()
    assert llm.engine.usage()["reused_tokens"] == 32


def test_a_python_drafter_gets_the_features_that_it_gets_on_a_cpu(tiny_folder):
    drafters = Recorder([0, 5]), Recorder([0, 5])
    for drafter, device in zip(drafters, ("cuda", "cpu"), strict=True):
        dspark.LLM(tiny_folder, drafter=drafter, **ON_GPU | {"device": device}).generate([3, 4, 5], greedy(4))
    np.testing.assert_allclose(drafters[0].seen[-1][2], drafters[1].seen[-1][2], atol=1e-3)


class ProbabilitiesOnGpu(SelfSampling):
    def __init__(self, gpu):
        super().__init__(TABLE)
        self.gpu = gpu

    def draft(self, tokens, probs):
        return dspark.Draft(self.gpu.put(tokens), self.gpu.put(probs), self.gpu.put(probs.max(-1)))


class HeadOnGpu(WithOurHead):
    def __init__(self, gpu):
        super().__init__(TABLE, "cuda")
        self.gpu = gpu

    def propose(self, slots, anchors, params):
        hidden, base = (self.gpu.put(torch.zeros(len(slots), self.num_drafts, width)) for width in (2, self.vocab))
        return self.head.sample(hidden, base, anchors, params)


@pytest.mark.parametrize(
    ("make", "device"),
    [
        (lambda _: SelfSampling(TABLE, width=3), "cuda"),
        (lambda _: Stepping(TABLE), "cuda"),
        *((make, device) for make in (ProbabilitiesOnGpu, HeadOnGpu) for device in ("cuda", "cpu")),
    ],
)
def test_distributions_reach_the_verifier_from_any_device(gpu, tmp_path, make, device):
    llm = dspark.LLM(table_model(tmp_path, TABLE), drafter=make(gpu), **ON_GPU | {"device": device})
    answers = llm.generate([[0], [1]], SamplingParams(max_tokens=16))
    assert all(answer.stats.accepted == answer.stats.verified > 10 for answer in answers)
