"""`Calibration`, `CostTable` and `Scheduler`, and the files that they keep."""

import copy
import json
import pickle

import numpy as np
import pytest

import dspark
from dspark import Calibration, CostTable, Scheduler


def test_sts_recovers_the_temperature_of_each_slot():
    random = np.random.default_rng(0)
    logits, temperatures = random.normal(1, 2, (40_000, 3)), np.array([2.0, 0.5, 1.0])
    accepted = (random.random(logits.shape) < 1 / (1 + np.exp(-logits))).cumprod(1).sum(1)
    fitted = Calibration.fit(1 / (1 + np.exp(-logits * temperatures)), accepted)
    assert fitted.temperatures == pytest.approx(temperatures, rel=0.1)


def test_survival_is_the_running_product_of_tempered_confidence():
    assert Calibration([2, 1, 1]).survival([[0.9, 0.5, 0], [1, 1, 1]]) == pytest.approx(
        np.array([[0.75, 0.375, 0], [1, 1, 1]])
    )


def test_plan_heeds_limits_and_other_rows():
    scheduler, survival = Scheduler(CostTable([1, 8, 64], [60, 55, 1])), np.full((2, 4), 0.8).cumprod(1)
    assert scheduler.plan(survival).tolist() == [3, 3]
    assert scheduler.plan(survival, limits=[1, 9]).tolist() == [1, 4]
    assert scheduler.plan(survival, other_rows=4).tolist() == [1, 1]


def test_lagged_tells_its_budget_before_the_round():
    scheduler, budgets = Scheduler(CostTable([1, 4, 5], [60, 60, 1]), policy="lagged"), []
    for _ in range(3):
        budgets.append(scheduler.budget)
        lengths = scheduler.plan(np.full((1, 7), 0.9).cumprod(1))
    assert budgets == [None, None, 3] and lengths.tolist() == [3]


def test_version_one_files_are_read_and_written(tmp_path):
    path = tmp_path / "file.json"
    stored = {
        Calibration: {"format_version": 1, "temperatures": [1.5, 0.75], "sts_temperatures": [1.5, 0.75]},
        CostTable: {
            "format_version": 1,
            "tokens": [1, 8],
            "steps_per_second": [64.0, 32.0],
            "seconds": {
                "per_request": 0.5,
                "per_context_token": 0.25,
                "per_row_and_context_token": 0.125,
                "draft": 1.0,
                "draft_per_request": 2.0,
                "draft_per_context_token": 3.0,
            },
        },
    }
    for kind, content in stored.items():
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            path.write_text(json.dumps(content), encoding)
            kind.load(path).save(path)
            assert json.loads(path.read_text()) == content
    assert CostTable.load(path).step_seconds(8, requests=2, context=4) == 1 / 32 + 1 + 2 + 4
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("key", ["temperatures", "sts_temperatures"])
def test_other_engines_calibrations_are_read(tmp_path, key):
    (tmp_path / "sts.json").write_text(json.dumps({key: [1, 2]}))
    assert Calibration.load(tmp_path / "sts.json") == Calibration([1, 2])


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        (Calibration, '{"format_version": 2, "temperatures": [1]}', "upgrade dspark"),
        (Calibration, '{"temperatures": [0]}', "positive"),
        (Calibration, '{"temperatures": [1', "not a JSON object"),
        (CostTable, '{"tokens": [2, 1], "steps_per_second": [1, 1]}', "increasing"),
        (CostTable, '{"tokens": [1, 2], "steps_per_second": [1]}', "2 positive numbers"),
        (CostTable, '{"tokens": [1], "steps_per_second": [1], "seconds": {"darft": 1}}', "darft"),
    ],
)
def test_a_bad_file_is_named(tmp_path, kind, content, message):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(dspark.Error, match=f"bad.json.*{message}"):
        kind.load(tmp_path / "bad.json")


def test_sglangs_plain_table_is_read_by_floor_and_written_back(tmp_path):
    theirs = {"sample_batch_tokens": [4, 5, 16], "sample_steps_per_sec": [64, 32, 8], "max_batch_tokens": 40}
    (tmp_path / "sps.json").write_text(json.dumps(theirs))
    table = CostTable.load(tmp_path / "sps.json")
    assert [1 / table.step_seconds(rows) for rows in (1, 4, 5, 15, 16, 99)] == [64, 64, 32, 32, 8, 8]
    table.save(tmp_path / "sps.json", format="sglang")
    assert json.loads((tmp_path / "sps.json").read_text()) == theirs


def test_sglangs_additive_table_is_read_whole(tmp_path):
    alpha, theta = ([1, 4, 8], [0.002, -0.001, 0.004]), ([2, 10, 50], [0, 0.004, 0.03])
    keys = ("bs_probes", "alpha_seconds", "m_probes", "theta_seconds")
    (tmp_path / "t.json").write_text(json.dumps(dict(zip(keys, alpha + theta, strict=True), bias_seconds=0.01)))
    CostTable.load(tmp_path / "t.json").save(tmp_path / "t.json")
    table = CostTable.load(tmp_path / "t.json")
    for requests, rows in [(1, 1), (2, 7), (4, 10), (7, 33), (20, 200)]:
        expected = 0.01 + np.interp(requests, *alpha) + np.interp(rows, *theta)
        assert table.step_seconds(rows, requests=requests) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"sample_batch_tokens": [], "sample_steps_per_sec": []}, "sample_batch_tokens must be"),
        ({"sample_batch_tokens": [2, 1], "sample_steps_per_sec": [1, 1]}, "increasing"),
        ({"sample_batch_tokens": [1], "sample_steps_per_sec": [0]}, "positive"),
        (
            {"bias_seconds": 1, "bs_probes": [1], "alpha_seconds": [-2], "m_probes": [1], "theta_seconds": [0]},
            "no time",
        ),
    ],
)
def test_a_broken_sglang_table_is_named(tmp_path, table, message):
    (tmp_path / "sps.json").write_text(json.dumps(table))
    with pytest.raises(ValueError, match=f"sps.json.*{message}"):
        CostTable.load(tmp_path / "sps.json")


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_calibrations_and_cost_tables_can_be_copied_and_pickled(tmp_path, duplicate):
    assert duplicate(dspark.Calibration([1.1, 0.3])).temperatures == [1.1, 0.3]
    table = {"tokens": [1, 8], "steps_per_second": [49, 7], "seconds_by_requests": [[1, 0], [4, 0.5]]}
    (tmp_path / "cost.json").write_text(json.dumps(table | {"seconds": {"draft": 0.25}}))
    cost = dspark.CostTable.load(tmp_path / "cost.json")
    assert duplicate(cost) == cost != dspark.CostTable([1, 8], [49, 7], seconds={"draft": 0.25})
    assert (duplicate(cost).step_seconds(8, requests=4), duplicate(cost).seconds["draft"]) == (1 / 7 + 0.5, 0.25)


@pytest.mark.parametrize("content", ["notes", '{"temperatures": [0.2, 0.7]}', '{"format_version": 1, "name": "run"}'])
def test_saving_replaces_only_an_earlier_result_of_its_kind(tmp_path, content):
    calibration, cost, path = dspark.Calibration([2]), dspark.CostTable([1], [5]), tmp_path / "file.json"
    for own, other in ((calibration, cost), (cost, calibration)):
        path.write_text(content)
        with pytest.raises(ValueError, match="is not replaced"):
            own.save(path)
        assert path.read_text() == content
        path.write_text("")
        own.save(path), own.save(path)
        with pytest.raises(ValueError, match="is not replaced"):
            other.save(path)
        assert type(own).load(path) == own
