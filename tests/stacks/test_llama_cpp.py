"""llama.cpp converts our exports and decodes with them: the outside proof of our layer numbers and block layout."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import dspark
from dspark._prompts import SAMPLE_PROMPTS

SOURCE = Path(os.environ["LLAMA_CPP"])
TOKENS = 96


def convert(folder, out, *arguments):
    command = [
        sys.executable,
        SOURCE / "convert_hf_to_gguf.py",
        folder,
        "--outfile",
        out,
        "--outtype",
        "f16",
        *arguments,
    ]
    subprocess.run(command, check=True)
    return out


@contextmanager
def server(*arguments):
    """Yields a function that posts to a llama-server of our own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(path, body=None):
        data = body and json.dumps(body).encode()
        with opener.open(
            urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, {"Content-Type": "application/json"})
        ) as reply:
            return json.load(reply)

    with subprocess.Popen(
        [SOURCE / "build/bin/llama-server", "--host", "127.0.0.1", "--port", str(port), *arguments]
    ) as process:
        try:
            while True:
                assert process.poll() is None, "llama-server ended"
                with suppress(OSError):
                    call("health")
                    break
                time.sleep(0.2)
            yield call
        finally:
            process.terminate()


@pytest.mark.parametrize("form", ["deepspec", "speculators"])
def test_its_accepted_length_is_ours(smol_folder, exports, tmp_path, form):
    llm = dspark.LLM(drafter=exports[form], schedule="fixed:7")
    prompts = [llm._text.encode_chat(prompt) for prompt in SAMPLE_PROMPTS]
    answers = llm.generate(prompts, dspark.SamplingParams(temperature=0, max_tokens=TOKENS))
    ours = dspark._results.total(answer.stats for answer in answers).accepted_length

    target = convert(smol_folder, tmp_path / "target.gguf")
    drafter = convert(exports[form], tmp_path / "drafter.gguf", "--target-model-dir", smol_folder)
    drafting = ["-md", drafter, "--spec-type", "draft-dspark", "--spec-draft-n-max", "7", "--spec-draft-p-min", "0"]
    with server("-m", target, "--parallel", "1", *drafting) as call:
        settings = {"n_predict": TOKENS, "temperature": 0, "cache_prompt": False}
        timings = [call("completion", {"prompt": prompt, **settings})["timings"] for prompt in prompts]
    emitted = sum(each["predicted_n"] - 1 for each in timings)
    theirs = emitted / (emitted - sum(each["draft_n_accepted"] for each in timings))
    print(f"{form}: accepted length {theirs:.3f} in llama.cpp, {ours:.3f} in dspark")
    assert ours > 1.5 and theirs == pytest.approx(ours, rel=0.1)
