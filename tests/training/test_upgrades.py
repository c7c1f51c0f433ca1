"""Runs that resume after an upgrade, or after what they started from has changed."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from toys import FIXTURES, edit_json

import dspark
from dspark._loading import drafters
from dspark._training import fit, init, job

OPTIONS = {"prompts": "prompts.jsonl", "minutes": 1e9, "max_tokens": 12, "keep_run": True}
OTHER_DESIGN = {"preset": "paper", "layers": 2, "rank": 6, "draft_vocab": 32, "seed": 1}


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    """Works in a copy of what the release wrote, with its finished drafter as the bundled one."""
    monkeypatch.chdir(shutil.copytree(FIXTURES.with_name("run-version-2"), tmp_path / "work"))
    monkeypatch.setattr(drafters, "BUNDLED", shutil.copytree("first", tmp_path / "bundled"))
    monkeypatch.setattr(fit, "_CHECKPOINT_SECONDS", 0)


def swap_the_bundled_drafter():
    shutil.rmtree(drafters.BUNDLED)
    dspark.train("model", out=drafters.BUNDLED, **OPTIONS | OTHER_DESIGN)


def change_identity(out, **changes):
    edit_json(Path(out, "run/run.json"), **changes)


def assert_same_drafter(one, other):
    for name in ("model.safetensors", "run/checkpoint.safetensors"):
        torch.testing.assert_close(load_file(f"{one}/{name}"), load_file(f"{other}/{name}"), atol=0, rtol=0)
    assert Path(one, "config.json").read_text() == Path(other, "config.json").read_text()


@pytest.mark.parametrize("checkpointed", [True, False])
def test_a_run_does_not_depend_on_the_bundled_drafter(train_until, checkpointed):
    dspark.train("model", out="whole", init="auto", **OPTIONS)
    train_until(3, "model", out="killed", init="auto", **OPTIONS)
    if not checkpointed:
        Path("killed/run/checkpoint.safetensors").unlink()
    swap_the_bundled_drafter()
    dspark.train("model", out="killed", init="auto", **OPTIONS)
    assert_same_drafter("killed", "whole")


def test_a_run_outlives_the_folder_that_it_started_from_but_refuses_another(train_until):
    dspark.train("model", out="whole", init="first", **OPTIONS)
    train_until(3, "model", out="killed", init="first", **OPTIONS)
    dspark.train("model", out="first", overwrite=True, **OPTIONS | OTHER_DESIGN)
    with pytest.raises(ValueError, match="different init"):
        dspark.train("model", out="killed", init="first", **OPTIONS)
    shutil.rmtree("first")
    dspark.train("model", out="killed", init="first", **OPTIONS)
    assert_same_drafter("killed", "whole")


def test_a_run_of_version_2_goes_on_from_its_checkpoint(monkeypatch):
    saved, first_steps, learn = load_file("stopped/run/checkpoint.safetensors"), [], job.Job._learn

    def learning(self, trainer, store):
        torch.testing.assert_close(trainer.state, {name: saved[name] for name in trainer.state}, atol=0, rtol=0)
        first_steps.append(self._run_state.step)
        learn(self, trainer, store)

    monkeypatch.setattr(job.Job, "_learn", learning)
    Path("stopped/run/checkpoint.safetensors.partial").write_text("what a kill left")
    shutil.copytree("first", "stopped/run/drafter")
    dspark.train("model", out="stopped", init="first", **OPTIONS | {"keep_run": False})
    assert first_steps == [3] and not Path("stopped/run").exists()
    assert dspark.LLM("model", drafter="stopped").generate("a")[0].stats.rounds > 0


def test_a_run_of_version_2_refuses_other_prompts():
    Path("prompts.jsonl").write_text(Path("prompts.jsonl").read_text().replace("why", "how"))
    with pytest.raises(ValueError, match="different prompts"):
        dspark.train("model", out="stopped", init="first", **OPTIONS)


@pytest.fixture
def from_bundled(monkeypatch, tmp_path):
    """The stopped run as it would be had `first` been bundled with that release, and since been replaced."""
    shutil.copytree("stopped", "from_bundled")
    change_identity("from_bundled", init="bundled")
    offsets = load_file("first/model.safetensors")["d2t"].numpy()
    np.save(tmp_path / "vocabulary.npy", np.packbits(np.isin(range(256), offsets + np.arange(len(offsets)))))
    monkeypatch.setattr(init, "_VERSION_2_VOCABULARY", tmp_path / "vocabulary.npy")
    swap_the_bundled_drafter()
    return Path("from_bundled")


def test_a_run_of_version_2_does_not_depend_on_the_bundled_drafter(from_bundled, train_until):
    dspark.train("model", out="stopped", init="first", **OPTIONS)
    train_until(4, "model", out=from_bundled, init="auto", **OPTIONS)
    dspark.train("model", out=from_bundled, init="auto", **OPTIONS)
    assert_same_drafter(from_bundled, "stopped")


def test_the_kept_vocabulary_is_that_of_the_drafter_that_was_bundled_with_version_2():
    """The digest is that of the released drafter's `d2t` tensor."""
    tokens = np.flatnonzero(np.unpackbits(np.load(init._VERSION_2_VOCABULARY)))
    offsets = (tokens - np.arange(len(tokens))).astype(np.int64)
    assert hashlib.sha256(offsets.tobytes()).hexdigest()[:16] == "b97f5357c8af2e40"


def test_answers_of_version_2_are_not_given_to_a_drafter_that_reads_other_layers(from_bundled):
    (from_bundled / "run/checkpoint.safetensors").unlink()
    with pytest.raises(ValueError, match="read other layers"):
        dspark.train("model", out=from_bundled, init="auto", **OPTIONS)


@pytest.mark.parametrize(("version", "message"), [(1, "cannot be resumed"), (4, "upgrade dspark")])
def test_another_version_is_refused_and_kept(version, message):
    change_identity("stopped", format_version=version)
    files = sorted(Path("stopped").rglob("*"))
    with pytest.raises(ValueError, match=f"format version {version}; .*{message}"):
        dspark.train("model", out="stopped", init="first", **OPTIONS)
    assert sorted(Path("stopped").rglob("*")) == files


def test_a_released_drafter_can_be_overwritten_until_its_card_is_edited():
    card = Path("first/README.md")
    written = card.read_text()
    card.write_text(f"{written}\nTrained on our logs.\n")
    with pytest.raises(ValueError, match=r"README\.md is not a card"):
        dspark.train("model", out="first", overwrite=True, **OPTIONS)
    card.write_text(written)
    dspark.train("model", out="first", overwrite=True, head="gated", **OPTIONS)
    assert "gated" in card.read_text()
