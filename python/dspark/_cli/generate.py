"""`dspark generate`."""

import json
import time
from dataclasses import replace
from typing import Any

from dspark._cli import options, piped
from dspark._generation.engine import Request
from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import Pipeline
from dspark._generation.results import Completion, Delta, as_json, join, total
from dspark._support.terminal import say
from dspark._text.chat import ChatWithTools
from dspark._text.messages import as_messages
from dspark._text.prompt_files import STANDARD_INPUT
from dspark._text.records import Prompt, with_system
from dspark.errors import InvalidArgument


def register(commands: Any) -> None:
    parser = options.command(commands, "generate", run, "answer a prompt, or a file of them")
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="piped text is added to it; - is standard input")
    parser.add_argument("--system", metavar="TEXT", help="a system message for every prompt")
    options.add_prompts(parser, required=False)
    options.add_schedule(parser, "auto", "auto")
    options.add_engine(parser)
    options.add_sampling(parser)
    options.add_stops_and_penalties(parser)
    parser.add_argument(
        "--logprobs", type=int, metavar="N", help="with --json: each token's, and those of the N likeliest; -1 is all"
    )


def run(args: options.Args) -> int:
    _check_options(args)
    prompts: list[Prompt] = options.conversations(args) if args.prompts else [_single_prompt(args.prompt)]
    if args.system is not None:
        prompts = _with_system(prompts, args)
    pipeline = options.pipeline(args)
    params, encoded = options.params(args, pipeline), options.encode(pipeline, prompts, args)
    write = _stream if len(encoded) == 1 and not args.json else _batch
    completions, speed = write(pipeline, encoded, params, args.json)
    for number, completion in enumerate(completions, 1):
        if completion.error:
            say(f"dspark: prompt {number} failed: {completion.error}")
    stats = total(completion.stats for completion in completions)
    say(
        f"{sum(len(completion.token_ids) for completion in completions)} tokens, "
        f"accepted length {stats.accepted_length:.2f}, {speed:.1f} tokens/s "
        f"({options.describe(pipeline)})"
    )
    return int(any(completion.error for completion in completions))


def _check_options(args: options.Args) -> None:
    """Refuses the options that are wrong, or that could have no effect beside the others."""
    if args.prompt is not None and args.prompts:
        raise InvalidArgument("give either a prompt or --prompts FILE, and not both; --system adds text to a file's")
    if args.limit is not None and not args.prompts:
        raise InvalidArgument("--limit counts the prompts of --prompts FILE; for a shorter answer, use --max-tokens")
    if args.system is not None and args.raw:
        raise InvalidArgument("--system needs the chat template, which --raw skips; leave out one")
    options.check_template(args)
    options.check_sampling(args)
    if args.logprobs is not None and not args.json:
        raise InvalidArgument("log-probabilities are printed only as JSON; add --json, or leave out --logprobs")


def _single_prompt(argument: str | None) -> str:
    """Returns the prompt that the argument and standard input make together."""
    if argument == STANDARD_INPUT:
        prompt = piped.read_all()
    elif not (text := piped.read_if_offered()).strip():
        if argument is None:
            raise InvalidArgument('give either a prompt, as in: dspark generate "Hello", or --prompts FILE')
        prompt = argument
    elif argument:
        # Inside `... | while read`, the pipe holds the loop's other lines, and the user must learn where they went.
        say(f"dspark: added {len(text)} characters from standard input to the prompt")
        prompt = f"{argument}\n\n{text}"
    else:
        prompt = text
    if not prompt:
        raise InvalidArgument("the prompt is empty; give it some text")
    return prompt


def _with_system(prompts: list[Prompt], args: options.Args) -> list[Prompt]:
    changed: list[Prompt] = []
    for number, prompt in enumerate(prompts, 1):
        with options.blaming(args, number):
            if isinstance(prompt, ChatWithTools):
                changed.append(replace(prompt, messages=with_system(prompt.messages, args.system, "--system")))
            else:
                changed.append(with_system(as_messages(prompt), args.system, "--system"))
    return changed


def _stream(
    pipeline: Pipeline, prompts: list[list[int]], params: SamplingParams, _: bool
) -> tuple[list[Completion], float]:
    """Prints one answer as it is written. Returns it with its speed, counted from the first token on."""
    deltas: list[Delta] = []
    times = [time.perf_counter()]
    for delta in pipeline.start(prompts[0], params).deltas():
        times.append(time.perf_counter())
        deltas.append(delta)
        print(delta.text, end="", flush=True)
    print(flush=True)
    completion = join(deltas)
    return [completion], max(completion.stats.emitted, 1) / (times[-1] - times[len(deltas) > 1])


def _batch(
    pipeline: Pipeline, prompts: list[list[int]], params: SamplingParams, as_lines: bool
) -> tuple[list[Completion], float]:
    """Prints many answers, and returns them with the throughput.

    Each is printed as soon as those before it are, so an interrupted run keeps them.
    """
    started = time.perf_counter()
    written: list[Completion] = []
    ready: dict[int, Completion] = {}
    for index, deltas in pipeline.engine.caller().run(
        (Request(prompt, params) for prompt in prompts), pipeline.settings.max_batch
    ):
        ready[index] = join(deltas)
        while len(written) in ready:
            written.append(ready.pop(len(written)))
            print(
                json.dumps(as_json(written[-1]), ensure_ascii=False) if as_lines else written[-1].text + "\n",
                flush=True,
            )
    return written, sum(len(completion.token_ids) for completion in written) / (time.perf_counter() - started)
