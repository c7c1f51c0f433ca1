"""llama.cpp's converter, and a server of our own on loopback."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any


def convert(
    converter: Path, folder: Path, out: Path, kind: str = "f16", *arguments: Any, python_options: Sequence[str] = ()
) -> Path:
    command = [sys.executable, *python_options, converter, folder, "--outfile", out, "--outtype", kind, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{converter} failed:\n{done.stderr[-2000:]}")
    return out


WITH_ANY_TOKENIZER = """
import pathlib, runpy, sys
del sys.argv[0]
source = pathlib.Path(sys.argv[0]).parent
sys.path[:0] = [str(source), str(source / "gguf-py")]
from conversion import base, gemma, llama, qwen
base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
for kind in (base.TextModel, gemma.Gemma3Model, gemma.Gemma4Model, llama.LlamaModel, qwen.Qwen3MoeModel):
    kind.set_vocab = base.TextModel._set_vocab_gpt2
runpy.run_path(sys.argv[0], run_name="__main__")
"""
"""The converter takes only the tokenizers of models that it knows. This changes that, and nothing about the weights."""


def convert_random_model(converter: Path, model: Any, folder: Path, kind: str, *arguments: Any) -> Path:
    """Saves a transformers model in `folder` with a tokenizer of single bytes, and converts it."""
    import tokenizers
    import transformers

    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĠĠ"]
    raw = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, [("Ġ", "Ġ")]))
    raw.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    template = "{{ messages[-1].content }}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=raw, chat_template=template).save_pretrained(folder)
    model.save_pretrained(folder)
    if model.config.model_type.startswith("qwen3_5") and not hasattr(model, "mtp"):
        arguments += ("--no-mtp",)
    return convert(
        converter, folder, folder / f"{kind}.gguf", kind, *arguments, python_options=["-c", WITH_ANY_TOKENIZER]
    )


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


def next_token_logprobs(program: Path, file: Path, prompts: Sequence[Sequence[int]]) -> list[dict[int, float]]:
    """Returns what llama-server, with keys and values in float32, gives the 20 likeliest tokens after each prompt."""
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", 1, "--no-warmup"]
    # The bias lets it sample a token that is text by itself. The probabilities are those before the bias.
    settings = {"n_predict": 1, "n_probs": 20, "cache_prompt": False, "logit_bias": [[32, 1000]]}
    with server(program, "-m", file, "--parallel", "1", *exact) as call:
        replies = [call("completion", {"prompt": prompt, **settings})["completion_probabilities"] for prompt in prompts]
    return [{each["id"]: each["logprob"] for each in reply["top_logprobs"]} for (reply,) in replies]
