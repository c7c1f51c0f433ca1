"""`dspark.train`, which checks its arguments before it imports torch and starts the job."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dspark._loading.models import LoadOptions
from dspark._support import extras
from dspark._support.files import StrPath
from dspark._support.outputs import output_path
from dspark._training.folder import DRAFTER_FILES
from dspark._training.options import Design, TrainOptions
from dspark._training.sources import open_source
from dspark.errors import Error, InvalidArgument


def train(
    model: Any,
    *,
    out: StrPath,
    prompts: StrPath | Iterable[Any] | None = None,
    minutes: float = 60,
    dataset_config: str | None = None,
    dataset_split: str | None = None,
    keep_answers: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    max_tokens: int = 192,
    temperatures: Sequence[float] | None = None,
    init: StrPath | None = None,
    init_model: StrPath | None = None,
    num_drafts: int | None = None,
    preset: str | None = None,
    head: str | None = None,
    layers: int | None = None,
    rank: int | None = None,
    draft_vocab: int | None = None,
    copying: bool | None = None,
    learning_rate: float | None = None,
    max_disk_bytes: int = 20 * 10**9,
    seed: int = 0,
    overwrite: bool = False,
    keep_run: bool = False,
    tokenizer: Any = None,
    quantization: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    runtime: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    threads: int | None = None,
) -> dict[str, Any]:
    """Trains a drafter on the model's own answers, and writes it to a folder, as `dspark train` does.

    The same call again resumes a run that was interrupted. Under `torchrun`, every process makes the same call.
    Training needs the `train` extra.

    Args:
        model: The target: a Hugging Face id, a folder, a GGUF file or a loaded transformers model.
        out: The drafter's folder. Working files go in `out/run`.
        prompts: A prompt file, a Hugging Face dataset (its name, its folder or itself), or a list of strings,
            conversations or records. Without any, the model writes its own.
        minutes: The time for the whole job, apart from loading the model and first reading the prompts.
        dataset_config: The configuration of a dataset that is given by name.
        dataset_split: That dataset's split. The default is "train".
        keep_answers: Whether a conversation that ends with an answer is learned as it is, and not answered anew.
        chat_template_kwargs: Options for the chat template, such as `{"enable_thinking": False}`.
        max_tokens: The most tokens in an answer.
        temperatures: The answers are written at these temperatures, in turn. The default is a spread from 0 to 1.
        init: A drafter to go on training: a folder, a Hugging Face id, or "auto" for the bundled one. It fixes the
            design, so `preset` and the five arguments after it must be left out. It may have been trained for another
            size of the model's family.
        init_model: The model that `init` was trained for, if that is of another size and `init` does not name it.
        num_drafts: How many tokens the drafter proposes in a round, from 1 to 64. The default is 7, or with `init` as
            many as that drafter proposes.
        preset: "quick" (the default), which is sized to the time, or "paper". The next five arguments change it.
        head: The kind of sequential head: "vanilla", "gated", "rnn" or "none".
        layers: How many layers the backbone has.
        rank: The rank of the sequential head.
        draft_vocab: How many of the likeliest tokens the network can propose.
        copying: Whether the drafter has a copy gate, with which it can propose text that came earlier.
        learning_rate: The peak learning rate. The default depends on the preset and on `init`.
        max_disk_bytes: The most space that each process's stored answers take at any time.
        seed: The seed for the answers, the first weights and the order of batches.
        overwrite: Whether to replace a finished drafter in `out`, once the new one is finished. A model card that
            you have edited is never replaced.
        keep_run: Whether to leave the working files in place at the end.
        tokenizer: A tokenizer to use in place of the model's own, as for `LLM`.
        quantization: The type to round the model's weights to, as for `LLM`.
        revision: The branch, tag or commit of a model that is given by id.
        trust_remote_code: Whether Python code in the model's repository may run.
        runtime: What runs the model, as for `LLM`.
        device: Where the model runs and the drafter is trained, as for `LLM`.
        dtype: The model's precision, as for `LLM`.
        threads: How many threads to use. The default is one for each processor.

    Returns:
        The new drafter's figures on held-out prompts, as in `Evaluation.figures`. Under "comparison" are the
        "greedy" and the "sampled" accepted length of the "new drafter", of its "starting point" if it had `init`, and
        of "copying", all on the same answers.

    Example:
        >>> figures = dspark.train("Qwen/Qwen3-0.6B", out="my-drafter", prompts="prompts.jsonl", minutes=30)
        >>> llm = dspark.LLM("Qwen/Qwen3-0.6B", drafter="my-drafter")
    """
    for name, path in {"out": out, "init": init, "init_model": init_model}.items():
        if not isinstance(path, str | os.PathLike) and (path is not None or name == "out"):
            raise InvalidArgument(f"{name} must be a folder, got {path!r:.100}")
    out = output_path("out", out)
    inputs = {"model": model, "tokenizer": tokenizer, "prompts": prompts, "init": init, "init_model": init_model}
    for name, given in inputs.items():
        _check_apart(name, given, out)
    options = TrainOptions(
        design=Design(preset=preset, head=head, layers=layers, rank=rank, draft_vocab=draft_vocab, copying=copying),
        init=None if init is None else os.fspath(init),
        init_model=None if init_model is None else os.fspath(init_model),
        num_drafts=num_drafts,
        minutes=minutes,
        max_tokens=max_tokens,
        max_disk_bytes=max_disk_bytes,
        learning_rate=learning_rate,
        keep_answers=bool(keep_answers),
        chat_template_kwargs=chat_template_kwargs or {},
        seed=seed,
        keep_run=bool(keep_run),
        temperatures=temperatures,
    )
    loading = LoadOptions(
        tokenizer=tokenizer,
        quantization=quantization,
        revision=revision,
        trust_remote_code=trust_remote_code,
        runtime=runtime,
        device=device,
        dtype=dtype,
        threads=threads,
    )
    extras.require("train", "torch", "safetensors", what="training needs")
    source = None
    if prompts is not None or dataset_split or dataset_config:
        source = open_source(prompts, split=dataset_split, config=dataset_config, keep_answers=keep_answers, seed=seed)

    import torch
    from safetensors import SafetensorError

    from dspark._training import process_group
    from dspark._training.job import Job
    from dspark._training.run import Run

    run, torch_threads = Run(out, overwrite=bool(overwrite)), torch.get_num_threads()
    try:
        with process_group.joining(options.minutes) as processes, torch.enable_grad():
            processes.on_rank_zero(run.check)
            if keep_answers and source is None and not processes.on_rank_zero(run.resumable):
                raise InvalidArgument("keep_answers needs prompts that come with answers; give them, or leave it out")
            loading = process_group.own_hardware(processes, loading, is_loaded=not isinstance(model, str | os.PathLike))
            torch.set_num_threads(loading.threads or torch_threads)
            return Job(model, loading, options, run, processes).run(source)
    except (OSError, SafetensorError) as error:
        raise Error(f"cannot use {out} ({error}); check its space and permissions, and run again to resume") from error
    finally:
        run.release()
        torch.set_num_threads(torch_threads)


def _check_apart(name: str, given: object, out: Path) -> None:
    """Fails if the argument names a file or a folder that training in `out` would change."""
    if not isinstance(given, str | os.PathLike) or not os.path.exists(path := os.path.expanduser(given)):
        return
    source, folder, working = (Path(os.path.realpath(each)) for each in (path, out, out / "run"))
    if name == "model" and source == folder:
        raise InvalidArgument(f"{out} holds the model, which is no drafter; choose another folder")
    if source in (folder, *(folder / file for file in DRAFTER_FILES)) or source.is_relative_to(working):
        raise InvalidArgument(f"training in {out} would change its own {name}, {path}; choose another folder as out")
