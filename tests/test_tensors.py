"""Whatever Python hands the stages gives the right answer or a clear error."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from toys import FIXTURES, FLAT_COST, greedy

import dspark
from dspark import Calibration, Draft, Drafter, Scheduler, Verifier

LOGITS = torch.randn(8, 40, generator=torch.Generator().manual_seed(0)).bfloat16().float()
TOKENS = LOGITS.argmax(-1).view(2, 4)[:, :3]


def read_only(tensor):
    array = tensor.numpy().copy()
    array.flags.writeable = False
    return array


def unaligned(tensor):
    return np.frombuffer(bytearray(1) + tensor.numpy().tobytes(), np.float32, offset=1).reshape(tensor.shape)


class OnlyDlpack:
    """A producer from some other library."""

    def __init__(self, tensor, device=(1, 0)):
        self.tensor, self.device = tensor, device

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device


IN_PLACE = {
    "numpy": lambda x: x.numpy(),
    "read-only": read_only,
    "f16": lambda x: x.half(),
    "bf16": lambda x: x.bfloat16(),
    "numpy f16": lambda x: x.half().numpy(),
    "requires_grad": lambda x: x.clone().requires_grad_(),
    "every other row": lambda x: x.repeat_interleave(2, 0)[::2],
    "offset and sliced": lambda x: torch.nn.functional.pad(x, (3, 2, 1, 1), value=99)[1:-1, 3:-2],
    "another library": OnlyDlpack,
}
REFUSED = {
    "transposed": (lambda x: x.T.contiguous().T, "contiguous"),
    "every other column": (lambda x: x.repeat_interleave(2, 1)[:, ::2], "contiguous"),
    "reversed": (lambda x: x.flip(0).numpy()[::-1], "contiguous"),
    "unaligned": (unaligned, "aligned"),
    "f64": (lambda x: x.double(), "float32"),
    "integers": (lambda x: x.int(), "float32"),
    "complex": (lambda x: x.cfloat(), "float32"),
    "wrong rank": (lambda x: x[None], r"shape \[rows, V\]"),
    "too few rows": (lambda x: x[:7], "needs 8 rows"),
    "empty": (lambda x: x[:0], "needs 8 rows"),
    "on Metal": (lambda x: OnlyDlpack(x, (8, 0)), r"\.cpu\(\)"),
    "meta": (lambda x: x.to("meta"), ""),
    "sparse": (lambda x: x.to_sparse(), ""),
    "negated view": (lambda x: torch._neg_view(-x), "resolve_neg"),
    "text": (lambda x: "logits", "torch tensor"),
}


def verify(logits, tokens=TOKENS, lengths=(3, 3), **options):
    return Verifier().verify(Draft(tokens), lengths, logits, greedy(), **options)


@pytest.fixture
def drafter():
    drafter = Drafter.load(FIXTURES / "qwen3-markov", max_requests=4)
    drafter.extend([0], torch.ones(5, 144), [5])
    return drafter


@pytest.mark.parametrize("form", IN_PLACE)
def test_views_and_dtypes_give_the_same_answer(form):
    assert verify(IN_PLACE[form](LOGITS)).tokens.tolist() == LOGITS.argmax(-1).view(2, 4).tolist()


@pytest.mark.parametrize("form", REFUSED)
def test_what_cannot_be_read_in_place_is_refused_with_the_fix(form):
    change, fix = REFUSED[form]
    with pytest.raises(dspark.Error, match=f"target_logits.*{fix}"):
        verify(change(LOGITS))


def test_an_expanded_view_and_an_empty_batch():
    assert verify(LOGITS[:1].expand(8, -1)).tokens[0, 0] == LOGITS[0].argmax()
    assert verify(LOGITS[:0], TOKENS[:0], []).tokens.shape == (0, 4)
    assert Scheduler(FLAT_COST).plan(np.zeros((0, 7))).shape == (0,)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.uint8])
def test_integers_of_any_width_and_stride(dtype):
    tokens, lengths = TOKENS.T.contiguous().T.to(dtype), torch.tensor([3], dtype=dtype).expand(2)
    assert verify(LOGITS, tokens, lengths).accepted.tolist() == [3, 3]


def test_small_float_inputs_take_any_layout():
    confidence = torch.rand(3, 2, dtype=torch.float64).T
    torch.testing.assert_close(Calibration([1, 1, 1]).survival(confidence), confidence.cumprod(1).float())


def test_results_come_from_the_inputs_library(drafter):
    assert isinstance(verify(LOGITS).tokens, torch.Tensor)
    assert isinstance(verify(LOGITS.numpy()).tokens, np.ndarray)
    assert isinstance(drafter.propose([0], [1]).tokens, torch.Tensor)
    assert isinstance(Scheduler(FLAT_COST).plan([[0.5]]), np.ndarray)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.extend([1, 1], torch.ones(2, 144), [1, 1]), "twice"),
        (lambda d: d.extend([0, 4], torch.ones(2, 144), [1, 1]), "max_requests"),
        (lambda d: d.extend([0, -1], torch.ones(2, 144), [1, 1]), "slots"),
        (lambda d: d.extend([0, 1], torch.ones(2, 144), [1, 2]), "features has 2"),
        (lambda d: d.extend([0], torch.ones(2, 143), [2]), "144 columns"),
        (lambda d: d.extend([0], torch.ones(2, 144), [1, 1]), "counts"),
        (lambda d: d.extend([0], torch.ones(2, 144), [2.0]), "integers"),
        (lambda d: d.extend([0], torch.ones(2, 144), [2], tokens=[1, 160]), "160"),
        (lambda d: d.extend([0], torch.ones(2, 144), [2], positions=[511]), "513 positions"),
        (lambda d: d.propose([0], [160]), "anchors"),
        (lambda d: d.propose([0], [-1]), "anchors"),
        (lambda d: d.propose([0, 1], [1, 1]), "slot 1 has no context"),
        (lambda d: d.propose([0], [1], [greedy()] * 2), "params"),
        (lambda d: d.release([0, 9]), "max_requests"),
        (lambda d: verify(LOGITS, lengths=[4, 0]), "lengths"),
        (lambda d: verify(LOGITS, lengths=[-1, 0]), "lengths"),
        (lambda d: verify(LOGITS, tokens=TOKENS + 40), "draft.tokens"),
        (lambda d: Calibration([1]).survival([[1.5]]), "sigmoid"),
        (lambda d: Scheduler(FLAT_COST).plan([[0.2, 0.9]]), "never rise"),
        (lambda d: Scheduler(FLAT_COST).plan([[np.nan]]), "probabilities"),
    ],
)
def test_bad_input_is_refused_before_any_state_changes(drafter, call, message):
    before = drafter.propose([0], [1], greedy()).logits
    with pytest.raises(ValueError, match=message) as caught:
        call(drafter)
    assert isinstance(caught.value, dspark.Error)
    assert torch.equal(drafter.propose([0], [1], greedy()).logits, before)


def test_results_outlive_their_inputs_their_maker_and_later_calls():
    drafter = Drafter.load(FIXTURES / "qwen3-markov")
    drafter.extend([0], torch.ones(5, 144), [5])
    draft, probs = drafter.propose([0], [1], greedy()), LOGITS.softmax(-1).view(2, 4, 40)[:, :3].clone()
    wrapped, kept = Draft(TOKENS, probs), (draft.tokens.clone(), draft.logits.clone())
    drafter.propose([0], [2], greedy())
    del drafter, probs
    gc.collect()
    assert torch.equal(draft.tokens, kept[0]) and torch.equal(draft.logits, kept[1])
    assert Verifier().verify(wrapped, [3, 3], LOGITS).accepted.tolist() == [3, 3]


def test_out_is_written_in_place(drafter):
    draft, calibration, scheduler = drafter.propose([0], [1], greedy()), drafter.calibration, Scheduler(FLAT_COST)
    tokens, survival, lengths = draft.tokens, torch.zeros(1, 7), torch.zeros(1, dtype=torch.long)
    assert drafter.propose([0], [2], greedy(), out=draft) is draft
    assert torch.equal(tokens, drafter.propose([0], [2], greedy()).tokens)
    assert calibration.survival(draft.confidence, out=survival) is survival
    assert scheduler.plan(survival, out=lengths) is lengths and lengths > 0
    verdict = verify(LOGITS, lengths=[0, 0])
    accepted = verdict.accepted
    assert verify(LOGITS, out=verdict) is verdict and accepted.tolist() == [3, 3]
    with pytest.raises(ValueError, match="out must be"):
        scheduler.plan(survival, out=torch.zeros(2))


def test_a_hundred_thousand_calls_leak_nothing(allocated_bytes):
    verifier, draft, params, logits = Verifier(), Draft(TOKENS), greedy(), LOGITS.numpy()

    def footprint(calls):
        for _ in range(calls):
            verifier.verify(draft, [3, 3], logits, params)
        return np.array([allocated_bytes(), sys.getallocatedblocks(), sys.getrefcount(logits)])

    before = footprint(1000)
    assert (footprint(100_000) - before <= [2 << 20, 500, 0]).all()


def test_threads_may_share_the_stages(drafter):
    expected = drafter.propose([0], [1], greedy()).tokens
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: torch.equal(drafter.propose([0], [1], greedy()).tokens, expected), range(200)))


def test_the_stages_describe_themselves(drafter):
    stages = [drafter, drafter.head, drafter.propose([0], [1]), drafter.calibration, FLAT_COST]
    for stage in [*stages, Scheduler(FLAT_COST), Verifier(), verify(LOGITS)]:
        assert repr(stage).startswith(f"{type(stage).__name__}(") and stage.__doc__


@st.composite
def nearly(draw, shape, values):
    """Mostly a tensor of the right shape, so that calls get past the first checks."""
    if draw(st.integers(0, 9)) == 0:
        shape = draw(st.lists(st.sampled_from([0, 1, 2, 7, 48, 160]), max_size=3))
    pool = np.array(draw(st.lists(values, min_size=1, max_size=4)))
    return np.resize(pool.astype("f") if pool.dtype == float else pool, shape)


INTEGERS = st.one_of(st.integers(0, 3), st.integers(0, 3), st.sampled_from([-1, 7, 8, 159, 160, 511, 2**31 - 1, 2**62]))
FLOATS = st.one_of(st.floats(0, 1, width=32), st.floats(width=32))
PARAMS = st.builds(
    dspark.SamplingParams,
    temperature=st.sampled_from([0, 1e-5, 1, 1e29]),
    top_k=st.sampled_from([0, 1, 159, 2**40]),
    top_p=st.sampled_from([1e-300, 0.5, 1 - 1e-7, 1]),
    min_p=st.sampled_from([0, 1e-40, 1]),
    rule=st.sampled_from(["auto", "coupled"]),
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_no_input_causes_a_panic(drafter, data):
    """A panic surfaces as a `BaseException`, which nothing here catches."""

    def ints(*shape):
        return data.draw(nearly(shape, INTEGERS))

    def floats(*shape):
        return data.draw(nearly(shape, FLOATS))

    params = data.draw(PARAMS)
    drafts = [
        lambda: drafter.propose(ints(1), ints(1), params),
        lambda: drafter.head.sample(floats(1, 7, 48), floats(1, 7, 160), ints(1), params, positions=ints(1)),
        lambda: Draft(ints(1, 7), floats(1, 7, 160)),
    ]
    calls = [
        lambda: drafter.extend(ints(1), floats(4, 144), ints(1), starts=ints(1), positions=ints(1), tokens=ints(4)),
        lambda: Calibration.fit(floats(4, 7), ints(4)).survival(floats(2, 7)),
        lambda: Scheduler(FLAT_COST, policy="auto").plan(floats(2, 1), limits=ints(2)),
        *(
            lambda make=make: Verifier().verify(make(), ints(1), floats(8, 160), params, positions=ints(1))
            for make in drafts
        ),
    ]
    try:
        result = data.draw(st.sampled_from(calls))()
    except dspark.Error as error:
        assert str(error)
    else:
        assert not isinstance(result, dspark.Verdict) or result.tokens.min(initial=0) >= -1


def test_a_sampling_batch_equals_its_params():
    each = [dspark.SamplingParams(seed=3, top_k=5, min_p=0.1), dspark.SamplingParams(seed=4, temperature=9, min_p=0.1)]
    batch = dspark.SamplingBatch(temperature=[1, 9], top_k=np.array([5, 0]), seed=torch.tensor([3, 4]), min_p=0.1)
    for position in range(20):
        ours, expected = (
            Verifier().verify(Draft(TOKENS), [3, 3], LOGITS, params, positions=[position] * 2)
            for params in (batch, each)
        )
        assert torch.equal(ours.tokens, expected.tokens)
    for name, values in {"top_p": [1, 0], "temperature": [1], "seed": [0.5, 1], "min_p": [0, 2]}.items():
        with pytest.raises(ValueError, match=name):
            Verifier().verify(Draft(TOKENS), [3, 3], LOGITS, dspark.SamplingBatch(**{name: values}))


class OlderProducer:
    """Has the `__dlpack__` of DLPack before 1.0, as NumPy has up to 2.0. That cannot export a read-only array."""

    def __init__(self, array):
        self.array, self.__array_interface__ = array, array.__array_interface__

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream=None):
        return self.array.__dlpack__(stream=stream)


@pytest.mark.parametrize("writeable", [True, False])
def test_a_producer_with_the_older_signature(writeable):
    logits = np.eye(3, dtype="f")[[1, 2]]
    logits.flags.writeable = writeable
    draft, lengths = dspark.Draft(OlderProducer(np.array([[1]]))), OlderProducer(np.array([1]))
    verdict = dspark.Verifier().verify(draft, lengths, OlderProducer(logits), dspark.SamplingParams(temperature=0))
    assert verdict.tokens.tolist() == [[1, 2]]
