"""What HTTP costs, and `dspark serve` beside llama-server. The client runs on the same cores as the server."""

import argparse
import contextlib
import itertools
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import llama_tools
import timing

import dspark
from dspark._generation.engine import Request
from dspark._generation.llm import pipeline_of
from dspark._loading.drafters import BUNDLED_TARGET
from dspark._measuring.bench import remote
from dspark._measuring.bench.load import Traffic
from dspark._server import app, running
from dspark._server.settings import ServerSettings
from dspark._text.prompts import SAMPLE_PROMPTS

Contender = Callable[[Sequence[Any], int], float]
"""Returns the throughput with which that many users get their answers to the prompts."""

LLAMA_SETTINGS = [
    "-fa on",
    "-fa off",
    "-fa on --kv-unified",
    "-fa on --spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3",
]


def load(url: str, prompts: Sequence[Any], users: int, max_tokens: int) -> float:
    requests = remote.Requests(prompts, {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}, raw=False)
    return remote.measure(remote.Server(url, None), requests, Traffic(len(prompts), users))["throughput"]


@contextlib.contextmanager
def served(llm: dspark.LLM) -> Iterator[str]:
    """Yields the URL of a server on this very engine, so that both ways of calling it share what it has learned."""
    server = running.server_for(app.build_app(pipeline_of(llm), ServerSettings(served_model_name="model")))
    with running.bind("127.0.0.1", 0, may_be_public=False) as listener:
        listener.listen()
        url, thread = running.url_of(listener), threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def take_turns(contenders: Mapping[str, Contender], batches: Sequence[Sequence[Any]], users: int) -> None:
    """Prints each contender's median throughput, and the median of its ratios to the first."""
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    for turn, prompts in enumerate(batches):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            speeds[name].append(contenders[name](prompts, users))
    first = next(iter(speeds.values()))
    for name, own in speeds.items():
        ratios = sorted(ours / theirs for ours, theirs in zip(own, first, strict=True))
        spread = f"{statistics.median(ratios):.3f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"{users:3} users  {name:14} {statistics.median(own):7.1f} tokens/s  {spread}", flush=True)


def main(args: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    client = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
    # Without a peer, this one engine gets each prompt twice, and the second time must not be free.
    llm = dspark.LLM(args.model, drafter=args.drafter, prefix_cache=bool(args.llama_server))
    params = dspark.SamplingParams(max_tokens=args.max_tokens, temperature=0, ignore_eos=True)

    def over_http(url: str, max_tokens: int = args.max_tokens) -> Contender:
        return lambda prompts, users: client.submit(load, url, prompts, users, max_tokens).result()

    def in_process(prompts: Sequence[Any], users: int) -> float:
        requests, start = [Request(llm.tokenizer.encode_chat(each), params) for each in prompts], time.perf_counter()
        return len(list(llm.engine.caller().run(requests, users))) * args.max_tokens / (time.perf_counter() - start)

    @contextlib.contextmanager
    def llama_server(setting: str, users: int) -> Iterator[str]:
        threads = ["-t", args.threads, "-tb", args.threads]
        options = ["-m", args.model, "-np", users, "-c", 1024 * users, *threads, *setting.split()]
        with llama_tools.listening(args.llama_server, *options) as port:
            yield f"http://127.0.0.1:{port}"

    def trial(setting: str, users: int) -> float:
        with llama_server(setting, users) as url:
            over_http(url, 2)(SAMPLE_PROMPTS[:1], 1)
            return over_http(url, 32)(SAMPLE_PROMPTS[: max(users, 2)], users)

    timing.announce()
    ours = over_http(stack.enter_context(served(llm)))
    prompts = itertools.cycle(itertools.chain(*zip(*timing.prompt_sets(args).values(), strict=True)))
    for users in args.users:
        batches = [list(itertools.islice(prompts, max(users, 3))) for _ in range(args.turns)]
        ours((SAMPLE_PROMPTS * users)[: max(users, 2)], users)
        if not args.llama_server:
            take_turns({"in process": in_process, "over HTTP": ours}, batches, users)
            continue
        best = max(LLAMA_SETTINGS, key=lambda setting: trial(setting, users))
        print(f"llama-server is fastest with {best}")
        with llama_server(best, users) as url:
            over_http(url, 2)(SAMPLE_PROMPTS[:1], 1)
            take_turns({"llama-server": over_http(url), "dspark serve": ours}, batches, users)


if __name__ == "__main__":
    parser = timing.parser(__doc__, limit=32)
    parser.add_argument("--model", default=BUNDLED_TARGET)
    parser.add_argument("--users", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--llama-server", type=Path, help="compare with this program, on the GGUF file of --model")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="llama-server's (default: every processor)")
    with contextlib.ExitStack() as stack:
        main(parser.parse_args(), stack)
