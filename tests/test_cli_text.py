"""What the command gives the model, and what it prints: pipes, system messages, sampling defaults and terminals."""

import io
import json
import os
import pty
import shutil
import subprocess
import sys
import threading

import pytest
import tokenizers
import transformers
from test_records import CALLING, RESULT, TOOLS, Q, S, says

import dspark
from dspark._cli import options, piped
from dspark._support.terminal import escape

TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{% for message in messages %}"
    "<{{ message.role }}>{{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
)
ONE_TOKEN = ["--drafter", "none", "--threads", 1, "--temperature", 0, "--max-tokens", 1, "--logprobs", 2, "--json"]


@pytest.fixture(scope="module")
def tokenizer():
    """It has a token for each byte."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    raw = tokenizers.Tokenizer(tokenizers.models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    raw.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    raw.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=raw, chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def model(tiny, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    tiny("llama", vocab_size=256, num_hidden_layers=2).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def changed(model, tmp_path):
    """Makes a copy of the model in which one file has another content."""

    def change(name, content):
        folder = shutil.copytree(model, tmp_path / "model")
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return folder

    return change


@pytest.fixture
def assert_prompt(cli, model, tokenizer):
    """Checks that `generate` answers the tokens that transformers makes of the messages. Returns its stderr."""

    def check(arguments, messages, tools=None):
        status, stdout, stderr = cli("generate", *arguments, "--model", model, *ONE_TOKEN)
        assert status == 0, stderr
        ids = tokenizer.apply_chat_template(messages, tools=tools, return_dict=False)
        params = dspark.SamplingParams(temperature=0, max_tokens=1, logprobs=2)
        (expected,) = dspark.LLM(model, drafter=None, threads=1).generate([ids], params)
        answer = json.loads(stdout)
        assert answer["prompt_tokens"] == len(ids)
        assert answer["logprobs"] == json.loads(json.dumps(expected.logprobs))
        return stderr

    return check


@pytest.fixture
def pipe(monkeypatch):
    """Makes standard input a pipe, and returns its other end."""
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield writer


@pytest.mark.parametrize(
    ("arguments", "piped_in", "prompt"),
    [
        (["Summarise:"], b"Tides rise.\nThey fall.\n", "Summarise:\n\nTides rise.\nThey fall."),
        (["Summarise:"], "Café\r\n".encode("utf-16"), "Summarise:\n\nCafé"),
        (["-"], b"  indented\n", "  indented"),
        ([], b"Hi\n", "Hi"),
        (["Hi"], b"", "Hi"),
        (["Hi"], b"\n", "Hi"),
        (["--prompts", "-"], b'{"instruction": "When?", "context": "In 1871."}\n', "When?\n\nIn 1871."),
    ],
)
def test_piped_text_joins_the_prompt(assert_prompt, pipe, arguments, piped_in, prompt):
    pipe.write(piped_in)
    pipe.close()
    assert_prompt(arguments, [says("user", prompt)])


def test_a_pipe_that_stays_silent_is_left_out_with_a_notice(assert_prompt, pipe, monkeypatch):
    monkeypatch.setattr(piped, "_NOTICE_SECONDS", 0)
    monkeypatch.setattr(piped, "_UNATTENDED_SECONDS", 0)
    assert "standard input gave nothing" in assert_prompt(["Q"], [Q])


def test_a_slow_command_is_waited_for_with_no_terminal(monkeypatch):
    monkeypatch.setattr(piped, "_NOTICE_SECONDS", 0)
    monkeypatch.setattr(piped, "_UNATTENDED_SECONDS", 0)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as command:
        monkeypatch.setattr(sys, "stdin", command.stdout)
        # The command writes only once the notice is out.
        monkeypatch.setattr(piped, "say", lambda _: (command.stdin.write("Late"), command.stdin.close()))
        assert piped.read_if_offered() == "Late"


def test_a_records_last_answer_is_continued(cli, model, tokenizer, tmp_path):
    messages = [Q, says("assistant", "It is")]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    options = ["--chat-template-kwargs", '{"continue_final_message": true}', "--max-tokens", 1, "--json"]
    _, stdout, _ = cli("generate", "--model", model, "--prompts", tmp_path / "a.jsonl", *options)
    expected = tokenizer.apply_chat_template(messages, continue_final_message=True, return_dict=False)
    assert json.loads(stdout)["prompt_tokens"] == len(expected)


def test_at_a_terminal_a_slow_writer_is_waited_for(pipe, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def flush(self):
            """The writer starts only once the notice is out."""
            threading.Thread(target=lambda: (pipe.write(b"Late\n"), pipe.close())).start()

    monkeypatch.setattr(piped, "_NOTICE_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", Terminal())
    assert piped.read_if_offered() == "Late"
    assert "waiting for standard input" in sys.stderr.getvalue()


def test_a_closed_standard_input_changes_nothing(assert_prompt, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert_prompt(["Q"], [Q])


def test_a_redirected_file_joins_the_prompt_unless_a_loop_is_reading_it(assert_prompt, monkeypatch, tmp_path):
    (tmp_path / "lines").write_text("One\nTwo\n")
    with (tmp_path / "lines").open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert_prompt(["Q"], [says("user", "Q\n\nOne\nTwo")])
        os.lseek(stdin.fileno(), len("One\n"), os.SEEK_SET)
        assert_prompt(["One"], [says("user", "One")])
        assert os.read(stdin.fileno(), 100) == b"Two\n"


def test_a_prompt_file_leaves_the_pipe_alone(assert_prompt, pipe, tmp_path):
    (tmp_path / "a.txt").write_text("Q")
    pipe.write(b"For the next command")
    assert_prompt(["--prompts", tmp_path / "a.txt"], [Q])
    assert os.read(sys.stdin.fileno(), 100) == b"For the next command"


def test_the_system_message_and_a_records_tools_reach_the_template(assert_prompt, cli, tmp_path):
    assert_prompt(["Q", "--system", "S"], [S, Q])
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [Q, CALLING, RESULT], "tools": TOOLS}))
    assert_prompt(["--prompts", tmp_path / "a.jsonl"], [Q, CALLING, RESULT], TOOLS)
    assert_prompt(["--prompts", tmp_path / "a.jsonl", "--system", "S"], [S, Q, CALLING, RESULT], TOOLS)

    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [S, Q]}))
    status, _, stderr = cli("generate", "--prompts", tmp_path / "a.jsonl", "--system", "T")
    assert status == 2 and "prompt 1: it has another system message besides --system" in stderr


def test_evaluate_and_bench_take_records_with_tools(model, tokenizer, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [says("user", "abab" * 5)], "tools": TOOLS}))
    ids = tokenizer.apply_chat_template([says("user", "abab" * 5)], tools=TOOLS, return_dict=False)
    llm, params = dspark.LLM(model, drafter="copy", threads=1), dspark.SamplingParams(temperature=0, max_tokens=60)
    from_file, from_ids = (dspark.evaluate(llm, prompts, params).accepted for prompts in (tmp_path / "a.jsonl", [ids]))
    assert len(from_ids) and from_file.tolist() == from_ids.tolist()
    assert dspark.bench(llm, tmp_path / "a.jsonl", params, schedules=["plain"], users=[1], requests=1)[0]["throughput"]


def test_sampling_starts_from_the_models_defaults(cli, changed):
    folder = changed(
        "generation_config.json", {"do_sample": True, "top_k": 1, "max_new_tokens": 300, "min_new_tokens": 50}
    )

    def tokens(*arguments):
        return json.loads(cli("generate", "Q", "--model", folder, "--json", *arguments)[1])["token_ids"]

    greedy = tokens("--temperature", 0, "--min-tokens", 280)
    assert len(greedy) == 300
    assert tokens("--seed", 1, "--max-tokens", 20) == greedy[:20] != tokens("--max-tokens", 20, "--top-k", 0)


@pytest.mark.parametrize(
    ("command", "max_tokens"), [(["eval"], 9), (["bench", "--users", 1, "--requests", 1, "--schedules", "plain"], 128)]
)
def test_the_measuring_commands_start_from_them_too(cli, changed, monkeypatch, tmp_path, command, max_tokens):
    folder = changed("generation_config.json", {"do_sample": True, "top_k": 3, "top_p": 0.5, "max_new_tokens": 9})
    (tmp_path / "a.txt").write_text("Q")
    used, params = [], options.params
    monkeypatch.setattr(options, "params", lambda *arguments: used.append(params(*arguments)) or used[-1])
    assert cli(*command, "--model", folder, "--prompts", tmp_path / "a.txt", "--top-p", 0.9)[0] == 0
    assert [(each.top_k, each.top_p, each.max_tokens) for each in used] == [(3, 0.9, max_tokens)]


def test_minus_one_is_no_seed_and_every_logprob(cli, model):
    command = ["generate", "Q", "--model", model, "--json", "--max-tokens", 30, "--seed", -1, "--logprobs", -1]
    first, second = (json.loads(cli(*command)[1]) for _ in range(2))
    assert first["token_ids"] != second["token_ids"] and len(first["logprobs"][0]) == 256


@pytest.mark.parametrize(
    ("raising", "shown"), [("raise_exception('No \x1b]0;X\x07')", r"No \x1b]0;X\x07"), ("1 / 0", "zero")]
)
def test_a_template_that_raises_gets_one_message(cli, changed, raising, shown):
    folder = changed("chat_template.jinja", f"{{{{ {raising} }}}}")
    status, stdout, stderr = cli("generate", "Q", "--model", folder, "--drafter", "none")
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert "chat template" in stderr and shown in stderr


@pytest.mark.parametrize("option", [["--system", "S"], ["--chat-template-kwargs", '{"a": 1}']])
def test_an_option_for_a_template_is_refused_without_one(cli, changed, option):
    status, _, stderr = cli("generate", "Q", "--model", changed("chat_template.jinja", ""), *option)
    assert status == 2 and "chat template" in stderr


def test_a_terminal_gets_control_characters_escaped_and_a_pipe_gets_them_as_they_are(changed, tokenizer):
    (only,) = tokenizer.encode("\x1b")
    folder = changed("generation_config.json", {"suppress_tokens": sorted({*range(256)} - {only})})
    command = [sys.executable, "-m", "dspark", "generate", "Q", "--model", folder, "--max-tokens", "3"]
    assert subprocess.run(command, capture_output=True, check=True).stdout == b"\x1b\x1b\x1b\n"
    screen, terminal = pty.openpty()
    with open(screen, "rb") as shown, open(terminal, "wb") as stdout:
        subprocess.run(command, stdout=stdout, check=True)
        assert shown.readline() == rb"\x1b\x1b\x1b" + b"\r\n"


def test_escaping_does_not_depend_on_where_the_text_is_cut():
    text = "é\t\x1b]0;X\x07\r\x08\x7f\x9b2J\n"
    assert escape(text) == "".join(map(escape, text)) == "é\t\\x1b]0;X\\x07\\x0d\\x08\\u007f\\u009b2J\n"
    assert json.loads(escape(json.dumps(text, ensure_ascii=False))) == text


def test_a_full_disk_under_stdout_gets_one_message(model):
    if not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "dspark", "generate", "Q", "--model", model, "--drafter", "none"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "No space" in done.stderr
