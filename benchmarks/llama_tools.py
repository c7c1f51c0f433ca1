"""llama.cpp's converter, and a server of our own on loopback."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


def convert(converter: Path, folder: Path, out: Path, kind: str = "f16", *arguments: Any) -> Path:
    command = [sys.executable, converter, folder, "--outfile", out, "--outtype", kind, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{converter} failed:\n{done.stderr[-2000:]}")
    return out


@contextmanager
def server(program: Path, *arguments: Any) -> Iterator[Callable[..., Any]]:
    """Yields a function that posts to it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(path: str, body: Any = None) -> Any:
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        with opener.open(urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, headers)) as reply:
            return json.load(reply)

    command = list(map(str, [program, "--host", "127.0.0.1", "--port", port, *arguments]))
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                if process.poll() is not None:
                    raise RuntimeError(f"this ended at once: {' '.join(command)}")
                with suppress(OSError):
                    call("health")
                    break
                time.sleep(0.1)
            yield call
        finally:
            process.terminate()
