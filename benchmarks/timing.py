"""What the benchmarks share. Contenders take turns within one run, so only ratios mean much."""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from dspark import _core, _machine
from dspark._chat import Conversation
from dspark._prompts import read_prompts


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


def announce() -> None:
    print(_machine.describe(_core.Device("cpu", "auto", None)), flush=True)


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
