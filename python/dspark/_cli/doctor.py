"""`dspark doctor`."""

import itertools
import json
import warnings
from collections.abc import Iterator
from typing import Any

from dspark._cli import arguments, options
from dspark._doctor import Finding, causes, machine, trial
from dspark._loading import drafters
from dspark._support.checks import integer
from dspark._text.records import Prompt
from dspark.errors import InvalidArgument

_MAX_TOKENS = 64


def register(commands: Any) -> None:
    parser = options.command(commands, "doctor", run, "check this machine, and a model with its drafter", None)
    parser.add_argument("--drafter", help="auto, copy, a folder or a Hugging Face id")
    parser.add_argument("--max-tokens", type=int, help=f"for each prompt (default: {_MAX_TOKENS})")
    options.add_prompts(parser, required=False)
    parser.epilog = (
        "With no --model and no --drafter it checks only the machine. It exits with 1 if it finds a problem."
    )


def run(args: options.Args) -> int:
    if args.model or args.drafter:
        max_tokens = integer("--max-tokens", _MAX_TOKENS if args.max_tokens is None else args.max_tokens, 2)
        pair = _examine_pair(args, options.conversations(args), max_tokens)
    else:
        pair = _unused_options(args)
    has_problem = False
    for finding in itertools.chain(machine.examine(), pair):
        has_problem |= finding.status == "problem"
        line = f"{finding.status:8}{finding.topic}: {finding.text}"
        print(json.dumps(finding._asdict()) if args.json else line, flush=True)
    return int(has_problem)


def _unused_options(args: options.Args) -> Iterator[Finding]:
    given = [name for name, value in vars(args).items() if value is not None and value is not False]
    if unused := [arguments.option(name) for name in given if name not in ("run", "json")]:
        yield Finding("note", "options", f"no model was checked; to use {', '.join(unused)}, add --model or --drafter")


def _examine_pair(args: options.Args, conversations: list[Prompt], max_tokens: int) -> Iterator[Finding]:
    drafter = args.drafter or "auto"
    folder = None if drafter in ("copy", "none") else drafters.find(drafter)
    args.model = args.model or (drafters.Layout.read(folder).target_name if folder else drafters.BUNDLED_TARGET)
    if not args.model:
        raise InvalidArgument("this drafter does not name its target; give that as --model")
    pipeline = options.pipeline(args, drafter=None)
    prompts = options.encode(pipeline, conversations, args, enable_thinking=False)
    model = pipeline.model
    yield Finding("ok", "model", f"{model.name}, on the {model.runtime} runtime, {model.device}, {model.dtype}")
    if folder:
        try:
            pipeline.model.check_drafter(folder)
        except InvalidArgument as error:
            if drafter != "auto":
                yield causes.misfit(pipeline, folder, error)
                return
            yield Finding("note", "drafter", "no bundled one fits, so drafts are only copied; `dspark train` makes one")
            drafter, folder = "copy", None
    found = list(causes.template(pipeline, raw=args.raw))
    if folder:
        yield Finding("ok", "drafter", "its shapes and vocabulary fit the model")
        found += causes.examine(pipeline, folder, prompts, max_tokens)
        found = found or [Finding("ok", "acceptance", "no sign of a wrong target, layers, block layout or template")]
    yield from found
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            drafting = pipeline.with_drafter(drafter, "auto")
    except InvalidArgument as error:
        yield Finding("problem", "drafter", str(error))
        return
    yield from trial.examine(pipeline, drafting, prompts, max_tokens)
