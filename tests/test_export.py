"""`dspark export`. What the engines make of the result is checked by `scripts/check-stacks`."""

import json
import os
import shlex
import stat
import subprocess
import sys
from importlib.metadata import entry_points

import pytest
import torch
from safetensors.torch import load_file
from toys import FIXTURES, drafter_parts, greedy, save_drafter

import dspark
from dspark import Calibration, Drafter, SamplingParams
from dspark._export import export

NAMES = sorted(folder.name for folder in FIXTURES.iterdir())
REFUSED = {
    ("gemma4-markov", "speculators"): "Gemma layers",
    ("speculators-dspark", "deepspec"): "sliding windows",
    ("speculators-dspark-skip-anchor", "deepspec"): "first row proposes nothing",
    ("speculators-dflash", "deepspec"): "first row proposes nothing",
    ("zlab-dflash", "deepspec"): "first row proposes nothing",
    **{(name, form): "DFlash2" for name in NAMES if "dflash2" in name for form in ("deepspec", "speculators")},
}


def drafts(drafter, features, params):
    drafter.extend([0, 1], features, [len(features), 3], starts=[0, 0], positions=[0, 0])
    return drafter.propose([0, 1], [3, 4], params)


def assert_same_drafts(exported, original, features, params):
    ours, theirs = drafts(exported, features, params), drafts(original, features, params)
    assert torch.equal(ours.tokens, theirs.tokens)
    torch.testing.assert_close(ours.logits.softmax(-1), theirs.logits.softmax(-1), atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.confidence, theirs.confidence)


@pytest.mark.parametrize("form", ["deepspec", "speculators"])
@pytest.mark.parametrize("name", NAMES)
def test_a_fixture_drafts_the_same_after_export_or_is_refused(cli, tmp_path, name, form):
    source, out = FIXTURES / name, tmp_path / "out"
    target = source / "target" if (source / "target").exists() else None
    status, stdout, stderr = cli(
        "export", source, "--format", form, "--out", out, "--json", *["--model", target] * bool(target)
    )
    if (name, form) in REFUSED:
        assert status == 2 and REFUSED[name, form] in stderr and not any(tmp_path.iterdir())
        return
    assert json.loads(stdout)["files"] == sorted(map(str, out.iterdir())) and not stderr
    features = load_file(source / "expected.safetensors")["round0.features"]
    assert_same_drafts(Drafter.load(out), Drafter.load(source, target=target), features, greedy())


def test_deepspec_gets_a_reduced_vocabulary_as_a_whole_one(cli, tmp_path):
    source = save_drafter(tmp_path / "in", *drafter_parts(40, draft_tokens=[1, 5, 6, 30]))
    assert cli("export", source, "--format", "deepspec", "--out", tmp_path / "out")[0] == 0
    assert "d2t" not in load_file(tmp_path / "out/model.safetensors")
    params = SamplingParams(seed=0, temperature=3)
    assert_same_drafts(Drafter.load(tmp_path / "out"), Drafter.load(source), torch.randn(9, 16), params)


@pytest.mark.parametrize(("form", "dropped"), [("deepspec", 2), ("speculators", 1)])
def test_the_bundled_drafter_says_what_it_loses(cli, tmp_path, form, dropped):
    status, stdout, stderr = cli("export", "auto", "--format", form, "--out", tmp_path, "--limit", 3, "--json")
    report = json.loads(stdout)
    assert status == 0 and len(report["dropped"]) == dropped and "dropped the copy term" in stderr
    assert report["accepted_length"]["before"] > report["accepted_length"]["after"] > 1.3
    assert json.loads(shlex.split(report["commands"]["vLLM"])[-1])["model"] == str(tmp_path)
    assert "dspark" not in json.loads((tmp_path / "config.json").read_text())
    stored = json.loads((tmp_path / "calibration.json").read_text())
    assert (
        stored["temperatures"]
        == stored["sts_temperatures"]
        == Calibration.load(tmp_path / "calibration.json").temperatures
    )

    # With no tokens there is nothing to copy, and only the gate's correction of confidence is lost.
    features = torch.randn(40, 4 * 576, generator=torch.Generator().manual_seed(0))
    ours, theirs = (drafts(Drafter.load(path), features, greedy()) for path in (tmp_path, "auto"))
    torch.testing.assert_close(ours.logits.softmax(-1), theirs.logits.softmax(-1), atol=1e-4, rtol=0)


def test_the_function_writes_and_reports_what_the_command_does(cli, tmp_path):
    source, ours, theirs = FIXTURES / "qwen3-markov", tmp_path / "by-function", tmp_path / "by-command"
    report = dspark.export(source, format="speculators", out=ours)
    stdout = cli("export", source, "--format", "speculators", "--out", theirs, "--json")[1]
    assert report == json.loads(stdout.replace(theirs.name, ours.name))
    assert all(file.read_bytes() == (theirs / file.name).read_bytes() for file in ours.iterdir())


def test_the_function_measures_when_it_is_given_prompts(tmp_path, tiny_folder):
    options = {"model": tiny_folder, "prompts": [[1, 2, 3], [4, 5]], "temperature": 0.5}
    report = dspark.export(FIXTURES / "qwen3-markov", format="deepspec", out=tmp_path, **options)
    assert not report["dropped"] and report["accepted_length"]["before"] == report["accepted_length"]["after"] >= 1


@pytest.mark.parametrize(
    "mistake", [{"format": "gguf"}, {"out": None}, {"out": ""}, {"model": 3}, {"temperature": -1}, {"prompts": 3}]
)
def test_the_function_names_a_wrong_argument_and_writes_nothing(tmp_path, mistake):
    with pytest.raises(dspark.Error, match=next(iter(mistake))):
        dspark.export(FIXTURES / "qwen3-markov", **{"format": "deepspec", "out": tmp_path / "out"} | mistake)
    assert not any(tmp_path.iterdir())


def test_mistakes_write_nothing(cli, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    assert "not an empty folder" in cli("export", "auto", "--format", "deepspec", "--out", tmp_path)[2]
    assert "--model" in cli("export", FIXTURES / "zlab-dflash", "--format", "speculators", "--out", tmp_path / "new")[2]
    assert [file.name for file in tmp_path.iterdir()] == ["mine.txt"]


PLAIN = ["export", FIXTURES / "qwen3-markov", "--format", "deepspec"]


@pytest.mark.skipif(os.name != "posix", reason="it needs links and modes")
@pytest.mark.parametrize("out", [".", "../link"])
def test_an_empty_folder_is_filled_and_not_replaced(cli, tmp_path, monkeypatch, out):
    (tmp_path / "real").mkdir(0o700)
    (tmp_path / "real/.export.killed.partial").mkdir()
    (tmp_path / "link").symlink_to("real")
    monkeypatch.chdir(tmp_path / "real")
    assert cli(*PLAIN, "--out", out)[0] == 0 and Drafter.load(".").num_drafts > 0
    assert (tmp_path / "link").is_symlink() and stat.S_IMODE((tmp_path / "real").stat().st_mode) == 0o700


def test_a_file_that_appears_during_an_export_is_left(cli, tmp_path, monkeypatch):
    def slow(*arguments, write=export._write):
        write(*arguments)
        (tmp_path / "config.json").write_text("mine")

    monkeypatch.setattr(export, "_write", slow)
    status, _, stderr = cli(*PLAIN, "--out", tmp_path)
    assert status == 2 and "not an empty folder" in stderr
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"config.json": "mine"}


def test_a_failed_export_leaves_no_folder(cli, tmp_path, tiny_folder):
    status, _, stderr = cli(*PLAIN, "--out", tmp_path / "new/out", "--model", tiny_folder, "--limit", 1)
    assert status == 2 and "tokenizer" in stderr and not any(tmp_path.iterdir())


def test_the_commands_are_quoted(cli, tmp_path):
    out, model, revision = tmp_path / "it's $HOME; a", "-my (model) & co", "a b"
    named = [f"--model={model}", "--revision", revision, "--trust-remote-code"]
    commands = json.loads(cli(*PLAIN, "--out", out, *named, "--json")[1])["commands"]
    vllm, sglang, llama = (shlex.split(commands[engine]) for engine in ("vLLM", "SGLang", "llama.cpp"))
    assert vllm[2:6] == sglang[4:8] == [f"./{model}", "--revision", revision, "--trust-remote-code"]
    assert json.loads(vllm[-1])["model"] == sglang[-3] == llama[2] == str(out)
    assert sglang[-1] == f"{out}/calibration.json"


def test_the_vllm_plugin_is_an_entry_point_that_does_nothing_without_vllm():
    (plugin,) = entry_points(group="vllm.general_plugins", name="dspark")
    script = f"import sys, {plugin.module} as it; sys.modules['vllm'] = None; it.{plugin.attr}(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "dspark._vllm.config", "dspark._vllm.speculator"} & set(modules)
