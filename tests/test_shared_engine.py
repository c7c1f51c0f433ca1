"""Callers who share an engine do not harm each other: fairness, failures, contexts, signals, forks and closing."""

import asyncio
import contextvars
import gc
import itertools
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import FLAT_COST, TableTarget, chatty, greedy, is_empty, tokenizer_of

import dspark
from dspark._generation.llm import pipeline_of

VOCAB = 8
POISON = 7
LETTERS = "abcdefgh"
TABLE = np.random.default_rng(0).normal(size=(VOCAB,) * 3) - 100 * (np.arange(VOCAB) == POISON)
"""Its next token depends on the last two, and is never the poison."""

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's accounts of threads, or forks")


class FaultyTarget(TableTarget):
    """Fails on the poison token, once in every `flaky` passes, and whenever it would hold over `memory` tokens."""

    def __init__(self, flaky=None, memory=None):
        super().__init__(TABLE, 4096)
        self.flaky, self.memory, self.calls = flaky, memory, 0

    def forward(self, segments, layer_ids):
        self.calls += 1
        if any(POISON in segment.tokens for segment in segments):
            raise ValueError("poison")
        if self.flaky and self.calls % self.flaky == 0:
            raise RuntimeError("a passing fault")
        lengths = {request: len(cache) for request, cache in self.caches.items()}
        lengths |= {segment.request: segment.start + len(segment.tokens) for segment in segments}
        if self.memory and sum(lengths.values()) > self.memory:
            raise torch.OutOfMemoryError("the toy is out of memory")
        return super().forward(segments, layer_ids)


def llm_on(target, drafter="copy", schedule="fixed:3", **options):
    llm = dspark.LLM(
        target, tokenizer=tokenizer_of(LETTERS), drafter=drafter, schedule=schedule, cost=FLAT_COST, **options
    )
    llm.tokenizer.template = dspark._text.chat.ChatTemplate("{{ messages[0].content }}", {})
    return llm


def alone(prompt, count):
    tokens = [LETTERS.index(each) for each in prompt] if isinstance(prompt, str) else list(prompt)
    for _ in range(count):
        tokens.append(int(TABLE[tokens[max(len(tokens) - 2, 0)], tokens[-1]].argmax()))
    return tokens[-count:]


def run_script(script, *arguments):
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(script), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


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


def test_each_callback_runs_in_its_callers_context():
    name, barrier = contextvars.ContextVar("name"), threading.Barrier(4)
    llm = llm_on(FaultyTarget())

    def ask(index):
        name.set(index)
        seen = set()
        barrier.wait()
        params = greedy(200, logits_processors=[lambda _, logits: seen.add((name.get(), on())) or logits])
        with torch.set_grad_enabled(index % 2 == 0):
            llm.generate([0], params)
        return seen

    on = torch.is_grad_enabled
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == [{(index, index % 2 == 0)} for index in range(4)]


def test_the_model_and_the_schedule_run_in_a_callers_context():
    name, seen = contextvars.ContextVar("name"), set()
    target = FaultyTarget()
    llm = llm_on(target, schedule=lambda survival, _: seen.add(("schedule", name.get(None))) or [0] * len(survival))
    forward = target.forward
    target.forward = lambda *args: seen.add(("model", name.get(None))) or forward(*args)
    name.set("mine")
    llm.generate([0], greedy(4))
    assert seen == {("schedule", "mine"), ("model", "mine")}


@pytest.mark.parametrize("way", ["generate", "step", "custom_generate"])
def test_a_torch_model_runs_under_its_callers_autocast(tiny, way):
    model, dtypes = tiny("llama"), set()
    llm = dspark.LLM(model, drafter="copy", schedule="fixed:2")
    options = {"custom_generate": dspark.generate, "drafter": "copy", "max_new_tokens": 4}
    model.generate(torch.tensor([[1]]), **options)
    model.model.layers[0].mlp.register_forward_hook(lambda *args: dtypes.add(args[-1].dtype))
    if way == "step":
        llm.engine.add([1, 2], greedy(4))
    with torch.autocast("cpu", torch.bfloat16):
        if way == "generate":
            llm.generate([1, 2], greedy(4))
        elif way == "custom_generate":
            model.generate(torch.tensor([[1, 2]]), **options)
        while llm.engine.has_unfinished():
            llm.engine.step()
    assert dtypes == {torch.bfloat16}
    llm.generate([1, 2], greedy(4))
    assert dtypes == {torch.bfloat16, torch.float32}


def test_callers_with_and_without_autocast_never_share_a_pass():
    target, modes = FaultyTarget(), {}
    llm, forward = llm_on(target, None), target.forward

    def note(segments, layer_ids):
        for segment in segments:
            modes.setdefault(segment.request, set()).add(torch.is_autocast_enabled("cpu"))
        return forward(segments, layer_ids)

    target.forward = note
    plain = llm.engine.add([0], greedy(30))
    with torch.autocast("cpu", torch.bfloat16):
        (cast,) = {delta.request_id for delta in llm.stream("a", greedy(10))}
    assert modes == {plain: {False}, cast: {True}}


def test_a_torch_model_is_at_rest_between_a_streams_deltas():
    target = FaultyTarget()
    llm = llm_on(target, None)
    for count, _ in enumerate(llm.stream("a", greedy(5)), 1):
        llm.engine.usage()
        assert target.calls == count


def test_a_native_model_writes_ahead_of_its_reader(tiny_folder):
    llm, written = dspark.LLM(tiny_folder, drafter=None), threading.Event()
    params = greedy(9, logits_processors=[lambda tokens, logits: (len(tokens) == 9 and written.set()) or logits])
    caller = pipeline_of(llm).start([1], params)
    assert written.wait(60)
    assert sum(len(delta.token_ids) for delta in caller.deltas()) == 9


class Alarm(Exception):
    pass


def raise_alarm(*_):
    raise Alarm


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGALRM")
@pytest.mark.parametrize(
    ("number", "handler", "error"),
    [("SIGINT", signal.default_int_handler, KeyboardInterrupt), ("SIGALRM", raise_alarm, Alarm)],
)
@pytest.mark.parametrize("where", ["processor", "target", "schedule"])
def test_a_signal_reaches_the_main_thread_as_itself_and_harms_nobody_else(where, number, handler, error):
    calls, number, target = itertools.count(), getattr(signal, number), FaultyTarget()

    def press(place, result):
        if place == where and next(calls) == 5:
            signal.raise_signal(number)
        return result

    llm = llm_on(target, schedule=lambda survival, _: press("schedule", [0] * len(survival)))
    forward = target.forward
    target.forward = lambda *args: press("target", forward(*args))
    params = greedy(4000, logits_processors=[lambda _, logits: press("processor", logits)])
    other = llm.stream("ab", params)
    before = signal.signal(number, handler)
    try:
        with pytest.raises(error):
            llm.generate([0], greedy(4000))
    finally:
        signal.signal(number, before)
    assert len(target.passes) <= 8 and llm.engine.usage()["running"] == 1
    assert [token for delta in itertools.islice(other, 30) for token in delta.token_ids] == alone("ab", 30)


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGALRM")
def test_an_interrupted_step_loses_no_delta(request):
    before = signal.signal(signal.SIGALRM, raise_alarm)
    request.addfinalizer(lambda: signal.signal(signal.SIGALRM, before))
    engine = llm_on(FaultyTarget(), None).engine
    engine.add([0], greedy(9, logits_processors=[lambda _, logits: signal.raise_signal(signal.SIGALRM) or logits]))
    for _ in range(9):
        with pytest.raises(Alarm):
            engine.step()
        engine.usage()
    assert [token for delta in engine.step() for token in delta.token_ids] == alone([0], 9)


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGALRM")
def test_a_signals_handler_can_close_the_llm_that_its_thread_is_waiting_for(request):
    llm, has_begun, is_closing = llm_on(FaultyTarget(), None), threading.Event(), threading.Event()
    before = signal.signal(signal.SIGALRM, lambda *_: is_closing.set() or llm.close())
    request.addfinalizer(lambda: signal.signal(signal.SIGALRM, before))
    params = greedy(logits_processors=[lambda _, logits: has_begun.set() or (is_closing.wait(60) and logits)])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(llm.generate, [0], params)
        assert has_begun.wait(60)
        with pytest.raises(dspark.Error, match="closed"):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            llm.engine.usage()


@pytest.mark.parametrize("error", [KeyboardInterrupt, Alarm, TimeoutError])
def test_a_signal_while_prompts_are_prepared_stays_itself(error, monkeypatch):
    def interrupt(*args, **options):
        raise error

    llm = chatty()
    with pytest.raises(error):
        llm.generate([[0], type("Interrupted", (), {"__array__": interrupt})()])
    monkeypatch.setattr(dspark._text.sandbox, "run", interrupt)
    with pytest.raises(error):
        llm.chat("a")
    assert is_empty(llm)


@linux_only
@pytest.mark.parametrize("runtime", ["native", "torch"])
def test_a_child_that_is_forked_while_another_thread_generates_works(tiny_folder, runtime):
    result = run_script(
        """
        import dspark, os, threading
        llm = dspark.LLM(sys.argv[1], runtime=sys.argv[2], drafter="copy", schedule="fixed:2")
        params = dspark.SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
        expected, is_over = llm.generate([1, 2], params)[0].token_ids, threading.Event()

        def keep_generating():
            while not is_over.is_set():
                assert llm.generate([1, 2], params)[0].token_ids == expected

        (thread := threading.Thread(target=keep_generating)).start()
        llm.engine.add([1], params)
        for _ in range(6):
            if (child := os.fork()) == 0:
                assert llm.generate([1, 2], params)[0].token_ids == expected
                try:
                    llm.engine.step()
                except dspark.Error as error:
                    print(error, flush=True)
                assert llm.engine.step() == []
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        is_over.set()
        thread.join()
        """,
        tiny_folder,
        runtime,
    )
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert result.stdout.count("stay with the parent") == 6


@pytest.mark.parametrize("through", ["schedule", "target", "processor"])
def test_a_cycle_through_the_engine_is_collected(through):
    class Owner(FaultyTarget):
        def schedule(self, survival, _):
            return [0] * len(survival)

        def process(self, _, logits):
            return logits

    owner = Owner()
    owner.llm = llm_on(
        owner if through == "target" else FaultyTarget(),
        schedule=owner.schedule if through == "schedule" else "fixed:1",
    )
    owner.stream = owner.llm.stream("a", greedy(logits_processors=[owner.process] if through == "processor" else []))
    next(owner.stream), next(owner.stream), owner.llm.engine.usage()
    alive = weakref.ref(owner)
    del owner
    gc.collect()
    assert alive() is None


def test_closing_ends_waiting_callers_and_lets_go_of_the_model():
    target = FaultyTarget()
    llm, caches, alive = llm_on(target, None, max_context=4096), target.caches, weakref.ref(target)
    del target
    params = greedy(4000, logits_processors=[lambda _, logits: time.sleep(0.01) or logits])

    async def read():
        return [delta async for delta in llm.astream("a", params)]

    unread = llm.stream("a", greedy(4000))
    with ThreadPoolExecutor(2) as pool, llm:
        waiting = [pool.submit(llm.generate, [0], params), pool.submit(asyncio.run, read())]
        while llm.engine.usage()["running"] < 3:
            assert not any(future.done() for future in waiting)
    for future in waiting:
        assert "closed" in str(future.exception())
    for use in (lambda: next(unread), lambda: llm.chat("a"), llm.engine.step, llm.engine.usage):
        with pytest.raises(dspark.Error, match="closed"):
            use()
    llm.close()
    assert alive() is None and not caches


@linux_only
def test_an_idle_engine_sleeps_and_a_closed_or_dropped_one_leaves_nothing(tiny_folder):
    result = run_script(
        """
        import asyncio, dspark, pathlib, time

        def threads():
            found = {}
            for task in pathlib.Path("/proc/self/task").iterdir():
                try:
                    status = dict(line.split(":", 1) for line in (task / "status").read_text().splitlines())
                except OSError:
                    continue
                if int(task.name) not in before:
                    found[task.name] = (status["State"].split()[0], status["voluntary_ctxt_switches"])
            return found

        def eventually(holds):
            assert any(holds() or time.sleep(0.05) for _ in range(1000)), threads()

        def are_asleep():
            earlier = threads()
            time.sleep(0.3)
            return threads() == earlier and {state for state, _ in earlier.values()} == {"S"}

        async def read(llm):
            caller = llm.engine.caller()
            caller.add([dspark._generation.engine.Request([1], llm.default_params)])
            return [delta async for delta in caller.async_deltas()]

        before = {int(task.name) for task in pathlib.Path("/proc/self/task").iterdir()}
        for ending in ("close", "drop"):
            llm = dspark.LLM(sys.argv[1], threads=2)
            assert asyncio.run(read(llm))
            assert len(threads()) == 3
            eventually(are_asleep)
            llm = llm.close() or llm if ending == "close" else None
            eventually(lambda: not threads())
        """,
        tiny_folder,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("ending", ["pass", "del llm, stream", "threading.Thread(target=read, daemon=True).start()"])
def test_a_program_exits_cleanly_while_a_stream_is_being_written(tiny_folder, ending):
    result = run_script(
        f"""
        import atexit, threading, time
        atexit.register(time.sleep, 0.2)  # It runs after dspark's own, and gives a thread the time to complain.
        import dspark
        from dspark._generation.llm import pipeline_of
        llm = dspark.LLM(sys.argv[1], drafter=None)
        slow = lambda _, logits: time.sleep(0.05) or logits
        stream = pipeline_of(llm).start([1], dspark.SamplingParams(logits_processors=[slow])).deltas()
        read = lambda: list(stream)
        next(stream)
        {ending}
        """,
        tiny_folder,
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_loading_by_id_leaves_no_thread_behind():
    dspark.LLM(drafter=None).close()
    before = set(threading.enumerate())
    with dspark.LLM(drafter=None) as llm:
        assert "closed" not in repr(llm)
    assert set(threading.enumerate()) <= before and "closed" in repr(llm)


def test_the_engine_says_what_it_takes():
    engine = chatty().engine
    with pytest.raises(ValueError, match=r"llm\.tokenizer\.encode"):
        engine.add("abc")
    with pytest.raises(ValueError, match="request_id"):
        engine.abort(-1)
