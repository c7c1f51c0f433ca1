"""`dspark doctor`."""

import itertools
import json
import warnings
from collections.abc import Iterator
from typing import Any

from dspark import _core, _drafters
from dspark._checks import integer
from dspark._cli import options
from dspark._doctor import Finding, causes, machine, trial
from dspark.errors import InvalidArgument


def register(commands: Any) -> None:
    parser = options.command(commands, "doctor", run, "check this machine, and a model with its drafter", None)
    parser.add_argument("--drafter", help="auto, copy, a folder or a Hugging Face id")
    parser.add_argument("--max-tokens", type=int, default=64, help="for each prompt (default: %(default)s)")
    options.add_prompts(parser, required=False)
    parser.epilog = (
        "With no --model and no --drafter it checks only the machine. It exits with 1 if it finds a problem."
    )


def run(args: options.Args) -> int:
    has_problem = False
    for finding in itertools.chain(machine.examine(), _examine_pair(args) if args.model or args.drafter else ()):
        has_problem |= finding.status == "problem"
        line = f"{finding.status:8}{finding.topic}: {finding.text}"
        print(json.dumps(finding._asdict()) if args.json else line, flush=True)
    return int(has_problem)


def _examine_pair(args: options.Args) -> Iterator[Finding]:
    drafter, max_tokens = args.drafter or "auto", integer("--max-tokens", args.max_tokens, 2)
    folder = None if drafter in ("copy", "none") else _drafters.find(drafter)
    args.model = args.model or (_drafters.Layout.read(folder).target_name if folder else _drafters.BUNDLED_TARGET)
    if not args.model:
        raise InvalidArgument("this drafter does not name its target; give that as --model")
    conversations, llm = options.conversations(args), options.llm(args, drafter=None)
    prompts = options.encode(llm, conversations, args, enable_thinking=False)
    yield Finding("ok", "model", f"{llm.model}, on the {llm.runtime} runtime, {llm.device}, {llm.dtype}")
    if folder:
        try:
            _core.Network.check(folder, llm._target, len(llm._text.pieces))
        except InvalidArgument as error:
            if drafter != "auto":
                yield causes.misfit(llm, folder, error)
                return
            yield Finding("note", "drafter", "no bundled one fits, so drafts are only copied; `dspark train` makes one")
            drafter, folder = "copy", None
    found = list(causes.template(llm, raw=args.raw))
    if folder:
        yield Finding("ok", "drafter", "its shapes and vocabulary fit the model")
        found += causes.examine(llm, folder, prompts, max_tokens)
        found = found or [Finding("ok", "acceptance", "no sign of a wrong target, layers, block layout or template")]
    yield from found
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            drafting = llm._with_drafter(drafter, "auto")
    except InvalidArgument as error:
        yield Finding("problem", "drafter", str(error))
        return
    yield from trial.examine(llm, drafting, prompts, max_tokens)
