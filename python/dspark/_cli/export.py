"""`dspark export`."""

import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dspark import _core, _evaluation
from dspark._cli import options
from dspark._export import commands, configs, destination
from dspark._generation.params import SamplingParams
from dspark._loading import drafters, models
from dspark._support import extras
from dspark._support.files import read_json
from dspark._support.outputs import output_path, write_json
from dspark._support.terminal import say
from dspark.errors import Error, InvalidArgument


def register(subcommands: Any) -> None:
    parser = options.command(
        subcommands, "export", run, "write a drafter as a stock checkpoint for other engines", None
    )
    parser.add_argument("source", metavar="DRAFTER", help="a folder, a Hugging Face id, or auto for the bundled one")
    parser.add_argument("--format", required=True, choices=("deepspec", "speculators"))
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.epilog = "If the format lacks something, its cost is measured on --prompts, or on a few of our own."
    options.add_prompts(parser, required=False)
    parser.add_argument("--temperature", type=float, help="for that measurement (default: the model's)")


def run(args: options.Args) -> None:
    out = output_path("--out", args.out).absolute()
    destination.check(out)
    source = drafters.find(args.source)
    layout, config = drafters.Layout.read(source), read_json(source / "config.json")
    dropped = configs.losses(args.format, config, layout)
    verifier = config.get("speculators_config", {}).get("verifier", {})
    args.model = args.model or layout.target_name or verifier.get("name_or_path")
    if args.revision is None and args.model == layout.target_name:
        args.revision = (config.get("dspark") or {}).get("target_revision")
    measuring_options = (args.prompts, args.limit, args.temperature, args.chat_template_kwargs)
    measures = bool(dropped) or args.raw or any(option is not None for option in measuring_options)
    borrows = _core.Network.borrows(source)
    if (borrows or measures) and not args.model:
        reason = "this drafter borrows from its target" if borrows else "measuring needs the drafter's target"
        raise InvalidArgument(f"{reason}; name that with --model")
    extras.require("train", "torch", "safetensors", what="exporting needs")
    options.check_sampling(args)
    prompts = options.conversations(args)

    model_files = None
    if borrows or measures:
        model_files = models.ModelFiles.find(args.model, args.revision, trust_remote_code=args.trust_remote_code)
    lender, tables = _borrow(args, model_files) if model_files and borrows else (None, None)
    original = _core.Drafter.load(source, target=lender, max_requests=1)
    classes = read_json(model_files.folder / "config.json") if model_files else verifier
    target = {"name_or_path": args.model, "architectures": classes.get("architectures", [])}

    report: dict[str, Any] = {"dropped": dropped}
    with destination.filling(out) as staged:
        _write(source, staged, args.format, layout, target, tables)
        if layout.confidence_reads_markov is not None:
            original.calibration.save(staged / "calibration.json")
        if measures:
            report["accepted_length"], params = _measure(args, source, staged, prompts, recalibrate=bool(dropped))
        if (source / "README.md").exists():
            shutil.copyfile(source / "README.md", staged / "ORIGINAL_CARD.md")
        report["files"] = sorted(str(out / file.name) for file in staged.iterdir())

    served = commands.ServedModel(args.model or "TARGET", args.revision, args.trust_remote_code)
    if model_files and model_files.adapter:
        say(f"{args.model} is an adapter; merge it into its base model, and serve that")
        served = commands.ServedModel("MERGED_MODEL", None, args.trust_remote_code)
    report["commands"] = commands.serving(args.format, layout, out, served)
    if measures:
        lengths = report["accepted_length"]
        say(
            f"dropped {' and '.join(dropped) or 'nothing'}. Accepted length goes from {lengths['before']:.2f} to "
            f"{lengths['after']:.2f} on {len(prompts)} prompts at temperature {params.temperature:g}"
        )
    lines = (f"\n{engine}:\n  {command}" for engine, command in report["commands"].items())
    print(json.dumps(report) if args.json else "\n".join([f"wrote {out}", *lines]))


def _borrow(args: options.Args, model_files: models.ModelFiles) -> tuple[Any, _core.Tables]:
    """Returns the target as `Drafter.load` takes it, and its embedding and head.

    The whole model is loaded only if an adapter may change those two, or if they cannot be read from its files alone.
    """
    if not model_files.adapter:
        with suppress(Error):
            return model_files.folder, _core.Tables.read(_core.Device("cpu", "auto", None), model_files.folder)
    pipeline = options.pipeline(args, drafter=None, runtime="torch", device="cpu", dtype="float32")
    target: Any = pipeline.model.target
    return target.model, target.tables(pipeline.model.backend)


def _write(
    source: Path, folder: Path, form: str, layout: drafters.Layout, target: dict[str, Any], lent: _core.Tables | None
) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    from dspark._export import tensors

    stock = tensors.make_stock(tensors.read(source), layout, lent, whole=form == "deepspec")
    sizes = {"rank": stock[tensors.W1].shape[1] if layout.head else 0, "draft_vocab": len(stock["lm_head.weight"])}
    with _core.Replacement(folder / "model.safetensors") as temporary:
        try:
            save_file(stock, temporary, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write the weights ({error}); check the disk's space") from None
    write_json(folder / "config.json", configs.write(form, read_json(source / "config.json"), layout, sizes, target))


def _measure(
    args: options.Args, source: Path, staged: Path, prompts: list[Any], *, recalibrate: bool
) -> tuple[dict[str, float], SamplingParams]:
    """Returns the accepted lengths of both drafters on the same text, and how that was sampled.

    What was dropped may have corrected confidence too, so `recalibrate` fits the export's calibration anew.
    """
    lengths = {}
    for name, folder in (("before", source), ("after", staged)):
        pipeline = options.pipeline(args, drafter=folder, schedule=_evaluation.WHOLE_BLOCK)
        params = replace(options.params(args, pipeline), max_tokens=128, min_tokens=0, seed=0)
        recording = _evaluation.record(
            pipeline.engine, options.encode(pipeline, prompts, args, enable_thinking=False), params
        )
        lengths[name] = recording.stats.accepted_length
    if recalibrate and (staged / "calibration.json").exists() and len(prompts) > 1:
        fit = _evaluation.fit_calibration(recording, _core.Calibration.load(staged / "calibration.json"))
        if fit.helps:
            fit.calibration.save(staged / "calibration.json")
    return lengths, params
