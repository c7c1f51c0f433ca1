"""The commands that serve an exported drafter."""

import json
import shlex
from pathlib import Path

from dspark._drafters import Layout
from dspark._vllm import METHOD


def serving(form: str, layout: Layout, folder: Path, model: str) -> dict[str, str]:
    """For each engine that can run it."""
    drafter, target, drafts = shlex.quote(str(folder)), shlex.quote(model), layout.num_drafts
    is_plain = layout.head == "vanilla"
    config = {"method": "dspark" if is_plain else METHOD, "model": str(folder), "num_speculative_tokens": drafts}
    commands = {"vLLM": f"vllm serve {target} --speculative-config {shlex.quote(json.dumps(config))}"}
    if form == "deepspec" and layout.head and not layout.is_gemma:
        commands["SGLang"] = (
            f"python -m sglang.launch_server --model-path {target} --speculative-algorithm DSPARK "
            f"--speculative-draft-model-path {drafter}"
        )
        if layout.confidence_reads_markov is not None:
            commands["SGLang"] += f" --speculative-dspark-confidence-sts-path {drafter}/calibration.json"
    if is_plain:
        commands["llama.cpp"] = (
            f"python convert_hf_to_gguf.py {drafter} --target-model-dir TARGET_FOLDER --outfile drafter.gguf && "
            f"llama-server -m TARGET.gguf -md drafter.gguf --spec-type draft-dspark --spec-draft-n-max {drafts}"
        )
    return commands
