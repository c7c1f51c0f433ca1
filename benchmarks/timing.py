"""What the benchmarks share. Contenders take turns within one run, so only ratios mean much."""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from dspark import SamplingParams, _core
from dspark._generation.engine import Engine, Request
from dspark._loading import machine
from dspark._text.messages import Conversation
from dspark._text.prompts import read_prompts

_PHASES = ("draft", "target", "commit")


def parser(description: str | None, limit: int) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("sets", nargs="+", type=Path, metavar="PROMPT_FILE")
    made.add_argument("--limit", type=int, default=limit, help="prompts from each file (default: %(default)s)")
    made.add_argument("--max-tokens", type=int, default=128)
    made.add_argument("--drafter", default="auto")
    return made


def prompt_sets(args: argparse.Namespace) -> dict[str, list[Conversation]]:
    """Prompts spread evenly through each file, which may be sorted by topic."""
    sets = {path.stem: read_prompts(path) for path in args.sets}
    return {name: prompts[:: max(1, len(prompts) // args.limit)][: args.limit] for name, prompts in sets.items()}


def announce(device: _core.Device | None = None) -> None:
    print(machine.describe(device or _core.Device("cpu", "auto", None)), flush=True)


def medians(contenders: Mapping[str, Callable[[], object]], turns: int, calls: int = 1) -> dict[str, float]:
    """Each contender's median seconds for a call. A turn opens with a call that is not timed."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns):
        for name, call in contenders.items():
            call()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def round_ms(engine: Engine, requests: int) -> dict[str, float]:
    """The median of a round and of its phases, with a short context.

    Each round ends with a copy to the host, so the host's clock is enough for the whole.
    """
    params, rounds = SamplingParams(max_tokens=500, ignore_eos=True), []
    with engine.caller("inline") as caller:
        caller.add([Request([index, 1, 2, 3, 4, 5, 6, 7], params) for index in range(requests)])
        while len(rounds) < 6:
            before, start = engine.usage(), time.perf_counter()
            if sum(delta.stats.rounds > 1 for delta in caller.receive()) == requests:
                whole, after = time.perf_counter() - start, engine.usage()
                phases = {name: after[f"{name}_seconds"] - before[f"{name}_seconds"] for name in _PHASES}
                rounds.append({"round": whole, **phases})
    return {name: 1000 * statistics.median(each[name] for each in rounds) for name in rounds[0]}
