"""Making a drafter for a model."""

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dspark._chat import Conversation
from dspark._checks import integer, number
from dspark._files import StrPath
from dspark._prompts import read_prompts
from dspark.errors import Error, Unsupported


def train(
    model: Any,
    *,
    out: StrPath,
    prompts: StrPath | Sequence[Conversation] | None = None,
    minutes: float = 60,
    max_disk_bytes: int = 20 * 10**9,
    seed: int = 0,
    keep_run: bool = False,
    tokenizer: Any = None,
    runtime: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    threads: int | None = None,
) -> dict[str, Any]:
    """Trains a drafter on the model's own answers, writes it to `out`, and returns its held-out figures.

    Calling it again with the same model, prompts and seed resumes. A finished drafter is never overwritten.

    Args:
        model: as for `LLM`, like `tokenizer`, `runtime`, `device`, `dtype` and `threads`.
        out: the drafter's folder. Working files go in `out/run`.
        prompts: a prompt file, or a list of strings or conversations. Without any, the model writes its own.
        minutes: the time for the whole job, apart from loading the model.
        max_disk_bytes: no more prompts are started once the stored answers take this much.
        keep_run: whether to leave the working files in place at the end.
    """
    minutes = number("minutes", minutes, 0, above=True)
    max_disk_bytes, seed = integer("max_disk_bytes", max_disk_bytes, 1, 2**63), integer("seed", seed, 0)
    conversations = read_prompts(prompts) if isinstance(prompts, str | os.PathLike) else prompts
    if not all(map(importlib.util.find_spec, ("torch", "safetensors"))):
        raise Unsupported("training needs the train extra: pip install '.[train]' in dspark's folder")
    from safetensors import SafetensorError

    from dspark._training.job import Job

    options = {
        "tokenizer": tokenizer,
        "runtime": runtime,
        "device": device,
        "dtype": dtype,
        "threads": threads,
    }
    listed = None if conversations is None else list(conversations)
    try:
        return Job(model, Path(out), listed, minutes, max_disk_bytes, seed, keep_run, options).run()
    except (OSError, SafetensorError) as error:
        raise Error(f"cannot use {out} ({error}); check its space and permissions, and run again to resume") from error
