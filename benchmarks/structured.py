"""JSON to a schema, with and without a drafter. The answers are the same, so their times compare directly."""

import argparse
import json
import statistics
import time
from typing import Any

import jsonschema
import timing

import dspark
from dspark._loading.drafters import BUNDLED_TARGET


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def listed(items: Any) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": 1, "maxItems": 3}


WORDS, SENTENCE = ({"type": "string", "maxLength": length} for length in (40, 200))
COUNT = {"type": "integer", "minimum": 0, "maximum": 10**6}
TASKS = {
    "Invent a librarian": record(name=WORDS, age=COUNT, city=WORDS, hobbies=listed(WORDS)),
    "Describe the planet Mars": record(name=WORDS, moons=COUNT, has_rings={"type": "boolean"}, summary=SENTENCE),
    "Classify the review 'The zip broke on the first day'": record(
        sentiment={"enum": ["positive", "negative", "neutral"]}, topic=WORDS, explanation=SENTENCE
    ),
    "Write a recipe for soup": record(
        title=WORDS, ingredients=listed(record(name=WORDS, grams=COUNT)), steps=listed(SENTENCE)
    ),
    "Extract the order in 'Send Ann Lee two lamps and one desk by Friday'": record(
        customer=WORDS, items=listed(record(product=WORDS, quantity=COUNT)), deadline=WORDS
    ),
    "Report a bug in a login form": record(
        title=WORDS, severity={"enum": ["low", "high"]}, description=SENTENCE, steps_to_reproduce=listed(SENTENCE)
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=BUNDLED_TARGET)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    timing.announce()
    drafted, plain = (dspark.LLM(args.model, drafter=each, prefix_cache=False) for each in ("auto", None))
    for llm in (drafted, plain):
        llm.chat("Hello", dspark.SamplingParams(max_tokens=32, structured_outputs={"json": SENTENCE}))
    for temperature in (0, 0.7):
        ratios: dict[str, list[float]] = {"whole": [], "from the first token": []}
        lengths = []
        for seed in range(args.seeds):
            for task, schema in TASKS.items():
                options = {"temperature": temperature, "seed": seed, "structured_outputs": {"json": schema}}
                texts, times = [], []
                for llm in (plain, drafted):
                    moments, deltas = [time.perf_counter()], []
                    for delta in llm.stream(f"{task}, as JSON.", dspark.SamplingParams(max_tokens=None, **options)):
                        moments.append(time.perf_counter())
                        deltas.append(delta)
                    texts.append("".join(delta.text for delta in deltas))
                    times.append([moments[-1] - moments[0], moments[-1] - moments[1]])
                assert texts[0] == texts[1]
                jsonschema.validate(json.loads(texts[1]), schema)
                lengths.append(deltas[-1].stats.accepted_length)
                for own, slow, fast in zip(ratios.values(), *times, strict=True):
                    own.append(slow / fast)
        means = ", ".join(f"{name} {statistics.geometric_mean(own):.2f}x" for name, own in ratios.items())
        print(f"temperature {temperature}: accepted length {statistics.mean(lengths):.2f}; {means}", flush=True)
