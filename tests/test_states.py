"""Recurrent states and sliding windows in the engine: the budget, preemption, the reuse of prefixes, and memory."""

import re
import subprocess
import sys

import numpy as np
import pytest
from families import build
from forcing import counting_drafter, forced_logits, text_with_rejections
from toys import FLAT_COST, greedy, with_poisoned_token

import dspark
from dspark._generation.engine import Request
from dspark._generation.llm import pipeline_of

TEXT = np.random.default_rng(1).integers(160, size=600).tolist()


@pytest.fixture(scope="module", params=["Mistral", "Gemma 4 E2B", "LFM2", "Qwen3.5"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    build(request.param).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def drafting(tmp_path_factory):
    drafter = counting_drafter(tmp_path_factory.mktemp("drafter"))
    return {"drafter": drafter, "schedule": "block", "cost": FLAT_COST, "threads": 1}


def reused_tokens(llm, folder, prompts, answers):
    """Runs the prompts, checks their logits bit for bit against a fresh plain run, and returns the tokens skipped."""
    before = llm.engine.usage()["reused_tokens"]
    _, found = forced_logits(llm, prompts, answers)
    plain = dspark.LLM(folder, drafter=None, prefix_cache=False, max_batch=1, threads=1)
    for logits, expected in zip(found, forced_logits(plain, prompts, answers)[1], strict=True):
        assert (logits == expected).all()
    return llm.engine.usage()["reused_tokens"] - before


def least_budget(folder, **options):
    with pytest.raises(dspark.Error, match="at least") as refusal:
        dspark.LLM(folder, kv_cache_bytes=1, **options)
    return int(re.search(r"at least (\d+)", str(refusal.value))[1])


@pytest.mark.parametrize("prompt_length", range(100, 108))
def test_a_next_turn_reuses_the_last_wherever_a_page_ends_among_the_drafts(folder, drafting, prompt_length):
    llm, prompt, answer = dspark.LLM(folder, **drafting), TEXT[:prompt_length], text_with_rejections(0)
    assert reused_tokens(llm, folder, [prompt], [answer]) == 0
    assert reused_tokens(llm, folder, [prompt + answer + TEXT[:5]], [answer]) == 128


def test_a_next_turn_reuses_the_prompt_where_the_template_rewrites_the_answer(folder, drafting):
    llm, answer = dspark.LLM(folder, **drafting), text_with_rejections(0, laps=3)
    reused_tokens(llm, folder, [TEXT[:130]], [answer])
    assert reused_tokens(llm, folder, [TEXT[:126] + TEXT[:20]], [answer]) == 96


def test_a_system_prompt_is_reused_once_two_prompts_have_shared_it(folder, drafting):
    llm, answer = dspark.LLM(folder, **drafting), text_with_rejections(0)
    prompts = [TEXT[:70] + TEXT[start : start + 90] for start in (100, 200, 300, 400)]
    assert [reused_tokens(llm, folder, batch, [answer] * len(batch)) for batch in (prompts[:1], prompts[1:2])] == [0, 0]
    assert reused_tokens(llm, folder, prompts[2:], [answer] * 2) == 2 * 64


def test_a_salt_keeps_states_apart(folder):
    llm = dspark.LLM(folder, drafter=None)
    for salt, reused in [(1, 0), (2, 0), (1, 96)]:
        list(llm.engine.caller().run([Request(TEXT[:120], greedy(2), cache_salt=salt)], 1))
        assert llm.engine.usage()["reused_tokens"] == reused


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_preempted_request_goes_on_as_if_it_had_not_been(folder, drafting, prefix_cache):
    llm = dspark.LLM(folder, max_batch=2, prefix_cache=prefix_cache, **drafting)
    params = [greedy(150, logprobs=1, ignore_eos=True)] * 2
    ids = [llm.engine.add(prompt, each) for prompt, each in zip([TEXT[:50], TEXT[50:90]], params, strict=True)]
    deltas = []
    while sum(len(delta.token_ids) for delta in deltas) < 120:
        deltas += llm.engine.step()
    # Another caller finds the batch full, and takes the younger request's place.
    llm.generate(TEXT[200:210], greedy(3))
    while llm.engine.has_unfinished():
        deltas += llm.engine.step()
    usage = llm.engine.usage()
    assert usage["preemptions"] == 1 and (usage["reused_tokens"] > 0) == prefix_cache
    expected = dspark.LLM(folder, drafter=None).generate([TEXT[:50], TEXT[50:90]], params)
    for request, completion in zip(ids, expected, strict=True):
        assert [row for delta in deltas if delta.request_id == request for row in delta.logprobs] == completion.logprobs


def test_states_count_against_the_budget_and_requests_wait_for_room(folder, drafting):
    budget = 12 * least_budget(folder, **drafting)
    llm = dspark.LLM(folder, kv_cache_bytes=budget, max_context=128, **drafting)
    prompts = [TEXT[start : start + 50] for start in range(0, 500, 25)]
    for prompt in prompts:
        llm.engine.add(prompt, greedy(60, ignore_eos=True))
    page_bytes, most_running = 32 * pipeline_of(llm).model.target.token_bytes, 0
    while llm.engine.has_unfinished():
        llm.engine.step()
        usage = llm.engine.usage()
        assert usage["state_bytes"] + usage["max_pages"] * page_bytes <= budget
        assert usage["state_bytes"] > 0 or not usage["running"]
        most_running = max(most_running, usage["running"])
    assert 1 < most_running <= 12
    reused_tokens(llm, folder, prompts, [text_with_rejections(seed, laps=2) for seed in range(len(prompts))])


def test_the_least_budget_runs_one_page_and_says_why_it_stops(folder):
    llm = dspark.LLM(folder, drafter=None, kv_cache_bytes=least_budget(folder, drafter=None))
    first, second = llm.generate([TEXT[:9], TEXT[:20]], greedy(99, ignore_eos=True))
    assert (len(first.token_ids), len(second.token_ids)) == (23, 12) and "raise kv_cache_bytes" in first.error


def test_the_share_of_the_windows_gives_way_to_a_context_that_the_user_names(tmp_path):
    build("Gemma 3", max_position_embeddings=1 << 20, sliding_window=4000).save_pretrained(tmp_path)
    token_bytes, options = 3 * 2 * 2 * 8 * 4, {"drafter": None, "kv_cache_bytes": 20_000_000}
    llm = dspark.LLM(tmp_path, **options)
    with pytest.raises(dspark.Error, match="or set max_context=") as refusal:
        llm.generate([1] * llm.engine.max_context)
    longest = int(re.search(r"max_context=(\d+)", str(refusal.value))[1])
    assert longest == pytest.approx(20_000_000 / token_bytes - 4300, abs=64) and longest <= 2 * llm.engine.max_context
    assert dspark.LLM(tmp_path, max_context=longest, **options).engine.max_context == longest


def test_a_model_whose_layers_all_slide_needs_no_memory_beyond_its_windows(tmp_path):
    build("Mistral", max_position_embeddings=1 << 24).save_pretrained(tmp_path)
    assert dspark.LLM(tmp_path, drafter=None, kv_cache_bytes=600_000).engine.max_context == 1 << 24


@pytest.mark.parametrize("family", ["LFM2-MoE", "Qwen3.5-MoE"])
def test_a_rejected_draft_that_is_not_a_number_leaves_no_trace_in_the_state(tmp_path, family):
    model, poisoned = with_poisoned_token(build(family, tie_word_embeddings=False), tmp_path, float("nan"))
    (plain,) = dspark.LLM(model, drafter=None).generate([1, 2, 3], greedy(12))
    (answer,) = dspark.LLM(model, drafter=poisoned, schedule="fixed:7").generate([1, 2, 3], greedy(12))
    assert (answer.token_ids, answer.finish_reason) == (plain.token_ids, "length") and answer.stats.verified > 0


LONG_ANSWER = """
import dspark, sys
resident = lambda: int(open("/proc/self/status").read().split("VmRSS:")[1].split()[0]) * 1024
llm = dspark.LLM(sys.argv[1], drafter="copy", schedule="fixed:7", threads=1)
llm.engine.add([1] * 9, dspark.SamplingParams(temperature=0, max_tokens=20_000, logit_bias={1: 100}))
tokens, sizes = 0, []
while llm.engine.has_unfinished():
    tokens += sum(len(delta.token_ids) for delta in llm.engine.step())
    sizes += [resident()] if tokens > 1000 else []
print(tokens, max(sizes) - sizes[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Mistral", {"head_dim": 256}),
        ("Qwen3.5", {"layer_types": ["linear_attention"] * 2, "linear_key_head_dim": 64, "linear_value_head_dim": 64}),
    ],
)
def test_20_000_tokens_take_no_more_memory_than_1_000(tmp_path, family, changes):
    """Keeping the first model's keys and values would take 160 MB, and each of the second's snapshots 90 MB in all."""
    build(family, num_hidden_layers=2, max_position_embeddings=32_768, **changes).save_pretrained(tmp_path)
    tokens, growth = map(int, subprocess.check_output([sys.executable, "-c", LONG_ANSWER, tmp_path]).split())
    assert tokens == 20_000 and growth < 8 << 20
