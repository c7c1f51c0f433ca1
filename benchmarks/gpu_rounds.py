"""Whole rounds against plain steps, on both runtimes, for a random-weight Qwen3-4B and its drafter.

Random drafts are not accepted, so this gives a round's cost: its ratio to a step is the accepted length at which
drafting breaks even. It prints JSON Lines. `gpu.py` runs it.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import in_torch
import torch
import transformers

import dspark
from dspark import _core
from dspark._requests import Mailbox, Request


def round_milliseconds(engine: _core.Engine, requests: int) -> float:
    """Each round ends with a copy to the host, so the host's clock is enough."""
    params, times = dspark.SamplingParams(max_tokens=500, ignore_eos=True), []
    with Mailbox(engine) as mailbox:
        mailbox.add([Request([index, 1, 2, 3, 4, 5, 6, 7], params) for index in range(requests)])
        while len(times) < 6:
            start = time.perf_counter()
            if sum(delta.stats.rounds > 1 for delta in mailbox.receive()) == requests:
                times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    rehearse = parser.parse_args().rehearse
    device, shape = ("cpu", in_torch.TINY) if rehearse else ("cuda", in_torch.QWEN3_4B)
    with torch.device(device):
        config = transformers.Qwen3Config(**shape.config(shape.layers), tie_word_embeddings=True)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with tempfile.TemporaryDirectory() as target, tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(target)
        in_torch.random_drafter(Path(folder), shape, device)
        drafter = dspark.Drafter.load(folder, device=device, dtype="bfloat16", max_requests=1)
        options = {"drafter": drafter, "schedule": "fixed:7", "device": device, "dtype": "bfloat16", "max_batch": 256}
        runtimes = {"native": dspark.LLM(target, runtime="native", **options), "torch": dspark.LLM(model, **options)}
    for requests in (1, 8) if rehearse else (1, 8, 64, 256):
        for runtime, llm in runtimes.items():
            step, whole = (round_milliseconds(engine, requests) for engine in (llm._new_engine(None), llm.engine))
            row = {"step_ms": step, "round_ms": whole, "break_even_length": whole / step}
            print(json.dumps({"runtime": runtime, "requests": requests, **row}))


if __name__ == "__main__":
    main()
