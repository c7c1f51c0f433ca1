"""`dspark chat`."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dspark._cli import options
from dspark._generation.answers import AnswerStream, answers_to
from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import Pipeline
from dspark._generation.results import Delta
from dspark._support.terminal import escape, say
from dspark._text.chat_prompt import ChatOptions, EncodedPrompt
from dspark.errors import Error, InvalidArgument

_HELP = "/clear starts over, and /exit or Ctrl-D leaves. Ctrl-C stops an answer. End a line with \\ to go on."


def register(commands: Any) -> None:
    parser = options.command(commands, "chat", run, "hold a conversation in the terminal", prints_json=False)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    options.add_template(parser)
    options.add_schedule(parser, "auto", "auto")
    options.add_engine(parser)
    options.add_sampling(parser, default_length="until the model stops")
    options.add_stops_and_penalties(parser)


def run(args: options.Args) -> int:
    options.check_sampling(args)
    pipeline = options.pipeline(args)
    if not pipeline.tokenizer.template:
        raise InvalidArgument(f"{pipeline.model.name} has no chat template; use dspark generate, or an instruct model")
    params = replace(options.params(args, pipeline), max_tokens=args.max_tokens or pipeline.chat_max_tokens)
    opening = [] if args.system is None else [{"role": "system", "content": args.system}]
    messages, chat_options = opening, ChatOptions(chat_template_kwargs=args.chat_template_kwargs)
    say(f"{pipeline.model.name} ({options.describe(pipeline)})\n{_HELP}")
    has_failed = False
    for text in _turns():
        if text.strip() == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": text}]
        try:
            answer = _answer(pipeline, pipeline.encode_chat(asked, chat_options), params)
        except Error as error:
            has_failed = True
            say(f"dspark: {error}" + (", or type /clear" if "shorten it" in str(error) else ""))
        else:
            messages = [*asked, {"role": "assistant", "content": answer}] if answer else messages
    return int(has_failed and not sys.stdin.isatty())


def _turns() -> Iterator[str]:
    """Yields the user's messages until they leave."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` its editing keys)
    lines: list[str] = []
    while True:
        try:
            # `input` edits lines only while stdout is the process's own.
            with contextlib.redirect_stdout(sys.__stdout__):
                line = input(("... " if lines else ">>> ") if is_typed and sys.stdout.isatty() else "")
        except EOFError:
            return
        except KeyboardInterrupt:
            if not is_typed:
                raise
            # It may have been meant for an answer that had just ended, and must not cost the conversation.
            say("\n(/exit or Ctrl-D leaves)")
            lines = []
            continue
        except UnicodeDecodeError:
            raise InvalidArgument("standard input is not UTF-8; use UTF-8") from None
        lines.append(line.rstrip("\r").removesuffix("\\"))
        if line.rstrip("\r").endswith("\\"):
            continue
        text, lines = "\n".join(lines), []
        if text.strip() == "/exit":
            return
        if text.strip():
            yield text


def _answer(pipeline: Pipeline, prompt: EncodedPrompt, params: SamplingParams) -> str:
    """Prints an answer as it is written, with any reasoning on stderr. Returns as much of its text as was written."""
    deltas: list[Delta] = []
    times: list[float] = []
    is_reasoning = False
    written = AnswerStream(pipeline, answers_to(pipeline, prompt, params)).deltas()
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(written):
        for delta in written:
            times.append(time.perf_counter())
            deltas.append(delta)
            is_reasoning |= bool(delta.reasoning)
            print(escape(delta.reasoning), end="", file=sys.stderr, flush=True)
            if delta.text and is_reasoning:
                is_reasoning = False
                say("\n")
            print(delta.text, end="", flush=True)
    print(flush=True)
    if deltas and deltas[-1].finish_reason == "error":
        raise Error(deltas[-1].error)
    if len(times) > 1:
        stats, cut = deltas[-1].stats, ", cut at the limit" if deltas[-1].finish_reason == "length" else ""
        speed = stats.emitted / (times[-1] - times[0])
        say(f"(accepted length {stats.accepted_length:.2f}, {speed:.1f} tokens/s{cut})")
    return "".join(delta.text for delta in deltas)
