"""An engine through forks, garbage collection, closing and the interpreter's exit."""

import asyncio
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from faulty import FaultyTarget, linux_only, llm_on, run_script
from toys import greedy

import dspark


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
            return await caller.receive_async()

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
