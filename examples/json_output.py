"""Output that obeys a JSON schema, through llguidance (`pip install llguidance transformers`).

A processor is called once for each emitted token and never for a rejected draft, so the grammar needs no rollback.
"""

from typing import Any

import llguidance
import llguidance.hf
import llguidance.numpy
import numpy as np
from numpy.typing import NDArray
from transformers import AutoTokenizer

import dspark

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 30},
        "population": {"type": "integer", "minimum": 0, "maximum": 10**8},
        "is_capital": {"type": "boolean"},
    },
    "required": ["city", "population", "is_capital"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
}


class JsonSchema:
    """A logits processor for one request."""

    def __init__(self, schema: dict[str, Any], tokenizer: llguidance.LLTokenizer) -> None:
        self.matcher = llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_json_schema(schema))
        self.mask = llguidance.numpy.allocate_token_bitmask(1, tokenizer.vocab_size)
        self.started = False

    def __call__(self, token_ids: list[int], logits: NDArray[np.float32]) -> NDArray[np.float32]:
        if self.started and not self.matcher.consume_token(token_ids[-1]):
            raise ValueError(self.matcher.get_error())
        self.started = True
        llguidance.numpy.fill_next_token_bitmask(self.matcher, self.mask)
        llguidance.numpy.apply_token_bitmask_inplace(logits, self.mask)
        return logits


def describe(llm: dspark.LLM, city: str, seed: int | None = None) -> dspark.Completion:
    tokenizer = llguidance.hf.from_tokenizer(AutoTokenizer.from_pretrained(llm.model))
    params = dspark.SamplingParams(temperature=0.7, seed=seed, logits_processors=[JsonSchema(SCHEMA, tokenizer)])
    return llm.chat(f'Describe {city} as JSON, with the keys "city", "population" and "is_capital".', params)[0]


if __name__ == "__main__":
    print(describe(dspark.LLM(), "Paris").text)
