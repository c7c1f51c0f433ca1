"""dspark beside llama.cpp on the same GGUF files and threads: steps, prefill, perplexity, memory and start-up.

The two take turns. dspark is timed through its engine, with sampling, and llama.cpp over `llama_decode` alone.
llama.cpp runs each job with flash attention on and off, and the faster counts.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import llama_steps
import numpy as np
import timing
from llama_steps import Row
from numpy.typing import NDArray

import dspark
from dspark._generation.engine import Request
from dspark._generation.llm import pipeline_of
from dspark._generation.pipeline import Pipeline

TEXT = "\n".join(text for _, text in sorted(topics.items()))
"""Python's language reference is a long, fixed text that every installation has."""
CHUNK = 512


@dataclass(frozen=True)
class Job:
    """`users` prompts of `context` tokens each, and then `steps` steps of `rows` rows for each user."""

    name: str
    users: int = 1
    context: int = 64
    rows: int = 1
    steps: int = 8
    """With none, it is the prompt that is timed."""


JOBS = [
    Job("Plain decoding, one user", steps=24),
    Job("A step of 2 rows", rows=2),
    Job("A step of 4 rows", rows=4),
    Job("A step of 8 rows", rows=8),
    Job("Prefill of 512 tokens", context=512, steps=0),
    Job("A step of 32 users", users=32, context=8, steps=6),
]


def time_dspark(pipeline: Pipeline, job: Job, text: Sequence[int]) -> float:
    """Returns the median seconds of a step. A bias makes the model repeat one token, so copied drafts all pass."""
    repeated = text[0]
    prompts = [[*text[user:][: job.context - 4], *[repeated] * 4] for user in range(job.users)]
    bias = {repeated: 100.0} if job.rows > 1 else {}
    params = dspark.SamplingParams(temperature=0, max_tokens=400 if job.steps else 1, ignore_eos=True, logit_bias=bias)
    engine = pipeline.new_engine(f"fixed:{job.rows - 1}" if job.rows > 1 else None, cost=dspark.CostTable([1], [1]))
    seconds: list[float] = []
    with engine.caller("inline") as caller:
        caller.add([Request(prompt, params) for prompt in prompts])
        started = time.perf_counter()
        if not job.steps:
            while not caller.receive():
                pass
            return time.perf_counter() - started
        while len(seconds) < job.steps:
            started = time.perf_counter()
            deltas = caller.receive()
            if [len(delta.token_ids) for delta in deltas if delta.stats.rounds > 1] == [job.rows] * job.users:
                seconds.append(time.perf_counter() - started)
            elif not caller.unfinished:
                raise RuntimeError(f"the engine did not run enough steps of this size: {job}")
    return statistics.median(seconds)


def time_llama(context: llama_steps.Context, job: Job, text: Sequence[int]) -> float:
    def step(positions: range, *, is_prompt: bool) -> float:
        users = range(job.users)
        context.prepare(
            [Row(text[user + at], at, user, not is_prompt or at == positions[-1]) for user in users for at in positions]
        )
        started = time.perf_counter()
        context.decode()
        return time.perf_counter() - started

    context.clear()
    prefill = step(range(job.context), is_prompt=True)
    starts = range(job.context, job.context + job.steps * job.rows, job.rows)
    return statistics.median([step(range(at, at + job.rows), is_prompt=False) for at in starts] or [prefill])


def compare(pipeline: Pipeline, peer: llama_steps.Model, job: Job, text: Sequence[int], turns: int) -> str:
    with ExitStack() as stack:
        room = {"users": job.users, "tokens": max(256, job.context)}
        contexts = [stack.enter_context(peer.context(flash=flash, **room)) for flash in (True, False)]
        best = min(contexts, key=lambda context: time_llama(context, job, text))
        times = [(time_dspark(pipeline, job, text), time_llama(best, job, text)) for _ in range(turns)]
    ours, theirs = (1000 * statistics.median(each) for each in zip(*times, strict=True))
    ratios = [theirs / ours for ours, theirs in times]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return f"| {job.name} | {ours:.1f} | {theirs:.1f} | {statistics.median(ratios):.2f} | {spread} |"


def cost_of_verifying(pipeline: Pipeline, text: Sequence[int], turns: int) -> str:
    """Times a step of 4 rows against a plain one, in short turns, since the memory's speed wanders."""
    plain, four_rows = Job("plain", context=8, steps=3), Job("4 rows", context=8, rows=4, steps=3)
    ratios = [time_dspark(pipeline, four_rows, text) / time_dspark(pipeline, plain, text) for _ in range(3 * turns)]
    return (
        f"A step of 4 rows costs {statistics.median(ratios):.2f} plain steps ({min(ratios):.2f} to {max(ratios):.2f})."
    )


def surprise(logits: NDArray[np.float32], token: int) -> float:
    shifted = logits.astype(np.float64) - logits.max()
    return float(np.log(np.exp(shifted).sum()) - shifted[token])


def perplexities(llm: dspark.LLM, peer: llama_steps.Model, chunks: Sequence[Sequence[int]]) -> tuple[float, float]:
    """Returns dspark's and llama.cpp's. As in `llama-perplexity`, only the second half of each chunk is scored."""
    half, ours, theirs = CHUNK // 2, [], []

    def following(chunk: Sequence[int]) -> dspark.SamplingParams:
        remaining = iter(chunk[half:])

        def score_and_force(_: object, logits: NDArray[np.float32]) -> NDArray[np.float32]:
            token = next(remaining)
            ours.append(surprise(logits, token))
            return np.where(np.arange(len(logits)) == token, 0, -np.inf).astype(np.float32)

        return dspark.SamplingParams(
            temperature=0, max_tokens=half, ignore_eos=True, logits_processors=[score_and_force]
        )

    plain = pipeline_of(llm).new_engine(None)
    list(plain.caller("inline").run([Request(chunk[:half], following(chunk)) for chunk in chunks], len(chunks)))
    with peer.context(flash=True) as context:
        for chunk in chunks:
            context.clear()
            context.prepare([Row(token, at, needs_logits=at >= half - 1) for at, token in enumerate(chunk[:-1])])
            context.decode()
            theirs += [surprise(context.logits(at - 1), chunk[at]) for at in range(half, CHUNK)]
    assert len(ours) == len(theirs)
    return math.exp(statistics.fmean(ours)), math.exp(statistics.fmean(theirs))


def run_command(file: Path, threads: int, tokens: int) -> tuple[float, int, int]:
    """Runs `dspark generate`, and returns its seconds, its peak memory in bytes, and the tokens in its KV cache."""
    # The child reports its own peak, since the one that the kernel gives its parent starts from the parent's size.
    report = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    options = ["--model", file, "--threads", threads, "--device", "cpu", "--max-tokens", tokens, "--json"]
    program = [sys.executable, "-c", f"from dspark._cli import main; main(); {report}", "generate"]
    started = time.perf_counter()
    done = subprocess.run([*program, *map(str, options), "Why is the sky blue?"], check=True, capture_output=True)
    seconds, (answer, peak_kb) = time.perf_counter() - started, map(json.loads, done.stdout.splitlines())
    return seconds, 1024 * peak_kb, answer["prompt_tokens"] + len(answer["token_ids"])


def measure(file: Path, args: argparse.Namespace) -> None:
    print(f"\n{file.name}\n\n| Job | dspark, ms | llama.cpp, ms | Ratio | Range |\n|---|---|---|---|---|")
    with ExitStack() as stack:
        options = {"drafter": "copy", "device": "cpu", "threads": args.threads, "prefix_cache": False}
        llm = stack.enter_context(dspark.LLM(file, **options))
        pipeline, peer = pipeline_of(llm), stack.enter_context(llama_steps.Model.open(file, args.threads))
        text, token_bytes = llm.tokenizer.encode(TEXT), pipeline.model.target.token_bytes
        for job in [JOBS[number] for number in args.jobs] if args.jobs else JOBS:
            print(compare(pipeline, peer, job, text, args.turns), flush=True)
        floor = pipeline.model.backend.time_reading(file.stat().st_size, 10)
        print(f"\n{cost_of_verifying(pipeline, text, args.turns)}")
        print(f"Reading as many bytes as the file has takes {1000 * floor:.1f} ms.")
        if args.chunks:
            ours, theirs = perplexities(llm, peer, [text[CHUNK * index :][:CHUNK] for index in range(args.chunks)])
            print(f"Perplexity is {ours:.4f}, and llama.cpp's {theirs:.4f}: {ours / theirs - 1:+.2%}.")
    seconds = statistics.median(run_command(file, args.threads, 1)[0] for _ in range(3))
    _, peak, tokens = run_command(file, args.threads, 128)
    size, cache = file.stat().st_size, tokens * token_bytes
    print(f"`dspark generate` takes {seconds:.2f} s to write one token and end.")
    print(f"Its peak is the file's {size / 1e6:.0f} MB, {cache / 1e6:.0f} MB of KV cache", end=" ")
    print(f"and {(peak - size - cache) / 1e6:.0f} MB more.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="GGUF_FILE")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--jobs", type=int, nargs="+", choices=range(len(JOBS)), help="places in JOBS (default: all)")
    parser.add_argument("--chunks", type=int, default=16, help=f"of {CHUNK} tokens, for perplexity (default: 16)")
    args = parser.parse_args()
    timing.announce()
    for file in args.files:
        measure(file, args)


if __name__ == "__main__":
    main()
