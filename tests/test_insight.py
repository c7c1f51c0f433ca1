"""Traces, evaluations, plots and HTML views."""

import re
from html import unescape
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from toys import FIXTURES, FLAT_COST, chain, greedy, table_drafter, tokenizer_of, toy_llm

import dspark
from dspark._support.progress import Progress

PIECES = ["a", "<script>", "$", "<0xC3>", "<0xA9>", "x"]
CYCLE = [0, 1, 2, 3, 4, 0]


@pytest.fixture
def llm(tmp_path):
    """The target goes round the cycle. The drafter follows it, but proposes x after token 2."""
    drafter = table_drafter(tmp_path, chain([3, 4, 0, 1, 2, 5], 6), confidence=[0.9, 0.9, 0.15, 0.9, 0.9, 0.5], block=4)
    return toy_llm(chain(CYCLE, 6), drafter, "fixed:3", tokenizer=tokenizer_of(PIECES))


def test_a_trace_tells_what_became_of_each_token(llm):
    (answer,) = llm.generate([0], greedy(8), trace=True)
    table = pd.DataFrame(answer.trace.records())
    assert list(zip(table.kind, table.position, table.token_id, strict=True)) == [
        ("own", 0, 1),
        *[("accepted", 1, 2), ("rejected", 2, 5), ("rejected", 3, 5), ("unverified", 4, 5), ("corrected", 2, 3)],
        *[("accepted", 3, 4), ("accepted", 4, 0), ("accepted", 5, 1), ("unverified", 6, 2), ("own", 6, 2)],
        ("own", 7, 3),
    ]
    assert "".join(table.text[table.kind.isin(["own", "accepted", "corrected"])]) == "<script>$éa<script>$"
    assert table.survival[2] == pytest.approx(0.9 * 0.15, abs=0.05)
    assert list(pd.DataFrame(answer.trace.rounds).position) == [1, 3]
    assert answer == llm.generate([0], greedy(8))[0] and answer.record()["accepted"] == 4


@pytest.mark.parametrize("trace", [False, True])
def test_model_text_is_escaped(llm, trace):
    html = llm.generate([0], greedy(7), trace=trace)[0]._repr_html_()
    assert "<script>" not in html and html.count("$") == html.count("<span>$</span>")
    assert "<script>$éa<script>$" in unescape(re.sub("<[^>]*>", "", html))


def test_an_evaluation_and_its_plots_show_the_rounds(llm):
    result = dspark.evaluate(llm, [[2]] * 20, greedy(31))
    assert result.figures["acceptance_by_position"] == [1, 1, 1, 1] and result.figures["accepted_length"] == 5
    assert len(pd.DataFrame(result.records())) == result.confidence.size and "accepted_length" in result._repr_html_()

    def new():
        return Figure().add_subplot()

    assert list(dspark.plot.acceptance(result, ax=new()).lines[0].get_ydata()) == [1] * 4
    _, before, after = dspark.plot.reliability(result, dspark.Calibration([0.01] * 4), ax=new()).lines
    assert max(before.get_xdata()) < 0.91 < max(after.get_xdata()) and set(before.get_ydata()) == {1}
    assert [bar.get_height() for bar in dspark.plot.thresholds(result, ax=new()).containers[0]][:9] == [4] * 9
    with pytest.raises(ValueError, match="confidence head"):
        dspark.plot.reliability(dspark.evaluate(toy_llm(chain(CYCLE, 6), "copy"), [[0]], greedy()))


def test_bench_takes_a_function_and_gives_flat_records(llm):
    def two(survival, cost):
        return [2] * len(survival)

    rows = dspark.bench(llm, [[2]], greedy(31), schedules=["plain", two], users=[1, 4], simulate=FLAT_COST)
    table = pd.DataFrame(rows).set_index(["schedule", "users"])
    assert table.verified_length["plain"].tolist() == [0, 0] and table.user_speed["plain", 1] == pytest.approx(100)
    assert 1.8 < table.verified_length["two", 4] <= 2
    for draw in (dspark.plot.verified, dspark.plot.frontier):
        axes = draw(rows, ax=Figure().add_subplot())
        assert [line.get_label() for line in axes.lines] == ["plain", "two"] and "simulated" in axes.get_title()
    assert set(dspark.plot.cost(FLAT_COST, ax=Figure().add_subplot()).lines[0].get_ydata()) == {10}


def test_without_its_sequential_head_a_drafter_ignores_the_tokens_that_it_draws():
    features = np.random.default_rng(0).normal(size=(5, 144)).astype(np.float32)

    def logits(without, seed):
        drafter = dspark.Drafter.load(FIXTURES / "qwen3-markov", without=without)
        drafter.extend([0], features, [5])
        return drafter.propose([0], [7], dspark.SamplingParams(seed=seed, temperature=5)).logits

    assert np.array_equal(logits(["sequential"], 0), logits(["sequential"], 1))
    assert not np.array_equal(logits([], 0), logits([], 1))
    with pytest.raises(ValueError, match="each of without"):
        logits(["markov"], 0)


def test_without_copying_nothing_is_matched():
    llm = dspark.LLM(drafter=dspark.Drafter.load("auto", without=["copying"]), schedule="fixed:7")
    rounds = llm.generate("one two one two one two", greedy(8), trace=True)[0].trace.rounds
    assert rounds and not any(any(each.matched) for each in rounds)


@pytest.mark.parametrize("live", [False, True])
def test_only_long_work_shows_progress(capsys, monkeypatch, live):
    now = [0.0]
    # Only this module gets the false clock: the event loop of a running test server reads the real one.
    monkeypatch.setattr("dspark._support.progress.time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr("sys.stderr.isatty", lambda: live)
    assert list(Progress().counting("ab", 2, "letter")) == ["a", "b"] and not capsys.readouterr().err
    for _ in Progress().counting("ab", 2, "letter"):
        now[0] += 60
    assert "letter 2 of 2" in capsys.readouterr().err
