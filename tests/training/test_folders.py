"""Training replaces and deletes only what it made."""

import json
import os
import shlex
import shutil
import stat

import filelock
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import dspark
from dspark._training import job, publishing

QUICK = {"prompts": [f"number {index}" for index in range(10)], "max_tokens": 3, "minutes": 1e9, "copying": False}
DRAFTER = {"config.json", "model.safetensors", "calibration.json", "README.md"}
posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs links, modes and any character in a name")


@pytest.fixture(scope="module")
def finished(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    dspark.train(model, out=out, **QUICK)
    return out


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "files",
    [
        {"run/run.json": b'{"name": "mine"}', "run/data.csv": b"1", "README.md": b"mine", "metrics.jsonl": b"{}"},
        {"run/run.json": b'{"format_version": 2, "name": "sweep"}'},
        {"run/run.json": b"not JSON"},
        {"run/video.partial": b"half"},
        {"run/lock.partial": b"mine"},
        {"run": b"#!/bin/sh"},
        {"README.md": b"mine"},
        {"model.safetensors": b"mine"},
        {"config.json": b'{"port": 80}'},
    ],
    ids=" ".join,
)
def test_someone_elses_folder_is_refused_before_the_model_is_loaded(tmp_path, files, overwrite):
    put(tmp_path, files)
    with pytest.raises(ValueError, match="choose another folder"):
        dspark.train("./missing", out=tmp_path, overwrite=overwrite, **QUICK)
    assert contents(tmp_path) == files


def test_files_added_to_an_interrupted_run_stay_and_its_own_leftovers_go(model, tmp_path, train_until, capsys):
    train_until(1, model, out=tmp_path, **QUICK)
    (chunk,) = (each.relative_to(tmp_path).as_posix() for each in tmp_path.glob("run/answers-0/*"))
    added = ["notes.txt", "run/notes.txt", "run/prompts.json", "run/video.partial", "run/best.safetensors"]
    added += ["run/drafter/README.md", "run/answers-0/notes.txt", f"{chunk}/mine.safetensors"]
    added += [f"{chunk}.copy/00000000.safetensors", "README.md.partial"]
    leftovers = ["run/.checkpoint.safetensors.a1B2c3.partial", f"{chunk}/.00000008.safetensors.a1B2c3.partial"]
    leftovers += ["run/.tmpa1B2c3", ".model.safetensors.a1B2c3.partial"]
    put(tmp_path, dict.fromkeys(added + leftovers, b"mine"))

    dspark.train(model, out=tmp_path, **QUICK)
    assert {name: data for name, data in contents(tmp_path).items() if name not in DRAFTER} == dict.fromkeys(
        added, b"mine"
    )
    assert "holds files that training did not make" in capsys.readouterr().err


def test_a_card_that_appears_during_the_run_is_left_and_so_is_the_work(model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(job.Job, "_report", lambda *_: put(tmp_path, {"README.md": b"mine"}))
        for name in (model, "./missing"):
            with pytest.raises(ValueError, match=r"already holds a README\.md"):
                dspark.train(name, out=tmp_path, **QUICK)
    assert (tmp_path / "README.md").read_bytes() == b"mine"
    (tmp_path / "README.md").unlink()
    monkeypatch.setattr(job.Job, "_report", lambda *_: pytest.fail("it trained again"))
    dspark.train(model, out=tmp_path, **QUICK)
    assert contents(tmp_path).keys() == DRAFTER


def test_a_drafter_that_is_finished_before_the_lock_is_taken_stays(model, finished, tmp_path, monkeypatch):
    acquire = filelock.FileLock.acquire

    def late(lock):
        shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
        return acquire(lock)

    monkeypatch.setattr(filelock.FileLock, "acquire", late)
    with pytest.raises(ValueError, match="already holds a drafter"):
        dspark.train(model, out=tmp_path, seed=1, **QUICK)
    assert contents(tmp_path) == contents(finished) and not (tmp_path / "run").exists()


def test_a_second_training_does_not_disturb_the_first(model, tmp_path, monkeypatch):
    refusals = []

    def second(_, text, *__):
        if text == "step 1":
            with pytest.raises(dspark.Error, match="another process is training") as refusal:
                dspark.train(model, out=tmp_path, **QUICK)
            refusals.append(refusal)

    monkeypatch.setattr(job.Job, "_report", second)
    dspark.train(model, out=tmp_path, **QUICK)
    assert len(refusals) == 1 and contents(tmp_path).keys() == DRAFTER


@pytest.mark.parametrize("name", ["README.md", "metrics.jsonl", "calibration.json"])
def test_overwriting_refuses_an_edited_card_or_another_file_under_our_name(finished, tmp_path, name):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    card = (finished / "README.md").read_bytes().replace(b"tags:", b"license: mit\ntags:")
    put(tmp_path, {name: card if name == "README.md" else b'{"accuracy": 0.9}\n'})
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"{name} is not .*; move it"):
        dspark.train("./missing", out=tmp_path, overwrite=True, **QUICK)
    assert contents(tmp_path) == before


@posix_only
def test_overwriting_through_links_keeps_modes_and_other_files(model, finished, tmp_path):
    real = shutil.copytree(finished, tmp_path / "real")
    put(real, {"LICENSE": b"mine"})
    (real / "config.json").chmod(0o400)
    (real / "model.safetensors").rename(tmp_path / "blob")
    (tmp_path / "scratch").mkdir()
    for link, target in {"link": "real", "real/model.safetensors": "blob", "real/run": "scratch"}.items():
        (tmp_path / link).symlink_to(tmp_path / target)

    dspark.train(model, out=tmp_path / "link", overwrite=True, head="gated", **QUICK)
    assert json.loads((real / "config.json").read_text())["markov_head_type"] == "gated"
    assert stat.S_IMODE((real / "config.json").stat().st_mode) == 0o400 and (real / "LICENSE").read_bytes() == b"mine"
    assert (tmp_path / "blob").read_bytes() == (finished / "model.safetensors").read_bytes()
    assert (tmp_path / "link").is_symlink() and not any((real / "run").iterdir())
    assert dspark.LLM(model, drafter=real).drafter == str(real)


def test_a_full_disk_at_the_end_leaves_the_earlier_drafter_whole(model, finished, tmp_path, monkeypatch):
    def copy(source, destination, copyfile=shutil.copyfile):
        if source.name == "model.safetensors":
            raise OSError(28, "No space left on device")
        copyfile(source, destination)

    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(shutil, "copyfile", copy)
    with pytest.raises(dspark.Error, match="No space"):
        dspark.train(model, out=tmp_path, overwrite=True, head="gated", **QUICK)
    assert {name: data for name, data in contents(tmp_path).items() if "run/" not in name} == contents(finished)


def test_a_run_that_is_killed_while_it_publishes_resumes(model, tmp_path, monkeypatch):
    def killed(staging, out):
        shutil.copy(staging / "model.safetensors", out)
        shutil.copy(staging / "README.md", out)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(publishing, "publish", killed)
        dspark.train(model, out=tmp_path, **QUICK)
    dspark.train(model, out=tmp_path, **QUICK)
    assert contents(tmp_path).keys() == DRAFTER


@pytest.mark.parametrize(
    ("option", "name"),
    [("init", "."), ("init", "run/drafter"), ("model", "run/drafter"), ("prompts", "metrics.jsonl"), ("prompts", ".")],
)
def test_an_input_is_never_in_the_way(model, tmp_path, option, name):
    put(tmp_path, {"run/drafter/config.json": b"{}", "metrics.jsonl": b'"a prompt"'})
    with pytest.raises(ValueError, match=f"would change its own {option}"):
        dspark.train(out=tmp_path, overwrite=True, **{"model": model, option: tmp_path / name})


def test_out_is_read_as_other_paths_are(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    with pytest.raises(ValueError, match="out is empty"):
        dspark.train(model, out="", **QUICK)
    dspark.train(model, out="~/drafter", **QUICK)
    assert contents(tmp_path).keys() == {f"home/drafter/{name}" for name in DRAFTER}


@posix_only
def test_names_stay_text_in_the_card(model, finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, init = "my: model's $(id); <b>*x*&amp; #\n---\n# heading #", "a|b `c` [d](e) _f_\\"
    shutil.copytree(model, name)
    shutil.copytree(finished, init)
    dspark.train(name, out="out", init=init, **QUICK | {"copying": None})

    card = ModelCard.load("out/README.md")
    assert card.data.to_dict() == {"base_model": name, "tags": ["dspark", "speculative-decoding"]}
    blocks = MarkdownIt().enable("table").parse(card.text)
    (command,) = (block.content for block in blocks if block.type == "code_block")
    assert shlex.split(command) == ["dspark", "generate", "--model", name, "--drafter", "THIS_FOLDER", "Hello"]
    plain = [block.children[0].content for block in blocks if [each.type for each in block.children or []] == ["text"]]
    assert f"A DSpark drafter for {name}" in plain and init in plain
