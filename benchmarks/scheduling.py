"""Whether `auto` is ever slower: against plain decoding and every fixed length, and in its worst cases."""

import itertools
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import timing
import torch
from safetensors.torch import load_file, save_file

import dspark
from dspark._generation.engine import Request
from dspark._generation.llm import pipeline_of
from dspark._loading.drafters import BUNDLED, BUNDLED_TARGET
from dspark._measuring.bench import load
from dspark._measuring.bench.simulation import Simulation
from dspark._measuring.profile import profile

SCHEDULES = {"plain": None, **{f"fixed:{n}": f"fixed:{n}" for n in range(1, 8)}, "auto": "auto"}
SAMPLING = {"greedy": {"temperature": 0}, "seeded": {"seed": 0}, "unseeded": {}}
PARTS = ("loads", "useless", "long", "simulation")


def requests(prompts: list[list[int]], params: dspark.SamplingParams) -> Callable[[int], Request]:
    return lambda index: Request(
        prompts[index % len(prompts)], replace(params, seed=None if params.seed is None else index)
    )


def warm(llm: dspark.LLM, names: Any, prompts: list[list[int]]) -> dict[str, Any]:
    """Engines that have the prompts cached, so that reading them does not blur the differences."""
    engines = {name: pipeline_of(llm).new_engine(SCHEDULES[name]) for name in names}
    for engine in engines.values():
        list(
            engine.caller("inline").run((Request(prompt, dspark.SamplingParams(max_tokens=1)) for prompt in prompts), 1)
        )
    return engines


def throughputs(engines: dict[str, Any], users: int, count: int, request: Callable[[int], Request]) -> dict[str, float]:
    rows = load.compare(engines, load.Traffic(count, users, drains=False), request)
    return {row["schedule"]: row["throughput"] for row in rows}


def report(label: str, speeds: dict[str, float]) -> None:
    best = max((name for name in speeds if name != "auto"), key=speeds.__getitem__)
    figures = " ".join(f"{name}={speed:.1f}" for name, speed in speeds.items())
    print(f"{label}: {figures}; auto is {speeds['auto'] / speeds[best]:.3f} of {best}", flush=True)


def useless_drafter(source: Path, folder: Path) -> Path:
    """As dear and as confident as the real one, but it proposes rare tokens and never copies."""
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    tensors["d2t"] = torch.full_like(tensors["d2t"], 40_000)
    tensors["copy_head.output_proj.bias"][0] = -100
    save_file(tensors, folder / "model.safetensors")
    return folder


def main() -> None:
    parser = timing.parser(__doc__, limit=3)
    parser.add_argument("--users", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default=BUNDLED_TARGET)
    parser.add_argument("--lengths", type=int, nargs="+", default=range(1, 8), help="the fixed lengths to try")
    parser.add_argument("--sampling", nargs="+", choices=SAMPLING, default=["seeded", "unseeded"])
    parser.set_defaults(max_tokens=48)
    args = parser.parse_args()
    timing.announce()
    llm = dspark.LLM(args.model, drafter=args.drafter)
    mixed = itertools.chain.from_iterable(zip(*timing.prompt_sets(args).values(), strict=False))
    prompts = [llm.tokenizer.encode_chat(prompt) for prompt in mixed]
    unseeded = dspark.SamplingParams(max_tokens=args.max_tokens, ignore_eos=True)
    seeded = replace(unseeded, seed=0)

    if "loads" in args.parts:
        engines = warm(llm, ["plain", *(f"fixed:{length}" for length in args.lengths), "auto"], prompts)
        for name, users in itertools.product(args.sampling, args.users):
            params = replace(unseeded, **SAMPLING[name])
            # With few users the schedules are close, so it takes more text to tell them apart.
            count = len(prompts) * (2 if users <= 2 else 1) + users - 1
            report(f"{name}, {users} users", throughputs(engines, users, count, requests(prompts, params)))
    if "useless" in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            source = BUNDLED if args.drafter == "auto" else Path(args.drafter)
            engines = warm(
                dspark.LLM(drafter=useless_drafter(source, Path(folder, "drafter"))), ("plain", "auto"), prompts
            )
        for users in (1, 8):
            report(f"useless drafter, {users} users", throughputs(engines, users, 8 + users, requests(prompts, seeded)))
    if "long" in args.parts:
        args.limit = 80
        text = "\n\n".join(str(prompt) for each in timing.prompt_sets(args).values() for prompt in each)
        long = llm.tokenizer.encode_chat(f"{text}\n\nWrite about the themes of these questions.")
        long = [long[:3960] + long[-40:]]
        engines = warm(llm, ("plain", "auto"), long)
        for users in (1, 4):
            report(
                f"{len(long[0])} tokens of context, {users} users",
                throughputs(engines, users, 4 + users, requests(long, seeded)),
            )
    if "simulation" in args.parts:
        names = ("plain", "fixed:1", "fixed:7", "auto")
        table, simulation = (
            profile(pipeline_of(llm), 20, 1000, lambda *_: None),
            Simulation(pipeline_of(llm), prompts, seeded),
        )
        real = {name: pipeline_of(llm).new_engine(SCHEDULES[name], prefix_cache=False) for name in names}
        simulated = {name: simulation.engine(table, SCHEDULES[name], llm.max_batch) for name in names}
        for users in (1, 4, 16):
            count = len(prompts) + users - 1
            measured = throughputs(real, users, count, requests(prompts, seeded))
            predicted = throughputs(simulated, users, count, simulation.request)
            print(
                f"simulated over measured, {users} users:",
                *(f"{name}={predicted[name] / measured[name]:.2f}" for name in names),
                flush=True,
            )


if __name__ == "__main__":
    main()
