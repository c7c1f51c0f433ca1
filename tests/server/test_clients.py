"""`dspark chat` and `dspark bench --url`."""

import io
import json
import socket
import types

import pytest
from faulty import FaultyTarget, llm_on
from servers import serving, user
from toys import greedy


def test_chat_remembers_the_conversation_until_it_is_cleared(cli, smol, monkeypatch):
    typed = "I am \\\r\nAnn.\n\n" + "word " * 9000 + "\nWho am I?\n/clear\nWho am I?\n/exit\nUnread.\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    status, output, errors = cli("chat", "--system", "Be brief.", "--temperature", 0, "--max-tokens", 12)

    def answer(*messages):
        return smol.chat([{"role": "system", "content": "Be brief."}, *messages], greedy(12))[0].text

    first = answer(user("I am \nAnn."))
    second = answer(user("I am \nAnn."), {"role": "assistant", "content": first}, user("Who am I?"))
    assert (status, output) == (1, f"{first}\n{second}\n{answer(user('Who am I?'))}\n")
    assert "or type /clear" in errors


def test_ctrl_c_at_the_prompt_drops_only_what_was_being_typed(cli, smol, monkeypatch):
    keys = iter(["Dropped \\", KeyboardInterrupt(), "Hello", EOFError()])

    def typed(_):
        if isinstance(key := next(keys), BaseException):
            raise key
        return key

    monkeypatch.setattr("builtins.input", typed)
    monkeypatch.setattr("sys.stdin", types.SimpleNamespace(isatty=lambda: True))
    assert cli("chat", "--temperature", 0, "--max-tokens", 6)[:2] == (0, smol.chat("Hello", greedy(6))[0].text + "\n")


@pytest.mark.parametrize("more", [[], ["--raw"]])
def test_bench_loads_a_server(cli, tmp_path, monkeypatch, more):
    (tmp_path / "prompts.txt").write_text("ab\ncd\n")
    monkeypatch.setenv("DSPARK_API_KEY", "s3cret")
    with serving(llm_on(FaultyTarget()), api_key="s3cret") as server:
        options = ["--users", "1,3", "--rates", 200, "--requests", 6, "--max-tokens", 9, "--out", tmp_path / "out.json"]
        status, output, _ = cli("bench", "--url", server.url, "--prompts", tmp_path / "prompts.txt", *options, *more)
        assert server.metrics()["dspark_generated_tokens_total"] == 3 * 6 * 9
    report = json.loads((tmp_path / "out.json").read_text())
    assert status == 0 and output.startswith(f"smol at {server.url}") and "s3cret" not in json.dumps(report)
    assert [(row["users"], row["rate"], row["requests"]) for row in report["results"]] == [
        (1, None, 6),
        (3, None, 6),
        (None, 200, 6),
    ]
    assert all(0 < row["time_to_first_token_p50"] <= row["latency_p50"] for row in report["results"])


def test_bench_says_what_is_wrong_with_a_server(cli):
    with serving(llm_on(FaultyTarget()), api_key="s3cret") as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for arguments, message in [
            (["--url", server.url], "give --api-key"),
            (["--url", server.url, "--api-key", "s3cret", "--model", "other"], "is not served here"),
            (["--url", server.url, "--drafter", "copy"], "--drafter is for a local model"),
            (["--url", f"http://127.0.0.1:{closed.getsockname()[1]}"], "check that the server runs"),
            (["--url", "localhost:8000"], "must look like"),
            (["--until-stop"], "give its --url"),
        ]:
            status, _, error = cli("bench", *arguments)
            assert status == 2 and message in error
