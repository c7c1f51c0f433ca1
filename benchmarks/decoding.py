"""One user: the default against plain decoding, and a plain step against just reading the weights."""

import statistics
import time

import timing

import dspark
from dspark._generation.llm import pipeline_of
from dspark._loading import hub
from dspark._loading.drafters import BUNDLED_TARGET


def decode(llm: dspark.LLM, prompt: timing.Conversation, params: dspark.SamplingParams) -> tuple[list[int], float]:
    """The tokens, and the seconds from the first on."""
    deltas = llm.stream(prompt, params)
    tokens, start = list(next(deltas).token_ids), time.perf_counter()
    tokens += [token for delta in deltas for token in delta.token_ids]
    return tokens, time.perf_counter() - start


def main() -> None:
    parser = timing.parser(__doc__, limit=16)
    parser.add_argument("--model", default=BUNDLED_TARGET)
    args = parser.parse_args()
    timing.announce()
    plain, default = dspark.LLM(args.model, drafter=None), dspark.LLM(args.model, drafter=args.drafter)
    size = sum(file.stat().st_size for file in hub.resolve(plain.model, "model").glob("*.safetensors"))
    steps, reads = [], []
    for temperature in (0, 1):
        ratios = []
        for name, prompts in timing.prompt_sets(args).items():
            tokens, slow, fast = 0, 0.0, 0.0
            for seed, prompt in enumerate(prompts):
                params = dspark.SamplingParams(temperature=temperature, max_tokens=args.max_tokens, seed=seed)
                (expected, plain_seconds), (actual, seconds) = (decode(llm, prompt, params) for llm in (plain, default))
                assert actual == expected, "speculation changed the output"
                tokens, slow, fast = tokens + len(actual) - 1, slow + plain_seconds, fast + seconds
                if temperature == 0 and len(actual) > 1:
                    steps.append(plain_seconds / (len(actual) - 1))
                    reads.append(pipeline_of(plain).model.backend.time_reading(size, 5))
            ratios.append(slow / fast)
            speeds = f"{tokens / slow:.0f} -> {tokens / fast:.0f} tokens/s"
            print(f"temperature {temperature}, {name}: {speeds}, {ratios[-1]:.2f}x")
        print(f"temperature {temperature}, geometric mean: {statistics.geometric_mean(ratios):.2f}x", flush=True)
    step, read = statistics.median(steps), statistics.median(reads)
    print(f"a plain step: {1000 * step:.2f} ms; reading {size / 1e6:.0f} MB: {1000 * read:.2f} ms; {step / read:.2f}x")


if __name__ == "__main__":
    main()
