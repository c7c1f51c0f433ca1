"""Options that several commands share. They mirror the Python names."""

import argparse
import dataclasses
import inspect
import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from dspark._cli import arguments
from dspark._generation.defaults import overridden
from dspark._generation.llm import LLM, pipeline_of
from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import Pipeline
from dspark._loading.drafters import BUNDLED_TARGET
from dspark._support.checks import INT_MAX, optional_integer
from dspark._text.prompt_files import PromptFile
from dspark._text.prompts import SAMPLE_PROMPTS, reader_for, stream_prompts
from dspark._text.records import Prompt
from dspark.errors import InvalidArgument

Parser = argparse.ArgumentParser
Args = argparse.Namespace


class Once(argparse.Action):
    """Stores a value, and refuses a second one, which would silently take the place of the first."""

    def __call__(self, parser: Parser, namespace: Args, value: Any, option: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{option} is given twice, and takes one file; join the files")
        setattr(namespace, self.dest, value)


class Several(argparse.Action):
    """Gathers the values of every use of an option. `for_each_value` hands them out, and checks them."""

    def __call__(self, parser: Parser, namespace: Args, values: Any, option: str | None = None) -> None:
        setattr(namespace, self.dest, (*(getattr(namespace, self.dest) or ()), *values))


def for_each_value(args: Args, name: str, values: Sequence[str | None]) -> list[Args]:
    """Returns, for each value, the arguments as they would be had the option `name` been given only that."""
    copies = [Args(**vars(args) | {name: value}) for value in values]
    for each in copies:
        arguments.check(each)
    return copies


def command(
    commands: Any,
    name: str,
    run: Callable[[Args], int | None],
    summary: str,
    model: str | None = BUNDLED_TARGET,
    *,
    prints_json: bool = True,
) -> Parser:
    parser: Parser = commands.add_parser(
        name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
    )
    parser.set_defaults(run=run)
    if prints_json:
        parser.add_argument("--json", action="store_true", help="print JSON Lines")
    add = parser.add_argument_group("model").add_argument
    default = model or "the one that the drafter names"
    add("--model", default=model, help=f"a Hugging Face id, a folder, a GGUF file, or ID:Q4_K_M (default: {default})")
    add("--tokenizer", help="an id, a folder or a GGUF file, in place of the model's own tokenizer")
    add("--quantization", help="q8_0 or q4_0: round the model's weights while loading (default: never)")
    add("--revision", help="the model's branch, tag or commit on the hub")
    add("--trust-remote-code", action="store_true", help="run Python code that comes with the model")
    add("--runtime", help="auto, native or torch")
    add("--device", help="auto, cpu, cuda, cuda:N, or another torch device")
    add("--dtype", help="auto, float32 or bfloat16")
    add("--threads", type=int)
    return parser


def add_engine(parser: Parser, *, several_drafters: bool = False) -> None:
    add = parser.add_argument_group("engine").add_argument
    several: dict[str, Any] = {"action": Several, "nargs": "+", "dest": "drafters"} if several_drafters else {}
    kinds = "auto, mtp, copy, none, or a drafter or a smaller model, named as --model is"
    add("--drafter", metavar="DRAFTER", help=kinds, **several)
    add("--max-batch", type=int, help="the most requests in a round")
    add("--max-context", type=int, help="the most tokens in a request")
    add("--kv-cache-bytes", type=int, help="how far the KV cache may grow")
    add("--calibration", metavar="FILE", help="in place of the drafter's own")


def add_schedule(parser: Parser, default: str, meaning: str) -> None:
    parser.add_argument(
        "--schedule",
        default=default,
        help=f"auto, early-stop, lagged, block, fixed:N or threshold:X (default: {meaning})",
    )
    parser.add_argument("--cost", metavar="FILE", help="a cost table, in place of the learned one")


def add_sampling(
    parser: Parser, max_tokens: int | None = None, rule: str = "auto", default_length: str = "256"
) -> None:
    group = parser.add_argument_group("sampling", "What is not given comes from the model's generation_config.json.")
    add = group.add_argument
    default = max_tokens or f"{default_length}, unless the model sets it"
    add("--max-tokens", type=int, default=max_tokens, help=f"(default: {default})")
    add("--temperature", type=float, help="0 is greedy")
    add("--top-k", type=int)
    add("--top-p", type=float)
    add("--min-p", type=float)
    add("--seed", type=int, help="-1 is no seed")
    add("--rule", default=rule, help="auto, coupled or rejection (default: %(default)s)")


def add_stops_and_penalties(parser: Parser) -> None:
    add = parser.add_argument_group("stops and penalties").add_argument
    add("--stop", action="append", metavar="TEXT", help="may be repeated")
    add("--stop-token-ids", type=int, nargs="+", metavar="ID")
    add("--ignore-eos", action="store_true")
    add("--min-tokens", type=int)
    for penalty in ("repetition", "presence", "frequency"):
        add(f"--{penalty}-penalty", type=float)


def add_prompts(parser: Parser, *, required: bool, several_files: bool = False) -> None:
    formats = "JSON Lines, JSON, CSV, TSV, Parquet or text; - is standard input"
    how: dict[str, Any] = {"action": Several, "nargs": "+", "dest": "files"} if several_files else {"action": Once}
    parser.add_argument("--prompts", metavar="FILE", required=required, help=formats, **how)
    parser.add_argument("--limit", type=int, metavar="N", help="use only the first N prompts of a file")
    parser.add_argument("--raw", action="store_true", help="apply no chat template")
    add_template(parser)


def add_template(parser: Parser) -> None:
    parser.add_argument(
        "--chat-template-kwargs", type=_json_object, metavar="JSON", help="""such as '{"enable_thinking": false}'"""
    )


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"""it must be a JSON object, as in '{{"name": false}}'; got {text:.60}""")


def given(args: Args, function: Callable[..., Any]) -> dict[str, Any]:
    """Returns the options that were given, among those that `function` takes."""
    return {
        name: value
        for name in inspect.signature(function).parameters
        if (value := getattr(args, name, None)) is not None
    }


def pipeline(args: Args, **changes: Any) -> Pipeline:
    """Loads the model and the drafter that the options name. `changes` are arguments of `LLM` that override them."""
    return pipeline_of(LLM(**given(args, LLM) | changes))


def describe(pipeline: Pipeline) -> str:
    """Says what each "auto" chose."""
    model, drafter = pipeline.model, pipeline.drafter.name if pipeline.drafter else "none"
    return f"drafter {drafter}, {model.runtime} runtime, {model.device}, {model.describe_precision()}"


def api_key(args: Args) -> str | None:
    key: str | None = args.api_key or os.environ.get("DSPARK_API_KEY")
    if key is None:
        return None
    # A key that was read from a file may end with a newline. An empty one must not turn the check off.
    if not (key := key.strip()) or not (key.isascii() and key.isprintable()):
        source = "--api-key" if args.api_key else "DSPARK_API_KEY"
        raise InvalidArgument(f"{source} must be some printable ASCII, which a header can carry; choose another key")
    return key


def check_sampling(args: Args) -> None:
    """Refuses a bad sampling option without waiting for the model, which may have any `max_tokens` as its default."""
    dataclasses.replace(SamplingParams(max_tokens=INT_MAX), **given(args, SamplingParams))


def params(args: Args, pipeline: Pipeline) -> SamplingParams:
    """Returns the model's sampling defaults, with the options that the user named in their place."""
    return overridden(pipeline.default_params, given(args, SamplingParams))


def check_template(args: Args) -> None:
    if args.raw and args.chat_template_kwargs:
        raise InvalidArgument("--chat-template-kwargs is for the chat template, which --raw skips; leave out one")


def conversations(args: Args) -> list[Prompt]:
    """Returns the prompts of `--prompts`, or the sample prompts."""
    check_template(args)
    prompts = (
        stream_prompts(PromptFile(args.prompts), reader_for(args.chat_template_kwargs))
        if args.prompts
        else SAMPLE_PROMPTS
    )
    return list(itertools.islice(prompts, optional_integer("--limit", args.limit, 1)))


def encode(pipeline: Pipeline, prompts: list[Prompt], args: Args, **template_options: Any) -> list[list[int]]:
    """Returns each prompt's token ids, all checked before any work starts."""
    if args.chat_template_kwargs and not pipeline.tokenizer.template:
        raise InvalidArgument(f"{pipeline.model.name} has no chat template; leave out --chat-template-kwargs")
    encoded, options = [], template_options | (args.chat_template_kwargs or {})
    for number, prompt in enumerate(prompts, 1):
        with blaming(args, number):
            encoded.append(_encode_one(pipeline, prompt, options, raw=args.raw))
    return encoded


def _encode_one(pipeline: Pipeline, prompt: Prompt, template_options: dict[str, Any], *, raw: bool) -> list[int]:
    tokenizer, context = pipeline.tokenizer, pipeline.max_context
    if not isinstance(prompt, str) and (raw or not tokenizer.template):
        remedy = "leave out --raw" if raw else f"{pipeline.model.name} has none, so give it plain text"
        raise InvalidArgument(f"a conversation, a system message or tools need the chat template; {remedy}")
    if raw and isinstance(prompt, str):
        tokens = tokenizer.encode(prompt, max_context=context)
    else:
        tokens = tokenizer.encode_prompt(prompt, template_options, max_context=context)
    if len(tokens) >= context:
        raise InvalidArgument(f"the prompt has {len(tokens)} tokens, and the context holds {context}; shorten it")
    return tokens


@contextmanager
def blaming(args: Args, number: int) -> Iterator[None]:
    """Adds to an error which prompt of `--prompts` it is about."""
    try:
        yield
    except InvalidArgument as error:
        if not args.prompts:
            raise
        raise InvalidArgument(f"{PromptFile(args.prompts).name}, prompt {number}: {error}") from None
