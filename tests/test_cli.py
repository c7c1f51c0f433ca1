"""The `dspark` command, and the errors that a new user meets."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from toys import toy_llm

import dspark
from dspark import _cli
from dspark._cli import options
from dspark._loading.drafters import BUNDLED

QUESTIONS = ["Count from one to twenty.", "Say hi.", "Write a Python loop that prints squares.", "Why is ice cold?"]
ROOFLINE = Path(__file__).parents[1] / "examples" / "roofline_h100_qwen3_4b.json"


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(QUESTIONS))
    return tmp_path / "prompts.txt"


def lines(stdout):
    return [json.loads(line) for line in stdout.splitlines()]


def test_the_main_job_needs_no_torch(smol):
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None); from dspark._cli import main; sys.exit(main())"
    )
    arguments = ["generate", "Explain why the sky is blue.", "--temperature", "0", "--max-tokens", "30"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    assert done.stdout == smol.chat(arguments[1], dspark.SamplingParams(temperature=0, max_tokens=30))[0].text + "\n"
    assert re.fullmatch(r"30 tokens, accepted length \d\.\d\d, [\d.]+ tokens/s \(drafter bundled, .*\)\n", done.stderr)


def test_the_bundled_drafter_is_small():
    assert 1e6 < sum(file.stat().st_size for file in BUNDLED.iterdir()) <= 20e6


def test_a_file_is_answered_in_its_order(cli, smol, prompts):
    status, stdout, _ = cli("generate", "--prompts", prompts, "--json", "--seed", 1, "--max-tokens", 20, "--stop", ".")
    expected = smol.chat(QUESTIONS, dspark.SamplingParams(seed=1, max_tokens=20, stop="."))
    assert status == 0
    assert [(row["text"], row["token_ids"], row["finish_reason"]) for row in lines(stdout)] == [
        (answer.text, answer.token_ids, answer.finish_reason) for answer in expected
    ]


@pytest.mark.parametrize(("drafter", "least"), [("auto", 1.8), ("copy", 1), ("none", 1)])
def test_eval(cli, prompts, drafter, least):
    (figures,) = lines(
        cli("eval", "--prompts", prompts, "--drafter", drafter, "--temperature", 0, "--max-tokens", 32, "--json")[1]
    )
    assert least <= figures["accepted_length"] <= (1 if drafter == "none" else 8)
    assert (figures["auc"] is None) == (figures["ece_uncalibrated"] is None) == (drafter != "auto")
    assert drafter == "none" or (len(figures["acceptance_by_position"]) == 7 and 0 <= figures["ece"] < 0.3)


def test_calibrate_keeps_a_fit_only_if_it_helps(cli, prompts, tmp_path):
    folder = shutil.copytree(BUNDLED, tmp_path / "drafter")
    dspark.Calibration([0.02] * 7).save(folder / "calibration.json")
    command = ["calibrate", "--drafter", folder, "--prompts", prompts, "--temperature", 0, "--max-tokens", 64, "--json"]
    (first,) = lines(cli(*command)[1])
    assert first["kept"] and first["ece_after"] < first["ece_before"]
    assert dspark.Calibration.load(folder / "calibration.json").temperatures == first["temperatures"]
    (second,) = lines(cli(*command)[1])
    assert not second["kept"] and second["temperatures"] == first["temperatures"]


def test_a_profile_can_fix_the_cost(cli, tiny_folder, tmp_path):
    assert (
        cli("profile", "--model", tiny_folder, "--drafter", "copy", "--seconds", 0.3, "--out", tmp_path / "cost.json")[
            0
        ]
        == 0
    )
    table = dspark.CostTable.load(tmp_path / "cost.json")
    llm = dspark.LLM(tiny_folder, drafter="copy", cost=tmp_path / "cost.json")
    llm.generate([1, 2, 1, 2])
    assert len(table.tokens) > 10 and llm.engine.cost.steps_per_second == table.steps_per_second


def test_bench_reports_every_load_and_schedule(cli, prompts, tmp_path):
    loads = ["--users", "1,2", "--rates", 50, "--requests", 2, "--max-tokens", 6, "--schedules", "plain,fixed:1,auto"]
    assert (
        cli("bench", "--prompts", prompts, *loads, "--out", tmp_path / "b.json", "--plot", tmp_path / "b.png")[0] == 0
    )
    report = json.loads((tmp_path / "b.json").read_text())
    assert [(row["users"], row["rate"]) for row in report["results"][::3]] == [(1, None), (2, None), (None, 50)]
    assert {row["rows_wasted"] for row in report["results"] if row["schedule"] == "plain"} == {0}
    assert not report["simulated"] and report["headline"]["throughput_at_required_speed"]["fixed:1"] > 0
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


def test_a_simulation_follows_its_table_and_says_that_it_is_one(cli, prompts, tmp_path):
    dspark.CostTable([1], [100]).save(tmp_path / "flat.json")
    common = ["bench", "--prompts", prompts, "--max-tokens", 24, "--temperature", 0, "--json", "--simulate"]
    *rows, summary = lines(
        cli(*common, tmp_path / "flat.json", "--users", 1, "--requests", 4, "--schedules", "plain,fixed:3")[1]
    )
    real = lines(cli(*common[:-1], "--users", 1, "--requests", 4, "--schedules", "fixed:3")[1])[0]
    assert summary["label"].startswith("SIMULATED") and all(row["simulated"] for row in rows)
    assert [row["user_speed"] for row in rows] == pytest.approx([100, 100 * real["accepted_length"]])

    *rows, _ = lines(cli(*common, ROOFLINE, "--users", "8,512", "--schedules", "auto")[1])
    assert rows[0]["accepted_length"] > rows[1]["accepted_length"] and rows[0]["throughput"] < rows[1]["throughput"]


def test_auto_does_not_hold_up_prompts_that_are_queueing(smol):
    """With answers this short, the rows for prompts set the pace."""
    params, cost = dspark.SamplingParams(max_tokens=16, temperature=0), dspark.CostTable.load(ROOFLINE)
    plain, auto = dspark.bench(smol, QUESTIONS, params, schedules=["plain", "auto"], users=[256], simulate=cost)
    assert auto["throughput"] > 0.97 * plain["throughput"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", ""], "the prompt is empty"),
        (["generate", " "], "the prompt is empty"),
        (["generate"], "give either a prompt"),
        (["generate", "word " * 9000], "the context holds 8192"),
        (["generate", "Hi", "--model", "./no/such/folder"], "neither a folder nor"),
        (["generate", "Hi", "--temperature", "-1"], "temperature must be"),
        (["generate", "Hi", "--schedule", "fastest"], "unknown schedule"),
        (["generate", "Hi", "--threads", "two"], "--threads"),
        (["generate", "Hi", "--model", BUNDLED], "is a drafter"),
        (["eval", "--prompts", "missing.jsonl"], "cannot read missing.jsonl"),
        (["calibrate", "--prompts", "any.txt"], "give --out"),
        (["bench", "--out", "no/such/folder.json"], "cannot write"),
        (["generate", "Hi", "--stop", "caf\udce9"], "--stop is not UTF-8 at character 4"),
        (["generate", "caf\udce9"], "the prompt is not UTF-8"),
        (["generate", "Hi", "--system", "\udce9"], "--system is not UTF-8"),
        (["generate", "Hi", "--schedule", "\udce9"], "--schedule is not UTF-8"),
        (["generate", "Hi", "--\udce9\x1b"], r"unrecognized arguments: --\udce9\x1b"),
        (["generate", "--prompts", "\udce9\x1b[2J"], r"cannot read \udce9\x1b[2J"),
        (["generate", "Hi", "--model", "~nouser/x"], "--model ~nouser/x: there is no user named nouser"),
        (["generate", "Hi", "--calibration", "~nouser/x"], "--calibration ~nouser/x: there is no user"),
        (["train", "--out", "~nouser/x"], "--out ~nouser/x: there is no user"),
        (["export", "~nouser/x", "--format", "deepspec", "--out", "any"], "DRAFTER ~nouser/x: there is no user"),
        (["generate", "Hi", "--prompts", ""], "--prompts is empty"),
        (["generate", "-"], "the prompt is empty"),
        (["generate", "Hi", "--chat-template-kwargs", "[" * 9999], "must be a JSON object"),
        (["generate", "Hi", "--limit", "2"], "--limit counts the prompts of --prompts"),
        (["generate", "Hi", "--logprobs", "2"], "add --json"),
        (["generate", "Hi", "--raw", "--system", "S"], "--system needs the chat template"),
        (["generate", "Hi", "--raw", "--chat-template-kwargs", '{"a": 1}'], "which --raw skips"),
        (["bench", "--raw", "--chat-template-kwargs", '{"a": 1}'], "--raw skips"),
        (["generate", "--prompts", "a.txt", "--prompts", "b.txt"], "--prompts is given twice"),
        (["generate", "Hi", "--model", "./no/such/folder", "--top-p", "2"], "top_p must be"),
        (["eval", "--prompts", __file__, "--model", "./no/such/folder", "--top-k", "-2"], "top_k must be"),
        (["bench", "--model", "./no/such/folder", "--min-p", "2"], "min_p must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_one_message(cli, arguments, message):
    status, stdout, stderr = cli(*arguments)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr


def test_an_error_that_is_not_ours_gets_one_message_too(cli, monkeypatch):
    monkeypatch.setattr(options, "pipeline", lambda args: [][0])
    status, _, stderr = cli("generate", "Hi")
    assert (status, stderr.count("\n")) == (2, 1) and "IndexError: list index out of range" in stderr


def test_a_path_may_start_at_home(cli, prompts, monkeypatch, smol_folder):
    monkeypatch.setenv("HOME", str(prompts.parent))
    stdout = cli("generate", "--prompts=~/prompts.txt", "--model", smol_folder, "--max-tokens", 1, "--json")[1]
    assert len(lines(stdout)) == len(QUESTIONS)


@pytest.mark.parametrize("command", [["generate", "Hi"], ["profile"], ["doctor", "--model", "a/b"]])
def test_the_revision_and_trust_reach_the_model(command):
    parse = _cli.build_parser().parse_args
    named = options.given(parse([*command, "--revision", "v1", "--trust-remote-code"]), dspark.LLM)
    assert (named["revision"], named["trust_remote_code"]) == ("v1", True)
    assert not options.given(parse(command), dspark.LLM)["trust_remote_code"]


class EmptyHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(("reachable", "message"), [(True, "there is no model"), (False, "cannot be reached")])
def test_an_unknown_model_and_no_network_each_get_one_message(tmp_path, reachable, message):
    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        if reachable:
            threading.Thread(target=hub.serve_forever, daemon=True).start()
        else:
            hub.server_close()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        done = subprocess.run(
            [sys.executable, "-m", "dspark", "generate", "Hi"], env=environment, capture_output=True, text=True
        )
        if reachable:
            hub.shutdown()
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert message in done.stderr


@pytest.mark.parametrize(
    "call",
    [
        lambda: dspark.SamplingParams(temperature=float("nan")),
        lambda: dspark.SamplingParams(max_tokens=2.5),
        lambda: dspark.SamplingParams(stop=[""]),
        lambda: dspark.SamplingParams(min_tokens=9, max_tokens=8),
        lambda: dspark.SamplingParams(rule="exact"),
        lambda: dspark.LLM(42),
        lambda: dspark.LLM(dtype="int8"),
        lambda: toy_llm([0, 0], max_context=9999),
        lambda: toy_llm([0, 0], "copy", calibration=dspark.Calibration([1])),
        lambda: toy_llm([0, 0]).generate([[]]),
        lambda: toy_llm([0, 0]).generate("text without a tokenizer"),
        lambda: toy_llm([0, 0]).generate([0], {"temperature": 0}),
        lambda: toy_llm([0, 0]).generate([0], dspark.SamplingParams(logit_bias={2: 1})),
        lambda: toy_llm([0, 0], "copy", lambda *_: [8]).generate([0]),
    ],
)
def test_bad_arguments_are_value_errors_of_ours(call):
    with pytest.raises(dspark.Error) as caught:
        call()
    assert isinstance(caught.value, ValueError)
