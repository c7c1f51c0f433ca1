"""Drafting on a GPU, against the fixtures and against the CPU."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from toys import DFLASH_VARIANTS, FIXTURES, dflash_variant, drafter_parts, greedy, save_drafter

import dspark
from dspark import Drafter, SamplingParams

NAMES = sorted(folder.name for folder in FIXTURES.iterdir() if folder.is_dir())
OPTIONS = [
    greedy(),
    SamplingParams(seed=1, temperature=2),
    SamplingParams(seed=2, rule="rejection", temperature=2),
    SamplingParams(seed=3, top_k=3),
    SamplingParams(seed=4, rule="rejection", top_p=0.7, min_p=0.01),
]


def load(folder, device="cuda", **options):
    target = folder / "target"
    options = {"max_requests": 8, "target": target if target.exists() else None} | options
    dspark._core.restart_noise()
    return Drafter.load(folder, device=device, **options)


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def assert_same(gpu, draft, expected):
    assert torch.equal(gpu.get(draft.tokens), expected.tokens)
    for name in ("hidden", "logits", "confidence"):
        if getattr(expected, name) is not None:
            torch.testing.assert_close(gpu.get(getattr(draft, name)), getattr(expected, name), atol=2e-4, rtol=1e-4)


def failures(gpu, draft, vocab=160):
    count = draft.tokens.shape[0]
    verdict = dspark.Verifier().verify(draft, [0] * count, gpu.put(torch.zeros(count, vocab)), greedy())
    return (gpu.get(verdict.accepted) < 0).tolist()


@pytest.mark.parametrize("name", NAMES)
def test_fixture(gpu, name):
    drafter, expected = load(FIXTURES / name), load_file(FIXTURES / name / "expected.safetensors")
    offsets = load_file(FIXTURES / name / "model.safetensors").get("d2t")
    columns = slice(None) if offsets is None else offsets + torch.arange(len(offsets))
    for prefix in ("round0.", "round1."):
        want = {key.removeprefix(prefix): value for key, value in expected.items() if key.startswith(prefix)}
        anchor = gpu.put(want["anchor"].reshape(1))
        drafter.extend([3], gpu.put(want["features"]), [len(want["features"])])
        whole = drafter.propose([3], anchor, greedy())
        head = drafter.head.sample(gpu.put(want["hidden"][None]), gpu.put(want["base_logits"][None]), anchor, greedy())
        for draft in (whole, head):
            assert gpu.get(draft.tokens)[0].tolist() == want["tokens"].tolist()
            got = {"hidden": gpu.get(draft.hidden)[0], "logits": gpu.get(draft.logits)[0][:, columns]}
            got |= {"confidence": gpu.get(draft.confidence)[0]} if "confidence" in want else {}
            torch.testing.assert_close(got, {name: want[name] for name in got}, atol=1e-4, rtol=0)


def test_dflash2_finds_its_candidates_in_a_large_vocabulary(gpu, tmp_path):
    source, vocab = FIXTURES / "zlab-dflash2", 70_000
    tensors = {name: tensor.float().numpy() for name, tensor in load_file(source / "model.safetensors").items()}
    tensors |= {name: random(vocab, 12).numpy() for name in tensors if "codebook" in name}
    tensors |= dict.fromkeys(("embed_tokens.weight", "lm_head.weight"), np.zeros((vocab, 32), np.float32))
    save_drafter(tmp_path, json.loads((source / "config.json").read_text()) | {"vocab_size": vocab}, tensors)
    # One request has its best logits in the columns of one thread. The other has many ties.
    base, hidden, anchors = random(2, 6, vocab).round(), random(2, 6, 32), torch.tensor([3, 69_999])
    base[0, :, [5, 261, 65_541, 69_893]] += 20
    expected = load(tmp_path, "cpu").head.sample(hidden, base, anchors, greedy())
    found = load(tmp_path).head.sample(gpu.put(hidden), gpu.put(base), gpu.put(anchors), greedy())
    assert (expected.logits.isfinite().sum(-1) == 5).all()
    torch.testing.assert_close(gpu.get(found.logits), expected.logits, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", DFLASH_VARIANTS)
def test_dflash_options(gpu, tmp_path, name):
    want = dflash_variant(tmp_path, name)
    drafter = load(tmp_path, target=FIXTURES / "zlab-dflash" / "target")
    drafter.extend([0], gpu.put(want["features"]), [len(want["features"])])
    draft = drafter.propose([0], gpu.put(want["anchor"]), greedy())
    got = {"hidden": gpu.get(draft.hidden)[0], "logits": gpu.get(draft.logits)[0]}
    torch.testing.assert_close(got, {key: want[key] for key in got}, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_bfloat16_stays_near_the_fixture(gpu, name):
    drafter, expected = load(FIXTURES / name, dtype="bfloat16"), load_file(FIXTURES / name / "expected.safetensors")
    features, hidden = expected["round0.features"], expected["round0.hidden"]
    drafter.extend([0], gpu.put(features.bfloat16()), [len(features)])
    draft = drafter.propose([0], [int(expected["round0.anchor"])], greedy())
    assert 0 < (gpu.get(draft.hidden)[0] - hidden).norm() / hidden.norm() < 0.06


@pytest.mark.parametrize("name", [*NAMES, "copying"])
def test_rounds_with_gaps_rewinds_and_releases_match_the_cpu(gpu, tmp_path, name):
    """Every per-request input is a device tensor."""
    folder, width = FIXTURES / name, 16
    if name == "copying":
        folder = save_drafter(tmp_path, *drafter_parts(9, draft_tokens=[0, 1, 4, 7], copy=True))
    else:
        width = load_file(folder / "expected.safetensors")["round0.features"].shape[1]
    ours, theirs, slots = load(folder), load(folder, "cpu"), [7, 0, 3, 2, 5]
    rounds = [
        {"counts": [70, 1, 33, 32, 2]},
        {"counts": [3, 8, 0, 1, 2], "starts": [50, 8, 99, 4, 0], "positions": [40, 90, 33, 0, 2]},
        {"counts": [1, 2, 30, 1, 5], "positions": [43, 93, 40, 1, 0]},
    ]
    for index, integers in enumerate(rounds):
        features, tokens = random(140, width, seed=index), random(140, seed=index).abs().mul(2).long().clamp(max=8)
        integers = {key: torch.tensor(value, dtype=torch.int32) for key, value in integers.items()} | {"tokens": tokens}
        theirs.extend(slots, features, **integers)
        ours.extend(gpu.put(slots), gpu.put(features), **{key: gpu.put(value) for key, value in integers.items()})
        expected = theirs.propose(slots, tokens[:5], OPTIONS)
        assert_same(gpu, ours.propose(gpu.put(slots), gpu.put(tokens[:5]), OPTIONS), expected)
        theirs.release([5])
        ours.release(gpu.put([5, 5, 99]))


def test_the_copy_lookup_in_a_long_text_and_without_one(gpu, tmp_path):
    folder = save_drafter(tmp_path, *drafter_parts(2100, draft_tokens=list(range(0, 2100, 3)), copy=True))
    features, tokens, drafts = random(480, 16), np.random.default_rng(0).integers(2, size=480), []
    for drafter, put in ((load(folder), gpu.put), (load(folder, "cpu"), torch.as_tensor)):
        drafter.extend([0, 1], put(features), [480, 300], starts=[0, 100], tokens=tokens)
        drafter.extend([2], put(features), [20])
        drafts.append(drafter.propose([0, 1, 2], [1, 2099, 1], OPTIONS[:3]))
    assert_same(gpu, *drafts)


@pytest.mark.parametrize("vocab", [5, 4095, 4096, 8200])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_head_at_awkward_sizes(gpu, tmp_path, vocab, dtype):
    folder = save_drafter(tmp_path, *drafter_parts(vocab, block=2, rank=3))
    hidden, wide = random(5, 2, 8).to(dtype), (3 * random(5, 2, vocab + 3)).to(dtype)
    expected = load(folder, "cpu").head.sample(hidden, wide[..., 1:-2], range(5), OPTIONS, positions=range(5))
    base = gpu.put(wide, lambda tensor: tensor[..., 1:-2])
    assert_same(gpu, load(folder).head.sample(gpu.put(hidden), base, range(5), OPTIONS, positions=range(5)), expected)


def test_more_requests_than_a_block_has_threads(gpu, tmp_path):
    folder, count, drafts = save_drafter(tmp_path, *drafter_parts(6, block=1, copy=True)), 300, []
    for device, put in (("cuda", gpu.put), ("cpu", torch.as_tensor)):
        drafter = load(folder, device, max_requests=count, kv_cache_bytes=count * 1024)
        for _ in range(2):
            drafter.release(range(count))
            drafter.extend(range(count), put(random(2 * count, 16)), [2] * count, tokens=np.arange(2 * count) % 6)
        drafts.append(drafter.propose(range(count), np.arange(count) % 5, OPTIONS[1]))
    assert_same(gpu, *drafts)


@pytest.mark.parametrize(
    "bad",
    [
        {"counts": [4, -1]},
        {"counts": [4, 5]},
        {"counts": [4, 2**62]},
        {"starts": [0, 5]},
        {"starts": [0, -1]},
        {"positions": [0, -1]},
        {"positions": [0, 509]},
        {"positions": [0, 2**40]},
        {"tokens": [0] * 7 + [160]},
        {"slots": [0, 8]},
        {"slots": [0, -1]},
    ],
    ids=str,
)
def test_a_bad_integer_on_the_device_fails_its_request_alone(gpu, bad):
    drafter, features = load(FIXTURES / "qwen3-markov"), gpu.put(random(8, 144))
    arguments = {name: gpu.put(value) for name, value in ({"slots": [0, 1], "counts": [4, 4]} | bad).items()}
    drafter.extend(arguments.pop("slots"), features, **arguments)
    drafter.extend([2], features, [4])
    draft = drafter.propose([0, 1, 2], [3, 3, 3], greedy())
    assert failures(gpu, draft) == [False, True, False]
    torch.testing.assert_close(*gpu.get(draft.hidden)[::2])
    drafter.release([1])
    drafter.extend([1], features, [4])
    assert failures(gpu, drafter.propose([1], [3])) == [False]


def test_bad_slots_and_anchors_on_the_device(gpu):
    drafter = load(FIXTURES / "qwen3-markov")
    drafter.extend([0, 1, 2, 3], gpu.put(random(4, 144)), [1] * 4)
    draft = drafter.propose(gpu.put([0, 1, 1, 2, 3, 4, 8, -5]), gpu.put([1, 1, 1, 160, -1, 1, 1, 1]))
    assert failures(gpu, draft) == [False] + [True] * 7
    assert not gpu.get(draft.confidence)[1:].any()
    assert gpu.get(draft.logits).softmax(-1).gather(-1, gpu.get(draft.tokens)[..., None])[1:].eq(1).all()


def test_a_full_cache_fails_the_requests_that_do_not_fit_and_every_page_comes_back(gpu):
    drafter = load(FIXTURES / "qwen3-markov", kv_cache_bytes=4 * 2 * 2 * 2 * 16 * 32 * 4)
    features = gpu.put(random(121, 144))
    drafter.extend([0, 1, 2], features, [30, 20, 30])
    assert failures(gpu, drafter.propose([0, 1, 2], [1] * 3)) == [False, False, True]
    drafter.release([0, 1, 2])
    drafter.extend([2], features, [121])
    assert failures(gpu, drafter.propose([2], [1])) == [False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d, x: d.extend([1, 1], x, [1, 1]), "twice"),
        (lambda d, x: d.extend([0, 8], x, [1, 1]), "max_requests"),
        (lambda d, x: d.extend([0, 1], x, [1, 2]), "features has 2"),
        (lambda d, x: d.extend([0], x, [2], tokens=[1, 160]), "160"),
        (lambda d, x: d.extend([0], torch.ones(2, 144), [2]), r'features\.to\("cuda:0"\)'),
        (lambda d, x: d.propose([0], [160]), "anchors"),
        (lambda d, x: Drafter.load(FIXTURES / "qwen3-markov").extend([0], x, [2]), r'features\.to\("cpu"\)'),
        (lambda d, x: dspark.Verifier().verify(d.propose([0], [1]), [0], torch.ones(1, 160)), "load the drafter there"),
    ],
)
def test_what_the_host_can_see_raises(gpu, call, message):
    with pytest.raises(dspark.Error, match=message):
        call(load(FIXTURES / "qwen3-markov"), gpu.put(torch.ones(2, 144)))
