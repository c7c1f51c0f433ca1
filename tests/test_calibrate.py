"""`dspark.calibrate`."""

import pytest
from toys import FIXTURES

import dspark

PROMPTS = [[token, token + 1, token + 2] for token in range(1, 9)]
PARAMS = dspark.SamplingParams(max_tokens=48, seed=0, ignore_eos=True)


def load(folder, **options):
    return dspark.LLM(folder, **{"drafter": FIXTURES / "qwen3-markov", "threads": 1} | options)


def test_a_fit_that_helps_is_written_and_a_second_that_does_not_leaves_the_file(tiny_folder, tmp_path):
    out, drafts = tmp_path / "calibration.json", dspark.Drafter.load(FIXTURES / "qwen3-markov").num_drafts
    poor = load(tiny_folder, calibration=dspark.Calibration([0.05] * drafts))
    first = dspark.calibrate(poor, PROMPTS, PARAMS, out=out)
    assert first["kept"] and first["ece_after"] < first["ece_before"]
    assert dspark.Calibration.load(out).temperatures == first["temperatures"]

    other = dspark.Calibration([2.0] * drafts)
    fitted = load(tiny_folder, calibration=out)
    other.save(out)
    second = dspark.calibrate(fitted, PROMPTS, PARAMS, out=out)
    assert not second["kept"] and second["temperatures"] == first["temperatures"]
    assert dspark.Calibration.load(out) == other


def test_it_leaves_a_file_that_is_no_calibration(tiny_folder, tmp_path):
    (tmp_path / "notes.json").write_text("mine")
    with pytest.raises(dspark.Error, match="is not a calibration"):
        dspark.calibrate(load(tiny_folder), PROMPTS, PARAMS, out=tmp_path / "notes.json")
    assert (tmp_path / "notes.json").read_text() == "mine"


@pytest.mark.parametrize("drafter", ["copy", None])
def test_it_needs_a_confidence_head(tiny_folder, drafter):
    with pytest.raises(dspark.Error, match="no confidence head"):
        dspark.calibrate(load(tiny_folder, drafter=drafter), PROMPTS, PARAMS)


def test_it_needs_two_prompts(tiny_folder):
    with pytest.raises(dspark.Error, match="at least two prompts"):
        dspark.calibrate(load(tiny_folder), PROMPTS[:1], PARAMS)
