"""`dspark doctor`."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from dspark._cli import arguments, options
from dspark._loading import drafters
from dspark._measuring.doctor import Finding, machine, pairing
from dspark._support.checks import integer
from dspark._text.records import Prompt

_MAX_TOKENS = 64


def register(commands: Any) -> None:
    parser = options.command(commands, "doctor", run, "check this machine, and a model with its drafter", None)
    parser.add_argument("--drafter", help="auto, mtp, copy, or a drafter or a smaller model, named as --model is")
    parser.add_argument("--max-tokens", type=int, help=f"for each prompt (default: {_MAX_TOKENS})")
    options.add_prompts(parser, required=False)
    parser.epilog = (
        "With no --model and no --drafter it checks only the machine. It exits with 1 if it finds a problem."
    )


def run(args: options.Args) -> int:
    if args.model or args.drafter:
        max_tokens = integer("--max-tokens", _MAX_TOKENS if args.max_tokens is None else args.max_tokens, 2)
        findings = _examine_model(args, options.conversations(args), max_tokens)
    else:
        findings = _unused_options(args)
    has_problem = False
    for finding in itertools.chain(machine.examine(), findings):
        has_problem |= finding.status == "problem"
        line = f"{finding.status:8}{finding.topic}: {finding.text}"
        print(json.dumps(finding._asdict()) if args.json else line, flush=True)
    return int(has_problem)


def _unused_options(args: options.Args) -> Iterator[Finding]:
    if unused := [arguments.option(name) for name in args.named if name != "json"]:
        yield Finding("note", "options", f"no model was checked; to use {', '.join(unused)}, add --model or --drafter")


def _examine_model(args: options.Args, conversations: list[Prompt], max_tokens: int) -> Iterator[Finding]:
    """Loads nothing until it is iterated, so that the machine's findings are printed first."""
    drafter = pairing.Candidate.find(args.drafter or "auto")
    model = args.model or drafter.target_name()
    with drafters.blaming_recorded_target(not args.model):
        pipeline = options.pipeline(args, model=model, drafter=None)
    prompts = options.encode(pipeline, conversations, args, enable_thinking=False)
    yield from pairing.examine(pipeline, drafter, prompts, max_tokens, raw=args.raw)
