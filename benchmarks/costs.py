"""What dspark's own work costs on a CPU: steps of various shapes, memory, starting up, and sharing the cores. Linux."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

import timing

import dspark
from dspark._generation.engine import Caller, Request
from dspark._generation.llm import pipeline_of
from dspark._loading import drafters, hub
from dspark._text.prompts import SAMPLE_PROMPTS

GREEDY = dspark.SamplingParams(temperature=0, max_tokens=128, ignore_eos=True)
COMMAND = [sys.executable, "-m", "dspark", "generate", SAMPLE_PROMPTS[1], "--temperature", "0", "--ignore-eos"]


def step_seconds(llm: dspark.LLM, shapes: Sequence[tuple[int, int, int]]) -> list[float]:
    """The target's median time for each (users, rows of each, context). They take turns."""
    text = pipeline_of(llm).encode(" ".join(SAMPLE_PROMPTS) * 40)
    running = []
    for users, rows, context in shapes:
        engine = pipeline_of(llm).new_engine(f"fixed:{rows - 1}" if rows > 1 else None)
        list(engine.caller("inline").run([Request(text[:context], dspark.SamplingParams(max_tokens=1))], 1))
        caller = engine.caller("inline")
        caller.add([Request(text[:context], dspark.SamplingParams(max_tokens=400, ignore_eos=True))] * users)
        while engine.usage()["waiting"] or not all(delta.stats.rounds for delta in caller.receive()):
            caller.receive()
        running.append((engine, caller))

    def step(engine: Any, caller: Caller) -> float:
        before = engine.usage()["target_seconds"]
        caller.receive()
        return engine.usage()["target_seconds"] - before

    turns = [[step(*each) for each in running] for _ in range(25)]
    return list(map(statistics.median, zip(*turns, strict=True)))


def overhead(llm: dspark.LLM) -> float:
    """The share of one user's rounds that is not the target's pass."""
    totals = dict.fromkeys(("draft_seconds", "commit_seconds", "target_seconds"), 0.0)
    for prompt in SAMPLE_PROMPTS:
        deltas = llm.stream(prompt, GREEDY)
        next(deltas)
        before, _, after = llm.engine.usage(), list(deltas), llm.engine.usage()
        totals = {name: total + after[name] - before[name] for name, total in totals.items()}
    return 1 - totals["target_seconds"] / sum(totals.values())


def cold_start(command: Sequence[str]) -> tuple[float, int]:
    """The seconds to the first token, and the peak resident bytes."""
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read()
        return seconds, os.wait4(process.pid, 0)[2].ru_maxrss * 1024


def speeds(command: Sequence[str], copies: int) -> list[float]:
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*command, "--max-tokens", "400"], **options) for _ in range(copies)]
    return [float(re.search(r"([\d.]+) tokens/s", process.communicate()[1])[1]) for process in processes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="auto")
    dtype = parser.parse_args().dtype
    command = [*COMMAND, "--device", "cpu", "--dtype", dtype]
    timing.announce()
    seconds, peaks = zip(*(cold_start(command) for _ in range(3)), strict=True)
    alone, together = speeds(command, 1), speeds(command, 2)
    llm = dspark.LLM(device="cpu", dtype=dtype)
    files = [
        *hub.resolve(llm.model, "model").glob("*.safetensors"),
        drafters.BUNDLED / "model.safetensors",
    ]
    weights, cache = sum(file.stat().st_size for file in files), 320 * pipeline_of(llm).model.target.token_bytes
    print(f"first token after {statistics.median(seconds):.2f} s")
    print(f"peak memory {max(peaks) / 1e6:.0f} MB; weights {weights / 1e6:.0f} MB, cache {cache / 1e6:.0f} MB")
    print(f"two copies at once keep {min(together) / alone[0]:.2f} of the speed")
    print(f"drafting, scheduling and accepting: {overhead(llm):.1%} of a round")
    shapes = [(1, 1, 100), (1, 8, 100), (1, 1, 400), (1, 1, 4000), (3, 1, 100), (30, 1, 100)]
    for (users, rows, context), spent in zip(shapes, step_seconds(llm, shapes), strict=True):
        print(f"{users} users, {rows} rows each, {context} tokens of context: {1000 * spent:.1f} ms")


if __name__ == "__main__":
    main()
