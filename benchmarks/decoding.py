"""One user: the default against plain decoding, and a plain step against just reading the weights."""

import statistics
import time

import timing

import dspark
from dspark._generation.llm import pipeline_of
from dspark._generation.pipeline import Pipeline
from dspark._loading import hub
from dspark._loading.drafters import BUNDLED_TARGET


def decode(pipeline: Pipeline, prompt: list[int], params: dspark.SamplingParams) -> tuple[list[int], float]:
    """The tokens, and the seconds from the first on."""
    deltas = pipeline.start(prompt, params).deltas()
    tokens, start = list(next(deltas).token_ids), time.perf_counter()
    tokens += [token for delta in deltas for token in delta.token_ids]
    return tokens, time.perf_counter() - start


def main() -> None:
    parser = timing.parser(__doc__, limit=16)
    parser.add_argument("--model", default=BUNDLED_TARGET)
    parser.add_argument("--also", nargs="+", default=[], metavar="DRAFTER", help="further drafters to time")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0, 1])
    args = parser.parse_args()
    timing.announce()
    plain = pipeline_of(dspark.LLM(args.model, drafter=None))
    drafting = {name: plain.with_drafter(name, "auto") for name in (args.drafter, *args.also)}
    size = sum(file.stat().st_size for file in hub.resolve(args.model, "model").glob("*.safetensors"))
    steps, reads = [], []
    for temperature in args.temperatures:
        ratios: dict[str, list[float]] = {name: [] for name in drafting}
        for label, prompts in timing.prompt_sets(args).items():
            tokens, slow, fast = 0, 0.0, dict.fromkeys(drafting, 0.0)
            for seed, prompt in enumerate(map(plain.tokenizer.encode_chat, prompts)):
                params = dspark.SamplingParams(temperature=temperature, max_tokens=args.max_tokens, seed=seed)
                expected, plain_seconds = decode(plain, prompt, params)
                tokens, slow = tokens + len(expected) - 1, slow + plain_seconds
                for name, pipeline in drafting.items():
                    actual, seconds = decode(pipeline, prompt, params)
                    assert actual == expected, "speculation changed the output"
                    fast[name] += seconds
                if len(expected) > 1:
                    steps.append(plain_seconds / (len(expected) - 1))
                    reads.append(plain.model.backend.time_reading(size, 2))
            for name, seconds in fast.items():
                ratios[name].append(slow / seconds)
                speeds = f"{tokens / slow:.1f} -> {tokens / seconds:.1f} tokens/s"
                print(f"temperature {temperature}, {label}, {name}: {speeds}, {slow / seconds:.2f}x")
        for name, each in ratios.items():
            print(
                f"temperature {temperature}, {name}, geometric mean: {statistics.geometric_mean(each):.2f}x", flush=True
            )
    step, read = statistics.median(steps), statistics.median(reads)
    print(f"a plain step: {1000 * step:.2f} ms; reading {size / 1e6:.0f} MB: {1000 * read:.2f} ms; {step / read:.2f}x")


if __name__ == "__main__":
    main()
