"""`dspark export`."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from dspark import _core, _drafters, _evaluation, _extras, _hub
from dspark._cli import options
from dspark._export import commands, configs
from dspark._files import read_json, replacing, write_json
from dspark._params import SamplingParams
from dspark.errors import InvalidArgument


def register(subcommands: Any) -> None:
    parser = options.command(
        subcommands, "export", run, "write a drafter as a stock checkpoint for other engines", None
    )
    parser.add_argument("source", metavar="DRAFTER", help="a folder, a Hugging Face id, or auto for the bundled one")
    parser.add_argument("--format", required=True, choices=("deepspec", "speculators"))
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.epilog = "If the format lacks something, its cost is measured on --prompts, or on a few of our own."
    options.add_prompts(parser, required=False)
    parser.add_argument("--temperature", type=float, default=1.0, help="for that measurement (default: %(default)s)")


def run(args: options.Args) -> None:
    out, source = Path(args.out).absolute(), _drafters.find(args.source)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InvalidArgument(f"{args.out} exists and is not an empty folder; choose another")
    layout, config = _drafters.Layout.read(source), read_json(source / "config.json")
    dropped = configs.losses(args.format, config, layout)
    verifier = config.get("speculators_config", {}).get("verifier", {})
    args.model = args.model or layout.target_name or verifier.get("name_or_path")
    needs_target = bool(dropped) or _core.Network.borrows(source)
    if needs_target and not args.model:
        raise InvalidArgument("this drafter borrows from its target; name that with --model")
    _extras.require("train", "torch", "safetensors", what="exporting needs")
    params, prompts = SamplingParams(temperature=args.temperature, max_tokens=128, seed=0), options.conversations(args)
    original = _core.Drafter.load(source, target=args.model if needs_target else None, max_requests=1)

    out.parent.mkdir(parents=True, exist_ok=True)
    report: dict[str, Any] = {"dropped": dropped}
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f"{out.name}.partial") as parent:
        staged = Path(parent, "drafter")
        staged.mkdir()
        classes = read_json(_hub.resolve(args.model, "model") / "config.json") if needs_target else verifier
        target = {"name_or_path": args.model, "architectures": classes.get("architectures", [])}
        _write(source, staged, args.format, layout, target)
        if layout.confidence_reads_markov is not None:
            original.calibration.save(staged / "calibration.json")
        if dropped:
            report["accepted_length"] = _measure(args, source, staged, prompts, params)
        if (source / "README.md").exists():
            shutil.copyfile(source / "README.md", staged / "ORIGINAL_CARD.md")
        if out.exists():
            os.rmdir(out)
        staged.replace(out)

    report["files"] = sorted(map(str, out.iterdir()))
    report["commands"] = commands.serving(args.format, layout, out, args.model or "TARGET")
    if dropped:
        lengths = report["accepted_length"]
        print(
            f"dropped {' and '.join(dropped)}. Accepted length goes from {lengths['before']:.2f} to "
            f"{lengths['after']:.2f} on {len(prompts)} prompts at temperature {args.temperature:g}",
            file=sys.stderr,
        )
    served = (f"\n{engine}:\n  {command}" for engine, command in report["commands"].items())
    print(json.dumps(report) if args.json else "\n".join([f"wrote {out}", *served]))


def _write(source: Path, folder: Path, form: str, layout: _drafters.Layout, target: dict[str, Any]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    from dspark._export import tensors

    stock = tensors.make_stock(tensors.read(source), layout, target["name_or_path"], whole=form == "deepspec")
    sizes = {"rank": stock[tensors.W1].shape[1] if layout.head else 0, "draft_vocab": len(stock["lm_head.weight"])}
    with replacing(folder / "model.safetensors") as partial:
        try:
            save_file(stock, partial, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write the weights ({error}); check the disk's space") from None
    write_json(folder / "config.json", configs.write(form, read_json(source / "config.json"), layout, sizes, target))


def _measure(args: options.Args, source: Path, staged: Path, prompts: list[Any], params: SamplingParams) -> Any:
    """Both drafters meet the same text. The copy gate also corrected confidence, so the export is calibrated anew."""
    lengths = {}
    for name, folder in (("before", source), ("after", staged)):
        llm = options.llm(args, drafter=folder, schedule=_evaluation.WHOLE_BLOCK)
        recording = _evaluation.record(llm.engine, options.encode(llm, prompts, args, enable_thinking=False), params)
        lengths[name] = recording.stats.accepted_length
    if (staged / "calibration.json").exists() and len(prompts) > 1:
        fit = _evaluation.fit_calibration(recording, _core.Calibration.load(staged / "calibration.json"))
        if fit.helps:
            fit.calibration.save(staged / "calibration.json")
    return lengths
