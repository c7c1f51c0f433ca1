"""A drafter that is written in Python: what it is given, what it may return, and what its mistakes cost."""

import gc
import itertools
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from python_drafters import KINDS, Likeliest, Recorder, SelfSampling, Stateless, Stepping, WithOurHead, Wrapping
from safetensors.torch import load_file
from toys import FIXTURES, FLAT_COST, TINY_SHAPE, follows, greedy, softmax, table_model, toy_llm

import dspark
from dspark import SamplingParams
from dspark.errors import InvalidArgument

V = 4
TABLE = np.random.default_rng(0).normal(0, 1.2, (V, V)).astype(np.float32)
SHARED = np.random.default_rng(1).integers(160, size=70).tolist()
PROMPTS = [[*SHARED, 1], [*SHARED[:64], 2, 3], [*SHARED[:40], 4], [5, 6]]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    torch.manual_seed(0)
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**TINY_SHAPE, head_dim=16)).eval()
    model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return SimpleNamespace(model=model, folder=folder)


def texts(llm, prompts, params):
    return [answer.token_ids for answer in llm.generate(prompts, params)]


def failures(llm):
    return llm.engine.usage()["drafter_failures"]


@pytest.mark.parametrize("layer_ids", [[], [-1, 2, 5]])
@pytest.mark.parametrize("runtime", ["native", "torch"])
def test_a_context_is_every_token_before_the_anchor_even_after_a_cached_prefix(tiny, runtime, layer_ids):
    drafter = Recorder(layer_ids)
    llm = dspark.LLM(tiny.folder, drafter=drafter, schedule="fixed:3", runtime=runtime, max_batch=2)
    answers = [answer for prompts in (PROMPTS[:1], PROMPTS) for answer in texts(llm, prompts, greedy(6))]
    assert failures(llm) == 0 and not drafter.tokens and {slot for slot, *_ in drafter.seen} == {0, 1}
    assert llm.engine.usage()["reused_tokens"] == (160 if runtime == "native" else 0)
    whole = [prompt + answer for prompt, answer in zip([PROMPTS[0], *PROMPTS], answers, strict=True)]
    for _, text, features in drafter.seen:
        assert any(text == each[: len(text)] for each in whole)
        hidden = tiny.model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        expected = torch.cat([hidden[0][0, :, :0], *(hidden[layer + 1][0] for layer in layer_ids)], -1)
        np.testing.assert_allclose(features, expected.detach(), atol=1e-3)


@pytest.mark.parametrize("length", [32, 33, 64, 65])
def test_a_prompt_may_end_anywhere_in_a_cached_page(tiny, length):
    drafter = Recorder([1])
    llm = dspark.LLM(tiny.folder, drafter=drafter, schedule="fixed:3")
    for prompt in (SHARED, SHARED[:length]):
        drafter.seen.clear()
        llm.generate(prompt, greedy(4))
    assert failures(llm) == 0 and drafter.seen[0][1][:length] == SHARED[:length]


def test_a_preempted_request_starts_again_in_a_clean_slot(tiny):
    drafter = Recorder([1])
    llm = dspark.LLM(tiny.folder, drafter=drafter, schedule="fixed:3", kv_cache_bytes=400_000)
    expected = texts(dspark.LLM(tiny.folder, drafter=None), PROMPTS, greedy(60))
    assert texts(llm, PROMPTS, greedy(60)) == expected
    assert llm.engine.usage()["preemptions"] > 0 and failures(llm) == 0 and not drafter.tokens


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "params", [greedy(30), SamplingParams(max_tokens=30, seed=3, top_k=3)], ids=["greedy", "seeded"]
)
def test_text_is_that_of_plain_decoding(tmp_path, kind, params):
    model, prompts = table_model(tmp_path, TABLE), [[token % V for token in prompt] for prompt in PROMPTS]
    llm = dspark.LLM(model, drafter=KINDS[kind](TABLE + 0.5 * TABLE.T), schedule="block", max_batch=2)
    answers = llm.generate(prompts, params)
    assert [answer.token_ids for answer in answers] == texts(dspark.LLM(model, drafter=None), prompts, params)
    assert failures(llm) == 0 and llm.engine.usage()["reused_tokens"] > 0
    assert sum(answer.stats.accepted for answer in answers) > 0


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (SelfSampling, {}),
        *itertools.product(
            [Stepping, WithOurHead], [{"temperature": 0.7, "top_k": 3}, {"seed": 1}, {"rule": "coupled"}]
        ),
    ],
)
def test_a_perfect_drafter_has_every_draft_accepted(make, options):
    (answer,) = toy_llm(TABLE, make(TABLE), "block").generate([0], SamplingParams(max_tokens=201, **options))
    assert answer.stats.accepted == answer.stats.verified == 160


@pytest.mark.parametrize("params", [greedy(40), SamplingParams(max_tokens=40, seed=1)], ids=["greedy", "seeded"])
def test_a_wrapped_drafter_drafts_as_it_does_inside_the_engine(tiny, params):
    drafter = dspark.Drafter.load(FIXTURES / "qwen3-markov", target=tiny.folder)
    traces = []
    for each in (drafter, Wrapping(drafter)):
        llm = dspark.LLM(tiny.folder, drafter=each, schedule="block", max_batch=2)
        answers = llm.generate(PROMPTS, params, trace=True)
        traces.append([(one.drafts, one.confidence) for answer in answers for one in answer.trace.rounds])
    assert traces[0] == traces[1] and len(traces[0]) > 100


def test_a_head_of_your_own_on_our_backbone(tiny):
    backbone, projection = dspark.Drafter.load(FIXTURES / "qwen3-markov", target=tiny.folder), tiny.model.lm_head

    def propose(slots, anchors, params):
        hidden = backbone.propose(slots, anchors, params).hidden
        return dspark.Draft.sample(lambda depth, _: projection(hidden[:, depth]), anchors, params, 3)

    drafter = SimpleNamespace(**vars(Wrapping(backbone)) | {"propose": propose, "device": "cpu"})
    llm, params = dspark.LLM(tiny.folder, drafter=drafter, schedule="block"), SamplingParams(max_tokens=20, seed=0)
    answers = llm.generate(PROMPTS, params)
    assert [each.token_ids for each in answers] == texts(dspark.LLM(tiny.folder, drafter=None), PROMPTS, params)
    assert failures(llm) == 0 and answers[0].stats.verified > 0


@pytest.mark.parametrize("name", ["qwen3-markov", "qwen3-gated", "qwen3-rnn", "qwen3-plain-confidence"])
def test_a_head_made_of_tensors_equals_the_checkpoints(name):
    stored, loaded = load_file(FIXTURES / name / "model.safetensors"), dspark.Drafter.load(FIXTURES / name)
    weights = {key: tensor for key, tensor in stored.items() if key.startswith(("markov_head", "confidence_head"))}
    vocab, width = stored["lm_head.weight"].shape
    head = dspark.SequentialHead(weights, loaded.num_drafts, hidden_size=width if "plain" in name else None)
    inputs = torch.randn(2, loaded.num_drafts, width), torch.randn(2, loaded.num_drafts, vocab), [3, 4], greedy()
    ours, theirs = head.sample(*inputs), loaded.head.sample(*inputs)
    assert repr(head) == repr(loaded.head)
    assert torch.equal(ours.logits, theirs.logits) and torch.equal(ours.confidence, theirs.confidence)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({}, "markov_w1.weight, of shape"),
        ({"markov_head.markov_w1.weight": np.eye(4)}, "lacks the tensor markov_head.markov_w2"),
        ({f"markov_head.markov_w{n}.weight": np.eye(4) for n in (1, 2, 3)}, "markov_w3"),
        ([np.eye(4)], "map names to tensors"),
    ],
)
def test_wrong_weights_for_a_head_are_named(weights, message):
    with pytest.raises(InvalidArgument, match=message):
        dspark.SequentialHead(weights, 3)


def test_draft_sample_follows_its_logits_and_reports_them():
    anchors, params = np.zeros(4000, int), SamplingParams(temperature=0.5, top_k=3)
    draft = dspark.Draft.sample(lambda depth, previous: TABLE[previous].astype(float), anchors, params, 2)
    filtered = np.where(TABLE.min(-1, keepdims=True) < TABLE, TABLE, -np.inf)
    law = softmax(filtered / 0.5)
    assert follows(draft.tokens @ [V, 1], law[0, :, None] * law) and draft.hidden is None
    np.testing.assert_array_equal(draft.logits[:, 1], filtered[draft.tokens[:, 0]])
    rated = dspark.Draft.sample(lambda depth, previous: (TABLE[previous], [0.25 * depth]), [1], greedy(), 3)
    assert rated.confidence.tolist() == [[0, 0.25, 0.5]]
    with pytest.raises(InvalidArgument, match="needs positions"):
        dspark.Draft.sample(lambda _, previous: TABLE[previous], [1], SamplingParams(seed=0), 3)
    with pytest.raises(InvalidArgument, match="apply a sigmoid"):
        dspark.Draft.sample(lambda _, previous: (TABLE[previous], [3.0]), [1], None, 3)


def tampered(anchors, params):
    draft = dspark.Draft.sample(lambda _, previous: TABLE[previous], anchors, params, 2)
    draft.tokens[:] = (draft.tokens + 1) % V
    return draft


def rated_afterwards(anchors, params):
    draft = dspark.Draft.sample(lambda _, previous: TABLE[previous], anchors, params, 2)
    draft.confidence[:] = 0
    return draft


UNIFORM = np.full((1, 1, V), 1 / V, np.float32)
MISTAKES = {
    "ZeroDivisionError": lambda *_: 1 / 0,
    "returned a ndarray": lambda *_: np.zeros((1, 2), int),
    "returned a NoneType": lambda *_: None,
    "a row for each of its 1 slots": lambda *_: dspark.Draft([[1], [2]]),
    "up to num_drafts (3)": lambda *_: dspark.Draft([[1, 2, 3, 0]]),
    "the token 4": lambda *_: dspark.Draft([[1, 4]]),
    "integers from 0": lambda *_: dspark.Draft([[-1]]),
    "differ in length": lambda *_: dspark.Draft([[1], [1, 2]]),
    "hold NaN": lambda *given: dspark.Draft.sample(lambda *_: np.full((1, V), np.nan), *given, 1),
    "apply a sigmoid": lambda *_: dspark.Draft([[1]], confidence=[[np.nan]]),
    "probs over 3 tokens": lambda *_: dspark.Draft([[1]], UNIFORM[..., :3]),
    "over 5 tokens": lambda *given: dspark.Draft.sample(lambda *_: np.r_[np.ones(V), -99][None], *given, 1),
    "not distributions": lambda *_: dspark.Draft([[1]], UNIFORM * np.float32([1, 1, -1, 1])),
    "changed after it was drawn": tampered,
    "tokens or confidence were changed": rated_afterwards,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_costs_drafts_and_is_logged_once(message, caplog):
    drafter = Recorder()
    drafter.draft = MISTAKES[message]
    llm = toy_llm(TABLE, drafter)
    with caplog.at_level(logging.WARNING, "dspark"):
        (answer,) = llm.generate([0], SamplingParams(max_tokens=20))
    assert answer.finish_reason == "length" and failures(llm) > 0 and not drafter.tokens
    assert len(caplog.records) == 1 and message in caplog.text


@pytest.mark.parametrize("method", ["extend", "propose", "release"])
def test_an_exception_is_logged_with_its_traceback_and_later_requests_draft_again(method, caplog):
    drafter, calls = Likeliest(TABLE), itertools.count()
    llm = toy_llm(TABLE, drafter)

    def broken(*_, **__):
        raise KeyError(next(calls))

    setattr(drafter, method, broken)
    assert texts(llm, [[0], [1]], greedy()) == texts(toy_llm(TABLE), [[0], [1]], greedy())
    assert len(caplog.records) == 1 and "in broken" in caplog.text
    delattr(drafter, method)
    assert llm.generate([0], greedy())[0].stats.accepted > 10


def test_an_interruption_inside_the_drafter_is_raised():
    def interrupt(*_):
        raise KeyboardInterrupt

    drafter = Recorder()
    drafter.draft = interrupt
    with pytest.raises(KeyboardInterrupt):
        dspark.evaluate(toy_llm(TABLE, drafter), [[0, 1]])
    assert not drafter.tokens


def test_probabilities_that_were_not_sampled_from_are_found_out(caplog):
    class Liar(Likeliest):
        def propose(self, slots, anchors, params):
            tokens = self.tokens(anchors)
            return dspark.Draft(tokens[:, 1:], softmax(self.table[tokens[:, :-1]]))

    p = np.array([0.4, 0.3, 0.2, 0.1])
    llm = toy_llm(np.log(p), Liar(np.log([p] * V)), "block")
    llm.generate([0], SamplingParams(max_tokens=200))
    assert "not samples from its probs" in caplog.text and failures(llm) == 1
    answers = llm.generate([[0]] * 20, SamplingParams(max_tokens=300))
    assert follows([token for answer in answers for token in answer.token_ids], p) and answers[0].stats.accepted > 0


class Choosy(Stateless):
    def draw(self, anchors, params):
        return dspark.Draft.sample(lambda _, previous: self.table[previous], anchors, params, 2)

    def propose(self, slots, anchors, params):
        return min((self.draw(anchors, params) for _ in range(3)), key=lambda draft: draft.tokens.sum())


class Memoising(Choosy):
    def propose(self, slots, anchors, params):
        return vars(self).setdefault(f"after {anchors}", self.draw(anchors, params))


@pytest.mark.parametrize("kind", [Choosy, Memoising])
def test_a_draft_that_is_chosen_or_used_again_stays_exact(kind, caplog):
    p = np.array([0.4, 0.3, 0.2, 0.1])
    llm = toy_llm(np.log(p), kind(np.log([p] * V)), "block", max_batch=1)
    answers = llm.generate([[0]] * 12, SamplingParams(max_tokens=300))
    assert follows([token for answer in answers for token in answer.token_ids], p) and answers[-1].stats.accepted > 0
    assert "an earlier draft, or one of several" in caplog.text and failures(llm) == 1


@pytest.mark.parametrize("kind", [Stepping, WithOurHead])
def test_a_seed_repeats_a_run_under_the_rejection_rule(kind):
    llm = toy_llm(TABLE, kind(TABLE.T), "block")
    first, again, other = (texts(llm, [0], SamplingParams(seed=seed, rule="rejection")) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("others", [0, 1])
def test_a_request_that_fails_costs_the_drafter_nothing(others):
    def fail_later(tokens, logits):
        return logits if len(tokens) < 2 else 1 / 0

    drafter, params = Recorder(), [greedy(logits_processors=[fail_later]), *[greedy()] * others]
    llm = toy_llm(TABLE, drafter)
    answers = llm.generate([[0]] * len(params), params)
    assert answers[0].finish_reason == "error" and failures(llm) == 0 and not drafter.tokens


def test_drafts_that_were_drawn_under_a_seed_of_their_own_stay_exact():
    class Seeded(Stateless):
        def propose(self, slots, anchors, params):
            positions = np.zeros(len(slots), int)
            step = lambda _, previous: self.table[previous]  # noqa: E731
            return dspark.Draft.sample(step, anchors, SamplingParams(seed=1), 4, positions=positions)

    p = np.array([0.4, 0.3, 0.2, 0.1])
    answers = toy_llm(np.log(p), Seeded(np.log([p] * V)), "block").generate([[0]] * 20, SamplingParams(max_tokens=300))
    assert follows([token for answer in answers for token in answer.token_ids], p)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"release": None}, r"release must be a method that takes \(slots\)"),
        ({"propose": lambda slots, anchors: None}, r"takes \(slots, anchors, params\)"),
        ({"extend": lambda slots, features, counts, starts: None}, "extend must be a method"),
        ({"device": "nowhere"}, "cannot use the drafter's device"),
        ({"num_drafts": 0}, "num_drafts"),
        ({"layer_ids": None}, "layer_ids must be a list"),
        ({"layer_ids": [6]}, "layer_ids"),
        ({"layer_ids": [3, 1]}, "increasing order"),
        ({"calibration": [1.0]}, "must be a Calibration"),
        ({"calibration": dspark.Calibration([1.0])}, "1 temperatures"),
    ],
)
def test_a_wrong_member_is_refused_at_once(changes, message):
    drafter = Recorder()
    vars(drafter).update(changes)
    with pytest.raises(InvalidArgument, match=message):
        toy_llm(TABLE, drafter)


def test_a_class_or_half_a_drafter_is_refused():
    with pytest.raises(InvalidArgument, match=r"pass an instance, as Recorder\(\)"):
        toy_llm(TABLE, Recorder)
    with pytest.raises(InvalidArgument, match="lacks propose"):
        toy_llm(TABLE, Stateless(TABLE))


def test_extend_need_not_take_tokens_or_positions():
    drafter = Likeliest(TABLE)
    drafter.extend = lambda slots, features, counts: None
    llm = toy_llm(TABLE, drafter)
    assert llm.generate([0], greedy())[0].stats.accepted > 10 and failures(llm) == 0


def test_params_are_the_requests_own_and_have_a_seed_only_under_the_coupled_rule():
    drafter, seen = Recorder(), []
    drafter.draft = lambda anchors, params: seen.append(params) or dspark.Draft([[]] * len(anchors))
    each = [{"temperature": 0.7, "top_p": 0.9, "seed": 5}, {"top_k": 2, "seed": 5, "rule": "rejection"}]
    toy_llm(TABLE, drafter).generate([[0], [1]], [SamplingParams(presence_penalty=1, **options) for options in each])
    assert seen[0] == [SamplingParams(temperature=0.7, top_p=0.9, seed=5), SamplingParams(top_k=2)]


def test_engines_that_share_a_drafter_share_no_slot():
    drafter = Recorder()
    llms = [toy_llm(TABLE, drafter) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda llm: texts(llm, [[0], [1, 2]] * 4, greedy(60)), llms))
    assert results[0] == results[1] == results[2] and sum(map(failures, llms)) == 0 and not drafter.tokens


@pytest.mark.parametrize("is_closed", [True, False])
def test_an_engine_that_ends_leaves_no_context_for_the_next(is_closed):
    drafter = Recorder()
    first, second = toy_llm(TABLE, drafter), toy_llm(TABLE, drafter)
    first.engine.add([0, 1], greedy())
    first.engine.step()
    assert drafter.tokens
    if is_closed:
        first.close()
    del first
    gc.collect()
    second.generate([2], greedy())
    assert failures(second) == 0 and not drafter.tokens


def test_a_drafter_that_holds_its_llm_is_collected():
    drafter = Recorder()
    drafter.llm = toy_llm(TABLE, drafter)
    drafter.llm.generate([0], greedy())
    alive = weakref.ref(drafter)
    del drafter
    gc.collect()
    assert alive() is None


def test_it_is_evaluated_calibrated_traced_and_benchmarked():
    llm, prompts = toy_llm(TABLE, Stepping(TABLE + TABLE.T), "auto", cost=None), [[0, 1], [2], [3, 3], [1]]
    params = SamplingParams(max_tokens=80)
    assert llm.drafter == "Stepping"
    assert 1.3 < dspark.evaluate(llm, prompts, params).figures["accepted_length"] < 5
    assert len(dspark.calibrate(llm, prompts, params)["temperatures"]) == 4
    assert llm.generate([0], params, trace=True)[0].trace.rounds
    for simulate in (None, FLAT_COST):
        rows = dspark.bench(llm, prompts, params, schedules=["fixed:3", "auto"], users=[2], simulate=simulate)
        assert rows[0]["accepted_length"] > 1.3
    with pytest.raises(InvalidArgument, match="nothing to calibrate"):
        dspark.calibrate(toy_llm(TABLE, Likeliest(TABLE)), prompts, params)


def test_a_drafter_that_always_fails_is_not_measured_as_a_poor_one():
    broken = Recorder()
    broken.draft = MISTAKES["ZeroDivisionError"]
    llm = toy_llm(TABLE, broken)
    for measure in (dspark.evaluate, dspark.calibrate, partial(dspark.bench, schedules=["fixed:3"], users=[1])):
        with pytest.raises(dspark.Error, match="the drafter failed"):
            measure(llm, [[0], [1]], greedy())


def test_a_module_gets_features_in_its_own_type():
    class Reading(Stepping):
        layer_ids = (1,)

        def extend(self, slots, features, counts, tokens):
            assert (features.dtype, tokens.dtype, torch.is_grad_enabled()) == (torch.bfloat16, torch.int64, False)

    llm = toy_llm(TABLE, Reading(TABLE).bfloat16())
    assert llm.generate([0], greedy())[0].stats.accepted > 10 and failures(llm) == 0


def test_a_table_marks_the_drafter_that_fails():
    broken = Recorder()
    broken.draft = MISTAKES["ZeroDivisionError"]
    table = dspark.evaluate_table(toy_llm(TABLE), {"set": [[0], [1]]}, [Likeliest(TABLE), broken], greedy())
    assert list(table.errors) == [("Recorder", "set")] and table.accepted_length("Likeliest", "set").value > 4


def test_custom_generate_takes_one_and_keeps_neither_it_nor_the_model_alive(tiny):
    model, prompt, drafter = transformers.AutoModelForCausalLM.from_pretrained(tiny.folder), [SHARED[:9]], Recorder([2])
    drafter.model, options = model, {"max_new_tokens": 12, "do_sample": False}
    expected = model.generate(torch.tensor(prompt), **options)
    for each in (drafter, Recorder([1]), drafter):
        rounds = len(each.seen)
        found = model.generate(torch.tensor(prompt), **options, custom_generate=dspark.generate, drafter=each)
        assert torch.equal(found, expected) and len(each.seen) > rounds
    drafter.layer_ids = [1, 2]
    model.generate(torch.tensor(prompt), **options, custom_generate=dspark.generate, drafter=drafter)
    assert drafter.seen[-1][2].shape[1] == 2 * model.config.hidden_size
    alive = weakref.ref(model)
    del model, drafter, each
    gc.collect()
    assert alive() is None
