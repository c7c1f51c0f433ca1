"""What copies beyond the block gain when one user has a pasted file rewritten, and what they cost in chat.

The answers are greedy, and each is begun for the model, since one this small often does not start with the file.
"""

import inspect
import statistics
import textwrap
import time

import timing

import dspark
from dspark._generation.engine import Engine, Request
from dspark._generation.llm import pipeline_of
from dspark._generation.pipeline import Pipeline
from dspark._loading.drafters import BUNDLED_TARGET

EDITS = {
    textwrap.dedent: "Rename the variable `margin` to `indent`.",
    statistics.median_grouped: "Rename the parameter `interval` to `width`.",
    inspect.cleandoc: "Rename the variable `lines` to `rows`.",
}
"""The files are functions of Python's standard library."""


def rewriting_prompts(pipeline: Pipeline) -> list[list[int]]:
    def prompt(source: str, edit: str) -> list[int]:
        request = f"```python\n{source}```\n\n{edit} Write out the whole file again, and change nothing else."
        beginning = f"```python\n{source.partition('(')[0]}"
        return pipeline.tokenizer.encode_chat(request) + pipeline.tokenizer.encode(beginning, add_special_tokens=False)

    return [prompt(inspect.getsource(function), edit) for function, edit in EDITS.items()]


def decode(engine: Engine, prompt: list[int], max_tokens: int) -> tuple[int, int, float]:
    """The tokens, the rounds and the seconds from the first token on."""
    with engine.caller("inline") as caller:
        caller.add([Request(prompt, dspark.SamplingParams(temperature=0, max_tokens=max_tokens))])
        deltas = caller.deltas()
        first, start = next(deltas), time.perf_counter()
        stats = [first, *deltas][-1].stats
        return stats.emitted, stats.rounds, time.perf_counter() - start


def main() -> None:
    parser = timing.parser(__doc__, limit=4)
    parser.add_argument("--model", default=BUNDLED_TARGET)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    timing.announce()
    pipeline = pipeline_of(dspark.LLM(args.model, drafter=args.drafter))
    engines = {"without": pipeline.new_engine("auto", long_copies=False), "with": pipeline.engine}
    jobs = {"rewriting": (rewriting_prompts(pipeline), 256)}
    for name, prompts in timing.prompt_sets(args).items():
        jobs[name] = (list(map(pipeline.tokenizer.encode_chat, prompts)), args.max_tokens)
    for job, (prompts, max_tokens) in jobs.items():
        runs: dict[str, list[tuple[int, int, float]]] = {name: [] for name in engines}
        for prompt in prompts * args.turns:
            for name, engine in engines.items():
                runs[name].append(decode(engine, prompt, max_tokens))
        speeds = {}
        for name, each in runs.items():
            tokens, rounds, seconds = map(sum, zip(*each, strict=True))
            speeds[name] = tokens / seconds
            print(f"{job}, {name} long copies: {speeds[name]:.1f} tokens/s, accepted length {tokens / rounds:.2f}")
        print(f"{job}: {speeds['with'] / speeds['without']:.2f}x", flush=True)


if __name__ == "__main__":
    main()
