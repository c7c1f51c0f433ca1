"""Synthetic users of any server that speaks OpenAI's protocol."""

import http.client
import json
import threading
import time
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

from dspark._measuring.bench.load import Timeline, Traffic, latencies
from dspark._text.chat import ChatWithTools
from dspark._text.messages import as_messages
from dspark._text.records import Prompt
from dspark.errors import Error, InvalidArgument

_SILENCE_SECONDS = 600
_TEXT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")


class Busy(Error):
    """The server answered 429."""


class Server:
    """Each call goes straight to the address: through no proxy, and after no redirect, so the key goes nowhere else."""

    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            self._host, self._port = parts.hostname, parts.port
        except ValueError:
            self._host = None
        if not self._host or parts.scheme not in ("http", "https") or parts.query or parts.username:
            raise InvalidArgument("--url must look like http://127.0.0.1:8000/v1, with no password or query")
        self._url, self._base = url, parts.path.rstrip("/") or "/v1"
        self._connection = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )

    def first_model(self) -> str:
        with self._call("/models", None) as response:
            return str(json.load(response)["data"][0]["id"])

    def time(self, path: str, body: Mapping[str, Any], stopping: threading.Event) -> Timeline:
        """Streams one answer, and notes when it began and ended."""
        timeline = Timeline(time.perf_counter())
        with self._call(path, {**body, "stream": True, "stream_options": {"include_usage": True}}) as response:
            for line in response:
                if stopping.is_set():
                    return timeline
                if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()) != b"[DONE]":
                    self._note(json.loads(data), timeline)
        if not timeline.tokens:
            raise Error(f"{self._url} ended a stream without its usage, so its tokens cannot be counted")
        timeline.finished = time.perf_counter()
        timeline.first_token = timeline.first_token or timeline.finished
        return timeline

    def _note(self, chunk: Mapping[str, Any], timeline: Timeline) -> None:
        if chunk.get("error"):
            raise Error(f"{self._url} failed during an answer: {chunk['error']!s:.500}")
        for choice in chunk.get("choices") or ():
            if choice.get("text") or any(choice.get("delta", {}).get(field) for field in _TEXT_FIELDS):
                timeline.first_token = timeline.first_token or time.perf_counter()
        timeline.tokens = (chunk.get("usage") or {}).get("completion_tokens", timeline.tokens)

    @contextmanager
    def _call(self, path: str, body: Mapping[str, Any] | None) -> Iterator[http.client.HTTPResponse]:
        assert self._host
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            with closing(self._connection(self._host, self._port, timeout=_SILENCE_SECONDS)) as connection:
                connection.request(method, self._base + path, data, self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    raise self._refusal(path, response.status, response.read(1000).decode(errors="replace"))
                yield response
        except (OSError, http.client.HTTPException) as error:
            raise Error(f"no answer from {self._url} ({error}); check that the server runs there") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Error(f"{self._url} does not answer {path} as OpenAI's API does; check --url") from None

    def _refusal(self, path: str, status: int, text: str) -> Error:
        advice = "; give --api-key" if status == 401 else "; pass --until-stop" if "ignore_eos" in text else ""
        return (Busy if status == 429 else Error)(f"{self._url} answered {path} with {status}: {text.strip()}{advice}")


class Requests:
    """The path and the body of each request. The prompts are sent in turn, and a later load goes on with the next."""

    def __init__(self, prompts: Sequence[Prompt], fields: Mapping[str, Any], *, raw: bool) -> None:
        if raw and not all(isinstance(prompt, str) for prompt in prompts):
            raise InvalidArgument("a conversation, a system message or tools need the chat template; leave out --raw")
        self.path = "/completions" if raw else "/chat/completions"
        self._bodies = [{**fields, **({"prompt": prompt} if raw else _chat(prompt))} for prompt in prompts]
        self._made = 0

    def take(self, count: int) -> list[dict[str, Any]]:
        bodies = []
        for index in range(self._made, self._made + count):
            body = self._bodies[index % len(self._bodies)]
            bodies.append(body | {"seed": body["seed"] + index} if body.get("seed", -1) != -1 else body)
        self._made += count
        return bodies


def _chat(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, ChatWithTools):
        return {"messages": as_messages(prompt.messages), "tools": prompt.tools}
    return {"messages": as_messages(prompt)}


def measure(server: Server, requests: Requests, traffic: Traffic) -> dict[str, Any]:
    """Returns the figures of one load. Its throughput is all of its tokens over all of its time."""
    stopping, started = threading.Event(), time.perf_counter()

    def send(body: Mapping[str, Any]) -> Timeline | None:
        try:
            return None if stopping.is_set() else server.time(requests.path, body, stopping)
        except Busy:
            return None

    with ThreadPoolExecutor(traffic.users or traffic.count) as users:
        try:
            futures = []
            arrivals = traffic.arrivals() if traffic.rate else [0.0] * traffic.count
            for arrival, body in zip(arrivals, requests.take(traffic.count), strict=True):
                time.sleep(max(0, started + arrival - time.perf_counter()))
                futures.append(users.submit(send, body))
            timelines = [timeline for future in futures if (timeline := future.result())]
        finally:
            stopping.set()
    return {
        "users": traffic.users,
        "rate": traffic.rate,
        "requests": len(timelines),
        "refused": traffic.count - len(timelines),
        "throughput": sum(timeline.tokens for timeline in timelines) / (time.perf_counter() - started),
        **latencies(timelines),
    }
