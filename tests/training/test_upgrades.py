"""Runs that an earlier release began."""

import hashlib
import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import dspark
from dspark import _drafters
from dspark._training import fit, migration

OPTIONS = {"minutes": 1e9, "max_tokens": 40, "keep_run": True}
CHECKPOINT = "run/checkpoint.safetensors"


def digest(tensor):
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()[:16]


def to_version_1(out, **changes):
    identity = json.loads((out / "run/run.json").read_text())
    del identity["temperatures"]
    (out / "run/run.json").write_text(json.dumps(identity | {"format_version": 1} | changes))
    with safe_open(out / CHECKPOINT, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(out / CHECKPOINT).items()}
    rows = tensors.pop(migration.ROWS)
    save_file(tensors, out / CHECKPOINT, metadata)
    return rows


@pytest.mark.parametrize(("version", "bundled"), [(1, False), (1, True), (2, True)])
def test_a_run_resumes_to_the_same_weights_after_an_upgrade(
    model, prompts, tmp_path, monkeypatch, train_until, version, bundled
):
    first, whole, stopped = tmp_path / "first", tmp_path / "whole", tmp_path / "stopped"
    monkeypatch.setattr(fit, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(_drafters, "BUNDLED", tmp_path / "bundled")
    dspark.train(model, out=first, prompts=prompts, **OPTIONS)
    shutil.copytree(first, _drafters.BUNDLED)
    options = {"prompts": prompts, "init": "auto" if bundled else first, **OPTIONS}
    dspark.train(model, out=whole, **options)
    train_until(3, model, out=stopped, **options)
    if version == 1:
        rows = to_version_1(stopped, **({"init": migration._BUNDLED_DIGEST} if bundled else {}))
        monkeypatch.setattr(migration, "_BUNDLED_ROWS", tmp_path / "rows.safetensors")
        save_file({migration.ROWS: rows}, migration._BUNDLED_ROWS)
    shutil.copy(whole / "model.safetensors", _drafters.BUNDLED)

    dspark.train(model, out=stopped, **options)
    torch.testing.assert_close(load_file(stopped / CHECKPOINT), load_file(whole / CHECKPOINT), atol=0, rtol=0)


def test_the_bundled_drafter_keeps_what_unfinished_runs_depend_on():
    layout = _drafters.Layout.read(_drafters.BUNDLED)
    assert (layout.layer_ids, layout.rank, len(layout.sliding)) == ([1, 10, 19, 28], 192, 2)
    assert digest(load_file(_drafters.BUNDLED / "model.safetensors")["d2t"]) == "b97f5357c8af2e40"
    assert digest(load_file(migration._BUNDLED_ROWS)[migration.ROWS].float()) == "7b63ccafda6f3a42"
