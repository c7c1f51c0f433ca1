"""Verification on a GPU: the same tokens as on the CPU from the same noise, and the target's law."""

import numpy as np
import pytest
import torch
from toys import drafter_parts, follows, greedy, save_drafter, table_drafter

import dspark
from dspark import Draft, Drafter, SamplingBatch, SamplingParams, Verifier

FILTERS = [
    {},
    {"temperature": 0},
    {"temperature": 0.6, "top_k": 4},
    {"top_p": 0.8},
    {"min_p": 0.05},
    {"temperature": 1.5, "top_k": 300, "top_p": 0.9, "min_p": 0.001},
    {"top_p": 1e-9},
    {"top_k": 10**9},
]
OPTIONS = [
    SamplingParams(seed=seed, rule=rule, **options)
    for rule in ("coupled", "rejection")
    for seed, options in enumerate(FILTERS)
]
R, K = len(OPTIONS), 3
LENGTHS = torch.tensor([3, 2, 3, 0, 3, 1, 3, 2] * 2)


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def same_verifier():
    """A new one that draws the same noise as the last."""
    dspark._core.restart_noise()
    return Verifier()


def ragged(logits):
    return logits[torch.arange(K + 1) <= LENGTHS[:, None]]


def assert_same(gpu, verdict, expected):
    assert gpu.get(verdict.tokens).tolist() == expected.tokens.tolist()
    assert gpu.get(verdict.accepted).tolist() == expected.accepted.tolist()


@pytest.mark.parametrize(
    ("vocab", "dtype"), [(7, torch.float32), (4096, torch.float16), (4097, torch.bfloat16), (9000, torch.float32)]
)
@pytest.mark.parametrize("sampled", [True, False])
def test_drafts_made_elsewhere_match_the_cpu(gpu, vocab, dtype, sampled):
    logits = 4 * random(R, K + 1, vocab)
    q = (logits[:, :K] + random(R, K, vocab, seed=1)).softmax(-1).to(dtype)
    q[8, 1, 0], q[12, 0] = -0.1, torch.nan
    tokens, logits = logits[:, :K].argmax(-1), ragged(logits).to(dtype)
    expected = same_verifier().verify(
        Draft(tokens, q if sampled else None), LENGTHS, logits, OPTIONS, positions=range(R)
    )
    draft = Draft(gpu.put(tokens.T, lambda tensor: tensor.T), gpu.put(q) if sampled else None)
    verdict = same_verifier().verify(
        draft, gpu.put(LENGTHS), gpu.put(logits), OPTIONS, positions=gpu.put(torch.arange(R))
    )
    assert_same(gpu, verdict, expected)
    assert expected.accepted.any() and (expected.accepted < LENGTHS).any()


@pytest.mark.parametrize("columns", [None, list(range(0, 4200, 2))], ids=["full", "reduced"])
def test_our_own_drafts_match_the_cpu(gpu, tmp_path, columns):
    config, tensors = drafter_parts(4200, block=K, draft_tokens=columns, copy=True)
    folder, tokens = save_drafter(tmp_path, config, tensors), [1, 4001, 3, 1, 4001, 3] * R
    calls = []
    for device, put in (("cuda", gpu.put), ("cpu", torch.as_tensor)):
        dspark._core.restart_noise()
        drafter = Drafter.load(folder, device=device, max_requests=R)
        drafter.extend(range(R), put(random(6 * R, 16)), [6] * R, tokens=tokens)
        calls.append(drafter.propose(range(R), [1] * R, OPTIONS))
    q = calls[1].logits.clamp(min=-3)
    logits = ragged(torch.cat([q, q[:, :1]], 1) + 2 * random(R, K + 1, 4200))
    expected = same_verifier().verify(calls[1], LENGTHS, logits, OPTIONS)
    assert_same(gpu, same_verifier().verify(calls[0], LENGTHS, gpu.put(logits), OPTIONS), expected)
    assert expected.accepted[8:].any() and (expected.accepted < LENGTHS)[8:].any()


def test_a_sampling_batch_on_the_device_equals_its_params(gpu):
    each = [SamplingParams(seed=seed, **options) for seed, options in enumerate(FILTERS)]
    names = ("temperature", "top_k", "top_p", "min_p", "seed")
    batch = SamplingBatch(**{name: gpu.put([getattr(params, name) for params in each]) for name in names})
    logits, draft = random(8, 500), Draft(np.zeros((8, 0), int))
    expected = Verifier().verify(draft, [0] * 8, logits, each, positions=range(8))
    assert_same(gpu, Verifier().verify(draft, [0] * 8, gpu.put(logits), batch, positions=range(8)), expected)
    with pytest.raises(ValueError, match="temperature is on cuda:0"):
        Verifier().verify(draft, [0] * 8, logits, batch, positions=range(8))


@pytest.mark.parametrize(
    ("options", "p"),
    [
        ({"rule": "rejection"}, [0.1, 0.6, 0.3]),
        ({"rule": "coupled"}, [0.1, 0.6, 0.3]),
        ({"rule": "rejection", "top_k": 2}, [0, 2 / 3, 1 / 3]),
    ],
    ids=str,
)
def test_the_output_follows_the_target(gpu, tmp_path, options, p):
    """The joint law of the first two tokens, where a round emits two, and that of the first."""
    count, p, params = 1500, np.array(p), SamplingParams(seed=0, **options)
    head = Drafter.load(table_drafter(tmp_path, np.log([0.6, 0.39, 0.01]), block=1), device="cuda", max_requests=1).head
    inputs = gpu.put(torch.zeros(count, 1, 8)), gpu.put(torch.zeros(count, 1, 3)), [0] * count
    draft = head.sample(*inputs, params, positions=range(0, 2 * count, 2))
    logits = gpu.put(torch.tensor([[0.1, 0.6, 0.3]]).log(), lambda row: row.expand(2 * count, 3))
    tokens = gpu.get(Verifier().verify(draft, [1] * count, logits, params).tokens).numpy()
    assert follows(tokens[:, 0], p) and follows(tokens[tokens[:, 1] >= 0, 1], p)
    assert not follows(gpu.get(draft.tokens)[:, 0].numpy(), p)


def test_unseeded_coupled_drafts_meet_their_own_noise(gpu, tmp_path):
    head = Drafter.load(table_drafter(tmp_path, np.zeros(50), block=2), device="cuda", max_requests=1).head
    params, inputs = SamplingParams(rule="coupled"), (gpu.put(torch.zeros(9, 2, 8)), gpu.put(torch.zeros(9, 2, 50)))
    draft = head.sample(*inputs, [0] * 9, params, positions=[4] * 9)
    assert gpu.get(Verifier().verify(draft, [2] * 9, gpu.put(torch.zeros(27, 50)), params).accepted).tolist() == [2] * 9
    assert len(gpu.get(draft.tokens).unique()) > 5


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("params", [greedy(), SamplingParams(top_k=2, top_p=0.5)], ids=["greedy", "filtered"])
def test_an_unusable_target_row_marks_its_request(gpu, bad, params):
    logits = torch.full((6, 3000), -torch.inf).index_fill(1, torch.tensor([1]), 0)
    logits[[1, 3], 1 if bad < 0 else 2999] = bad
    verdict = Verifier().verify(Draft([[1], [0], [1]]), [1, 1, 1], gpu.put(logits), params)
    assert gpu.get(verdict.tokens).tolist() == [[-1, -1], [1, -1], [1, 1]]
    assert repr(verdict) == "Verdict(accepted=[-1, 0, 1])"


@pytest.mark.parametrize(
    "bad",
    [
        {"lengths": [1, 2]},
        {"lengths": [1, -1]},
        {"tokens": [[0], [3]]},
        {"tokens": [[0], [-(2**32)]]},
        {"positions": [0, -1]},
        {"temperature": [0, torch.nan]},
        {"top_p": [1.0, 0.0]},
        {"rows": 3},
    ],
    ids=str,
)
def test_a_bad_value_on_the_device_fails_its_request_alone(gpu, bad):
    good = {"lengths": [1, 1], "tokens": [[0], [0]], "positions": [0, 0], "temperature": [0, 0], "top_p": [1, 1]}
    given = {name: gpu.put(bad.get(name, value)) for name, value in good.items()}
    params = SamplingBatch(temperature=given["temperature"], top_p=given["top_p"])
    logits = gpu.put(torch.zeros(bad.get("rows", 4), 3))
    verdict = Verifier().verify(Draft(given["tokens"]), given["lengths"], logits, params, positions=given["positions"])
    assert gpu.get(verdict.accepted).tolist() == [1, -1]


def test_an_empty_batch(gpu):
    verdict = dspark.Verifier().verify(Draft(np.zeros((0, 2), int)), [], gpu.put(torch.zeros(0, 3)))
    assert verdict.tokens.shape == (0, 3)


def test_the_law_holds_with_a_new_verifier_for_each_round(gpu):
    p, params = np.array([0.7, 0.3]), SamplingParams(seed=0, rule="rejection")
    logits, q = gpu.put(torch.tensor(p).float().log().expand(2, 2)), gpu.put(torch.full((1, 1, 2), 0.5))
    drafts = [Draft([[token]], q) for token in np.random.default_rng(0).integers(2, size=300)]
    assert follows([gpu.get(Verifier().verify(draft, [1], logits, params).tokens)[0, 0] for draft in drafts], p)


def test_managed_memory_and_a_producer_with_the_older_signature(stand_in):
    managed, plain = stand_in.put(torch.eye(3)[[1, 2]]), stand_in.put([1])
    managed.device_type = 13

    class Older:
        __dlpack_device__ = plain.__dlpack_device__

        def __dlpack__(self, *, stream=None):
            return plain.__dlpack__(stream=stream)

    verdict = Verifier().verify(Draft([[1]]), Older(), managed, greedy())
    assert (stand_in.get(verdict.tokens).tolist(), plain.asked) == ([[1, 2]], 1)
