"""Whole rounds against plain steps, on both runtimes, for a random-weight Qwen3-4B and its drafter.

Random drafts are not accepted, so this gives a round's cost: its ratio to a step is the accepted length at which
drafting breaks even. It prints JSON Lines. `gpu.py` runs it.
"""

import argparse
import json
import tempfile
from pathlib import Path

import random_models
import timing
import torch
import transformers

import dspark
from dspark._generation.llm import pipeline_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    rehearse = parser.parse_args().rehearse
    device, shape = ("cpu", random_models.TINY) if rehearse else ("cuda", random_models.QWEN3_4B)
    with tempfile.TemporaryDirectory() as target, tempfile.TemporaryDirectory() as folder:
        random_models.write_target(Path(target), shape, device)
        model = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.bfloat16).to(device)
        random_models.write_drafter(Path(folder), shape, device)
        drafter = dspark.Drafter.load(folder, device=device, dtype="bfloat16", max_requests=1)
        options = {"drafter": drafter, "schedule": "fixed:7", "device": device, "dtype": "bfloat16", "max_batch": 256}
        runtimes = {"native": dspark.LLM(target, runtime="native", **options), "torch": dspark.LLM(model, **options)}
    for requests in (1, 8) if rehearse else (1, 8, 64, 256):
        for runtime, llm in runtimes.items():
            step, whole = (
                timing.round_ms(each, requests)["round"] for each in (pipeline_of(llm).new_engine(None), llm.engine)
            )
            row = {"step_ms": step, "round_ms": whole, "break_even_length": whole / step}
            print(json.dumps({"runtime": runtime, "requests": requests, **row}))


if __name__ == "__main__":
    main()
