"""Many requests and threads on one engine."""

import asyncio
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from toys import FIXTURES, chain, chatty, greedy, is_empty, toy_llm

import dspark
from dspark import SamplingParams
from dspark._generation.llm import pipeline_of

DRAFTER = FIXTURES / "qwen3-markov"
PAGE_BYTES = 2 * (6 + 2) * 2 * 16 * 32 * 4
CYCLE = chain([0, 1, 2, 0], 3)


def test_ten_thousand_requests_with_random_arrivals_aborts_and_a_small_pool(tiny_folder, allocated_bytes):
    random = np.random.default_rng(0)
    openings = [random.integers(160, size=length).tolist() for length in (0, 32, 70)]
    kinds = [
        (
            openings[index % 3] + random.integers(160, size=random.integers(1, 12)).tolist(),
            SamplingParams(
                max_tokens=int(random.integers(1, 15 if index % 5 else 120)), temperature=index % 2, seed=index
            ),
        )
        for index in range(300)
    ]
    reference = dspark.LLM(tiny_folder, drafter=None, max_batch=1, prefix_cache=False)
    alone = [answer.token_ids for answer in reference.generate(*zip(*kinds, strict=True))]

    llm = dspark.LLM(tiny_folder, drafter=DRAFTER, schedule="fixed:2", kv_cache_bytes=10 * PAGE_BYTES, threads=1)
    engine, live, added, aborted, memory = llm.engine, {}, 0, 0, {}
    while added < 10_000 or engine.has_unfinished():
        for kind in random.integers(len(kinds), size=random.poisson(1) if added < 10_000 and len(live) < 30 else 0):
            live[engine.add(*kinds[kind])], added = (kind, []), added + 1
        if live and random.random() < 0.05:
            engine.abort(int(random.choice(list(live))))
        for delta in engine.step():
            kind, tokens = live[delta.request_id]
            tokens += delta.token_ids
            if delta.finish_reason:
                aborted += delta.finish_reason == "abort"
                assert tokens == (alone[kind][: len(tokens)] if delta.finish_reason == "abort" else alone[kind])
                del live[delta.request_id]
        assert engine.usage()["pages_in_use"] <= 10
        if added // 2000 not in memory:
            memory[added // 2000] = np.array([allocated_bytes(), sys.getallocatedblocks()])
    usage = engine.usage()
    assert not live and is_empty(llm)
    assert min(aborted, usage["preemptions"], usage["reused_tokens"]) > 50
    more_bytes, more_objects = memory[5] - memory[1]
    assert more_bytes < 1 << 20 and more_objects < 4000


def test_a_cached_prefix_serves_target_and_drafter(tiny_folder):
    llm, prompt = dspark.LLM(tiny_folder, drafter=DRAFTER, schedule="fixed:7"), list(range(100))
    first, second = (dspark._measuring.recording.record(llm.engine, [prompt], greedy()) for _ in range(2))
    assert llm.engine.usage()["reused_tokens"] == 96
    assert first.answers == second.answers
    assert [each.confidence for each in first.rounds[0]] == [each.confidence for each in second.rounds[0]]


def test_a_request_that_fills_the_pool_alone_is_served(tiny_folder):
    llm = dspark.LLM(tiny_folder, drafter=DRAFTER, schedule="fixed:7", kv_cache_bytes=2 * PAGE_BYTES)
    answers = llm.generate([[1] * 40, [2] * 3, [3] * 63], greedy(100))
    assert [len(answer.token_ids) for answer in answers] == [24, 61, 1]
    with pytest.raises(ValueError, match="kv_cache_bytes"):
        llm.generate([1] * 64)


def test_a_long_prompt_is_read_in_chunks_while_others_decode():
    llm = toy_llm(CYCLE, max_positions=2000)
    llm.engine.add([0], greedy(50))
    llm.engine.step()
    llm.engine.add([0] * 600, greedy(1))
    assert [len(llm.engine.step()) for _ in range(3)] == [1, 1, 2]
    assert pipeline_of(llm).model.target.passes[-3:] == [[(1, 1), (256, 0)], [(1, 1), (256, 0)], [(1, 1), (88, 1)]]


def test_threads_share_batches_and_get_their_own_answers():
    llm, barrier = toy_llm(CYCLE, max_positions=4000), threading.Barrier(4)

    def ask(start):
        barrier.wait()
        return llm.generate([start % 3], greedy(3000))[0].token_ids

    with ThreadPoolExecutor(4) as pool:
        for start, tokens in enumerate(pool.map(ask, range(4))):
            assert tokens == [(start + 1 + index) % 3 for index in range(3000)]
    assert max(map(len, pipeline_of(llm).model.target.passes)) > 1


def test_async_streams_interleave_and_cancelling_aborts():
    llm = chatty(max_positions=10**6)

    async def read(prompt, params):
        return "".join([delta.text async for delta in llm.astream(prompt, params)])

    async def main():
        endless = asyncio.ensure_future(read("a", greedy(10**6)))
        texts = await asyncio.gather(read("a", greedy(6)), read("b", greedy(3)))
        endless.cancel()
        await asyncio.wait([endless])
        return texts

    assert asyncio.run(main()) == ["bcabca", "cab"]
    assert is_empty(llm)


@pytest.mark.parametrize("read", [0, 2])
def test_a_dropped_stream_ends_and_others_go_on(read):
    llm = chatty()
    dropped, kept = llm.stream("a", greedy(400)), llm.stream("b", greedy(30))
    list(itertools.islice(dropped, read))
    del dropped
    assert "".join(delta.text for delta in kept) == "cab" * 10
    assert is_empty(llm) and not pipeline_of(llm).model.target.caches


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda tokens, logits: 1 / (len(tokens) - 5) and logits, "ZeroDivisionError"),
        (lambda tokens, logits: None, "return the logits"),
        (lambda tokens, logits: logits[1:], "one logit for each token"),
    ],
)
def test_a_failing_processor_harms_no_other_request(processor, message):
    llm = toy_llm(CYCLE, "copy")
    failed, other = llm.generate([[0], [0]], [greedy(logits_processors=[processor]), greedy(9)])
    assert failed.finish_reason == "error" and message in failed.error
    assert other.token_ids == [1, 2, 0] * 3
    assert is_empty(llm)


def test_a_callback_cannot_deadlock_the_engine():
    llm = toy_llm(CYCLE)
    (answer,) = llm.generate([0], greedy(logits_processors=[lambda *_: llm.generate([0])]))
    assert "cannot call the engine" in answer.error


def test_one_bad_prompt_starts_none():
    llm = toy_llm(CYCLE)
    with pytest.raises(ValueError, match=r"prompt 2 of 3.*token id 3"):
        llm.generate([[0], [3], [1]])
    assert is_empty(llm)


def test_abort_gives_a_last_delta_once():
    engine = toy_llm(CYCLE, max_batch=1).engine
    running, waiting = engine.add([0], greedy()), engine.add([1], greedy())
    engine.step()
    for request in (running, waiting, running):
        engine.abort(request)
    assert [(delta.request_id, delta.finish_reason) for delta in engine.step()] == [
        (running, "abort"),
        (waiting, "abort"),
    ]
    assert not engine.has_unfinished()
