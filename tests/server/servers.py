"""Real servers on loopback: in a thread, around an `LLM` that the test holds, or as the command's own process."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import threading
import time

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from dspark._generation.llm import pipeline_of
from dspark._server import app, running
from dspark._server.settings import ServerSettings

MODEL = "smol"


class Clients:
    """OpenAI's own client, and a plain one."""

    def __init__(self, url, api_key=None):
        self.url, self.port = url, int(url.rpartition(":")[2])
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=300, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=api_key or "none", max_retries=0)

    def chat(self, content="Hello", **fields):
        return self.openai.chat.completions.create(**{"model": MODEL, "messages": [user(content)], **fields})

    def complete(self, prompt, **fields):
        return self.openai.completions.create(model=MODEL, prompt=prompt, **fields)

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}

    def send_raw(self, body, path="/v1/chat/completions", length=None):
        """Sends a request, and returns its socket with the reply unread."""
        connection = socket.create_connection(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nConnection: close\r\n"
        connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body)
        return connection

    def close(self):
        self.http.close()
        self.openai.close()


def user(content):
    return {"role": "user", "content": content}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextlib.contextmanager
def serving(llm, **settings):
    server = running.server_for(app.build_app(pipeline_of(llm), ServerSettings(served_model_name=MODEL, **settings)))
    with running.bind("127.0.0.1", 0, may_be_public=False) as listener:
        listener.listen()
        clients = Clients(running.url_of(listener), settings.get("api_key"))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            wait_until(lambda: server.started)
            yield clients
        finally:
            clients.close()
            server.should_exit = server.force_exit = True
            thread.join()


@contextlib.contextmanager
def serve_command(*arguments, api_key=None):
    """Yields the process, whose stderr is its log, and clients for it."""
    command = [sys.executable, "-m", "dspark", "serve", "--port", "0", "--served-model-name", MODEL, *arguments]
    environment = os.environ | ({"DSPARK_API_KEY": api_key} if api_key else {})
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.search(r" at (http://\S+)$", line)))
            with contextlib.closing(Clients(url, api_key and api_key.strip())) as clients:
                yield process, clients
        finally:
            process.kill()
