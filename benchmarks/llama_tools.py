"""llama.cpp's converter, and a server of our own on loopback."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any


def convert(converter: Path, folder: Path, out: Path, kind: str = "f16", *arguments: Any) -> Path:
    command = [sys.executable, converter, folder, "--outfile", out, "--outtype", kind, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{converter} failed:\n{done.stderr[-2000:]}")
    return out


def _call(port: int, path: str, body: Any = None) -> Any:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    with opener.open(urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, headers)) as reply:
        return json.load(reply)


@contextmanager
def listening(program: Path, *arguments: Any) -> Iterator[int]:
    """Starts llama-server, and yields its port once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = list(map(str, [program, "--host", "127.0.0.1", "--port", port, *arguments]))
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                if process.poll() is not None:
                    raise RuntimeError(f"this ended at once: {' '.join(command)}")
                with suppress(OSError):
                    _call(port, "health")
                    break
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


@contextmanager
def server(program: Path, *arguments: Any) -> Iterator[Callable[..., Any]]:
    """Starts llama-server, and yields a function that posts to it."""
    with listening(program, *arguments) as port:
        yield partial(_call, port)
