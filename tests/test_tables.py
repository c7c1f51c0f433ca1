"""`Calibration`, `CostTable` and `Scheduler`, and the files that they keep."""

import json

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
        Calibration: {"format_version": 1, "temperatures": [1.5, 0.75]},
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
