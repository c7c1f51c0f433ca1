"""The output follows the target's distribution, whatever drafts and schedules it."""

import itertools

import numpy as np
import own_heads
import pytest
import python_drafters
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import (
    CHAINS,
    NEVER,
    as_zlab,
    drafter_parts,
    follows,
    greedy,
    save_drafter,
    softmax,
    table_drafter,
    table_model,
    tokenizer_of,
    toy_llm,
    with_few_tokens,
    with_guesser,
)

import dspark
from dspark import SamplingParams

V = 4
PROMPT = [0, 1, 2, 0, 1, 3, 0, 1]
RULES = ["rejection", "coupled"]
JAGGED = dspark.CostTable([1, 12, 13, 24, 25, 64], [100, 95, 70, 68, 45, 20])
DRAFTERS = {
    "vanilla": lambda: drafter_parts(V),
    "gated": lambda: drafter_parts(V, head="gated"),
    "rnn": lambda: drafter_parts(V, head="rnn"),
    "parallel": lambda: drafter_parts(V, head=None, confidence=False),
    "z-lab": lambda: as_zlab(*drafter_parts(V, head=None, confidence=False)),
    "reduced with copying": lambda: drafter_parts(V, draft_tokens=[0, 2, 3], copy=True),
    "copy": None,
    "draft model": None,
}
DRAFT_MODEL = np.log([[0.05, 0.85, 0.05, 0.05], [0.25, 0.25, 0.3, 0.2], [0.96, 0.02, 0.01, 0.01], [0.4, 0.1, 0.1, 0.4]])
"""Its confidence depends much on the draft before, and so does where it stops."""
FILTERS = [
    {"temperature": 0.6},
    {"top_k": 2},
    {"top_p": 0.8},
    {"min_p": 0.3},
    {"temperature": 1.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1},
    {"frequency_penalty": 0.7, "presence_penalty": 0.4, "repetition_penalty": 1.3, "logit_bias": {3: 1.0}},
]


def best_by_survival(survival, cost):
    """A schedule that reads later drafts' confidence, which only the coupled rule allows."""
    return np.where(survival[:, 1] >= survival[:, 1].max().clip(min=1e-6), survival.shape[1], 0)


def distribution(logits, answer, params):
    """What vLLM's options make of one row, written plainly."""
    logits = logits.astype(float)
    for token, bias in params.logit_bias.items():
        logits[token] += bias
    for token in {*PROMPT, *answer}:
        logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        logits[token] -= params.frequency_penalty * answer.count(token) + params.presence_penalty * (token in answer)
    p = softmax(logits / params.temperature)
    p[p < params.min_p * p.max()] = 0
    order = np.argsort(-p)
    p[order[params.top_k or V :]] = 0
    p /= p.sum()
    p[order[np.cumsum(p[order]) - p[order] >= params.top_p]] = 0
    return p / p.sum()


def joint_law(table, params):
    """Of the first four tokens: the prompt's own, and the three that rounds emit next."""
    law = np.ones((V,) * 4)
    for answer in np.ndindex(law.shape):
        text = [*PROMPT, *answer]
        for index, token in enumerate(answer):
            row = table[text[len(PROMPT) + index - 2], text[len(PROMPT) + index - 1]]
            law[answer] *= distribution(row, list(answer[:index]), params)[token]
    return law


def make_drafter(folder, kind):
    if kind == "guessed draft model":
        guesser = table_drafter(folder / "guesser", DRAFT_MODEL[[0, 2, 1, 3]])
        return with_guesser(table_model(folder / "model", DRAFT_MODEL), guesser)
    if kind == "draft model":
        return table_model(folder, DRAFT_MODEL)
    return "copy" if kind == "copy" else save_drafter(folder, *DRAFTERS[kind]())


def sample(folder, table, kind, schedule, rule, options, count=3000):
    llm = toy_llm(table, make_drafter(folder, kind), schedule, cost=JAGGED, max_batch=6)
    params = [SamplingParams(max_tokens=6, seed=seed, rule=rule, **options) for seed in range(count)]
    answers = llm.generate([PROMPT] * count, params)
    assert sum(answer.stats.accepted for answer in answers) > 0
    return np.ravel_multi_index(np.array([answer.token_ids[:4] for answer in answers]).T, (V,) * 4), params[0]


def random_table(seed):
    return np.random.default_rng(seed).normal(0, 1.2, (V, V, V)).astype(np.float32)


@pytest.mark.parametrize("kind", DRAFTERS)
@pytest.mark.parametrize(
    ("rule", "schedule"),
    [(rule, name) for rule in RULES for name in ("auto", "early-stop", "lagged", "fixed:7", "threshold:0.1")]
    + [("coupled", best_by_survival)],
)
def test_every_drafter_schedule_and_rule(tmp_path, kind, rule, schedule):
    samples, params = sample(tmp_path, random_table(1), kind, schedule, rule, {})
    assert follows(samples, joint_law(random_table(1), params))


@pytest.mark.parametrize("options", FILTERS, ids=lambda options: "+".join(options))
@pytest.mark.parametrize("kind", ["vanilla", "reduced with copying", "copy", "draft model"])
@pytest.mark.parametrize("rule", RULES)
def test_every_filter(tmp_path, rule, kind, options):
    samples, params = sample(tmp_path, random_table(1), kind, "fixed:7", rule, options)
    assert follows(samples, joint_law(random_table(1), params))


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**6), st.sampled_from(RULES), st.sampled_from(FILTERS), st.sampled_from(list(DRAFTERS)[:3]))
def test_random_models(tmp_path_factory, seed, rule, options, kind):
    samples, params = sample(tmp_path_factory.mktemp("drafter"), random_table(seed), kind, "fixed:3", rule, options)
    assert follows(samples, joint_law(random_table(seed), params))


def law_of_plain_decoding(llm, prompt, tokens, temperature):
    """The joint law of an answer's first tokens, from the log-probabilities after every beginning."""
    law = np.ones(())
    for _ in range(tokens):
        answers = llm.generate([[*prompt, *start] for start in np.ndindex(law.shape)], greedy(1, logprobs=V))
        logprobs = np.array([[answer.logprobs[0][token] for token in range(V)] for answer in answers])
        law = law[..., None] * softmax(logprobs / temperature).reshape(*law.shape, V)
    return law


def pair_of_kind(folder, kind):
    """A model of V tokens whose requests can share a prefix, and a drafter for it."""
    if kind == "mtp":
        return with_few_tokens(CHAINS / "qwen3.5-mtp", folder, V), "mtp"
    if kind == "eagle3":
        torch.manual_seed(0)
        sizes = {"vocab_size": V, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 8}
        config = transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.2, eos_token_id=None)
        transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
        return folder / "model", with_few_tokens(CHAINS / "speculators-qwen3", folder / "drafter", V)
    return table_model(folder, random_table(1)[0]), python_drafters.KINDS[kind](DRAFT_MODEL)


@pytest.mark.parametrize("kind", ["eagle3", "mtp", *python_drafters.KINDS])
@pytest.mark.parametrize(("rule", "schedule"), [("rejection", "auto"), ("rejection", "block"), ("coupled", "auto")])
def test_every_other_kind_of_drafter_from_a_cached_prefix(tmp_path, kind, rule, schedule):
    (model, drafter), prompt, count = pair_of_kind(tmp_path, kind), PROMPT * 8 + [2, 1], 3000
    llm = dspark.LLM(model, drafter=drafter, schedule=schedule, cost=JAGGED, max_batch=6)
    params = [SamplingParams(max_tokens=6, temperature=1.5, seed=seed, rule=rule) for seed in range(count)]
    answers = llm.generate([prompt] * count, params)
    usage = llm.engine.usage()
    assert usage["reused_tokens"] > 16 * count and usage["drafter_failures"] == 0
    assert sum(answer.stats.accepted for answer in answers) > count / 10
    samples = np.ravel_multi_index(np.array([answer.token_ids[:4] for answer in answers]).T, (V,) * 4)
    assert follows(samples, law_of_plain_decoding(dspark.LLM(model, drafter=None), prompt, 4, 1.5))


@pytest.mark.parametrize("save", [own_heads.save_mtp, own_heads.save_deepseek_v4], ids=["mtp", "deepseek-v4"])
def test_the_drafters_inside_a_pytorch_model(tmp_path, save):
    """Its passes are slow, so this takes few answers, and the law of their second and third tokens."""
    model, prompt = save(tmp_path, vocab_size=V), PROMPT * 5
    llm = dspark.LLM(model, drafter="mtp", schedule="fixed:2")
    answers = llm.generate([prompt] * 400, SamplingParams(max_tokens=4, temperature=1.5))
    assert llm.engine.usage()["drafter_failures"] == 0 and sum(answer.stats.accepted for answer in answers) > 100
    law = law_of_plain_decoding(dspark.LLM(model, drafter=None), prompt, 3, 1.5).sum(0)
    assert follows([answer.token_ids[1] * V + answer.token_ids[2] for answer in answers], law)


def transitions_follow(answers, table):
    """Whether, in long answers, each token follows its row of `table`."""
    pairs = np.array([pair for answer in answers for pair in itertools.pairwise(answer.token_ids)])
    return all(follows(pairs[pairs[:, 0] == token, 1], softmax(row)) for token, row in enumerate(table))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("schedule", ["auto", "early-stop"])
@pytest.mark.parametrize(("kind", "users"), [("draft model", 1), ("draft model", 3), ("guessed draft model", 1)])
def test_a_draft_model_that_stops_early(tmp_path, kind, users, schedule, rule):
    table = DRAFT_MODEL + np.random.default_rng(0).normal(0, 0.6, (V, V))
    cost = dspark.CostTable([1, 2, 4, 5, 24], [100, 90, 80, 60, 20], seconds={"draft": 0.0012})
    llm = toy_llm(table, make_drafter(tmp_path, kind), schedule, cost=cost, max_batch=users)
    params = [SamplingParams(max_tokens=300, seed=seed, rule=rule) for seed in range(100)]
    answers = llm.generate([PROMPT] * len(params), params, trace=True)
    assert transitions_follow(answers, table)
    steps = [np.count_nonzero(np.array(each.confidence) > 0) for answer in answers for each in answer.trace.rounds]
    assert len(steps) > 5000 and 1.2 < np.mean(steps) < 5 and len(set(steps)) >= 3


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("schedule", ["auto", "lagged", "fixed:32", "threshold:0.5"])
@pytest.mark.parametrize("kind", ["copy", "trained", "draft model"])
def test_long_copies(tmp_path, kind, schedule, rule):
    """The text goes round a cycle, and now and then jumps. The drafter thinks that it jumps less often."""
    table, believed = (np.log(np.roll(np.eye(V) * (1 - V * jump) + jump, 1, 1)) for jump in (0.02, 0.005))
    drafter = {"copy": lambda *_: "copy", "trained": table_drafter, "draft model": table_model}[kind]
    cost = dspark.CostTable([1, 40, 41, 200], [100, 90, 70, 30], seconds={"draft": 0.0002})
    llm = toy_llm(table, drafter(tmp_path, believed), schedule, cost=cost, max_batch=3)
    params = [SamplingParams(max_tokens=400, seed=seed, rule=rule) for seed in range(75)]
    answers = llm.generate([PROMPT] * len(params), params, trace=True)
    assert transitions_follow(answers, table) and not transitions_follow(answers, believed)
    assert sum(each.accepted > 8 for answer in answers for each in answer.trace.rounds) > 300


def test_the_test_can_fail(tmp_path):
    samples, _ = sample(tmp_path, random_table(1), "vanilla", "fixed:7", "rejection", {"temperature": 1.2})
    assert not follows(samples, joint_law(random_table(1), SamplingParams()))


def test_rejection_accepts_at_the_overlap_of_p_and_q(tmp_path):
    p, q = np.array([0.1, 0.6, 0.3]), np.array([0.6, 0.39, 0.01])
    llm = toy_llm(np.log(p), table_drafter(tmp_path, np.log(q)), "fixed:1")
    answers = llm.generate([[0]] * 100, [SamplingParams(max_tokens=300, seed=s, rule="rejection") for s in range(100)])
    stats = dspark._generation.results.total(answer.stats for answer in answers)
    assert stats.accepted / stats.verified == pytest.approx(np.minimum(p, q).sum(), abs=0.012)
    assert follows([token for answer in answers for token in answer.token_ids], p)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_an_unusable_draft_row_is_dropped(tmp_path, bad):
    p = np.array([0.2, 0.5, 0.3])
    llm = toy_llm(np.log(p), table_drafter(tmp_path, [bad] * 3))
    (answer,) = llm.generate([0], SamplingParams(max_tokens=500, seed=0, rule="rejection"))
    assert answer.stats.verified == 0
    assert follows(answer.token_ids, p)


@pytest.mark.parametrize("rule", RULES)
def test_ids_that_the_target_lacks_are_masked_before_the_draw(tmp_path, rule):
    p = np.array([0.3, 0.1, 0.2, 0.1, 0.2, 0.1, 0, 0])
    drafter = table_drafter(tmp_path, np.r_[np.zeros(7), 9, np.ones(8)])
    llm = toy_llm(np.where(p > 0, np.log(p + 1e-30), -np.inf), drafter, tokenizer=tokenizer_of("abcdef"))
    answers = llm.generate([[0]] * 20, [SamplingParams(max_tokens=400, seed=seed, rule=rule) for seed in range(20)])
    assert follows([token for answer in answers for token in answer.token_ids], p)
    assert answers[0].stats.accepted_length > 2.5


TRAP = dspark.CostTable([1, 2, 3], [1, 0.5, 0.45])


@pytest.mark.parametrize("schedule", ["auto", "early-stop", "lagged", "fixed:2", "threshold:0.5", best_by_survival])
def test_the_scheduling_trap_in_the_engine(tmp_path, schedule):
    """Token 2 is followed by 0 or 1, and each of those by 2. Only a drafted 0 promises a second draft."""
    back = [NEVER, NEVER, 0]
    p, q = ([back, back, [np.log(first), np.log(1 - first), NEVER]] for first in (0.7, 0.5))
    drafter = table_drafter(tmp_path, q, confidence=[0.9, 0, 0.8], block=2)
    llm = toy_llm(p, drafter, schedule, cost=TRAP, max_batch=1)
    rule = "auto" if callable(schedule) else "rejection"
    answers = llm.generate([[0]] * 60, [SamplingParams(max_tokens=200, seed=seed, rule=rule) for seed in range(60)])
    assert follows([token for answer in answers for token in answer.token_ids if token < 2], np.array([0.7, 0.3]))


@pytest.mark.parametrize("policy", ["auto", "early-stop", "lagged", "fixed:1", "threshold:0.5", "full search"])
def test_the_scheduling_trap_in_the_stages(policy):
    random, verifier = np.random.default_rng(0), dspark.Verifier()
    scheduler = None if policy == "full search" else dspark.Scheduler(TRAP, policy=policy)
    logits, params, firsts = (
        np.log(np.full((3, 2), [0.7, 0.3], np.float32)),
        SamplingParams(seed=0, rule="rejection"),
        [],
    )
    for _ in range(4000):
        tokens = random.integers(2, size=(1, 2))
        survival = np.cumprod([[0.8, 0.9 if tokens[0, 0] == 0 else 0]], 1)
        searched = [np.argmax(np.cumsum(np.r_[1, survival[0]]) * TRAP.steps_per_second)]
        draft = dspark.Draft(tokens, np.full((1, 2, 2), 0.5, np.float32))
        firsts.append(
            verifier.verify(draft, scheduler.plan(survival) if scheduler else searched, logits, params).tokens[0, 0]
        )
    assert follows(firsts, np.array([0.7, 0.3] if scheduler else [0.85, 0.15]))


def test_a_schedule_function_is_refused_under_rejection(tmp_path):
    llm = toy_llm(np.zeros(3), "copy", best_by_survival)
    with pytest.raises(ValueError, match="coupled"):
        llm.generate([0], SamplingParams(rule="rejection"))


def test_a_seed_gives_one_text_wherever_the_request_stands(tmp_path):
    llm = toy_llm(random_table(2), save_drafter(tmp_path, *drafter_parts(V)), "auto", cost=JAGGED)
    seeded, unseeded = SamplingParams(max_tokens=60, seed=7), SamplingParams(max_tokens=60)
    alone = toy_llm(random_table(2)).generate(PROMPT, seeded)[0].token_ids
    for others in ([], [SamplingParams(seed=seed) for seed in range(7)], [unseeded] * 100):
        *before, last = llm.generate([PROMPT] * (len(others) + 1), [*others, seeded])
        assert last.token_ids == alone
    assert len({tuple(answer.token_ids) for answer in before}) == 100
