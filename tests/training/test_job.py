"""`dspark train` from end to end, on a tiny model."""

import json
import math
import shutil
import socket
import subprocess
import sys

import datasets
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from toys import FIXTURES, greedy

import dspark
from dspark._training import answers, fit, run

FOREVER = {"minutes": 1e9, "max_tokens": 40}
"""Only passes over the answers then end a run, so it takes the same steps on any machine."""


def stored_records(out):
    return [answer.read() for folder in out.glob("run/answers-*/*") for answer in answers.AnswerStore(folder).answers]


@pytest.mark.parametrize("runtime", ["native", "torch"])
def test_the_command_makes_a_drafter_that_beats_copying(cli, model, tmp_path, runtime):
    (tmp_path / "prompts.txt").write_text("\n".join(f"tell me about number {index}" for index in range(20)))
    out = tmp_path / "drafter"
    command = ["train", "--model", model, "--runtime", runtime, "--out", out, "--prompts", tmp_path / "prompts.txt"]
    status, stdout, _ = cli(*command, "--json")
    assert status == 0 and 1 < json.loads(stdout)["accepted_length"] <= 8
    files = {"config.json", "model.safetensors", "calibration.json", "README.md", "metrics.jsonl"}
    assert {file.name for file in out.iterdir()} == files

    trained, copying = (
        dspark.LLM(model, drafter=each, schedule="fixed:7").generate("unseen", greedy(30))[0] for each in (out, "copy")
    )
    assert trained.token_ids == copying.token_ids
    assert trained.stats.accepted_length > copying.stats.accepted_length

    weights = (out / "model.safetensors").read_bytes()
    status, _, stderr = cli(*command)
    assert status == 2 and "already holds" in stderr and (out / "model.safetensors").read_bytes() == weights
    assert cli(*command, "--overwrite", "--max-tokens", 4, "--head", "gated")[0] == 0
    assert json.loads((out / "config.json").read_text())["markov_head_type"] == "gated"


def test_the_papers_preset_and_going_on_from_it(model, prompts, tmp_path):
    dspark.train(model, out=tmp_path / "a", prompts=prompts, preset="paper", **FOREVER)
    dspark.train(model, out=tmp_path / "b", prompts=prompts, init=tmp_path / "a", **FOREVER)
    first, second = (json.loads((tmp_path / name / "config.json").read_text()) for name in "ab")
    assert first == second and (first["num_hidden_layers"], first["markov_rank"]) == (5, 256)
    before, after = (load_file(tmp_path / name / "model.safetensors")["fc.weight"].float() for name in "ab")
    assert 0 < (after - before).norm() < 0.1 * before.norm()


def test_going_on_from_dflash2_is_refused_by_name(model, prompts, tmp_path):
    with pytest.raises(dspark.errors.Unsupported, match="DFlash2 drafter, which dspark runs but cannot train"):
        dspark.train(model, out=tmp_path / "out", prompts=prompts, init=FIXTURES / "zlab-dflash2", **FOREVER)


@pytest.mark.parametrize("max_disk_bytes", [10**9, 120_000], ids=["one chunk", "several"])
def test_a_killed_run_resumes_to_the_same_weights(model, prompts, tmp_path, monkeypatch, train_until, max_disk_bytes):
    monkeypatch.setattr(fit, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(fit, "_METRICS_STEPS", 1)
    options = {"prompts": prompts, "max_disk_bytes": max_disk_bytes, "keep_run": True, **FOREVER}
    dspark.train(model, out=tmp_path / "whole", **options)
    train_until(6, model, out=tmp_path / "killed", **options)
    dspark.train(model, out=tmp_path / "killed", **options)

    def outcome(name):
        metrics = map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())
        steps = [(row["step"], row["rate"], row["loss"]) for row in metrics]
        return steps, load_file(tmp_path / name / "run/checkpoint.safetensors")

    assert len(outcome("whole")[0]) > 6
    torch.testing.assert_close(outcome("killed"), outcome("whole"), atol=0, rtol=0)


def test_ten_times_the_prompts_take_no_more_disk(model, tmp_path, monkeypatch):
    sizes, save = [], answers.AnswerStore._save

    def measured(store, *arguments):
        save(store, *arguments)
        sizes.append(sum(file.stat().st_size for file in out.glob("run/answers-*/*/*")))

    monkeypatch.setattr(answers.AnswerStore, "_save", measured)
    for count in (12, 120):
        out, prompts = tmp_path / str(count), (f"number {index}" for index in range(count))
        dspark.train(model, out=out, prompts=prompts, max_disk_bytes=80_000, minutes=1e9, max_tokens=8)
        assert 60_000 < max(sizes) <= 80_000
        assert f" on {count - max(2, count // 10)} answers" in (out / "README.md").read_text()


def test_a_full_disk_loses_nothing_and_the_same_call_resumes(model, prompts, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(run, "save_file", full)
        with pytest.raises(dspark.Error, match=r"No space.*resume"):
            dspark.train(model, out=tmp_path, prompts=prompts, **FOREVER)
    with pytest.raises(ValueError, match="different prompts"):
        dspark.train(model, out=tmp_path, prompts=prompts[1:], **FOREVER)
    monkeypatch.setattr(answers, "save_file", full)
    assert dspark.train(model, out=tmp_path, prompts=prompts, **FOREVER)["rounds"] > 0


def test_answers_take_the_temperatures_in_turn(cli, model, prompts, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    command = ["train", "--model", model, "--out", tmp_path / "out", "--prompts", tmp_path / "prompts.txt"]
    assert cli(*command, "--max-tokens", 24, "--temperatures", 0, 50, "--keep-run")[0] == 0

    (folder,) = tmp_path.glob("out/run/answers-0/*")
    stored = answers.AnswerStore(folder).answers
    assert {answer.number % 2 for answer in stored} == {0, 1}
    for answer in stored:
        record = answer.read()
        assert record.tokens[record.start :].equal(record.top_ids[:, 0]) == (answer.number % 2 == 0)

    status, _, stderr = cli(*command, "--max-tokens", 24, "--overwrite")
    assert status == 2 and "different temperatures" in stderr


def test_without_prompts_the_model_writes_its_own(model, tmp_path):
    dspark.train(model, out=tmp_path, minutes=0.02, keep_run=True)
    assert len(set(json.loads((tmp_path / "run/prompts.json").read_text())["prompts"])) >= 8

    other = shutil.copytree(model, tmp_path / "other")
    tensors = load_file(other / "model.safetensors")
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"] * 1.1
    save_file(tensors, other / "model.safetensors")
    with pytest.warns(UserWarning, match="other weights"):
        dspark.LLM(other, drafter=tmp_path)


@pytest.mark.parametrize("runtime", ["native", "torch"])
def test_finished_conversations_are_scored_as_they_stand(model, tmp_path, runtime):
    """The answers are long enough to be read in several rounds."""
    chat = shutil.copytree(model, tmp_path / "chat")
    (chat / "chat_template.jinja").write_text("{{ messages[0].content }}{{ 'T' if enable_thinking else 'N' }}:")
    rows = [{"instruction": f"q{index}", "output": f"answer {index} " * 30} for index in range(10)]
    options = {"keep_answers": True, "chat_template_kwargs": {"enable_thinking": True}, "max_tokens": 400}
    dspark.train(chat, out=tmp_path / "out", prompts=rows, keep_run=True, runtime=runtime, **options)

    reference, llm = transformers.AutoModelForCausalLM.from_pretrained(model), dspark.LLM(chat, drafter=None)
    records, texts = stored_records(tmp_path / "out"), [f"{row['instruction']}T:{row['output']}" for row in rows]
    assert len(records) == 8
    for record in records:
        assert record.tokens.tolist() in map(llm.tokenizer.encode, texts) and record.start == 4
        with torch.no_grad():
            output = reference(record.tokens[None, :-1].long(), output_hidden_states=True)
        expected = output.logits[0, 3:].log_softmax(-1).gather(-1, record.top_ids.long())
        torch.testing.assert_close(record.top_logprobs.float(), expected, atol=2e-3, rtol=2e-3)
        assert (record.top_ids == record.tokens[4:, None]).any(-1).all()
        torch.testing.assert_close(record.features[:, :48].float(), output.hidden_states[2][0], atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("form", ["saved", "files", "loaded"])
def test_a_dataset_is_a_source_of_prompts(model, prompts, tmp_path, monkeypatch, form):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    rows = datasets.Dataset.from_dict({"question": [*prompts, *([] if form == "loaded" else [None])]})
    source, split = (rows, None) if form == "loaded" else (tmp_path / "data", "test")
    if form == "saved":
        datasets.DatasetDict(test=rows).save_to_disk(source)
    elif form == "files":
        rows.to_parquet(source / "test.parquet")
    dspark.train(model, out=tmp_path / "out", prompts=source, dataset_split=split, max_tokens=4, keep_run=True)
    assert len(stored_records(tmp_path / "out")) == 10
    if split:
        with pytest.raises(ValueError, match="split 'train' cannot be read"):
            dspark.train(model, out=tmp_path / "other", prompts=source)


WORKER = """
import os, sys, torch, dspark
from dspark._training import job

rank, save = os.environ["RANK"], job.Job._save

def saving(self, trainer):
    save(self, trainer)
    torch.save(trainer.state, f"{sys.argv[2]}/state-{rank}")
    if self._run_state.chunk == 1 and not resumed:
        raise KeyboardInterrupt

job.Job._save = saving
options = dict(prompts=[f"number {index}" for index in range(24)], minutes=1e9, max_tokens=24, max_disk_bytes=120_000)
torch.distributed.init_process_group("gloo")
try:
    resumed = False
    dspark.train(sys.argv[1], out=f"{sys.argv[2]}/machine-{rank}", **options)
except KeyboardInterrupt:
    resumed = True
    dspark.train(sys.argv[1], out=f"{sys.argv[2]}/machine-{rank}", **options)
torch.distributed.destroy_process_group()
assert resumed
"""


def torchrun(*command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return subprocess.run([*launcher, f"--master-port={port}", *command], check=True, stdout=subprocess.PIPE).stdout


def test_two_processes_with_no_shared_folder_stay_in_step_through_a_resume(model, tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    torchrun(tmp_path / "worker.py", model, tmp_path)
    torch.testing.assert_close(*(torch.load(tmp_path / f"state-{rank}") for rank in (0, 1)), atol=0, rtol=0)
    assert " on 22 answers" in (tmp_path / "machine-0/README.md").read_text()
    assert not list((tmp_path / "machine-1").iterdir())


def test_the_command_runs_under_torchrun(model, tmp_path):
    stdout = torchrun("-m", "dspark", "train", "--model", model, "--out", tmp_path, "--minutes", "0.03", "--json")
    # Gloo greets on stdout too.
    (figures,) = (json.loads(line) for line in stdout.splitlines() if line.startswith(b"{"))
    assert figures["rounds"] > 0 and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minutes": math.nan}, "minutes must be"),
        ({"temperatures": 0}, "temperatures must be a list"),
        ({"temperatures": []}, "temperatures must be a list"),
        ({"temperatures": [0, -1]}, "each of temperatures must be"),
        ({"head": "lstm"}, "head must be one of"),
        ({"head": "none", "copying": True}, "need a sequential head"),
        ({"init": "auto", "layers": 3}, "leave out layers"),
        ({"init": "auto"}, "another tokenizer"),
        ({"max_disk_bytes": 100}, "raise max_disk_bytes"),
        ({"prompts": ["same"] * 20}, "at least 8 different"),
        ({"prompts": [str(index) * 600 for index in range(9)]}, "leaves no room"),
        ({"prompts": "missing/prompts.jsonl"}, "cannot read"),
        ({"dataset_split": "test"}, "need a dataset"),
        ({"prompts": None, "keep_answers": True}, "keep_answers needs prompts"),
        ({"revision": "main"}, "has no revisions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(model, prompts, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        dspark.train(model, out=tmp_path, **{"prompts": prompts} | options)
    assert dspark.train(model, out=tmp_path, prompts=prompts, max_tokens=2)["rounds"] > 0


def test_a_model_is_never_overwritten(model, prompts):
    with pytest.raises(ValueError, match="no drafter"):
        dspark.train(model, out=model, prompts=prompts, overwrite=True)


@pytest.mark.parametrize("design", [{"preset": "paper", "layers": 1}, {"head": "none"}, {"head": "rnn"}], ids=str)
def test_what_is_trained_can_be_exported(cli, model, prompts, tmp_path, design):
    dspark.train(model, out=tmp_path / "own", prompts=prompts, max_tokens=4, copying=False, **design)
    assert cli("export", tmp_path / "own", "--format", "speculators", "--out", tmp_path / "stock")[0] == 0
    own, stock = (
        dspark.LLM(model, drafter=tmp_path / name, schedule="fixed:7").generate("a", greedy(9), trace=True)[0].trace
        for name in ("own", "stock")
    )
    assert [each.drafts for each in own.rounds] == [each.drafts for each in stock.rounds]
