"""The commands that serve an exported drafter."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from dspark._loading.drafters import DrafterSpec

VLLM_METHOD = "dspark_rust"
"""vLLM knows our plugin by this name. Its own implementation has the name "dspark"."""


@dataclass(frozen=True)
class ServedModel:
    """The target, as a command must name it."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    is_gguf: bool = False
    """Whether the name is the path of a GGUF file."""

    def arguments(self) -> list[str]:
        """Returns its name and its options, which dspark, vLLM and SGLang spell alike."""
        # Only a folder's name can start with a dash, and it must not be taken for an option.
        name = f"./{self.name}" if self.name.startswith("-") else self.name
        revision = ["--revision", self.revision] if self.revision else []
        return [name, *revision, *(["--trust-remote-code"] if self.trust_remote_code else [])]


def serving(form: str, spec: DrafterSpec, folder: Path, model: ServedModel) -> dict[str, str]:
    """Returns a shell command for each engine that can run the drafter in `folder`."""
    drafter, target, drafts = shlex.quote(str(folder)), shlex.join(model.arguments()), spec.num_drafts
    is_plain = spec.head == "vanilla"
    config = {"method": "dspark" if is_plain else VLLM_METHOD, "model": str(folder), "num_speculative_tokens": drafts}
    commands = {"vLLM": f"vllm serve {target} --speculative-config {shlex.quote(json.dumps(config))}"}
    if form == "deepspec" and spec.head and not spec.is_gemma:
        commands["SGLang"] = (
            f"python -m sglang.launch_server --model-path {target} --speculative-algorithm DSPARK "
            f"--speculative-draft-model-path {drafter}"
        )
        if spec.confidence_reads_markov is not None:
            commands["SGLang"] += f" --speculative-dspark-confidence-sts-path {drafter}/calibration.json"
    if is_plain:
        file = shlex.quote(model.name) if model.is_gguf else "TARGET.gguf"
        commands["llama.cpp"] = (
            f"python convert_hf_to_gguf.py {drafter} --target-model-dir TARGET_FOLDER --outfile drafter.gguf && "
            f"llama-server -m {file} -md drafter.gguf --spec-type draft-dspark --spec-draft-n-max {drafts}"
        )
    return commands
