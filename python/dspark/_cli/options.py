"""Options that several commands share. They mirror the Python names."""

import argparse
import dataclasses
import inspect
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dspark._checks import optional_integer
from dspark._drafters import BUNDLED_TARGET
from dspark._llm import LLM
from dspark._params import SamplingParams
from dspark._prompts import SAMPLE_PROMPTS, stream_prompts
from dspark.errors import InvalidArgument

Parser = argparse.ArgumentParser
Args = argparse.Namespace


def command(
    commands: Any, name: str, run: Callable[[Args], int | None], summary: str, model: str | None = BUNDLED_TARGET
) -> Parser:
    parser: Parser = commands.add_parser(
        name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
    )
    parser.set_defaults(run=run)
    parser.add_argument("--json", action="store_true", help="print JSON Lines")
    add = parser.add_argument_group("model").add_argument
    default = model or "the one that the drafter names"
    add("--model", default=model, help=f"a Hugging Face id or a folder (default: {default})")
    add("--runtime", help="auto, native or torch")
    add("--device", help="auto, cpu, cuda, cuda:N, or another torch device")
    add("--dtype", help="auto, float32 or bfloat16")
    add("--threads", type=int)
    return parser


def add_engine(parser: Parser) -> None:
    add = parser.add_argument_group("engine").add_argument
    add("--drafter", help="auto, copy, none, a folder or a Hugging Face id")
    add("--max-batch", type=int, help="the most requests in a round")
    add("--max-context", type=int, help="the most tokens in a request")
    add("--kv-cache-bytes", type=int, help="how far the KV cache may grow")
    add("--calibration", metavar="FILE", help="in place of the drafter's own")


def add_schedule(parser: Parser, default: str, meaning: str) -> None:
    parser.add_argument(
        "--schedule",
        default=default,
        help=f"auto, early-stop, lagged, fixed:N or threshold:X (default: {meaning})",
    )
    parser.add_argument("--cost", metavar="FILE", help="a cost table, in place of the learned one")


def add_sampling(parser: Parser, max_tokens: int = 256, rule: str = "auto") -> Any:
    group = parser.add_argument_group("sampling")
    add = group.add_argument
    add("--max-tokens", type=int, default=max_tokens, help="(default: %(default)s)")
    add("--temperature", type=float, help="0 is greedy (default: 1)")
    add("--top-k", type=int)
    add("--top-p", type=float)
    add("--min-p", type=float)
    add("--seed", type=int)
    add("--rule", default=rule, help="auto, coupled or rejection (default: %(default)s)")
    return group


def add_prompts(parser: Parser, *, required: bool) -> None:
    parser.add_argument("--prompts", metavar="FILE", required=required, help="JSON Lines, JSON, CSV, TSV or text")
    parser.add_argument("--limit", type=int, metavar="N", help="use only the first N prompts")
    parser.add_argument("--raw", action="store_true", help="apply no chat template")
    add_template(parser)


def add_template(parser: Parser) -> None:
    def json_object(text: str) -> dict[str, Any]:
        return {**json.loads(text)}

    parser.add_argument(
        "--chat-template-kwargs", type=json_object, metavar="JSON", help="""such as '{"enable_thinking": false}'"""
    )


def given(args: Args, function: Callable[..., Any]) -> dict[str, Any]:
    """The options that were given, among those that `function` takes."""
    return {
        name: value
        for name in inspect.signature(function).parameters
        if (value := getattr(args, name, None)) is not None
    }


def llm(args: Args, **changes: Any) -> LLM:
    return LLM(**given(args, LLM) | changes)


def params(args: Args) -> SamplingParams:
    fields = (field.name for field in dataclasses.fields(SamplingParams))
    return SamplingParams(**{name: value for name in fields if (value := getattr(args, name, None)) is not None})


def conversations(args: Args) -> list[Any]:
    prompts = stream_prompts(args.prompts) if args.prompts else SAMPLE_PROMPTS
    return list(itertools.islice(prompts, optional_integer("--limit", args.limit, 1)))


def encode(model: LLM, prompts: list[Any], args: Args, **template_options: Any) -> list[list[int]]:
    """Token ids, all checked before any work starts."""
    encoded, room = [], model.engine.max_context
    for number, prompt in enumerate(prompts, 1):
        try:
            if args.raw and not isinstance(prompt, str):
                raise InvalidArgument("a conversation needs the chat template; leave out --raw")
            options = template_options | (args.chat_template_kwargs or {})
            tokens = model._encode(prompt) if args.raw else model._text.encode_prompt(prompt, options)
            if len(prompts) > 1 and len(tokens) >= room:
                raise InvalidArgument(f"its {len(tokens)} tokens fill the context of {room}; shorten or remove it")
        except InvalidArgument as error:
            raise InvalidArgument(f"{args.prompts}, prompt {number}: {error}" if args.prompts else str(error)) from None
        encoded.append(tokens)
    return encoded


def output_file(name: str) -> Path:
    """Fails now, not after the work, if the file cannot be placed."""
    path = Path(name)
    if path.is_dir() or not path.parent.is_dir():
        raise InvalidArgument(f"cannot write {path}; name a file in a folder that exists")
    return path
