"""Several drafters on several datasets: `dspark.evaluate_table`, and `dspark eval` with more than one of either."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from toys import chain, greedy, table_drafter, table_model, tokenizer_of, toy_llm

import dspark
from dspark._loading import models
from dspark._measuring import evaluate_table, names
from dspark._measuring.intervals import mean_accepted_length

CYCLE = chain([0, 1, 2, 3, 0], 6)
"""The letters a to d go round, and e and f repeat."""
OPTIONS = ["--model", "model", "--temperature", 0, "--max-tokens", 25]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """The drafters `three` and `five` are always right. `half` is right only about the repeating letters."""
    monkeypatch.chdir(tmp_path)
    tokenizer_of("abcdef").save(str(table_model(Path("model"), CYCLE) / "tokenizer.json"))
    table_drafter(Path("three"), CYCLE, block=3)
    table_drafter(Path("five"), CYCLE, block=5)
    table_drafter(Path("half"), chain([0], 6), block=3)
    Path("cycle.txt").write_text("a\nb\nc\n")
    Path("mixed.jsonl").write_text('{"turns": ["a", "not read"]}\n{"turns": ["e"]}\n')


@pytest.fixture
def llm():
    return dspark.LLM("model", drafter=None)


@pytest.fixture
def measured(monkeypatch):
    """Lists the pairs as they are started. An exception that is put under a pair's label is raised there."""
    started, faults, measure = [], {}, evaluate_table._measure

    def watched(pipeline, prompts, params, label):
        started.append(label)
        if label in faults:
            raise faults[label]
        return measure(pipeline, prompts, params, label)

    monkeypatch.setattr(evaluate_table, "_measure", watched)
    return started, faults


def lines(stdout):
    return [json.loads(line) for line in stdout.splitlines()]


def test_the_table_has_the_lengths_that_can_be_worked_out(llm):
    table = dspark.evaluate_table(llm, ["cycle.txt", "mixed.jsonl"], ["five", Path("half"), None], greedy(25))
    assert (table.drafters, table.datasets) == (["five", "half", "none"], ["cycle", "mixed"])
    assert table.accepted_length("five", "cycle") == table.mean("five") == (6, 6, 6)
    # One answer takes 24 rounds and the other 6, and a resample may hold either twice.
    assert table.accepted_length("half", "mixed") == (48 / 30, 1, 4)
    assert table.mean("half") == (1.3, 1, 2.5) and table.mean("none") == (1, 1, 1)
    assert pd.DataFrame(table.records()).num_drafts[:4].tolist() == [5, 5, 3, 3]
    assert str(table).splitlines()[:4] == [
        "Accepted length [95% interval]; temperature 0, at most 25 tokens",
        "drafter  drafts  cycle              mixed              mean",
        "five     5       6.00 [6.00, 6.00]  6.00 [6.00, 6.00]  6.00 [6.00, 6.00]",
        "half     3       1.00 [1.00, 1.00]  1.60 [1.00, 4.00]  1.30 [1.00, 2.50]",
    ]
    with pytest.raises(ValueError, match="choose one of 'five', 'half', 'none'"):
        table.mean("four")

    axes = dspark.plot.accepted_lengths(table, ax=Figure().add_subplot())
    assert [bar.get_height() for bar in axes.containers[1]] == [1, 1.6, 1.3]
    assert [list(line[:, 1]) for line in axes.collections[1].get_segments()] == [[1, 1], [1, 4], [1, 2.5]]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["cycle", "mixed", "mean"]


def test_each_pair_is_measured_as_evaluate_measures_it_alone():
    random = np.random.default_rng(0)
    logits, params = random.normal(size=(6, 6)), dspark.SamplingParams(max_tokens=40, seed=1, stop_token_ids=[5])
    drafters = {"near": table_drafter(Path("near"), logits + random.normal(size=(6, 6)) / 2), "copying": "copy"}
    datasets = {"one": [[0], [1], [2]] * 4, "other": [[3, 4], [4]] * 5}
    table = dspark.evaluate_table(toy_llm(logits, "three", "fixed:1"), datasets, drafters, params)
    assert len(table.evaluations) == 4
    for (drafter, dataset), evaluation in table.evaluations.items():
        assert (
            evaluation.figures == dspark.evaluate(toy_llm(logits, drafters[drafter]), datasets[dataset], params).figures
        )
        assert sum(evaluation.rounds_by_prompt) == evaluation.figures["rounds"]
        assert sum(evaluation.emitted_by_prompt) / evaluation.figures["rounds"] == evaluation.figures["accepted_length"]


def test_an_interval_holds_the_truth_95_times_in_100():
    random, empty = np.random.default_rng(0), np.zeros((0, 0))

    def evaluation():
        rounds = random.integers(5, 60, 60)
        emitted = rounds * random.uniform(1, 5, 60)
        return dspark.Evaluation(
            {"accepted_length": emitted.sum() / rounds.sum()}, empty, empty, empty, emitted, rounds
        )

    estimates = [mean_accepted_length([evaluation(), evaluation()]) for _ in range(300)]
    assert 0.91 < np.mean([each.low < 3 < each.high for each in estimates]) < 0.98


def test_one_prompt_has_no_interval_and_names_are_escaped(llm):
    table = dspark.evaluate_table(
        llm, {"$<b>$": "cycle.txt"}, {"_$\\x$": dspark.Drafter.load("three")}, greedy(25), limit=1
    )
    assert table.mean("_$\\x$") == (4, None, None)
    assert "<b>" not in table._repr_html_() and ">4.00<" in table._repr_html_()
    axes = dspark.plot.accepted_lengths(table, ax=Figure().add_subplot())
    axes.figure.savefig("drawn.png")
    assert len(axes.get_legend().get_texts()) == 1


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["a/x.jsonl.gz", "b/v1.2.txt", "-"], ["x", "v1.2", "standard input"]),
        (["x.txt", "x.csv", "y.txt"], ["x.txt", "x.csv", "y"]),
        (["/d/a/test.txt", "/d/b/test.txt", "test.txt"], ["a/test.txt", "b/test.txt", "test.txt"]),
        (["mean.txt", "mean"], ["mean.txt", "./mean"]),
    ],
)
def test_files_keep_distinct_names(files, expected):
    assert names.of_files(files) == expected


def test_drafters_keep_distinct_names(llm):
    folders = [table_drafter(Path("runs", run, "last"), CYCLE, block=block) for run, block in (("a", 1), ("b", 2))]
    table = dspark.evaluate_table(llm, "cycle.txt", [*folders, "copy", "copy"], greedy(25))
    assert table.drafters == ["a/last", "b/last", "copy", "copy (2)"]
    assert [table.mean(name).value for name in table.drafters[:2]] == [2, 3]


@pytest.mark.parametrize(
    ("prompts", "drafters", "message"),
    [
        (["Why is ice cold?"], ["three"], "no file 'Why is ice cold.*dictionary of named datasets"),
        ([], ["three"], "prompts must be a list of prompt files"),
        ({"good": ["a"], "bad": []}, ["three"], "dataset bad: prompts must be"),
        ({1: ["a"]}, ["three"], "must be strings"),
        (["cycle.txt", "./cycle.txt"], ["three"], "given twice"),
        (["cycle.txt"], [], "drafters is empty"),
        (["cycle.txt"], ["three", "./missing"], "drafter 2 of 2: .*missing"),
        (["cycle.txt"], {"good": "three", "bad": 7}, "drafter bad: "),
    ],
)
def test_a_mistake_is_named_before_anything_is_measured(llm, measured, prompts, drafters, message):
    with pytest.raises(dspark.Error, match=message):
        dspark.evaluate_table(llm, prompts, drafters)
    assert measured[0] == []


def test_a_drafter_that_fails_in_the_engine_does_not_pass_for_a_poor_one(llm, monkeypatch):
    usage = dspark.Engine.usage
    # The engine counts such a failure, and decodes on without drafts.
    monkeypatch.setattr(
        dspark.Engine, "usage", lambda self: (now := usage(self)) | {"drafter_failures": now["draft_seconds"]}
    )
    table = dspark.evaluate_table(llm, "cycle.txt", ["three"], greedy(25))
    assert "failed while decoding" in table.errors["three", "cycle"] and not table.evaluations


def test_the_command_adds_repeated_options_and_loads_the_model_once(cli, monkeypatch):
    loads, load = [], models.load
    monkeypatch.setattr(models, "load", lambda *arguments: loads.append(1) or load(*arguments))
    files = ["--prompts", "cycle.txt", "--prompts", "mixed.jsonl"]
    status, stdout, _ = cli("eval", *OPTIONS, *files, "--drafter", "three", "five", "--drafter", "half", "--json")
    *pairs, summary = lines(stdout)
    assert status == 0 and len(loads) == 1
    assert [(each["drafter"], each["dataset"], each["accepted_length"]) for each in pairs] == [
        *[("three", "cycle", 4), ("three", "mixed", 4), ("five", "cycle", 6), ("five", "mixed", 6)],
        *[("half", "cycle", 1), ("half", "mixed", 1.6)],
    ]
    interval = {"accepted_length_low": 1, "accepted_length_high": 2.5}
    assert summary["means"][2] == {"drafter": "half", "accepted_length": 1.3, **interval}


def test_a_schedule_caps_the_drafts_and_adds_no_long_copy(cli):
    Path("long.txt").write_text("abcd" * 20)
    command = ["eval", *OPTIONS, "--prompts", "long.txt", "--drafter", "three", "five", "--json", "--schedule"]
    for schedule, lengths in {"fixed:2": [3, 3], "fixed:11": [4, 6]}.items():
        assert [each["accepted_length"] for each in lines(cli(*command, schedule)[1])[:2]] == lengths


def test_one_drafter_takes_a_calibration_for_all_files(cli):
    dspark.Calibration([100] * 3).save("flat.json")
    command = ["eval", *OPTIONS, "--prompts", "cycle.txt", "mixed.jsonl", "--drafter", "three", "--json"]
    own, flat = (lines(cli(*command, *more)[1])[1]["ece"] for more in ([], ["--calibration", "flat.json"]))
    assert flat > own


def test_one_file_and_one_drafter_print_the_plain_figures(cli):
    command = ["eval", *OPTIONS, "--prompts", "cycle.txt", "--drafter", "three"]
    keys = ["prompts", "rounds", "accepted_length", "repetition", "acceptance_by_position", "auc", "ece"]
    assert list(json.loads(cli(*command, "--json")[1])) == [*keys, "ece_uncalibrated"]
    status, stdout, stderr = cli(*command, "--plot", "one.png")
    assert stdout.splitlines()[:3] == [f"{'prompts':24}3", f"{'rounds':24}18", f"{'accepted_length':24}4.000"]
    assert (status, stderr) == (0, "") and Path("one.png").exists()


def test_a_failure_loses_no_other_result(cli, llm, measured):
    measured[1]["three on mixed"] = RuntimeError("out of memory")
    command = ["eval", *OPTIONS, "--prompts", "cycle.txt", "mixed.jsonl", "--drafter", "three", "five"]
    status, stdout, _ = cli(*command, "--plot", "table.svg")
    _, _, three, five, failure = stdout.splitlines()
    assert status == 1 and three.split() == ["three", "3", "4.00", "[4.00,", "4.00]", "failed", "n/a"]
    assert five.count("6.00") == 9 and failure == "three failed on mixed: RuntimeError: out of memory"
    status, stdout, _ = cli(*command, "--plot", "table.svg", "--json")
    assert status == 1 and [each["accepted_length"] for each in lines(stdout)[:4]] == [4, None, 6, 6]
    table = dspark.evaluate_table(llm, ["cycle.txt", "mixed.jsonl"], ["three", "five"], greedy(25))
    assert list(table.errors) == [("three", "mixed")] and len(table.evaluations) == 3


def test_an_interruption_prints_what_is_finished(cli, llm, measured, capsys):
    measured[1]["five on cycle"] = KeyboardInterrupt()
    status, stdout, _ = cli("eval", *OPTIONS, "--prompts", "cycle.txt", "--drafter", "three", "five")
    assert status == 130 and "4.00 [4.00, 4.00]" in stdout
    with pytest.raises(KeyboardInterrupt):
        dspark.evaluate_table(llm, "cycle.txt", ["three", "five"], greedy(25))
    assert "4.00 [4.00, 4.00]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--prompts", "missing.txt"], "cannot read missing.txt"),
        (["--prompts", ""], "--prompts is empty"),
        (["--prompts", "cycle.txt"], "given twice"),
        (["--drafter", "./missing"], "drafter 3 of 3"),
        (["--drafter", "~nobody-at-all/x"], "no user named"),
        (["--calibration", "any.json"], "fits one drafter"),
        (["--plot", "table.gif"], "must end in"),
        (["--plot", "holiday.png"], "is not a plot of `dspark eval`"),
    ],
)
def test_the_command_checks_everything_first(cli, measured, more, message):
    Path("holiday.png").write_text("somebody else's")
    status, stdout, stderr = cli("eval", *OPTIONS, "--prompts", "cycle.txt", "--drafter", "three", "five", *more)
    assert (status, stdout, measured[0]) == (2, "", []) and message in stderr
