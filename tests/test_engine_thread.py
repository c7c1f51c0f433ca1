"""Code that runs on the engine's thread sees its caller's state, and signals stay with the main thread."""

import contextvars
import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from faulty import FaultyTarget, alone, llm_on
from toys import chatty, greedy, is_empty

import dspark
from dspark._generation.llm import pipeline_of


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
