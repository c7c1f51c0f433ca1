"""Callers who share an engine are admitted fairly, and a failure ends only the requests at fault."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from faulty import LETTERS, POISON, FaultyTarget, alone, linux_only, llm_on, run_script
from toys import chatty, greedy, is_empty

import dspark


def test_a_thousand_streams_and_a_bulk_caller_get_their_own_text_despite_faults():
    """Faults in the drafter and in allocating pages are injected by the Rust test of the same scene."""
    target, random = FaultyTarget(flaky=97, memory=700), np.random.default_rng(1)
    llm = llm_on(target)
    bulk = [random.integers(POISON, size=random.integers(1, 6)).tolist() for _ in range(5000)]
    bulk[1234], bulk[2345] = [POISON], [0] * 800
    questions = ["".join(random.choice(list(LETTERS[:POISON]), 3)) for _ in range(1000)]
    questions[500] = "ah"
    threads = []

    async def read(question):
        deltas = [delta async for delta in llm.astream(question, greedy(8))]
        threads.append(threading.active_count())
        return [token for delta in deltas for token in delta.token_ids], deltas[-1].error

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        return await asyncio.gather(*map(read, questions))

    before = threading.active_count()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(llm.generate, bulk, greedy(8))
        streamed, answers = asyncio.run(main()), running.result()

    assert streamed.pop(500) == ([], "ValueError: poison") and questions.pop(500)
    assert streamed == [(alone(question, 8), None) for question in questions]
    failed = {index: answer.error for index, answer in enumerate(answers) if answer.finish_reason == "error"}
    assert failed == {1234: "ValueError: poison", 2345: "OutOfMemoryError: the toy is out of memory"}
    assert all(answers[index].token_ids == alone(bulk[index], 8) for index in range(5000) if index not in failed)
    assert max(threads) <= before + 4
    assert is_empty(llm) and not target.caches


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "options"),
    [([0], 300, {}), ([0] * 250, 1, {}), ([0] * 20, 300, {"kv_cache_bytes": 8 * 32})],
    ids=["a full batch", "a full prefill", "a full cache"],
)
def test_a_new_stream_does_not_wait_for_another_callers_queue(prompt, max_tokens, options):
    target = FaultyTarget()
    llm = llm_on(target, None, **options)
    for _ in range(5000):
        llm.engine.add(prompt, greedy(max_tokens))
    for _ in range(5):
        llm.engine.step()
    before = target.calls
    assert next(llm.stream("abc", greedy(4))).token_ids == alone("abc", 1)
    assert target.calls - before <= 2


def test_requests_that_gave_way_to_a_stream_keep_their_text():
    llm = llm_on(FaultyTarget(), max_batch=2)
    texts = {llm.engine.add([first], greedy(40)): [] for first in range(3)}
    deltas = llm.engine.step() + llm.engine.step()
    assert llm.chat("ab", greedy(5))[0].token_ids == alone("ab", 5)
    assert llm.engine.usage()["preemptions"] == 1
    while llm.engine.has_unfinished():
        deltas += llm.engine.step()
    for delta in deltas:
        texts[delta.request_id] += delta.token_ids
    assert list(texts.values()) == [alone([first], 40) for first in range(3)]


def test_a_prompt_that_cannot_fit_yet_preempts_nobody_and_is_overtaken_only_for_a_while():
    llm = llm_on(FaultyTarget(), None, max_batch=4, kv_cache_bytes=40 * 32)
    for first in range(3):
        llm.engine.add([first] * 100, greedy(100))
    llm.engine.step(), llm.engine.step()
    large = llm.stream("a" * 1200, greedy(2))
    for _ in range(4):
        assert llm.chat("ab", greedy(2))[0].token_ids == alone("ab", 2)
        usage = llm.engine.usage()
        assert (usage["running"], usage["waiting"], usage["preemptions"]) == (3, 1, 0)
    llm.chat("ab", greedy(2))
    assert llm.engine.usage()["waiting"] == 0
    assert [token for delta in large for token in delta.token_ids] == alone("aa", 2)


def test_a_request_that_waits_to_run_alone_does_not_keep_new_callers_out():
    llm = llm_on(FaultyTarget(memory=300), None)
    llm.engine.add([0], greedy(100))
    hog = llm.stream("a" * 400, greedy(2))
    for _ in range(3):
        llm.engine.step()
    assert llm.chat("ab", greedy(2))[0].token_ids == alone("ab", 2)
    assert llm.engine.usage()["running"] == llm.engine.usage()["waiting"] == 1
    assert "out of memory" in next(hog).error


def test_waiting_streams_hold_no_thread_of_the_executor():
    llm, gate = chatty(), threading.Event()

    async def first_token():
        params = greedy(2, logits_processors=[lambda _, logits: gate.wait(60) and logits])
        return await anext(llm.astream("a", params))

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        waiting = [asyncio.ensure_future(first_token()) for _ in range(20)]
        for _ in range(3):
            await asyncio.wait_for(asyncio.to_thread(int), 30)
        assert not any(task.done() for task in waiting)
        gate.set()
        return await asyncio.gather(*waiting)

    assert [delta.text for delta in asyncio.run(main())] == ["b"] * 20


@pytest.mark.parametrize("flaky", range(2, 9))
def test_a_passing_fault_during_the_search_for_a_culprit_is_not_blamed_on_anyone(flaky):
    answers = llm_on(FaultyTarget(flaky)).generate([[0], [1], [POISON], [2], [3]], greedy(6))
    assert answers.pop(2).finish_reason == "error"
    assert [answer.token_ids for answer in answers] == [alone([first], 6) for first in range(4)]


def test_a_failed_request_does_not_stay_to_fail_others():
    llm = llm_on(FaultyTarget())
    llm.engine.add([POISON], greedy())
    assert llm.generate([1, 2], greedy(6))[0].token_ids == alone([1, 2], 6)
    assert [(delta.finish_reason, delta.error) for delta in llm.engine.step()] == [("error", "ValueError: poison")]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_torch_model_that_fails_halfway_through_a_pass_keeps_its_caches_right(tiny, family):
    model, prompts = tiny(family), [[1, 2, 3, 1, 2], [4, 5], [6] * 40]
    llm = dspark.LLM(model, drafter="copy", schedule="fixed:3")
    expected = [answer.token_ids for answer in llm.generate(prompts, greedy(20))]
    calls = itertools.count(1)

    def fail_now_and_then(*_):
        if next(calls) % 7 == 0:
            raise RuntimeError("a passing fault")

    next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))[3].register_forward_hook(
        fail_now_and_then
    )
    assert [answer.token_ids for answer in llm.generate(prompts, greedy(20))] == expected
    assert next(calls) > 7


@linux_only
def test_a_short_prompt_works_after_the_kv_cache_could_not_be_allocated(tiny, tmp_path):
    """A page takes 4 MB here, so the long prompt needs 500 MB."""
    shape = {"num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 256}
    tiny("llama", **shape, max_position_embeddings=8192).save_pretrained(tmp_path)
    result = run_script(
        """
        import dspark, pathlib, resource
        llm = dspark.LLM(sys.argv[1], drafter=None, threads=1, kv_cache_bytes=2**40)
        params = dspark.SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
        (expected,) = llm.generate([1, 2], params)
        size = int(pathlib.Path("/proc/self/status").read_text().split("VmSize:")[1].split()[0]) * 1024
        resource.setrlimit(resource.RLIMIT_AS, (size + (200 << 20),) * 2)
        long, short = llm.generate([[3] * 4000, [1, 2]], params)
        assert "out of memory" in long.error, long
        assert short.token_ids == llm.generate([1, 2], params)[0].token_ids == expected.token_ids
        """,
        tmp_path,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("schedule", "error"), [(lambda *_: 1 / 0, ZeroDivisionError), (lambda *_: [99], dspark.errors.InvalidArgument)]
)
def test_a_broken_schedule_is_raised_as_itself(schedule, error):
    llm = llm_on(FaultyTarget(), schedule=schedule)
    with pytest.raises(error):
        llm.generate([0], greedy())
    assert is_empty(llm)


def test_the_engine_says_what_it_takes():
    engine = chatty().engine
    with pytest.raises(ValueError, match=r"llm\.tokenizer\.encode"):
        engine.add("abc")
    with pytest.raises(ValueError, match="request_id"):
        engine.abort(-1)
