"""What an operator relies on: safe defaults, limits, metrics, logs, and clients that misbehave."""

import gc
import json
import logging
import random
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from faulty import LETTERS, TABLE, FaultyTarget, alone, linux_only, llm_on
from servers import serve_command, serving, user, wait_until
from toys import is_empty, table_model, tokenizer_of

import dspark
from dspark._server import guard, running

ENDLESS = {"messages": [user("Count.")], "ignore_eos": True}


class GatedTarget(FaultyTarget):
    """Runs no pass until its gate is opened."""

    def __init__(self):
        super().__init__()
        self.gate = threading.Event()

    def forward(self, segments, layer_ids):
        self.gate.wait()
        return super().forward(segments, layer_ids)


@pytest.fixture
def toy():
    return llm_on(FaultyTarget())


def test_a_page_elsewhere_cannot_use_it(toy):
    with serving(toy, allowed_hosts=["LLM.internal"]) as server:
        body = json.dumps({"prompt": "ab"})
        for kind in ("text/plain", "text/plain; application/json", "application/x-www-form-urlencoded", None):
            headers = {"Content-Type": kind} if kind else {}
            assert server.http.post("/v1/completions", content=body, headers=headers).status_code == 415
        asking = {"Origin": "http://elsewhere.example", "Access-Control-Request-Method": "POST"}
        for reply in (
            server.http.options("/v1/completions", headers=asking),
            server.http.get("/v1/models", headers=asking),
        ):
            assert not any(name.startswith("access-control") for name in reply.headers)
        allowed = ["localhost", "LocalHost:1", "127.0.0.1:8000", "[::1]:8000", "10.1.2.3", "llm.internal:80"]
        refused = ["elsewhere.example", "localhost.elsewhere.example", "127.0.0.1.example:80", "a@localhost", ""]
        for path in ("/v1/models", "/", "/health"):
            statuses = [server.http.get(path, headers={"Host": host}).status_code for host in allowed + refused]
            assert statuses == [200] * len(allowed) + [403] * len(refused)


def test_a_key_guards_all_but_the_page_and_the_health_check(toy):
    with serving(toy, api_key="s3cret") as server, httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for header in (b"", b"Bearer", b"Bearer s3cre", b"Bearer s3crets", b"Basic s3cret", "Bearer é".encode()):
            for path in ("/v1/models", "/metrics", "/openapi.json", "/nothing", "/health/../v1/models"):
                assert stranger.get(path, headers={"Authorization": header}).status_code == 401
        assert [stranger.get(path).status_code for path in ("/", "/page.js", "/health")] == [200] * 3
        with pytest.raises(openai.AuthenticationError):
            server.openai.with_options(api_key="wrong").completions.create(model="smol", prompt="ab")
        assert server.complete("ab").choices[0].text


def test_the_page_takes_nothing_from_another_host_and_writes_no_markup(toy):
    with serving(toy) as server:
        files = [server.http.get(path) for path in ("/", "/page.js", "/page.css")]
    assert all("default-src 'self'" in each.headers["content-security-policy"] for each in files)
    assert not any(re.search("https?:|innerHTML|insertAdjacentHTML", each.text) for each in files)


def test_a_large_or_slow_body_is_refused_without_waiting_for_it(toy, monkeypatch):
    monkeypatch.setattr(guard, "CLIENT_TIMEOUT_SECONDS", 0.5)
    with serving(toy, max_body_bytes=1000) as server:
        for length, status in ((1001, b" 413 "), (1000, b" 408 ")):
            with server.send_raw(b"{", length=length) as connection:
                assert status in connection.recv(100)
        chunked = server.http.post(
            "/v1/completions", content=iter([b" " * 600] * 2), headers={"Content-Type": "application/json"}
        )
        assert chunked.status_code == 413


def test_a_full_queue_refuses_at_once_and_recovers():
    llm = llm_on(target := GatedTarget(), max_batch=2)
    with serving(llm, max_queue=2) as server:
        try:
            held = server.complete("ab", n=3, stream=True)
            with pytest.raises(openai.RateLimitError) as caught:
                server.complete("ab", n=2)
            assert caught.value.response.headers["Retry-After"] == "1"
            with pytest.raises(openai.BadRequestError, match="the limit is 4"):
                server.complete("ab", n=5)
            assert server.http.get("/health").status_code == 200
        finally:
            target.gate.set()
        assert sum(bool(chunk.choices[0].finish_reason) for chunk in held) == 3
        assert len(server.complete("ab", n=4).choices) == 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_aborts_its_request(server, smol, stream):
    before = server.metrics()
    with server.send_raw(json.dumps(ENDLESS | {"stream": stream, "n": 2}).encode()):
        wait_until(lambda: server.metrics()["dspark_requests_running"] == 2)
        assert server.metrics()["dspark_kv_cache_pages_in_use"] > 0
    wait_until(lambda: is_empty(smol))
    after = server.metrics()
    for name, count in (("dspark_answers_total abort", 2), ("dspark_http_requests_total /v1/chat/completions 499", 1)):
        assert after[name] - before.get(name, 0) == count


@linux_only
def test_a_client_that_stops_reading_holds_nobody_up_and_loses_its_place(toy, monkeypatch):
    monkeypatch.setattr(running, "CLIENT_TIMEOUT_SECONDS", 2)
    body = json.dumps({"prompt": "ab", "n": 32, "max_tokens": 4000, "logprobs": 8, "stream": True})
    with serving(toy) as server, server.send_raw(body.encode(), "/v1/completions"):

        def has_lost_its_place():
            assert server.complete("ab", temperature=0).choices[0].text == toy.tokenizer.decode(alone("ab", 16))
            return "dspark_http_requests_total /v1/completions 499" in server.metrics()

        wait_until(has_lost_its_place)
        wait_until(lambda: is_empty(toy))


def test_metrics_count_what_the_replies_say(server):
    before = server.metrics()
    reply = server.chat("Count to ten.", n=2, max_tokens=30, extra_body={"return_speculation": True})
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    for name, field in (("made", "drafted"), ("verified", "verified"), ("accepted", "accepted")):
        assert grown[f"dspark_drafts_{name}_total"] == sum(choice.speculation[field] for choice in reply.choices)
    assert grown["dspark_generated_tokens_total"] == reply.usage.completion_tokens
    assert grown["dspark_time_to_first_token_seconds_count"] == 2 and grown["dspark_requests_waiting"] == 0


def test_a_failure_of_the_model_reaches_only_its_own_client_and_the_log_has_no_text(toy, caplog):
    with caplog.at_level(logging.DEBUG, "dspark"), serving(toy) as server:
        with pytest.raises(openai.InternalServerError, match="poison"):
            server.complete("abh")
        with pytest.raises(openai.APIError, match="poison"):
            list(server.complete("abh", stream=True))
        assert server.complete("ab", temperature=0).choices[0].text
        toy.close()
        assert server.http.get("/health").status_code == 500
        with pytest.raises(openai.InternalServerError):
            server.complete("ab")
    assert "failed in the engine: ValueError: poison" in caplog.text and "abh" not in caplog.text


def test_10000_requests_of_which_many_misbehave_leak_nothing_and_harm_nobody(tmp_path, allocated_bytes):
    llm = dspark.LLM(
        table_model(tmp_path, TABLE[0]), tokenizer=tokenizer_of(LETTERS), drafter="copy", max_batch=4, threads=1
    )
    params = [dspark.SamplingParams(seed=seed, max_tokens=12) for seed in range(20)]
    expected = [answer.text for answer in llm.generate(["abc" * 15] * 20, params)]

    def visit(number):
        chance, seed = random.Random(number), number % 20
        kind = chance.choice(["whole", "slow", "leaves", "leaves later", "half a body", "damaged"])
        fields = {"prompt": "abc" * 15, "seed": seed, "max_tokens": 400 if "leaves" in kind else 12}
        fields |= {"stream": chance.random() < 0.5, "cache_salt": str(number % 50)}
        if "leaves" in kind and chance.random() < 0.3:
            fields["structured_outputs"] = {"regex": f"[a-f]{{{number},}}"}
        body = json.dumps(fields).encode()
        sent = body[: chance.randrange(1, len(body))] if kind in ("half a body", "damaged") else body
        with server.send_raw(sent, "/v1/completions", len(body) if kind == "half a body" else None) as connection:
            if kind == "leaves later":
                connection.recv(chance.randrange(1, 400))
            elif kind in ("whole", "slow", "damaged"):
                reply = b"".join(iter(lambda: connection.recv(16 if kind == "slow" else 65536), b"")).decode()
                assert reply.split()[1] == ("400" if kind == "damaged" else "200")
                assert kind == "damaged" or "".join(re.findall('"text":"(.*?)"', reply)) == expected[seed]

    def memory_after(numbers):
        with ThreadPoolExecutor(12) as clients:
            list(clients.map(visit, numbers))
        wait_until(lambda: is_empty(llm))
        gc.collect()
        return allocated_bytes(), len(gc.get_objects())

    with serving(llm) as server:
        (bytes_before, objects_before), (bytes_after, objects_after) = map(
            memory_after, (range(2000), range(2000, 10_000))
        )
        assert len(server.complete("a", n=128, max_tokens=1).choices) == 128
        assert not any(name.endswith(" 500") for name in server.metrics())
    assert bytes_after - bytes_before < 1 << 20 and objects_after - objects_before < 2000


def test_sigterm_lets_running_requests_finish_and_the_log_holds_no_secrets(smol):
    with serve_command("--threads", "1", api_key="k3y\n") as (process, server):
        assert httpx.get(f"{server.url}/v1/models?zebra", trust_env=False).status_code == 401
        server.http.get("/zebra")
        server.http.post("/v1/chat/completions", json={"messages": "zebra", "zebra": 1})
        broken = {"role": "assistant", "tool_calls": [{"function": {"name": "zebra", "arguments": "{"}}]}
        server.http.post("/v1/chat/completions", json={"messages": [user("zebra"), broken]})
        stream = server.chat("zebra", temperature=0, max_tokens=80, stream=True, extra_body={"ignore_eos": True})
        process.send_signal(signal.SIGTERM)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
        log = process.stderr.read()
        assert process.wait() == 0
    assert text == smol.chat("zebra", dspark.SamplingParams(temperature=0, max_tokens=80, ignore_eos=True))[0].text
    assert "/v1/chat/completions 200" in log and "80 generated" in log and not re.search("zebra|k3y", log)


def test_a_second_ctrl_c_stops_it_at_once_and_quietly():
    with serve_command("--threads", "1") as (process, server), server.chat(stream=True, extra_body=ENDLESS):
        process.send_signal(signal.SIGINT)
        assert "finishing the running requests (1)" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("", 130)


def test_the_command_refuses_what_is_unsafe_or_wrong_before_it_loads_a_model(cli, monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in [
            (["--host", "0.0.0.0"], "--allow-no-api-key"),
            (["--host", "0"], "--allow-no-api-key"),
            (["--port", taken.getsockname()[1]], "choose another --host or --port"),
            (["--api-key", " "], "printable ASCII"),
            (["--allowed-host", "a:80"], "no port"),
            (["--chat-template", tmp_path / "none.jinja"], "cannot read"),
        ]:
            status, _, error = cli("serve", "--model", tmp_path, *arguments)
            assert status == 2 and message in error
    monkeypatch.setenv("DSPARK_API_KEY", "")
    assert "DSPARK_API_KEY must be" in cli("serve", "--model", tmp_path)[2]


def test_the_operators_template_options_are_defaults(toy):
    defaults = {"chat_template": "{{ messages[0].content }}{{ ending }}", "ending": "cd"}
    with serving(toy, chat_template_kwargs=defaults) as server:
        for prompt, extra in (("abcd", None), ("abe", {"chat_template_kwargs": {"ending": "e"}})):
            reply = server.chat("ab", temperature=0, max_tokens=9, extra_body=extra)
            assert reply.choices[0].message.content == toy.tokenizer.decode(alone(prompt, 9))
