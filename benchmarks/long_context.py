"""Accepted length for the same prompts alone, and after a long, unrelated opening turn."""

import itertools

import timing

import dspark
from dspark._generation.llm import pipeline_of
from dspark._text.messages import as_messages
from dspark._text.prompts import read_prompts


def main() -> None:
    parser = timing.parser(__doc__, limit=10)
    parser.add_argument("--filler", required=True, metavar="PROMPT_FILE", help="other prompts, for the opening turn")
    parser.add_argument("--context", type=int, default=2000)
    args = parser.parse_args()
    llm = dspark.LLM(drafter=args.drafter)
    texts = itertools.accumulate(f"{prompt}\n\n" for prompt in read_prompts(args.filler))
    filler = next(text for text in texts if len(pipeline_of(llm).encode(text)) >= args.context)
    opening = [
        {"role": "user", "content": f"Keep these for later.\n\n{filler}"},
        {"role": "assistant", "content": "Done."},
    ]
    prompts = [as_messages(prompt) for each in timing.prompt_sets(args).values() for prompt in each]
    for temperature in (0, 1):
        params = dspark.SamplingParams(temperature=temperature, max_tokens=args.max_tokens, seed=0, rule="rejection")
        short, long = (
            dspark.evaluate(llm, [[*before, *prompt] for prompt in prompts], params).figures for before in ([], opening)
        )
        lengths = [f"{each['accepted_length']:.2f} ({each['repetition']:.1%} repetition)" for each in (short, long)]
        ratio = long["accepted_length"] / short["accepted_length"]
        print(f"temperature {temperature}: {' -> '.join(lengths)}, {ratio:.2f}x", flush=True)


if __name__ == "__main__":
    main()
