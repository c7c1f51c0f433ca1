"""The time and memory of one user's round on a CPU, for a random-weight Qwen3-4B and its drafter. Linux.

Random drafts are not accepted, so this gives a round's cost: its ratio to a plain step is the accepted length at which
drafting breaks even. It needs 11 GB of disk, and 14 GB of memory.
"""

import argparse
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import timing

import dspark
from dspark._generation.llm import pipeline_of


def write(target: Path, drafter: Path, rehearse: bool) -> None:
    import random_models

    shape = random_models.TINY if rehearse else random_models.QWEN3_4B
    random_models.write_target(target, shape, "cpu")
    random_models.write_drafter(drafter, shape, "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--rehearse", action="store_true", help="with tiny shapes")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as target, tempfile.TemporaryDirectory() as drafter:
        # In another process, whose memory does not count.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(write, Path(target), Path(drafter), args.rehearse).result()
        sizes = [Path(folder, "model.safetensors").stat().st_size for folder in (target, drafter)]
        llm = dspark.LLM(target, drafter=drafter, device="cpu", dtype=args.dtype)
    timing.announce(pipeline_of(llm).model.backend)
    step = timing.round_ms(pipeline_of(llm).new_engine(None), 1)["round"]
    print(f"plain: {step:.0f} ms")
    for schedule in ("fixed:3", "fixed:7"):
        spent = timing.round_ms(pipeline_of(llm).new_engine(schedule), 1)
        phases = ", ".join(f"{name} {ms:.0f} ms" for name, ms in spent.items())
        print(f"{schedule}: {phases}; it breaks even at {spent['round'] / step:.2f}")
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"peak memory {peak / 1e6:.0f} MB; weights {sizes[0] / 1e6:.0f} MB and {sizes[1] / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
