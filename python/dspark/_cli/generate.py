"""`dspark generate`."""

import json
import sys
import time
from typing import Any

from dspark._cli import options
from dspark._llm import LLM
from dspark._params import SamplingParams
from dspark._requests import Mailbox, Request
from dspark._results import Completion, Delta, as_json, join, total
from dspark.errors import InvalidArgument


def register(commands: Any) -> None:
    parser = options.command(commands, "generate", run, "answer a prompt, or a file of them")
    parser.add_argument("prompt", nargs="?", metavar="PROMPT")
    options.add_prompts(parser, required=False)
    options.add_schedule(parser, "auto", "auto")
    options.add_engine(parser)
    add = options.add_sampling(parser).add_argument
    add("--stop", action="append", metavar="TEXT", help="may be repeated")
    add("--stop-token-ids", type=int, nargs="+", metavar="ID")
    add("--ignore-eos", action="store_true")
    add("--min-tokens", type=int)
    for penalty in ("repetition", "presence", "frequency"):
        add(f"--{penalty}-penalty", type=float)
    add("--logprobs", type=int, metavar="N", help="with --json: each token's, and those of the N likeliest")


def run(args: options.Args) -> int:
    if (args.prompt is None) == (args.prompts is None):
        raise InvalidArgument('give either a prompt, as in: dspark generate "Hello", or --prompts FILE')
    if args.prompt == "":
        raise InvalidArgument("the prompt is empty; give it some text")
    params, prompts = options.params(args), options.conversations(args) if args.prompts else [args.prompt]
    llm = options.llm(args)
    encoded = options.encode(llm, prompts, args)
    write = _stream if len(encoded) == 1 and not args.json else _batch
    completions, speed = write(llm, encoded, params, args.json)
    for number, completion in enumerate(completions, 1):
        if completion.error:
            print(f"dspark: prompt {number} failed: {completion.error}", file=sys.stderr)
    stats = total(completion.stats for completion in completions)
    print(
        f"{sum(len(completion.token_ids) for completion in completions)} tokens, "
        f"accepted length {stats.accepted_length:.2f}, {speed:.1f} tokens/s "
        f"(drafter {llm.drafter or 'none'}, {llm.runtime} runtime, {llm.device}, {llm.dtype})",
        file=sys.stderr,
    )
    return int(any(completion.error for completion in completions))


def _stream(llm: LLM, prompts: list[list[int]], params: SamplingParams, _: bool) -> tuple[list[Completion], float]:
    """One user's speed is counted from the first token on."""
    deltas: list[Delta] = []
    times = [time.perf_counter()]
    for delta in llm._start(prompts[0], params).deltas():
        times.append(time.perf_counter())
        deltas.append(delta)
        print(delta.text, end="", flush=True)
    print(flush=True)
    completion = join(deltas)
    return [completion], max(completion.stats.emitted, 1) / (times[-1] - times[len(deltas) > 1])


def _batch(
    llm: LLM, prompts: list[list[int]], params: SamplingParams, as_lines: bool
) -> tuple[list[Completion], float]:
    """Each result is written as soon as those before it are, so an interrupted run keeps them."""
    started = time.perf_counter()
    written: list[Completion] = []
    ready: dict[int, Completion] = {}
    for index, deltas in Mailbox(llm.engine).run((Request(prompt, params) for prompt in prompts), llm.max_batch):
        ready[index] = join(deltas)
        while len(written) in ready:
            written.append(ready.pop(len(written)))
            print(
                json.dumps(as_json(written[-1]), ensure_ascii=False) if as_lines else written[-1].text + "\n",
                flush=True,
            )
    return written, sum(len(completion.token_ids) for completion in written) / (time.perf_counter() - started)
