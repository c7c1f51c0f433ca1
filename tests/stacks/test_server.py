"""`dspark serve` against other people's clients, a load tester, a fuzzer, a load balancer and a browser."""

import contextlib
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pydantic
import pytest
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from playwright.sync_api import expect, sync_playwright
from server.servers import MODEL, Clients, serve_command, wait_until

from dspark._loading.drafters import BUNDLED_TARGET

PROGRAMS = Path(sys.executable).parent
KEY = "s3cret"
HOOKS = """
import random

import schemathesis


@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict):
        case.body.pop("model", None)
        if random.random() < 0.5:
            kept = {name: value for name, value in case.body.items() if random.random() < 0.5}
            chat = {"messages": [{"role": "user", "content": "Hi"}]}
            case.body = kept | (chat if "chat" in case.path else {"prompt": "Hi"})
"""
"""Most generated bodies name another model or hold no usable prompt. This lets more of them reach the engine."""


@contextlib.contextmanager
def started(*arguments):
    """A server whose log is read as it comes, so that it never blocks."""
    with ThreadPoolExecutor(1) as reader, serve_command(*arguments, api_key=KEY) as (process, clients):
        reader.submit(process.stderr.read)
        yield process, clients


@pytest.fixture(scope="module")
def server():
    with started("--chat-template-kwargs", '{"describe_tools": true}') as (_, clients):
        yield clients


class City(pydantic.BaseModel):
    """A city."""

    name: str = pydantic.Field(max_length=20)
    is_capital: bool


@tool
def weather(city: str) -> str:
    """Returns the weather in a city."""
    return f"It snows in {city}."


@pytest.fixture
def chat(server):
    return ChatOpenAI(base_url=f"{server.url}/v1", api_key=KEY, model=MODEL, temperature=0, max_tokens=80)


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_structured_output(chat, method):
    assert isinstance(chat.with_structured_output(City, method=method).invoke("Describe Paris."), City)


def test_langchain_tools(chat):
    question, bound = "What is the weather in Oslo?", chat.bind_tools([weather], tool_choice="weather")
    asked, (first, *rest) = bound.invoke(question), bound.stream(question, stream_usage=True)
    streamed = sum(rest, first)
    assert asked.tool_calls == streamed.tool_calls and asked.usage_metadata == streamed.usage_metadata
    result = weather.invoke(asked.tool_calls[0])
    assert isinstance(result, ToolMessage) and "Oslo" in result.content
    last = chat.bind_tools([weather]).invoke([question, asked, result])
    assert last.content or last.tool_calls


def test_guidellm_loads_it_without_an_error(server, tmp_path):
    options = {
        "backend": f"kind=openai_http,target={server.url},api_key={KEY}",
        "profile": "kind=concurrent,streams=4",
        "constraint": "kind=max_requests,count=16",
        "tokenizer": f"kind=huggingface_auto,model={BUNDLED_TARGET}",
        "data": "kind=synthetic_text,prompt_tokens=64,output_tokens=32",
        "output": f"kind=json,path={tmp_path / 'report.json'}",
    }
    arguments = [f"--{name}={value}" for name, value in options.items()]
    subprocess.run([PROGRAMS / "guidellm", "run", "--disable-progress", *arguments], cwd=tmp_path, check=True)
    metrics = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["metrics"]
    assert (metrics["request_totals"]["successful"], metrics["request_totals"]["errored"]) == (16, 0)
    assert metrics["output_token_count"]["successful"]["mean"] == 32


def test_schemathesis_finds_no_server_error(tmp_path):
    (tmp_path / "hooks.py").write_text(HOOKS)
    (tmp_path / "schemathesis.toml").write_text('hooks = "hooks"\n')
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with started("--max-context", "48", "--quantization", "q4_0") as (_, server):
        command = [PROGRAMS / "schemathesis", "run", f"{server.url}/openapi.json", "-H", f"Authorization: Bearer {KEY}"]
        subprocess.run([*command, "--checks", checks, "--max-examples", "300"], cwd=tmp_path, check=True)
        metrics = server.metrics()
    assert metrics["dspark_http_requests_total /v1/completions 200"] > 50
    assert metrics["dspark_http_requests_total /v1/chat/completions 200"] > 50


def test_two_replicas_behind_nginx_as_the_guide_has_them(tmp_path):
    (block,) = re.findall("```nginx\n(.*?)```", (Path(__file__).parents[2] / "docs/serving.md").read_text(), re.DOTALL)
    with contextlib.ExitStack() as stack:
        (leaving, first), (_, second) = (stack.enter_context(started("--threads", "1")) for _ in range(2))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            ports = {"8000": probe.getsockname()[1], "8001": first.port, "8002": second.port}
        block = re.sub(r"(?<=:)800\d", lambda found: str(ports[found[0]]), block)
        config = f"daemon off; pid nginx.pid; error_log stderr; events {{}} http {{ access_log off; {block} }}"
        (tmp_path / "nginx.conf").write_text(config)
        nginx = stack.enter_context(subprocess.Popen(["nginx", "-p", tmp_path, "-c", "nginx.conf"]))
        stack.callback(nginx.terminate)
        wait_until((tmp_path / "nginx.pid").exists)
        balanced = stack.enter_context(contextlib.closing(Clients(f"http://127.0.0.1:{ports['8000']}", KEY)))

        def ask(number):
            if number == 12:
                assert all(each.metrics()["dspark_generated_tokens_total"] for each in (first, second))
                leaving.send_signal(signal.SIGTERM)
            chunks = list(balanced.chat("Tell a story.", seed=1, max_tokens=24, stream=True))
            assert len(chunks) > 1
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

        with ThreadPoolExecutor(4) as users:
            texts = set(users.map(ask, range(24)))
        assert texts == {second.chat("Tell a story.", seed=1, max_tokens=24).choices[0].message.content}
        assert leaving.wait() == 0
        assert httpx.get(f"{balanced.url}/health", headers={"Host": "a.example"}, trust_env=False).status_code == 403


def test_the_page_in_a_browser(server, tmp_path):
    question = 'Repeat this HTML: <img src="x" onerror="document.title=1"><b>bold</b>'
    expected = server.chat(question, temperature=0).choices[0].message.content
    with sync_playwright() as driver:
        page, requests = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(server.url)
        page.get_by_label("API key").fill(KEY)
        page.get_by_text("Use this key").click()
        expect(page.locator("#model")).to_have_text(MODEL)
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Message").fill(question)
        page.get_by_label("Message").press("Enter")
        expect(page.locator(".assistant")).to_have_text(expected, timeout=60_000)
        expect(page.locator("#send")).to_have_text("Send")
        page.screenshot(path=tmp_path / "page.png")
        assert "<" in expected and page.locator("main :not(p, span)").count() == 0 and page.title() == "dspark"
        assert page.locator("main .accepted").count() > 0 and float(page.inner_text("#speed")) > 0
    assert all(url.startswith(server.url) for url in requests)
