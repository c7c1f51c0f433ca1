"""A command's result replaces only an earlier result of the same kind."""

import json
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from matplotlib.figure import Figure
from toys import FIXTURES

import dspark
from dspark import _cli
from dspark._cli import bench, options
from dspark._support import outputs

posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs links, FIFOs and modes")
KEYS = {"profile": "steps_per_second", "bench": "results", "calibrate": "temperatures"}


@pytest.fixture
def commands(tiny_folder, tmp_path, monkeypatch):
    """The quickest form of each command that writes a result, run in a folder with a drafter and prompts."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "qwen3-markov", "drafter")
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "one"}\n{"prompt": "two"}\n')
    # The tiny model has no tokenizer.
    monkeypatch.setattr(options, "encode", lambda *_, **__: [[1, 2, 3], [4, 5]])
    model = ["--model", tiny_folder, "--drafter", "drafter", "--max-batch", 1, "--threads", 1]
    asked = [*model, "--prompts", "prompts.jsonl", "--max-tokens", 12, "--seed", 0]
    return {
        "profile": ["profile", *model, "--seconds", 0, "--context", 8],
        "bench": ["bench", *asked, "--users", 1, "--requests", 1, "--schedules", "fixed:1"],
        "calibrate": ["calibrate", *asked],
    }


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("command", KEYS)
@pytest.mark.parametrize("out", ["prompts.jsonl", "drafter/model.safetensors", "drafter/config.json", "sweep.json"])
def test_another_file_is_refused_before_the_model_is_loaded(cli, commands, tmp_path, command, out):
    (tmp_path / "sweep.json").write_text('{"temperatures": [0.5, 1.0], "results": []}')
    before = contents(tmp_path)
    status, _, stderr = cli(*commands[command], "--model", "./missing", "--out", out)
    assert status == 2 and f"{out} exists and is not a" in stderr and contents(tmp_path) == before


@pytest.mark.parametrize(("command", "default"), [("profile", "cost.json"), ("calibrate", "drafter/calibration.json")])
def test_another_file_under_the_default_name_is_refused(cli, commands, tmp_path, command, default):
    (tmp_path / default).write_text('{"rent": 900}')
    status, _, stderr = cli(*commands[command])
    assert status == 2 and "name another --out" in stderr and (tmp_path / default).read_text() == '{"rent": 900}'


@pytest.mark.parametrize("command", KEYS)
def test_a_result_is_replaced_by_its_own_command_alone(cli, commands, tmp_path, command):
    (tmp_path / "result.json.partial").write_text("mine")
    assert cli(*commands[command], "--out", "result.json")[0] == 0
    statuses = {name: cli(*arguments, "--out", "result.json")[0] for name, arguments in commands.items()}
    assert statuses == {name: 0 if name == command else 2 for name in commands}
    assert KEYS[command] in json.loads((tmp_path / "result.json").read_text())
    assert {file.name: file.read_text() for file in tmp_path.glob("*.partial")} == {"result.json.partial": "mine"}


@posix_only
def test_calibrating_leaves_the_hubs_cache_as_it_was_downloaded(cli, commands, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    dspark.Calibration([0.02] * dspark.Drafter.load("drafter").num_drafts).save("cache/blob")
    (tmp_path / "drafter/calibration.json").symlink_to("../cache/blob")
    before = contents(tmp_path)
    status, _, stderr = cli(*commands["calibrate"])
    assert status == 2 and "the hub's cache; give --out" in stderr and contents(tmp_path) == before


def test_a_file_that_appears_during_the_work_is_left(cli, commands, tmp_path, monkeypatch):
    def slow_profile(*_):
        (tmp_path / "cost.json").write_text("mine")
        return dspark.CostTable([1], [100])

    monkeypatch.setattr(bench, "profile", slow_profile)
    assert cli(*commands["profile"])[0] == 2 and (tmp_path / "cost.json").read_text() == "mine"
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize("name", ["plot.png", "plot.svg", "plot.PDF"])
def test_a_plot_replaces_only_a_plot_of_bench(cli, commands, tmp_path, name):
    Figure(figsize=(1, 1)).savefig(name)
    theirs = (tmp_path / name).read_bytes()
    assert cli(*commands["bench"], "--plot", name)[0] == 2 and (tmp_path / name).read_bytes() == theirs
    (tmp_path / name).unlink()
    # Between dollar signs, this name is not valid mathematics.
    dspark.CostTable([1], [100]).save("$_$.json")
    assert [cli(*commands["bench"], "--plot", name, "--simulate", "$_$.json")[0] for _ in range(2)] == [0, 0]
    assert (tmp_path / name).read_bytes()[:4] == theirs[:4]


@posix_only
@pytest.mark.parametrize("command", KEYS)
def test_a_link_is_followed_and_the_mode_is_kept(cli, commands, tmp_path, command):
    (tmp_path / "real").touch(0o400)
    (tmp_path / "link").symlink_to("real")
    (tmp_path / "dangling").symlink_to("new")
    for link, real in (("link", "real"), ("dangling", "new")):
        assert cli(*commands[command], "--out", link)[0] == 0 and (tmp_path / link).is_symlink()
        assert KEYS[command] in json.loads((tmp_path / real).read_text())
    assert stat.S_IMODE((tmp_path / "real").stat().st_mode) == 0o400


@posix_only
@pytest.mark.parametrize("command", KEYS)
def test_a_fifo_is_written_through(cli, commands, tmp_path, command):
    os.mkfifo("fifo")
    with open(os.open("fifo", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert cli(*commands[command], "--out", "fifo")[0] == 0
        assert KEYS[command] in json.load(reader) and (tmp_path / "fifo").is_fifo()


@posix_only
def test_standard_output_that_is_a_file_keeps_what_was_printed(commands, capfd):
    assert _cli.main([*map(str, commands["bench"]), "--json", "--out", "/dev/stdout"]) == 0
    row, _, report = capfd.readouterr().out.split("\n", 2)
    assert json.loads(report)["results"] == [json.loads(row)]


def test_two_writers_do_not_share_a_temporary_file(tmp_path):
    result = outputs.ResultFile("--out", tmp_path / "result", outputs.ResultKind("anything", lambda _: True))
    with result.writing() as slow:
        slow.write_text("slow")
        with ThreadPoolExecutor() as pool:
            pool.submit(outputs.write_json, result.path, "quick").result()
        assert json.loads(result.path.read_text()) == "quick"
    assert contents(tmp_path) == {result.path: b"slow"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", ""], "--out is empty"),
        (["--out", "drafter"], "name a file in a folder that exists"),
        (["--out", "prompts.jsonl/report.json"], "cannot write"),
        (["--out", "both.svg", "--plot", "./both.svg"], "a file of its own"),
        (["--simulate", "a.json", "--cost", "b.json"], "leave out --cost"),
        (["--required-speed", 10], "list both in --schedules"),
        (["--required-speed", 0, "--schedules", "auto,fixed:1"], "--required-speed must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_in_bench_is_named_before_the_model_is_loaded(cli, commands, arguments, message):
    status, _, stderr = cli(*commands["bench"], "--model", "./missing", *arguments)
    assert status == 2 and message in stderr
