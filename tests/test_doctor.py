"""`dspark doctor` names planted faults, on the real model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from toys import edit_json

from dspark._loading.drafters import BUNDLED


@pytest.fixture
def doctor(cli):
    """Returns the exit status, and the text of each problem by its topic."""

    def run(*args):
        status, stdout, _ = cli("doctor", "--json", "--limit", 4, "--max-tokens", 32, *args)
        run.findings = {row["topic"]: row for row in map(json.loads, stdout.splitlines())}
        return status, {topic: row["text"] for topic, row in run.findings.items() if row["status"] == "problem"}

    return run


def planted(folder, **changes):
    shutil.copytree(BUNDLED, folder, dirs_exist_ok=True)
    edit_json(folder / "config.json", **changes)
    return folder


def linked(source, folder, *, but):
    for file in source.iterdir():
        if file.name != but:
            (folder / file.name).symlink_to(file)
    return folder


def test_the_machine_alone(doctor):
    assert doctor() == (0, {})
    assert {"dspark", "packages", "processor"} <= doctor.findings.keys() and "model" not in doctor.findings
    assert "to use --max-tokens, --limit, add --model" in doctor.findings["options"]["text"]
    assert "device='cpu'" in doctor.findings["CUDA"]["text"].replace('"', "'")


def test_a_sound_pair(doctor):
    assert doctor("--drafter", "auto") == (0, {})
    assert {doctor.findings[topic]["status"] for topic in ("acceptance", "output")} == {"ok"}
    assert "times for one user" in doctor.findings["speed-up"]["text"]


def test_layers_off_by_one(doctor, tmp_path):
    status, problems = doctor("--drafter", planted(tmp_path, target_layer_ids=[0, 9, 18, 27]))
    assert (
        status == 1 and list(problems) == ["layers off by one"] and "[1, 10, 19, 28]" in problems["layers off by one"]
    )
    problems = doctor("--drafter", planted(tmp_path, target_layer_ids=[2, 11, 20, 29]))[1]
    assert list(problems) == ["layers off by one"] and "[1, 10, 19, 28]" in problems["layers off by one"]
    assert list(doctor("--drafter", planted(tmp_path, target_layer_ids=[1, 13, 25, 37]))[1]) == ["wrong target"]


def test_the_wrong_block_layout(doctor, tmp_path):
    (planted(tmp_path, sample_from_anchor=False) / "calibration.json").unlink()
    problems = doctor("--drafter", tmp_path)[1]
    assert list(problems) == ["wrong block layout"] and '"sample_from_anchor": true' in problems["wrong block layout"]


def test_the_wrong_target(doctor, smol_folder, tmp_path):
    """This one writes the same text, from hidden states whose channels are in another order."""
    tensors, order = load_file(smol_folder / "model.safetensors"), torch.arange(576).roll(1)
    for name, tensor in tensors.items():
        tensors[name] = tensor[order] if name.endswith(("o_proj.weight", "down_proj.weight")) else tensor[..., order]
    save_file(tensors, linked(smol_folder, tmp_path, but="model.safetensors") / "model.safetensors")
    assert list(doctor("--model", tmp_path, "--drafter", "auto")[1]) == ["wrong target"]
    assert "hidden_size" in doctor("--drafter", planted(tmp_path / "drafter", hidden_size=512))[1]["wrong target"]


def test_a_missing_chat_template(doctor, smol_folder, tmp_path):
    config = json.loads((smol_folder / "tokenizer_config.json").read_text()) | {"chat_template": None}
    (linked(smol_folder, tmp_path, but="tokenizer_config.json") / "tokenizer_config.json").write_text(
        json.dumps(config)
    )
    short = ["--drafter", "copy", "--max-tokens", 2]
    assert list(doctor("--model", tmp_path, *short)[1]) == list(doctor("--raw", *short)[1]) == ["missing chat template"]
