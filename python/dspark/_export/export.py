"""`dspark.export`: from a drafter to a folder that other engines load."""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dspark import _core
from dspark._export import commands, configs, destination
from dspark._export.measurement import Measurement
from dspark._loading import drafters, models
from dspark._loading.model_files import ModelFiles
from dspark._loading.models import LoadOptions
from dspark._measuring.evaluate import encode_prompts
from dspark._support import extras
from dspark._support.checks import choice, number
from dspark._support.files import StrPath, read_json
from dspark._support.outputs import output_path, write_json
from dspark._support.terminal import say
from dspark._text.prompts import listed
from dspark.errors import Error, InvalidArgument


def export(
    drafter: StrPath,
    *,
    format: str,
    out: StrPath,
    model: StrPath | None = None,
    prompts: StrPath | Sequence[Any] | None = None,
    temperature: float | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    quantization: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    runtime: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    threads: int | None = None,
) -> dict[str, Any]:
    """Writes a drafter as a stock checkpoint for vLLM, SGLang or llama.cpp, as `dspark export` does.

    If the format lacks something that the drafter has, that part is dropped, and the accepted length is measured
    before and after. Giving `prompts`, `temperature` or `chat_template_kwargs` asks for that measurement in any
    case. Exporting needs the `train` extra.

    Args:
        drafter: A folder, a Hugging Face id, or "auto" for the bundled drafter.
        format: "deepspec" or "speculators".
        out: A new or empty folder. If the export fails, nothing is left in it.
        model: The drafter's target, as `LLM` takes it. The default is the one that the drafter names.
        prompts: What to measure on: a prompt file, or a list of strings, conversations or token-id lists. The
            default is eight sample prompts.
        temperature: The temperature to measure at. The default is the model's own.
        chat_template_kwargs: Options for the chat template. Thinking is off unless these turn it on.
        quantization: The type to round the model's weights to while measuring, as for `LLM`.
        revision: The model's branch, tag or commit. The default is the one that the drafter was trained for.
        trust_remote_code: Whether Python code in the model's repository may run.
        runtime: What runs the model while measuring, as for `LLM`.
        device: Where the model runs while measuring, as for `LLM`.
        dtype: The model's precision while measuring, as for `LLM`.
        threads: How many threads dspark's own kernels use, as for `LLM`.

    Returns:
        A dictionary of what was "dropped", the "files" that were written, and the "commands" that serve them, by
        engine. If there was a measurement, "accepted_length" holds the figures "before" and "after".

    Example:
        >>> report = dspark.export("auto", format="speculators", out="exported")
        >>> print(report["commands"]["vLLM"])
    """
    for name, path in {"drafter": drafter, "out": out, "model": "" if model is None else model}.items():
        if not isinstance(path, str | os.PathLike):
            raise InvalidArgument(f"{name} must be a name or a path, got {path!r:.100}")
    choice("format", format, *configs.FORMATS)
    loading = LoadOptions(
        quantization=quantization,
        revision=revision,
        trust_remote_code=trust_remote_code,
        runtime=runtime,
        device=device,
        dtype=dtype,
        threads=threads,
    )
    read = listed(prompts, chat_template_kwargs)
    measurement = Measurement(
        encode_prompts=lambda pipeline: encode_prompts(pipeline, read, chat_template_kwargs),
        temperature=None if temperature is None else number("temperature", temperature, 0),
        is_asked_for=any(option is not None for option in (prompts, temperature, chat_template_kwargs)),
    )
    named = None if model is None else os.fspath(model)
    return export_drafter(drafter, format, output_path("out", out).absolute(), named, loading, measurement)


def export_drafter(
    drafter: StrPath, form: str, out: Path, model: str | None, loading: LoadOptions, measurement: Measurement
) -> dict[str, Any]:
    """Does the work of `export`, on arguments that are checked already."""
    destination.check(out)
    source = drafters.find(drafter)
    spec, config = drafters.DrafterSpec.read(source), read_json(source / "config.json")
    dropped = configs.losses(form, config, spec)
    verifier = config.get("speculators_config", {}).get("verifier", {})
    is_recorded = not model
    model = model or spec.target_name or verifier.get("name_or_path")
    if loading.revision is None and model == spec.target_name:
        loading = replace(loading, revision=(config.get("dspark") or {}).get("target_revision"))

    measures, borrows = bool(dropped) or measurement.is_asked_for, _core.Network.borrows(source)
    if (borrows or measures) and not model:
        reason = "this drafter borrows from its target" if borrows else "measuring needs the drafter's target"
        raise InvalidArgument(f"{reason}; name that with --model, or with model= in Python")
    extras.require("train", "torch", "safetensors", what="exporting needs")
    files, lender = None, None
    if model and (borrows or measures):
        with drafters.blaming_recorded_target(is_recorded):
            files = ModelFiles.find(model, loading.revision, trust_remote_code=loading.trust_remote_code)
        lender = _lender(model, files, loading) if borrows else None
    original = _core.Drafter.load(source, target=lender.model if lender else None, max_requests=1)
    classes = files.read_config() if files else verifier
    target = {"name_or_path": model, "architectures": classes.get("architectures", [])}

    report: dict[str, Any] = {"dropped": dropped}
    comparison = None
    with destination.filling(out) as staging:
        _write(source, staging, form, config, spec, target, lender.tables if lender else None)
        if spec.confidence_reads_markov is not None:
            original.calibration.save(staging / "calibration.json")
        if model and measures:
            comparison = measurement.compare(model, loading, source, staging, recalibrate=bool(dropped))
            report["accepted_length"] = {"before": comparison.before, "after": comparison.after}
        if (source / "README.md").exists():
            shutil.copyfile(source / "README.md", staging / "ORIGINAL_CARD.md")
        report["files"] = sorted(str(out / file.name) for file in staging.iterdir())

    report["commands"] = commands.serving(form, spec, out, _served_model(model, files, loading))
    if comparison:
        say(
            f"dropped {' and '.join(dropped) or 'nothing'}. Accepted length goes from {comparison.before:.2f} to "
            f"{comparison.after:.2f} on {comparison.prompts} prompt(s) at temperature {comparison.temperature:g}"
        )
    return report


class _Lender(NamedTuple):
    """The target of a drafter that borrows an embedding or a head."""

    model: Any
    """This is a path or a transformers model, as `Drafter.load` takes it."""
    tables: _core.Tables


def _lender(model: str, files: ModelFiles, loading: LoadOptions) -> _Lender:
    """Reads the target's embedding and head onto the CPU.

    The whole model is loaded only if an adapter may change those two, or if they cannot be read from its files alone.
    """
    if not files.adapter:
        with suppress(Error):
            return _Lender(files.path, _core.Tables.read(_core.Device("cpu", "auto", None), files.path))
    loaded = models.load(model, replace(loading, quantization=None, runtime="torch", device="cpu", dtype="float32"))
    target: Any = loaded.target
    return _Lender(target.model, loaded.tables())


def _served_model(model: str | None, files: ModelFiles | None, loading: LoadOptions) -> commands.ServedModel:
    """Returns the target as the serving commands name it, with a placeholder where the user must supply a name."""
    if files and files.adapter:
        say(f"{model} is an adapter; merge it into its base model, and serve that")
        return commands.ServedModel("MERGED_MODEL", None, loading.trust_remote_code)
    if files and files.gguf:
        return commands.ServedModel(str(files.path.absolute()), is_gguf=True)
    return commands.ServedModel(model or "TARGET", loading.revision, loading.trust_remote_code)


def _write(
    source: Path,
    folder: Path,
    form: str,
    config: dict[str, Any],
    spec: drafters.DrafterSpec,
    target: dict[str, Any],
    lent: _core.Tables | None,
) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    from dspark._export import tensors

    stock = tensors.make_stock(tensors.read(source), spec, lent, whole=form == "deepspec")
    sizes = {"rank": stock[tensors.W1].shape[1] if spec.head else 0, "draft_vocab": len(stock["lm_head.weight"])}
    with _core.Replacement(folder / "model.safetensors") as temporary:
        try:
            save_file(stock, temporary, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write the weights ({error}); check the disk's space") from None
    write_json(folder / "config.json", configs.write(form, config, spec, sizes, target))
