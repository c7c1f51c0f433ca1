"""`model.generate` on one torch model, greedy: plain, with prompt lookup, and with dspark. Times include the prompt."""

import statistics
import time
from collections import Counter

import timing
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dspark
from dspark._loading.drafters import BUNDLED_TARGET
from dspark._text.messages import as_messages


def main() -> None:
    args = timing.parser(__doc__, limit=4).parse_args()
    timing.announce()
    model = AutoModelForCausalLM.from_pretrained(BUNDLED_TARGET, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(BUNDLED_TARGET)
    contenders = {
        "plain": {},
        "lookup 3": {"prompt_lookup_num_tokens": 3},
        "lookup 10": {"prompt_lookup_num_tokens": 10},
        "dspark": {"custom_generate": dspark.generate, "drafter": args.drafter},
    }
    for options in contenders.values():
        model.generate(**tokenizer("Warm up.", return_tensors="pt"), max_new_tokens=8, **options)
    ratios: dict[str, list[float]] = {name: [] for name in contenders}
    for name, prompts in timing.prompt_sets(args).items():
        seconds: Counter[str] = Counter()
        tokens: Counter[str] = Counter()
        for prompt in prompts:
            inputs = tokenizer.apply_chat_template(as_messages(prompt), add_generation_prompt=True, return_tensors="pt")
            for contender, options in contenders.items():
                start = time.perf_counter()
                output = model.generate(**inputs, max_new_tokens=args.max_tokens, do_sample=False, **options)
                seconds[contender] += time.perf_counter() - start
                tokens[contender] += output.shape[1] - inputs["input_ids"].shape[1]
        speeds = {contender: tokens[contender] / seconds[contender] for contender in contenders}
        for contender, speed in speeds.items():
            ratios[contender].append(speed / speeds["plain"])
        print(
            f"{name}, tokens/s:",
            ", ".join(f"{contender} {speed:.1f}" for contender, speed in speeds.items()),
            flush=True,
        )
    print(
        "geometric mean:", ", ".join(f"{name} {statistics.geometric_mean(each):.2f}x" for name, each in ratios.items())
    )


if __name__ == "__main__":
    main()
