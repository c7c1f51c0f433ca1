"""Training a drafter with another number of drafts than 7."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from toys import FIXTURES, greedy

import dspark
from dspark._loading.drafters import DrafterSpec
from dspark._training import fit, loss, options, recipe

SHORT = {"minutes": 1e9, "max_tokens": 16}
TRAINABLE = sorted(folder for folder in FIXTURES.iterdir() if "dflash2" not in folder.name)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_decodes_exactly(model, drafter, num_drafts):
    llm, plain = dspark.LLM(model, drafter=drafter, schedule="block"), dspark.LLM(model, drafter=None)
    for params in (greedy(80), dspark.SamplingParams(max_tokens=80, seed=3)):
        (answer,) = llm.generate("unseen", params, trace=True)
        assert answer.token_ids == plain.generate("unseen", params)[0].token_ids
        assert answer.trace.rounds[0].verified == num_drafts


@pytest.mark.parametrize(
    ("num_drafts", "design"),
    [(1, []), (3, ["--head", "rnn"]), (12, []), (12, ["--preset", "paper", "--layers", 1]), (64, [])],
    ids=str,
)
def test_a_drafter_has_as_many_drafts_as_it_was_trained_with(cli, model, prompts, tmp_path, num_drafts, design):
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    out, data = tmp_path / "drafter", ["--prompts", tmp_path / "prompts.txt", "--max-tokens", 16, "--minutes", 1e9]
    status, stdout, stderr = cli(
        "train", "--model", model, "--out", out, *data, *design, "--num-drafts", num_drafts, "--json"
    )
    assert status == 0 and len(json.loads(stdout)["acceptance_by_position"]) == num_drafts
    assert ("too short to teach" in stderr) == (num_drafts >= 16)
    assert len(dspark.Calibration.load(out / "calibration.json").temperatures) == num_drafts
    assert f"| Drafts in a block | {num_drafts}," in (out / "README.md").read_text()
    assert_decodes_exactly(model, out, num_drafts)


@pytest.mark.parametrize("form", ["deepspec", "speculators"])
def test_an_export_keeps_the_number(model, prompts, tmp_path, form):
    dspark.train(model, out=tmp_path / "own", prompts=prompts, num_drafts=3, max_tokens=4)
    report = dspark.export(tmp_path / "own", format=form, out=tmp_path / "stock", prompts=["a", "b"])
    assert '"num_speculative_tokens": 3' in report["commands"]["vLLM"]
    assert_decodes_exactly(model, tmp_path / "stock", 3)


def test_training_goes_on_from_a_drafter_of_another_length(model, prompts, tmp_path, monkeypatch, train_until):
    monkeypatch.setattr(fit, "_CHECKPOINT_SECONDS", 0)
    first, kept, longer = (tmp_path / name for name in ("first", "kept", "longer"))
    dspark.train(model, out=first, prompts=prompts, num_drafts=3, **SHORT)
    dspark.train(model, out=kept, prompts=prompts, init=first, **SHORT)
    assert DrafterSpec.read(kept).num_drafts == 3

    train_until(2, model, out=longer, prompts=prompts, init=first, num_drafts=7, **SHORT)
    with pytest.raises(ValueError, match="different num_drafts"):
        dspark.train(model, out=longer, prompts=prompts, init=first, **SHORT)
    dspark.train(model, out=longer, prompts=prompts, init=first, num_drafts=7, **SHORT)
    assert_decodes_exactly(model, longer, 7)
    before, after = (load_file(folder / "model.safetensors")["fc.weight"].float() for folder in (first, longer))
    assert 0 < (after - before).norm() < 0.5 * before.norm()


@pytest.mark.parametrize("num_drafts", [1, 3, 12])
@pytest.mark.parametrize("folder", TRAINABLE, ids=lambda folder: folder.name)
def test_every_format_changes_its_length_and_nothing_else(folder, num_drafts):
    config = config_of(folder)
    # Without this key, only the number of speculative tokens says whether the first row proposes.
    for source in (config, {key: value for key, value in config.items() if key != "sample_from_anchor"}):
        before, after = DrafterSpec.of(source), DrafterSpec.of(recipe.with_num_drafts(source, num_drafts))
        block_size = num_drafts + before.block_size - before.num_drafts
        assert vars(after) == vars(before) | {"num_drafts": num_drafts, "block_size": block_size}


def test_the_limit_is_that_of_the_core():
    config = config_of(FIXTURES / "qwen3-markov")
    assert DrafterSpec.of(config | {"block_size": options.MAX_BLOCK}).num_drafts == options.MAX_BLOCK
    with pytest.raises(dspark.Error, match="block_size must be"):
        DrafterSpec.of(config | {"block_size": options.MAX_BLOCK + 1})
    with pytest.raises(ValueError, match="at most 63 with this init"):
        recipe.with_num_drafts(config_of(FIXTURES / "zlab-dflash"), 64)


@pytest.mark.parametrize("num_drafts", [0, 65, 2.5, True, "7"])
def test_a_bad_number_is_refused_before_the_model_is_loaded(tmp_path, num_drafts):
    with pytest.raises(ValueError, match="num_drafts must be an integer from 1 to 64"):
        dspark.train("./no/such/model", out=tmp_path, num_drafts=num_drafts)


def test_a_run_resumes_only_with_its_own_number(model, prompts, tmp_path, train_until):
    train_until(2, model, out=tmp_path, prompts=prompts, num_drafts=3, **SHORT)
    for other in (None, 4):
        with pytest.raises(ValueError, match="different num_drafts"):
            dspark.train(model, out=tmp_path, prompts=prompts, num_drafts=other, **SHORT)
    dspark.train(model, out=tmp_path, prompts=prompts, num_drafts=3, **SHORT)
    assert DrafterSpec.read(tmp_path).num_drafts == 3


@pytest.mark.parametrize("version", [2, 3])
def test_a_run_that_records_no_number_has_7(tmp_path, monkeypatch, train_until, version):
    monkeypatch.chdir(shutil.copytree(FIXTURES.with_name("run-version-2"), tmp_path / "work"))
    same = {"out": "stopped", "init": "first", "prompts": "prompts.jsonl", "minutes": 1e9, "max_tokens": 12}
    if version == 3:
        same |= {"out": "newer", "init": None}
        train_until(2, "model", **same)
        identity = json.loads(Path("newer/run/run.json").read_text())
        del identity["num_drafts"]
        Path("newer/run/run.json").write_text(json.dumps(identity))
    with pytest.raises(ValueError, match="different num_drafts"):
        dspark.train("model", num_drafts=3, **same)
    dspark.train("model", num_drafts=7, **same)
    assert DrafterSpec.read(Path(same["out"])).num_drafts == 7


def test_the_papers_weights_stretch_with_the_block():
    seven, long = (loss.paper_weights(count, torch.device("cpu")) for count in (7, 63))
    assert seven.tolist() == pytest.approx([math.exp(-depth / 4) for depth in range(7)])
    torch.testing.assert_close(long[::9], seven)
