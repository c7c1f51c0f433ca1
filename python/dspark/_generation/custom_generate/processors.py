"""transformers' logits processors, made to run on one row at a time."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import transformers
from torch import Tensor

_WARPERS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}
_DATA_BY_ROW = {
    transformers.EncoderRepetitionPenaltyLogitsProcessor: "encoder_input_ids",
    transformers.RepetitionPenaltyLogitsProcessor: "prompt_ignore_length",
}
_ROW_BY_ROW = {
    *_WARPERS,
    *_DATA_BY_ROW,
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.ExponentialDecayLengthPenalty,
    transformers.ForcedBOSTokenLogitsProcessor,
    transformers.ForcedEOSTokenLogitsProcessor,
    transformers.InfNanRemoveLogitsProcessor,
    transformers.LogitNormalization,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.NoBadWordsLogitsProcessor,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.PrefixConstrainedLogitsProcessor,
    transformers.SequenceBiasLogitsProcessor,
    transformers.SuppressTokensAtBeginLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
    transformers.TopHLogitsWarper,
    transformers.TypicalLogitsWarper,
    transformers.WatermarkLogitsProcessor,
}


def may_need_the_batch(processor: Any) -> bool:
    """Says whether a processor may depend on other rows.

    Any that we do not know may hold data or state for each row, or count its calls.
    """
    return type(processor) not in _ROW_BY_ROW


def for_row(processor: Any, row: int, rows: int) -> Any:
    """Returns a processor that treats a batch of one as the original treats that row of `rows`."""
    if rows == 1:
        return processor
    if type(processor) is transformers.PrefixConstrainedLogitsProcessor:
        allowed, prompt = processor._prefix_allowed_tokens_fn, row // processor._num_beams
        return transformers.PrefixConstrainedLogitsProcessor(lambda _, tokens: allowed(prompt, tokens), 1)
    name = _DATA_BY_ROW.get(type(processor))
    if name and isinstance(values := getattr(processor, name), Tensor):
        # With num_return_sequences, there may be one entry for each prompt and several rows.
        processor = copy.copy(processor)
        setattr(processor, name, values[row * len(values) // rows][None])
    return processor


def split_warpers(processors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Turns the warpers that end the list into `SamplingParams` fields, so that the engine filters drafts alike."""
    rest, options = list(processors), {}
    for kind, name in reversed(_WARPERS.items()):
        last = rest[-1] if rest else None
        if (
            type(last) is kind
            and getattr(last, "min_tokens_to_keep", 1) == 1
            and getattr(last, "filter_value", -math.inf) == -math.inf
        ):
            options[name] = getattr(rest.pop(), name)
    # transformers applies min-p after top-p, and the engine before it.
    if {"top_p", "min_p"} <= options.keys() or options.get("top_p") == 0:
        return list(processors), {}
    return rest, options
