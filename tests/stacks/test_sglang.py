"""SGLang's own parsers on our files, and ours on its. Its engine needs a GPU."""

import json

import pytest
from sglang.srt.speculative.dspark_components import dspark_config, dspark_sps, dspark_sts
from transformers import AutoConfig

from dspark import Calibration, CostTable


def test_it_reads_our_calibration_and_config(exports):
    path = exports["deepspec"] / "calibration.json"
    assert dspark_sts.load_sts_calibration_from_path(path).temperatures == Calibration.load(path).temperatures
    ours = json.loads((exports["deepspec"] / "config.json").read_text())
    theirs = dspark_config.parse_dspark_draft_config(draft_hf_config=AutoConfig.from_pretrained(exports["deepspec"]))
    assert (theirs.gamma, theirs.target_layer_ids) == (7, ours["target_layer_ids"])
    assert (theirs.markov_rank, theirs.mask_token_id) == (ours["markov_rank"], ours["mask_token_id"])


def test_it_reads_our_cost_table(tmp_path):
    ours = CostTable([1, 8, 64, 5000], [60, 55, 9, 0.1], seconds={"draft": 0.002})
    ours.save(tmp_path / "sps.json", format="sglang")
    theirs = dspark_sps.load_sps_table_from_path(tmp_path / "sps.json")
    for rows in (1, 5, 40, 777, 4321):
        assert 1 / theirs.lookup(rows) == pytest.approx(ours.step_seconds(rows) + 0.002, rel=0.003)


def test_we_read_its_files(tmp_path):
    def written(value):
        (tmp_path / "file.json").write_text(value.to_json())
        return tmp_path / "file.json"

    plain = dspark_sps.profile_sps_table(probes=[(2, 50), (8, 40), (64, 9)], max_batch_tokens=100)
    additive = dspark_sps.SpsAdditiveCostTable(0.01, [1, 4, 32], [0, 0.003, 0.004], [1, 16, 64], [0, 0.001, 0.02])
    for requests, rows in [(1, 1), (3, 7), (8, 8), (20, 63), (50, 300)]:
        assert 1 / CostTable.load(written(plain)).step_seconds(rows) == pytest.approx(plain.lookup(rows))
        expected = additive.step_time(num_reqs=requests, budget=rows - requests)
        assert CostTable.load(written(additive)).step_seconds(rows, requests=requests) == pytest.approx(expected)
    assert Calibration.load(written(dspark_sts.DSparkStsCalibration([1.5, 2], "chat", 9))).temperatures == [1.5, 2]
